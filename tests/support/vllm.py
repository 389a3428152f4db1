"""The vLLM that tests load with, and a plugin for it."""

import os
import zipfile

import numpy as np
import pytest

from benchmarks.tools import CHECKOUT
from workers.runtimes.vllm import check_loading, find_vllm


def vllm_at(python):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTFLEET_VLLM", str(python))
        return find_vllm()


def required_vllm():
    """From $QUANTFLEET_TEST_VLLM, or where bin/setup-vllm installs."""
    python = os.environ.get("QUANTFLEET_TEST_VLLM") or CHECKOUT / ".vllm/bin/python"
    if not os.path.exists(python):
        reason = "vLLM is not installed; bin/setup-vllm installs it"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return vllm_at(python)


def plugin_wheel(folder, source):
    """A wheel with the plugin `tiny`, which is the function `register` in `source`."""
    path = folder / "tiny_plugin-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tiny_plugin.py", source)
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: tiny-plugin\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[vllm.general_plugins]\ntiny = tiny_plugin:register\n",
        }.items():
            wheel.writestr(f"tiny_plugin-1.0.dist-info/{name}", text)
    return path


def load_with_parameters(runtime, folders, tokens, scratch, plugin=""):
    """The loader check's results. Each also has `parameters`: decoded, by vLLM's fused names."""
    wheel = plugin_wheel(scratch, (CHECKOUT / "tests/support/vllm_spy.py").read_text() + plugin)
    found = check_loading(runtime, folders, tokens, plugins=["tiny"], wheels=[wheel])
    for folder, loaded in zip(folders, found, strict=True):
        saved = folder / "parameters.npz"
        loaded.parameters = dict(np.load(saved)) if saved.exists() else {}
    return found
