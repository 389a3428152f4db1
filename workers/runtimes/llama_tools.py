"""Has llama.cpp's programs do what takes a forward pass, for a GGUF that we cannot run. They use the CPU."""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cluster.errors import QuantfleetError
from workers.runtimes.llama_cpp import llama_environment
from workers.runtimes.runtime import Runtime, running
from workers.runtimes.server import Server, serving

PROGRAMS = ("llama-tokenize", "llama-imatrix", "llama-perplexity")  # Beside llama-server.
_LONGEST_BATCH = 512  # A batch's logits are held whole.
_LEAST_SUMMARIZED = 100  # llama-perplexity gives no percentiles of fewer positions.
_TRIES = 24  # On a busy machine, a third of the runs of a tiny model lose their last lines.
# Running totals: perplexity, the log of its ratio to the source's, KL, a probability's change, agreement.
_ROW = r"^ *{} +(\S+) ± +(\S+) +(\S+) ± +\S+ +(\S+) ± +(\S+) +\S+ ± +\S+ % +(\S+) ± +\S+ %$"
_PERCENTILES = r"(?s:.*)^99\.0% +KLD: +(\S+)$(?s:.*)^Median +KLD: +(\S+)\n"
# The grammar allows any text, since the server fails on a reply that is not UTF-8.
_SAMPLING = {
    "samplers": ["top_k"],
    "top_k": 64,
    "return_tokens": True,
    "grammar": r"root ::= [\x01-\U0010FFFF]*",
}


class Printed(NamedTuple):
    """By llama-perplexity."""

    perplexity: float
    perplexity_error: float
    log_ratio: float
    kl: float
    kl_error: float
    same_top_percent: float
    kl_p99: float | None = None
    kl_median: float | None = None


def _run(runtime: Runtime, program: str, scratch: Path, *arguments: object) -> str:
    command = [str(runtime.program.with_name(program)), *map(str, arguments)]
    with running(command, llama_environment(), scratch) as child:
        if child.process.wait():
            raise QuantfleetError(f"{program} {child.ending()}:\n{child.log_tail()}")
        return child.log()


def _loading(model: Path, threads: int) -> list[str]:
    return [
        *("--model", str(model), "--threads", str(threads), "--gpu-layers", "0", "--device", "none"),
        # The programs abort on a vocabulary that ends every text.
        *("--override-kv", "tokenizer.ggml.add_eos_token=bool:false", "--fit", "off", "--offline"),
    ]


def _windows(width: int, count: int) -> list[object]:
    batch = min(width, _LONGEST_BATCH)
    return ["--ctx-size", width, "--batch-size", batch, "--chunks", count, "--no-escape"]


def _perplexity(runtime: Runtime, model: Path, width: int, count: int, threads: int, *more: object) -> str:
    flags = *_loading(model, threads), *_windows(width, count), "--no-warmup"
    return _run(runtime, "llama-perplexity", model.parent, *flags, *more)


def _text_file(folder: Path, text: bytes) -> Path:
    (path := folder / "text.txt").write_bytes(text)
    return path


def tokenize(runtime: Runtime, vocabulary: bytes, text: str, *, parse_special: bool) -> list[int]:
    """`vocabulary` is a GGUF without its tensors."""
    with tempfile.TemporaryDirectory(prefix="quantfleet-llama-") as name:
        (model := Path(name, "vocabulary.gguf")).write_bytes(vocabulary)
        files = "--model", model, "--file", _text_file(model.parent, text.encode())
        flags = ["--ids", "--no-escape", *["--no-parse-special"] * (not parse_special)]
        command = [str(runtime.program.with_name("llama-tokenize")), *map(str, files), *flags]
        # Its two streams are kept apart, since a line of its log could land among the tokens.
        done = subprocess.run(
            command, env=llama_environment(), capture_output=True, text=True, errors="replace"
        )
    if done.returncode:
        cause = re.search(r"error loading model: (.+)", done.stderr)
        raise QuantfleetError(cause[1][:300] if cause else f"llama-tokenize exited with {done.returncode}")
    return json.loads(done.stdout)


