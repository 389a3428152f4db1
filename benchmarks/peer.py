"""Sets up a fair comparison with llama.cpp: one source file, and the same calibration tokens."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import llama_cpp
from benchmarks.memory import Usage, run_job
from jobs import load_recipe
from jobs.planner.model import read_model
from jobs.planner.request import pin
from workers.data.datasets import read_data_set

WIDTH = 512


class Took(NamedTuple):
    seconds: float
    cpu_seconds: float  # Of the programs that were run.


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """Make a file unless an earlier run in the same folder did."""
    if not path.exists():
        unfinished, before = path.with_name(f"unfinished-{path.name}"), os.times()
        make(unfinished)
        *_, user, system, seconds = (now - then for now, then in zip(os.times(), before, strict=True))
        Path(f"{path}.took").write_text(json.dumps(Took(seconds, user + system)))
        unfinished.rename(path)
    return path


def took(path: Path) -> Took:
    """What making it took, with whatever it was made from that was missing then."""
    return Took(*json.loads(Path(f"{path}.took").read_text()))


class Bench:
    def __init__(self, model: str, calibration: Path, windows: int, folder: Path) -> None:
        self.model, self.windows = model, windows
        self.folder = folder / model.rstrip("/").rpartition("/")[2]
        self.folder.mkdir(parents=True, exist_ok=True)
        self.tokenizer = read_model(pin(load_recipe(model=model))).tokenizer
        self.calibration = self.folder / f"{calibration.stem}-{windows}.txt"
        self.calibration.write_text(
            self._first_windows(read_data_set(str(calibration), "calibration file").content.decode())
        )

    def _first_windows(self, text: str) -> str:
        """llama-imatrix takes a file's first windows and we sample all of it, so the file holds no others."""
        low, high = 0, len(text)
        while high - low > 16:
            middle = (low + high) // 2
            count = len(self.tokenizer.encoder.encode(text[:middle], parse_special=False))
            low, high = (low, middle) if count > self.windows * WIDTH + 32 else (middle, high)
        return text[:high]

    def job(self, kind: str, *arguments: object, store: str = "store") -> Usage:
        common = ["--model", self.model, "--store", self.folder / store, "--json"]
        return run_job([kind, *map(str, [*arguments, *common])])

    def quantize(
        self, variants: list[str], *arguments: object, store: str = "store"
    ) -> tuple[dict[str, Path], Usage]:
        flags = [part for variant in variants for part in ("--variant", variant)]
        usage = self.job(
            "quantize", *flags, "--eval-tokens", 0, "--split-size", "1TB", *arguments, store=store
        )
        return {made["name"]: Path(made["files"][0]) for made in json.loads(usage.stdout)["variants"]}, usage

    def calibrating(self) -> list[object]:
        return ["--calibration", self.calibration, "--calibration-tokens", self.windows * WIDTH]

    def source(self, float_type: str = "F32") -> Path:
        def convert(path: Path) -> None:
            self.quantize([float_type], store="converted")[0][float_type].rename(path)
            shutil.rmtree(self.folder / "converted")

        return made(self.folder / f"{float_type}.gguf", convert)

    def peer_imatrix(self) -> Path:
        path = self.calibration.with_suffix(".imatrix.gguf")
        return made(
            path, lambda output: llama_cpp.imatrix(self.source(), self.calibration, output, self.windows)
        )

    def peer_path(self, variant: str) -> Path:
        return self.folder / f"peer-{variant}-{self.calibration.stem}.gguf"
