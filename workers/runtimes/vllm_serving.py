"""Serves a checkpoint with `vllm serve`, and puts the canaries to it."""

import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from cluster.documents import Value
from cluster.errors import InputError
from workers.runtimes.canaries import Answer, Canary
from workers.runtimes.runtime import Runtime
from workers.runtimes.server import Refused, Server, serving
from workers.runtimes.vllm_environment import prepare_environment

# These decide who can reach the server, or which weights it serves. A --config file could set any.
_RESERVED_FLAGS = ("--host", "--port", "--api-key", "--uds", "--config", "--model", "--grpc", "--headless")
_WEIGHTS_MEMORY = re.compile(r"Model loading took ([\d.]+) ?GiB")


class Served(Value):
    answers: tuple[Answer, ...]  # One for each canary.
    start_seconds: float
    tokens_per_second: float | None  # One request at a time, prompts included. None with no output.
    weights_bytes: int | None  # None where the log does not say.


def check_flags(flags: Sequence[str]) -> None:
    for flag in flags:
        if re.match(r"--[\w-]+\s", flag):
            raise InputError(f"Give {flag.split()[0]} and its value as two items of serve_flags.")
        if re.search(r"(^|=)[/~]|^--hf[-_]t", flag):
            raise InputError(
                f"The vLLM flag {flag.partition('=')[0][:40]} would put a token or a local path in the "
                "release's card. Remove it."
            )
        # vLLM takes _ for -, any abbreviation that is unique, and a.b for a key inside a value.
        name = re.split("[=.]", flag)[0].replace("_", "-")
        if name.startswith("--") and any(reserved.startswith(name) for reserved in _RESERVED_FLAGS):
            raise InputError(
                f"The vLLM flag {name} is not allowed: the check sets the model, address and key. Remove it."
            )


def serve(
    runtime: Runtime,
    folder: Path,
    canaries: Sequence[Canary],
    *,
    plugins: Sequence[str] = (),
    wheels: Sequence[Path] = (),
    flags: Sequence[str] = (),
    gpus: Sequence[int] = (),
) -> Served:
    check_flags(flags)
    # A model's full context may not fit beside its weights. The last of a repeated flag wins.
    defaults = ["--max-model-len", "auto", "--tensor-parallel-size", str(len(gpus) or 1)]
    if gpus:  # vLLM refuses to start unless this share is free, and idle workers keep their CUDA contexts.
        defaults += ["--gpu-memory-utilization", "0.8"]
    vllm = [str(runtime.program), "-m", "vllm.entrypoints.cli.main"]
    command = [*vllm, "serve", str(Path(folder).absolute()), *defaults, *flags]
    with tempfile.TemporaryDirectory(prefix="quantfleet-vllm-") as name:
        scratch = Path(name)
        environment = prepare_environment(runtime, scratch / "packages", plugins, wheels, gpus)
        with serving("vLLM", command, environment, "VLLM_API_KEY", scratch) as server:
            model = server.request("/v1/models")["data"][0]["id"]
            for canary in canaries[:1]:  # The first request pays for set-up, so it is not timed.
                _ask(server, model, canary.model_copy(update={"max_tokens": 2}))
            started = time.monotonic()
            answers = tuple(_ask(server, model, canary) for canary in canaries)
            seconds = time.monotonic() - started
            memory = _WEIGHTS_MEMORY.search(server.child.log())
    tokens = sum(answer.tokens for answer in answers)
    gibibytes = float(memory[1]) * (len(gpus) or 1) if memory else 0  # The log gives one GPU's share.
    return Served(
        answers=answers,
        start_seconds=server.start_seconds,
        tokens_per_second=tokens / seconds if tokens else None,
        weights_bytes=round(gibibytes * 2**30) or None,
    )


def _ask(server: Server, model: str, canary: Canary) -> Answer:
    try:
        reply = server.request("/v1/chat/completions", canary.request() | {"model": model})
    except Refused as error:
        return Answer(refusal=str(error))
    (choice,) = reply["choices"]
    return Answer(
        text=choice["message"]["content"] or "",
        stopped=choice["finish_reason"] == "stop",
        tokens=reply["usage"]["completion_tokens"],
    )
