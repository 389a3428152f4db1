"""Our safetensors variants beside llm-compressor's, on the same tokens and cores.

    python -m benchmarks.vllm_variants --model MODEL --calibration A --eval-text B --work DIR \\
        --peer PYTHON --variant W4A16 --variant W8A8 [--method standard] [--peer-method awq]

PYTHON is that of an environment with llmcompressor. The judge of both sides is transformers, with
compressed-tensors decoding. Times are of whole processes: ours includes starting Ray and publishing,
and is of one job for all the variants. The peer's files, times and scores are kept in DIR, for later runs.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open

from benchmarks.checkpoints import download_checkpoint
from benchmarks.peer import WIDTH, Bench, made, took
from benchmarks.quality import protocol_arguments
from jobs.policy.schemes import SCHEMES

PEER = Path(__file__).with_name("llm_compressor_peer.py")
_USUAL_RECIPES = {"W4A16": "gptq", "W4A16_ASYM": "awq", "W8A16": "gptq", "W8A8": "smoothquant+gptq"}


def _windows(bench: Bench, text: Path, count: int) -> np.ndarray:
    ids = bench.tokenizer.encoder.encode(
        text.read_text().strip("\n")[: 16 * count * WIDTH], parse_special=False
    )
    return np.array(ids[: count * WIDTH]).reshape(count, WIDTH)


@torch.no_grad()
def _predictions(folder: Path, windows: np.ndarray) -> Iterator[torch.Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.autocast("cpu"):  # A first pass decompresses it, and FP4 comes out as bfloat16.
        model(torch.tensor(windows[:1, :2]))
    torch.nn.Module.float(model)  # Its own method refuses a quantized model.
    for window in torch.tensor(windows):
        yield model(window[None], logits_to_keep=WIDTH // 2).logits[0, :-1].log_softmax(-1)


def _shapes(folder: Path) -> dict[str, list[int]]:
    """Equal shapes are equal bytes, once the peer's float32 is narrowed to the model's own type."""
    files = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    return {name: file.get_slice(name).get_shape() for file in files for name in file.keys()}  # noqa: SIM118


def main() -> None:
    parser = protocol_arguments(__doc__)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--variant", action="append", required=True, type=str.upper)
    parser.add_argument("--method", action="append", help="Default: standard")
    parser.add_argument("--peer-method", action="append", help="Default: its usual recipe for each variant")
    parser.add_argument("--group-size", type=int, default=64)
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    bench = Bench(given.model, given.calibration, given.calibration_windows, given.work)
    source, grouping = download_checkpoint(given.model), ["--group-size", str(given.group_size)]
    np.save(calibration := bench.folder / "windows.npy", _windows(bench, bench.calibration, bench.windows))
    windows = _windows(bench, given.eval_text, given.eval_windows)
    reference = cache(lambda: list(_predictions(source, windows)))

    def judge(folder: Path) -> np.ndarray:
        pairs = zip(reference(), _predictions(folder, windows), strict=True)
        return torch.cat([(ours.exp() * (ours - theirs)).sum(-1) for ours, theirs in pairs]).numpy()

    def run_peer(variant: str, method: str) -> tuple[Path, np.ndarray]:
        command = [given.peer, PEER, source, calibration, method, variant]
        command += grouping if SCHEMES[variant].has_groups else []
        name = f"peer-{variant}-{given.group_size}-{method}-{bench.calibration.stem}"
        run = partial(subprocess.run, check=True, stdout=sys.stderr)
        folder = made(bench.folder / name, lambda output: run([*command, output]))
        scores = folder / f"kl-{given.eval_text.stem}-{given.eval_windows}.npy"
        return folder, np.load(made(scores, lambda path: np.save(path, judge(folder))))

    ours = {}
    for method in given.method or ["standard"]:
        shutil.rmtree(bench.folder / method, ignore_errors=True)
        ours[method] = bench.quantize(
            given.variant, *bench.calibrating(), *grouping, "--method", method, store=method
        )
    print("| Variant | Made by | KL | Over the first peer's | Seconds |\n|---|---|---|---|---|")
    for variant in given.variant:
        rows = []
        for method in given.peer_method or [_USUAL_RECIPES.get(variant, "rtn")]:
            peer, kl = run_peer(variant, method)
            rows.append((f"llm-compressor, {method}", kl, took(peer).seconds))
        for method, (files, usage) in ours.items():
            if _shapes(folder := files[variant].parent) != _shapes(peer):
                raise SystemExit(f"{folder} and {peer} hold other tensors, so their sizes differ.")
            rows.append((f"quantfleet, {method}", judge(folder), usage.seconds))
        for maker, kl, seconds in rows:
            mean, ratio = f"{kl.mean():.5f} ± {kl.std() / len(kl) ** 0.5:.5f}", kl.mean() / rows[0][1].mean()
            print(f"| {variant} | {maker} | {mean} | {ratio:.2f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
