"""`--target-size` at the sizes of llama-quantize's files, beside those and our own fixed mixes.

    python -m benchmarks.target_size --model MODEL --calibration A --eval-text B --work DIR [--plot FILE]

llama-perplexity judges all three. The first two sizes are jobs of their own, to show what a second one costs.
"""

import statistics
from pathlib import Path

from benchmarks.peer import Bench
from benchmarks.quality import judged_kl, our_kl, peer_file, protocol_arguments, source_logits
from jobs.releases.cards.plot import Point, plot_kl_against_size

VARIANTS = ["Q4_K_M", "Q3_K_M", "IQ4_XS", "Q5_K_M"]
SERIES = ("quantfleet --target-size", "quantfleet, the same mix", "llama-quantize with an imatrix")


def _fitted(bench: Bench, sizes: list[int], method: str) -> list[Path]:
    files: list[Path] = []
    for group in filter(None, [sizes[:1], sizes[1:2], sizes[2:]]):
        flags = [part for size in group for part in ("--target-size", size)]
        made, usage = bench.quantize([], *flags, *bench.calibrating(), "--method", method)
        print(
            f"Sizes {group}: {usage.seconds:.0f} s, largest process {usage.largest_other_gib:.2f} GiB",
            flush=True,
        )
        files += made.values()
    return files


def main() -> None:
    parser = protocol_arguments(__doc__)
    parser.add_argument("--variant", action="append", type=str.upper, help=f"Default: {', '.join(VARIANTS)}")
    parser.add_argument("--method", default="standard")
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    bench, variants = (
        Bench(given.model, given.calibration, given.calibration_windows, given.work),
        given.variant or VARIANTS,
    )
    logits = source_logits(bench, given.eval_text, given.eval_windows)
    peers = [peer_file(bench, variant) for variant in variants]
    fitted = _fitted(bench, [peer.stat().st_size for peer in peers], given.method)
    fixed = bench.quantize(variants, *bench.calibrating(), "--method", given.method)[0]

    series, ratios = {name: list[Point]() for name in SERIES}, []
    print("| Size of | Bytes, ours / peer | Target size | Our fixed mix | Peer | Ratio |")
    print("|---|---|---|---|---|---|")
    for variant, ours, peer in zip(variants, fitted, peers, strict=True):
        kls = [our_kl(ours, logits), our_kl(fixed[variant], logits), judged_kl(peer, peer.stem, logits)]
        sizes = [file.stat().st_size for file in (ours, fixed[variant], peer)]
        for name, label, size, kl in zip(SERIES, ("", "", variant), sizes, kls, strict=True):
            series[name].append(Point(label, size, kl.mean, kl.error))
        ratios.append(kls[0].mean / kls[2].mean)
        cells = " | ".join(f"{kl.mean:.4f} ± {kl.error:.4f}" for kl in kls)
        print(f"| {variant} | {sizes[0]:,} / {sizes[2]:,} | {cells} | {ratios[-1]:.2f} |", flush=True)
    print(f"Geometric mean of the ratios: {statistics.geometric_mean(ratios):.3f}")
    if given.plot:
        given.plot.write_bytes(plot_kl_against_size(series, bench.folder.name, lines=True))


if __name__ == "__main__":
    main()
