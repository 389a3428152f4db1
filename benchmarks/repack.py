"""`submit repack` beside copying the same weights and hashing the copy, with both writes made durable.

python -m benchmarks.repack --model HuggingFaceTB/SmolLM2-1.7B-Instruct --work DIR
"""

import argparse
import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.checkpoints import download_checkpoint
from benchmarks.memory import run_job


def _copy_and_hash(files: list[Path], folder: Path) -> float:
    started = time.perf_counter()
    for file in files:
        with shutil.copyfile(file, folder / file.name).open("rb") as copy:
            os.fsync(copy.fileno())
            hashlib.file_digest(copy, "sha256")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--work", type=Path, required=True)
    given = parser.parse_args()
    source = download_checkpoint(given.model)
    files = sorted(source.glob("*.safetensors"))
    print(f"{sum(file.stat().st_size for file in files) / 1e9:.1f} GB")
    for _ in range(3):  # The first round may read from the disk, and the others from memory.
        with tempfile.TemporaryDirectory(dir=given.work) as folder:
            plain = _copy_and_hash(files, Path(folder))
        with tempfile.TemporaryDirectory(dir=given.work) as folder:
            usage = run_job(
                ["repack", "--model", str(source), "--rename", "model.=renamed.", "--store", folder]
            )
        peak = usage.driver_gib * 2**30 / 1e6
        times = f"Copy and hash: {plain:.1f} s. Repack: {usage.seconds:.1f} s in {peak:.0f} MB."
        print(f"{times} Ratio: {usage.seconds / plain:.2f}")


if __name__ == "__main__":
    main()
