"""Loads a GGUF in llama.cpp's server, and has it tokenize, render a chat and reply."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cluster.documents import Value
from cluster.errors import InputError, QuantfleetError
from workers.runtimes.pictures import COLOURS, QUESTION, in_words, names, rectangle
from workers.runtimes.runtime import Runtime, ask, child_environment
from workers.runtimes.server import Server, serving

_ADVICE = "Set QUANTFLEET_LLAMA_CPP to the folder that holds a working llama-server."
_FRUGAL = ("--parallel", "1", "--cache-ram", "0", "--fit", "off", "--no-warmup", "--no-webui", "--offline")
# With no other sampler, so without the penalties that a file may ask for.
# No prompt is cached, since the server aborts when it has to take tokens back from a recurrent state.
_GREEDY: dict[str, Any] = {"samplers": ["top_k"], "top_k": 1, "return_tokens": True, "cache_prompt": False}
_ASCII = r"root ::= [ -~\n]+"  # The server fails on a reply that is not UTF-8.
_PICTURE_CONTEXT = 4096
# Towers are slow on a CPU, and some would make hundreds of tokens of a small picture.
_FEW_IMAGE_TOKENS = ("--image-min-tokens", "64", "--image-max-tokens", "128")


class Reply(Value):
    tokens: tuple[int, ...]  # With the end token, if there was one.
    text: str  # Without the end token. Bytes that are not UTF-8 become U+FFFD.
    stopped: bool  # At an end token, before max_tokens.


class Tried(Value):
    probe_tokens: tuple[tuple[int, ...], ...]
    chat_prompt: str | None
    replies: tuple[Reply, ...]


class Sight(Value):
    """What a model answered about a rectangle of one colour."""

    shown: str
    stopped: bool
    answers_from_words: bool  # Told the colour, and shown no picture, it gives a short and right answer.
    first_token: tuple[tuple[int, float | None], ...]  # The likeliest ids, with their log-probabilities.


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


def llama_environment() -> dict[str, str]:
    """Every flag has a variable too, and a node's own must not change a result."""
    return {name: v for name, v in child_environment().items() if not name.startswith(("LLAMA_", "MTMD_"))}


@contextmanager
def _serving(
    runtime: Runtime, first_file: Path, context: int, threads: int, *more: str, **variables: str
) -> Iterator[Server]:
    """`first_file` is the whole model, or the first of its parts with the others beside it."""
    command = [
        *(str(runtime.program), "--model", str(Path(first_file).absolute()), "--jinja", *_FRUGAL),
        *("--ctx-size", str(context), "--threads", str(threads), "--threads-http", "2"),
        *("--gpu-layers", "0", "--device", "none", *more),
    ]
    environment = llama_environment() | variables
    with (
        tempfile.TemporaryDirectory(prefix="quantfleet-llama-") as scratch,
        serving(runtime.name, command, environment, "LLAMA_API_KEY", Path(scratch)) as server,
    ):
        yield server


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
    context = max(map(len, prompts), default=0) + max_tokens + 8
    with _serving(runtime, first_file, context, threads) as server:
        return Tried(
            probe_tokens=tuple(_tokenize(server, probe) for probe in probes),
            chat_prompt=_render(server, chat) if chat else None,
            replies=tuple(_reply(server, prompt, max_tokens) for prompt in prompts),
        )


def show_pictures(runtime: Runtime, first_file: Path, projector: Path, *, threads: int) -> dict[str, Sight]:
    """By colour, until one settles the matter. Empty if the projector loads and takes no pictures."""
    # A build with BLAS, such as conda-forge's, may be ten times slower without it. A tower must ask for it.
    has_blas = "BLAS:" in ask([str(runtime.program), "--list-devices"], "Install llama.cpp again.")
    flags = (
        "--mmproj",
        str(projector.absolute()),
        *_FEW_IMAGE_TOKENS,
        *["--no-mmproj-offload"] * (not has_blas),
    )
    variables = {"MTMD_BACKEND_DEVICE": "BLAS"} if has_blas else {}
    with _serving(runtime, first_file, _PICTURE_CONTEXT, threads, *flags, **variables) as server:
        sights = {}
        for colour in COLOURS if server.request("/props")["modalities"]["vision"] else ():
            shown, told = _ask(server, QUESTION, rectangle(colour)), _ask(server, in_words(colour))
            likeliest = shown["completion_probabilities"][0]["top_logprobs"]
            sights[colour] = sight = Sight(
                shown=shown["content"],
                stopped=shown["stop_type"] == "eos",
                # A model that thinks first repeats the colour, and has not yet answered.
                answers_from_words=told["stop_type"] == "eos" and names(told["content"], colour),
                first_token=tuple((each["id"], each["logprob"]) for each in likeliest),
            )
            if sight.answers_from_words or names(sight.shown, colour):
                break
        return sights


def _ask(server: Server, question: str, *pictures: str) -> Any:
    parts: list[Any] = [
        {"type": "image_url", "image_url": {"url": f"data:image/ppm;base64,{p}"}} for p in pictures
    ]
    message = {"role": "user", "content": [*parts, {"type": "text", "text": question}]}
    chat = {"messages": [message], "chat_template_kwargs": {"enable_thinking": False}}
    prompt = {"prompt_string": server.request("/apply-template", chat)["prompt"], "multimodal_data": pictures}
    body = {"prompt": prompt, "n_predict": 48 if pictures else 16, "n_probs": 8, "grammar": _ASCII}
    return server.request("/completion", _GREEDY | body)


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
