"""Takes a folder that holds request.json. Writes N.json, and N.npz, there for the Nth checkpoint."""

import json
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

import numpy as np

from .findings import Findings


def record(findings: Findings, stem: Path) -> None:
    np.savez(stem.with_suffix(".npz"), allow_pickle=False, **findings.arrays)
    findings.arrays = {}
    stem.with_suffix(".json").write_text(json.dumps(asdict(findings)))


def main(exchange: Path) -> None:
    request = json.loads((exchange / "request.json").read_text())
    from .imports import prepare_imports

    prepare_imports()
    from .loading import check, start

    start(exchange)
    (exchange / "started").touch()
    for number, folder in enumerate(request["folders"]):
        record(check(folder, request["tokens"], request["want_parameters"]), exchange / str(number))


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