def collect_imatrix(
    runtime: Runtime, model: Path, text: bytes, width: int, windows: range, parse_special: bool, threads: int
) -> bytes:
    """The text must go on for more than a window after the last."""
    folder, flags = model.parent, ["--no-ppl", "--process-output", *["--parse-special"] * parse_special]
    files = "--file", _text_file(folder, text), "--output", (output := folder / "imatrix.gguf")
    which = "--from-chunk", windows.start, *_windows(width, len(windows))
    _run(runtime, "llama-imatrix", folder, *_loading(model, threads), *files, *which, *flags)
    return output.read_bytes()


def logits_bytes(vocabulary_size: int, width: int) -> int:
    """What `save_logits` writes for each window."""
    return 4 * width + 2 * (vocabulary_size + vocabulary_size % 2 + 4) * (width - 1 - width // 2)


def save_logits(runtime: Runtime, model: Path, text: bytes, width: int, count: int, threads: int) -> Path:
    """Special tokens in the text are read as plain text: the program has no flag for them."""
    folder = model.parent
    files = "--file", _text_file(folder, text), "--kl-divergence-base", (output := folder / "logits")
    log = _perplexity(runtime, model, width, count, threads, *files)
    with output.open("rb") as file:  # It exits with 0 though a pass has failed, or the disk is full.
        vocabulary_size = int.from_bytes(file.read(20)[12:16], "little")
    if output.stat().st_size != 20 + count * logits_bytes(vocabulary_size, width):
        raise QuantfleetError(f"llama-perplexity did not save all its logits:\n{log[-500:]}")
    return output


def compare_logits(
    runtime: Runtime, model: Path, logits: Path, width: int, count: int, threads: int
) -> Printed:
    pattern = _ROW.format(count) + _PERCENTILES * (count * (width - 1 - width // 2) >= _LEAST_SUMMARIZED)
    for _ in range(_TRIES):  # It can exit before its logging thread has printed all.
        log = _perplexity(
            runtime, model, width, count, threads, "--kl-divergence", "--kl-divergence-base", logits
        )
        if found := re.search(pattern, log, re.MULTILINE):
            return Printed(*map(float, found.groups()))
    raise QuantfleetError(f"llama-perplexity did not print its figures:\n{log[-500:]}")


@contextmanager
def writing(runtime: Runtime, model: Path, width: int, threads: int) -> Iterator[Server]:
    # One slot and plain attention, so that the text depends on neither timing nor the number of threads.
    flags = "--parallel", "1", "--flash-attn", "off", "--cache-ram", "0", "--no-warmup", "--no-webui"
    # Prompts come as tokens, so a template that llama.cpp cannot read need not stop it.
    plain = "--ctx-size", str(width + 8), "--threads-http", "2", "--chat-template", "chatml"
    command = [str(runtime.program), *_loading(model, threads), *flags, *plain]
    with serving(runtime.name, command, llama_environment(), "LLAMA_API_KEY", model.parent) as server:
        yield server


def continue_text(server: Server, opening: str, width: int, seed: int, *, spells_ends: bool) -> str:
    """The opening and what the model goes on to write, `width` tokens in all. An end begins a new text."""

    def tokenized(text: str, *, add_special: bool = False) -> list[int]:
        return server.request("/tokenize", {"content": text, "add_special": add_special})["tokens"]

    bos, tokens = tokenized("", add_special=True), tokenized(opening)[: width // 2]
    lead, spelled = [] if tokens[: len(bos)] == bos else bos, list(tokens)
    while (left := width - len(tokens)) > 0:
        asked = {"prompt": lead + tokens, "n_predict": left, "seed": seed + len(tokens)}
        reply = server.request("/completion", _SAMPLING | asked)
        tokens, is_end = tokens + reply["tokens"], reply["stop_type"] == "eos"
        spelled += (
            [*reply["tokens"][:-1], *tokenized("\n")[-1:]] if is_end and not spells_ends else reply["tokens"]
        )
        if not is_end:
            break
    return server.request("/detokenize", {"tokens": spelled})["content"]
