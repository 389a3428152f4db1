"""A whole ladder from an empty store, beside llama-imatrix and llama-quantize for the same names.

    python -m benchmarks.ladder --model MODEL --calibration A --eval-text B --work DIR [--plot FILE]

Our time covers start-up, ingesting, calibration, measuring the mixes and publishing. The peer is handed its
GGUF for free. Neither evaluates; llama-perplexity then judges every rung.
"""

import os
import shutil
from itertools import pairwise
from pathlib import Path

from benchmarks.peer import Bench, took
from benchmarks.quality import our_kl, peer_file, protocol_arguments, source_logits
from jobs.policy.ladder import MEASURED_MIXES
from jobs.releases.cards.plot import Point, plot_kl_against_size


def main() -> None:
    parser = protocol_arguments(__doc__)
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    bench = Bench(given.model, given.calibration, given.calibration_windows, given.work)
    shutil.rmtree(bench.folder / "store", ignore_errors=True)
    files, usage = bench.quantize([], "--ladder", "gguf", *bench.calibrating())
    print(f"quantfleet, {len(files)} rungs: {usage.seconds:.0f} s", flush=True)

    logits, points = source_logits(bench, given.eval_text, given.eval_windows), []
    print("| Rung | Bytes | KL |\n|---|---|---|")
    for name, file in files.items():
        kl = our_kl(file, logits)
        points.append(Point(name, file.stat().st_size, kl.mean, kl.error))
        print(f"| {name} | {points[-1].size:,} | {kl.mean:.4f} ± {kl.error:.4f} |", flush=True)
    rises = [b.label for a, b in pairwise(sorted(points, key=lambda point: point.size)) if b.kl >= a.kl]
    print(f"KL does not fall at {', '.join(rises)}." if rises else "KL falls at every step.")
    if given.plot:
        given.plot.write_bytes(plot_kl_against_size({"": points}, bench.folder.name, lines=True))

    steps = [bench.peer_imatrix(), *(peer_file(bench, MEASURED_MIXES[name]) for name in files)]
    seconds, cpu_seconds = map(sum, zip(*map(took, steps), strict=True))
    least = cpu_seconds / len(os.sched_getaffinity(0))
    print(f"The peer: {seconds:.0f} s")
    print(f"Its CPU time over the cores, which other work cannot stretch: {least:.0f} s")
    print(f"That is {least / usage.seconds:.2f} times ours.")


if __name__ == "__main__":
    main()
