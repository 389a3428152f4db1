"""Our safetensors variants beside llm-compressor's, on the same tokens and cores.

    python -m benchmarks.vllm_variants --model MODEL --calibration A --eval-text B --work DIR \\
        --peer PYTHON --variant W4A16 --method standard --peer-method awq

PYTHON is that of an environment with llmcompressor. The judge of both sides is transformers, with
compressed-tensors decoding. Times are of whole processes: ours includes starting Ray and publishing.
The peer's files and times are kept in DIR, for later runs.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.checkpoints import download_checkpoint
from benchmarks.peer import WIDTH, Bench, made
from benchmarks.quality import protocol_arguments

PEER = Path(__file__).with_name("llm_compressor_peer.py")


def _windows(bench: Bench, text: Path, count: int) -> np.ndarray:
    ids = bench.tokenizer.encoder.encode(
        text.read_text().strip("\n")[: 16 * count * WIDTH], parse_special=False
    )
    return np.array(ids[: count * WIDTH]).reshape(count, WIDTH)


@torch.no_grad()
def _predictions(folder: Path, windows: np.ndarray) -> Iterator[torch.Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    with torch.autocast("cpu"):  # A first pass decompresses it, and NVFP4 comes out as bfloat16.
        model(torch.tensor(windows[:1, :2]))
    torch.nn.Module.float(model)  # Its own method refuses a quantized model.
    for window in torch.tensor(windows):
        yield model(window[None], logits_to_keep=WIDTH // 2).logits[0, :-1].log_softmax(-1)


def main() -> None:
    parser = protocol_arguments(__doc__)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--variant", default="W4A16", type=str.upper)
    parser.add_argument("--method", action="append", default=[])
    parser.add_argument("--peer-method", action="append", default=[], help="awq, gptq, auto-round or rtn")
    parser.add_argument("--group-size", type=int, default=64)
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    bench = Bench(given.model, given.calibration, given.calibration_windows, given.work)
    source = download_checkpoint(given.model)
    np.save(calibration := bench.folder / "windows.npy", _windows(bench, bench.calibration, bench.windows))
    windows = _windows(bench, given.eval_text, given.eval_windows)
    reference = list(_predictions(source, windows))

    def report(maker: str, folder: Path, seconds: float) -> None:
        pairs = zip(reference, _predictions(folder, windows), strict=True)
        kl = torch.cat([(ours.exp() * (ours - theirs)).sum(-1) for ours, theirs in pairs])
        print(f"| {maker} | {kl.mean():.4f} ± {kl.std() / len(kl) ** 0.5:.4f} | {seconds:.0f} |", flush=True)

    variant = given.variant
    grouping = ["--group-size", str(given.group_size)] if variant.startswith("W4A16") else []

    def run_peer(method: str, output: Path) -> None:
        command = [given.peer, PEER, source, calibration, method, variant, output, *grouping]
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=sys.stderr)
        (output / "seconds.txt").write_text(str(time.perf_counter() - started))

    print("| Made by | KL | Seconds |\n|---|---|---|")
    for method in given.method:
        shutil.rmtree(bench.folder / "empty", ignore_errors=True)
        files, usage = bench.quantize(
            [variant], *bench.calibrating(), *grouping, "--method", method, store="empty"
        )
        report(f"quantfleet, {method}", files[variant].parent, usage.seconds)
    for method in given.peer_method:
        name = f"peer-{variant}-{given.group_size}-{method}-{bench.calibration.stem}"
        output = made(bench.folder / name, partial(run_peer, method))
        report(f"llm-compressor, {method}", output, float((output / "seconds.txt").read_text()))


if __name__ == "__main__":
    main()
