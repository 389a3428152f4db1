"""One job that makes five variants from an imatrix, beside five runs of llama-quantize on the same cores.

    python -m benchmarks.rebuild --model MODEL --calibration TEXT --work DIR

Our time covers start-up, ingesting the source into an empty store, hashing and publishing. Both sides read
the model from the page cache, and the peer is handed its BF16 GGUF for free. Evaluation is off.
"""

import argparse
import shutil
import time
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.checkpoints import download_checkpoint
from benchmarks.peer import Bench

VARIANTS = ["Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS"]


def _warm(*paths: Path) -> None:
    """Or whichever side ran first would wait for the disk."""
    for path in paths:
        with path.open("rb") as file:
            while file.read(2**24):
                pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--calibration", type=Path, required=True, help="llama-imatrix runs on it first.")
    parser.add_argument("--calibration-windows", type=int, default=32)
    parser.add_argument("--work", type=Path, required=True)
    given = parser.parse_args()
    bench = Bench(given.model, given.calibration, given.calibration_windows, given.work)
    source, imatrix = bench.source("BF16"), bench.peer_imatrix()

    shutil.rmtree(bench.folder / "rebuilt", ignore_errors=True)
    _warm(*download_checkpoint(given.model).glob("*.safetensors"))
    ours = bench.quantize(VARIANTS, "--imatrix", imatrix, store="rebuilt")[1].seconds
    shutil.rmtree(bench.folder / "rebuilt")
    print(f"quantfleet, all five: {ours:.0f} s", flush=True)
    total = 0.0
    for variant in VARIANTS:
        _warm(source)
        started = time.perf_counter()
        output = llama_cpp.quantize(source, bench.folder / "unfinished.gguf", variant, "--imatrix", imatrix)
        seconds = time.perf_counter() - started
        output.rename(bench.peer_path(variant))  # The quality benchmark can use it.
        total += seconds
        print(f"llama-quantize {variant}: {seconds:.0f} s", flush=True)
    print(f"llama-quantize, all five: {total:.0f} s. Ratio: {total / ours:.2f}")


if __name__ == "__main__":
    main()
