"""A measured mix for vLLM, beside mixes that give whole blocks eight bits in order until they are as large.

    python -m benchmarks.vllm_mix --model MODEL --calibration A --eval-text B --work DIR [--bpw 5]

One job makes and measures them all, by the same method.
"""

import json
from collections import Counter
from itertools import count
from typing import Any

import jobs
from benchmarks.peer import WIDTH, Bench
from benchmarks.quality import protocol_arguments
from jobs.releases.manifest import MANIFEST_NAME, Manifest


def _in_order(bench: Bench, scheme: str, bits: float) -> dict[str, Any]:
    """The fewest blocks that bring it to so many bits, so it is never the smaller."""
    for blocks in count(1):
        rule = rf"layers\.({'|'.join(map(str, range(blocks)))})\.=W8A16"
        variant = {"type": scheme, "name": f"{scheme}-and-{blocks}-blocks", "tensor_types": rule}
        recipe = jobs.load_recipe(model=bench.model, variants=[variant], method="rtn", eval_tokens=0)
        if jobs.dry_run(recipe, store=bench.folder / "mixes").variants[0].bits_per_weight >= bits:
            break
    return variant


def main() -> None:
    parser = protocol_arguments(__doc__)
    parser.add_argument("--bpw", type=float, default=5)
    given = parser.parse_args()
    if not 4 < given.bpw < 8:
        parser.error("--bpw must lie between 4 and 8.")
    bench = Bench(given.model, given.calibration, given.calibration_windows, given.work)
    variants = [_in_order(bench, scheme, given.bpw) for scheme in ("W4A16", "W4A16_ASYM")]
    variants.append({"target_bpw": given.bpw, "container": "compressed-tensors"})
    (recipe := bench.folder / "mixes.yaml").write_text(json.dumps({"variants": variants}))
    text = ["--eval-text", given.eval_text, "--eval-tokens", given.eval_windows * WIDTH]
    usage = bench.job("quantize", "--recipe", recipe, *bench.calibrating(), *text, store="mixes")
    path = bench.folder / json.loads(usage.stdout)["release"] / MANIFEST_NAME
    made = Manifest.from_bytes(path.read_bytes(), str(path)).variants
    print("| Mix | Bytes | KL | The measured mix's over it | Types |\n|---|---|---|---|---|")
    for variant in made:
        (own,), (measured,) = variant.qualities, made[-1].qualities
        types = Counter(tensor.type for tensor in variant.tensors if tensor.method)
        kl, ratio = f"{own.kl_mean:.4f} ± {own.kl_mean_error:.4f}", measured.kl_mean / own.kl_mean
        print(f"| {variant.name} | {variant.size:,} | {kl} | {ratio:.2f} | {dict(types)} |")


if __name__ == "__main__":
    main()
