"""What must be settled before vLLM is imported."""

import gc
import sys
from types import ModuleType


def prepare_imports() -> None:
    # Importing makes millions of objects and no garbage. `loading.start` turns this on again.
    gc.disable()
    # Vision models import torchvision, but loading calls none of its operators. This module alone
    # needs them, and they do not link against a CPU build of torch.
    name = "torchvision._meta_registrations"
    sys.modules[name] = ModuleType(name)
