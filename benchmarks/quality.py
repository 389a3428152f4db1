"""Mean KL of our files beside llama-quantize's with an imatrix, both judged by llama-perplexity.

    python -m benchmarks.quality --model MODEL --variant Q4_K_M --calibration A --eval-text B --work DIR

The evaluation file is text, or JSON Lines of `messages`, which go through the model's chat template.
A measured mix, such as QF-Q4_K_M, is set beside the peer's mix of that name.
"""

import argparse
import hashlib
import json
import statistics
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.peer import Bench, made
from jobs.policy.ladder import MEASURED_MIXES
from workers.containers.gguf.header import read_gguf_header
from workers.sources.files import range_reader
from workers.tensors import TensorEntry


def _weights(path: Path) -> list[TensorEntry]:
    tensors = read_gguf_header(range_reader(str(path)), path.stat().st_size, path.name).tensors
    return [tensor for tensor in tensors if not tensor.name.endswith("scale")]


def peer_file(bench: Bench, variant: str) -> Path:
    def make(output: Path) -> None:
        if variant == "NVFP4":  # llama-quantize has no such mix, so its encoder is asked for by tensor.
            llama_cpp.quantize(bench.source(), output, "Q8_0", "--tensor-type", r"blk\..*=nvfp4")
        else:
            llama_cpp.quantize(bench.source(), output, variant, "--imatrix", bench.peer_imatrix())

    return made(bench.peer_path(variant), make)


def _render_chats(bench: Bench, chats: Path, output: Path) -> None:
    rows = map(json.loads, filter(str.strip, chats.read_text().splitlines()))
    turns = [[turn for turn in row["messages"] if turn.get("content")] for row in rows]
    output.write_text("".join(bench.tokenizer.render_prompts(turns)))


def judged_kl(file: Path, name: str, logits: Path) -> llama_cpp.Kl:
    def measure(output: Path) -> None:
        output.write_text(json.dumps(asdict(llama_cpp.kl_divergence(file, logits))))

    return llama_cpp.Kl(
        **json.loads(made(logits.with_name(f"{name}-on-{logits.stem}.json"), measure).read_text())
    )


def source_logits(bench: Bench, text: Path, windows: int) -> Path:
    if text.suffix == ".jsonl":
        text = made(bench.folder / f"{text.stem}.txt", partial(_render_chats, bench, text))
    logits = bench.folder / f"{text.stem}-{windows}.logits"
    return made(logits, lambda output: llama_cpp.perplexity(bench.source(), text, windows, logits=output))


def our_kl(file: Path, logits: Path) -> llama_cpp.Kl:
    with file.open("rb") as opened:
        return judged_kl(file, f"ours-{hashlib.file_digest(opened, 'sha256').hexdigest()[:16]}", logits)


def compare(bench: Bench, variants: list[str], method: str | None, text: Path, windows: int) -> None:
    logits = source_logits(bench, text, windows)
    peers = {variant: peer_file(bench, MEASURED_MIXES.get(variant, variant)) for variant in variants}
    peer_kl = {variant: judged_kl(file, file.stem, logits) for variant, file in peers.items()}
    files, usage = bench.quantize(variants, *bench.calibrating(), *(["--method", method] if method else []))
    print(f"Our job: {usage.seconds:.0f} s, largest process {usage.largest_other_gib:.2f} GiB")
    print("| Variant | Tensor bytes, ours / peer | Our KL | Peer's KL | Ratio |\n|---|---|---|---|---|")
    ratios = defaultdict(list)
    for variant, file in files.items():
        ours, theirs = our_kl(file, logits), peer_kl[variant]
        sizes = [sum(tensor.size for tensor in _weights(path)) for path in (file, peers[variant])]
        ratio = ours.mean / theirs.mean
        ratios["measured mixes" if variant in MEASURED_MIXES else "the same mixes"].append(ratio)
        cells = [f"{kl.mean:.4f} ± {kl.error:.4f}" for kl in (ours, theirs)]
        print(
            f"| {variant} | {sizes[0]:,} / {sizes[1]:,} | {' | '.join(cells)} | {ratio:.2f} |",
            flush=True,
        )
    for kind, own in ratios.items():
        print(f"Geometric mean of the ratios, with {kind}: {statistics.geometric_mean(own):.3f}")


def protocol_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", required=True)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--calibration-windows", type=int, default=32)
    parser.add_argument("--eval-text", type=Path, required=True)
    parser.add_argument("--eval-windows", type=int, default=16)
    parser.add_argument("--work", type=Path, required=True, help="Files in it are reused by later runs.")
    return parser


def main() -> None:
    parser = protocol_arguments(__doc__)
    parser.add_argument("--variant", action="append", required=True, type=str.upper)
    parser.add_argument("--method")
    given = parser.parse_args()
    bench = Bench(given.model, given.calibration, given.calibration_windows, given.work)
    compare(bench, given.variant, given.method, given.eval_text, given.eval_windows)


if __name__ == "__main__":
    main()
