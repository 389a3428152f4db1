"""Runs stock llama.cpp's programs and reads what they print. Tests and benchmarks both judge by them."""

import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tools import find_tool

_ATTEMPTS = 24


def run(program: str, *arguments: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
    path = find_tool(program)
    if path is None:
        raise SystemExit(
            f"{program} is not installed. bin/test installs it; QUANTFLEET_TOOLS can name another."
        )
    # Only so does a newer llama-tokenize list the vocabulary's end tokens, as build 9222 does.
    environment = os.environ | ({"LLAMA_ARG_LOG_VERBOSITY": "4"} if program == "llama-tokenize" else {})
    command = [str(path), *map(str, arguments)]
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, errors="replace", env=environment
    )
    if done.returncode:
        raise RuntimeError(f"{program} exited with {done.returncode}:\n{done.stderr[-3000:]}")
    return done


def _perplexity_figures(pattern: str, *arguments: object) -> list[float]:
    """On a busy machine the program can exit before its logging thread has printed the last lines."""
    for _ in range(_ATTEMPTS):
        done = run("llama-perplexity", "--no-warmup", *arguments)
        if found := re.search(pattern, done.stdout + done.stderr):
            return [float(number) for number in found.groups()]
    raise RuntimeError(f"llama-perplexity did not print {pattern!r}:\n{done.stderr[-3000:]}")


def tokenize(model: Path | str, text: str) -> list[int]:
    done = run("llama-tokenize", "-m", model, "--stdin", "--ids", "--no-escape", "--log-disable", stdin=text)
    return json.loads(done.stdout)


def perplexity(
    model: Path | str, text: Path, windows: int, width: int = 512, logits: Path | None = None
) -> float:
    """`logits` is where to save the model's predictions, for `kl_divergence`."""
    saving = ["--kl-divergence-base", logits] if logits else []
    sizes = ["-c", width, "-b", width, "--chunks", windows]
    arguments = ["-m", model, "-f", text, "--no-escape", *sizes, *saving]
    return _perplexity_figures(r"Final estimate: PPL = ([\d.]+)", *arguments)[0]


@dataclass(frozen=True)
class Kl:
    mean: float
    error: float


def kl_divergence(model: Path | str, logits: Path, width: int = 512) -> Kl:
    against = ["--kl-divergence-base", logits, "--kl-divergence"]
    arguments = ["-m", model, "-c", width, "-b", width, *against]
    return Kl(*_perplexity_figures(r"Mean\s+KLD:\s+(-?[\d.]+) ±\s+([\d.]+)", *arguments))


def imatrix(
    model: Path | str, text: Path, output: Path, windows: int, *more: object, width: int = 512
) -> Path:
    sizes = ["-c", width, "-b", width, "--chunks", windows]
    run(
        "llama-imatrix",
        "-m",
        model,
        "-f",
        text,
        "-o",
        output,
        "--no-escape",
        "--no-ppl",
        *sizes,
        *more,
    )
    return output


def quantize(model: Path | str, output: Path, mix: str, *options: object) -> Path:
    run("llama-quantize", *options, model, output, mix)
    return output


def quantized_types(model: Path | str, mix: str, *options: object) -> dict[str, str]:
    """The type that a dry run gives each tensor that it would quantize."""
    log = run("llama-quantize", "--dry-run", *options, model, mix).stderr
    return {name: kind.upper() for name, kind in re.findall(r"\] (\S+) +- .* MiB \((\w+)\)", log)}
