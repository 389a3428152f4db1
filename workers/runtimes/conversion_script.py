"""Runs llama.cpp's convert_hf_to_gguf.py on a folder that holds nothing but data, and with no network."""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster.documents import fingerprint, sha256_hex
from cluster.errors import InputError
from workers.data.text import parse_json_object
from workers.runtimes.runtime import ask, child_environment, running
from workers.tokenizer.loading import TOKENIZER_FILE, cleaned

SCRIPT_SETTING, PYTHON_SETTING = "QUANTFLEET_CONVERT_HF_TO_GGUF", "QUANTFLEET_CONVERT_PYTHON"
SCRIPT_NAME = "convert_hf_to_gguf.py"
_PYTHON_ADVICE = f"Set {PYTHON_SETTING} to a Python that has the script's requirements."
_ITS_PARTS = ("conversion/**/*.py", "gguf-py/gguf/**/*.py", "models/templates/*")
_CONFIGS = ("config.json", "generation_config.json", "hf_quant_config.json")
_OFFLINE = """
import os, runpy, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        raise PermissionError("a conversion may not use the network")
sys.addaudithook(refuse)
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_VERSIONS = """
import importlib.metadata, json, platform
found = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
print(json.dumps({"python": platform.python_version(), **found}))
"""


@dataclass(frozen=True)
class Script:
    path: Path
    python: str | None  # None is the Python that runs the task.

    def digest(self) -> str:
        """Of the script, and of the parts of llama.cpp beside it that it reads."""
        folder = self.path.parent
        parts = {
            str(p.relative_to(folder)): p for glob in _ITS_PARTS for p in folder.glob(glob) if p.is_file()
        }
        files = {SCRIPT_NAME: self.path, **parts}
        return fingerprint({name: sha256_hex(path.read_bytes()) for name, path in files.items()})

    def versions(self) -> dict[str, str]:
        printed = ask([self.python or sys.executable, "-c", _VERSIONS], _PYTHON_ADVICE)
        return json.loads(printed.splitlines()[-1])

    def convert(self, folder: Path, output: Path, float_type: str) -> None:
        python, scratch = self.python or sys.executable, output.parent
        command: list[str | Path] = [python, "-c", _OFFLINE, self.path, folder, "--outfile", output]
        # With an empty cache, it finds no code or weights that another program has downloaded.
        inherited = child_environment().items()
        environment = {
            k: v for k, v in inherited if not k.startswith(("HF_", "HUGGINGFACE_", "TRANSFORMERS_"))
        }
        environment |= {"HF_HOME": str(scratch / "cache"), "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
        with running([*command, "--outtype", float_type.lower()], environment, scratch) as child:
            if child.process.wait() or not output.exists():
                raise InputError(
                    f"{SCRIPT_NAME} could not convert {folder.name}, and {child.ending()}:\n"
                    f"{child.log_tail()}\nIt is never given a model's own code. A newer llama.cpp may know "
                    f"the model, or it may need another version of transformers. {_PYTHON_ADVICE}"
                )


def find_script() -> Script | None:
    if (setting := os.environ.get(SCRIPT_SETTING) or "none") == "none":
        return None
    if not (path := Path(os.path.expanduser(setting)).resolve()).is_file():
        raise InputError(f"{setting} is not a file. Set {SCRIPT_SETTING} to llama.cpp's {SCRIPT_NAME}.")
    if not (python := os.environ.get(PYTHON_SETTING)):
        return Script(path, None)
    if not (found := shutil.which(os.path.expanduser(python))):
        raise InputError(f"{python} cannot be run. {_PYTHON_ADVICE}")
    return Script(path, os.path.abspath(found))


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_code(item) for key, item in value.items() if key != "auto_map"}


def only_data(side_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The script trusts a model's code. So it gets none, and no setting that names code or another file."""
    files = {name: cleaned(name, data) for name, data in side_files.items() if TOKENIZER_FILE.fullmatch(name)}
    files |= {name: side_files[name] for name in _CONFIGS if name in side_files}
    for name in files.keys() & {*_CONFIGS, "tokenizer_config.json", "special_tokens_map.json"}:
        files[name] = json.dumps(_without_code(parse_json_object(files[name], name))).encode()
    return dict(sorted(files.items()))
