"""Loads a GGUF in llama.cpp's server, and has it tokenize, render a chat and reply."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cluster.documents import Value
from cluster.errors import InputError, QuantfleetError
from workers.runtimes.runtime import Runtime, ask, child_environment
from workers.runtimes.server import Server, serving

_ADVICE = "Set QUANTFLEET_LLAMA_CPP to the folder that holds a working llama-server."
_FRUGAL = ("--parallel", "1", "--cache-ram", "0", "--fit", "off", "--no-warmup", "--no-webui", "--offline")
# With no other sampler, so without the penalties that a file may ask for.
# No prompt is cached, since the server aborts when it has to take tokens back from a recurrent state.
_GREEDY: dict[str, Any] = {"samplers": ["top_k"], "top_k": 1, "return_tokens": True, "cache_prompt": False}


class Reply(Value):
    tokens: tuple[int, ...]  # With the end token, if there was one.
    text: str  # Without the end token. Bytes that are not UTF-8 become U+FFFD.
    stopped: bool  # At an end token, before max_tokens.


class Tried(Value):
    probe_tokens: tuple[tuple[int, ...], ...]
    chat_prompt: str | None
    replies: tuple[Reply, ...]


def find_llama_cpp() -> Runtime | None:
    folder = os.environ.get("QUANTFLEET_LLAMA_CPP")
    if folder == "none":
        return None
    found = shutil.which("llama-server", path=os.path.expanduser(folder) if folder else None)
    if not found:
        if folder:
            raise InputError(f"{folder} has no llama-server. {_ADVICE}")
        return None
    program = Path(found).absolute()
    version = re.search(r"^version: (.+)$", ask([program, "--version"], _ADVICE), re.MULTILINE)
    if not version:
        raise InputError(f"{program} does not print its version as llama-server does. {_ADVICE}")
    return Runtime("llama.cpp", version[1].strip(), program)


def try_gguf(
    runtime: Runtime,
    first_file: Path,
    probes: Sequence[str],
    prompts: Sequence[Sequence[int]],
    chat: Sequence[Mapping[str, Any]] | None,
    *,
    max_tokens: int,
    threads: int,
) -> Tried:
    """`first_file` is the whole model, or the first of its parts with the others beside it."""
    context = max(map(len, prompts), default=0) + max_tokens + 8
    command = [
        *(str(runtime.program), "--model", str(Path(first_file).absolute()), "--jinja", *_FRUGAL),
        *("--ctx-size", str(context), "--threads", str(threads), "--threads-http", "2"),
        *("--gpu-layers", "0", "--device", "none"),
    ]
    # Every flag of the server's has a variable too, and a node's own must not change the verdict.
    environment = {name: v for name, v in child_environment().items() if not name.startswith("LLAMA_")}
    with (
        tempfile.TemporaryDirectory(prefix="quantfleet-llama-") as scratch,
        serving(runtime.name, command, environment, "LLAMA_API_KEY", Path(scratch)) as server,
    ):
        return Tried(
            probe_tokens=tuple(_tokenize(server, probe) for probe in probes),
            chat_prompt=_render(server, chat) if chat else None,
            replies=tuple(_reply(server, prompt, max_tokens) for prompt in prompts),
        )


def _tokenize(server: Server, text: str) -> tuple[int, ...]:
    body = {"content": text, "add_special": True, "parse_special": True}
    return tuple(server.request("/tokenize", body)["tokens"])


def _render(server: Server, chat: Sequence[Mapping[str, Any]]) -> str:
    return server.request("/apply-template", {"messages": [dict(message) for message in chat]})["prompt"]


def _reply(server: Server, prompt: Sequence[int], max_tokens: int) -> Reply:
    prompt = [int(token) for token in prompt]
    generated = _generate(server, prompt, max_tokens)
    tokens, stopped = generated or _generate_singly(server, prompt, max_tokens)
    text = server.request("/detokenize", {"tokens": tokens[:-1] if stopped else tokens})["content"]
    return Reply(tokens=tuple(tokens), text=text, stopped=stopped)


def _generate(server: Server, prompt: list[int], count: int) -> tuple[list[int], bool] | None:
    """None if the reply is not UTF-8. The server treats that as an error, and keeps the tokens to itself."""
    body = _GREEDY | {"prompt": prompt, "n_predict": count}
    try:
        reply = server.request("/completion", body)
    except QuantfleetError as error:
        if "Failed to parse input" in str(error).partition("\n")[0]:
            return None
        raise
    return reply["tokens"], reply["stop_type"] == "eos"


def _generate_singly(server: Server, prompt: list[int], count: int) -> tuple[list[int], bool]:
    """Where a token is not UTF-8, force a letter in its place, and read which token was the likeliest."""
    letter = server.request("/tokenize", {"content": "a"})["tokens"][-1]
    peek = _GREEDY | {"n_predict": 1, "n_probs": 1, "logit_bias": [[letter, 1e9]]}
    tokens: list[int] = []
    stopped = False
    while len(tokens) < count and not stopped:
        if step := _generate(server, prompt + tokens, 1):
            (token,), stopped = step
        else:
            reply = server.request("/completion", peek | {"prompt": prompt + tokens})
            token = reply["completion_probabilities"][0]["top_logprobs"][0]["id"]
        tokens.append(token)
    return tokens, stopped
