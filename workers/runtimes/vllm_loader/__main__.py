"""Takes a folder that holds request.json. Writes N.json there for the Nth checkpoint, and logits in N.npy."""

import gc
import json
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

import numpy as np


def main(exchange: Path) -> None:
    request = json.loads((exchange / "request.json").read_text())
    # Vision models import torchvision, but loading calls none of its operators. This module alone
    # needs them, and they do not link against a CPU build of torch.
    sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")
    gc.disable()  # Importing vLLM makes millions of objects and no garbage.
    from .loading import check, start

    start(exchange)
    gc.freeze()
    gc.enable()
    (exchange / "started").touch()
    for number, folder in enumerate(request["folders"]):
        found = vars(check(folder, request["tokens"]))
        if (logits := [found.pop("logits"), found.pop("unrounded_logits")])[0] is not None:
            np.save(exchange / f"{number}.npy", logits)
        (exchange / f"{number}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    status = 0
    try:
        main(Path(sys.argv[1]))
    except Exception:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Unloading vLLM's modules in good order takes seconds.
