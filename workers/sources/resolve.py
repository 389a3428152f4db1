"""Turns what the user typed for a model into a pinned Source."""

import os
import re
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from cluster.blobs import Blob
from cluster.errors import InputError, StoreError, Unavailable
from cluster.store.base import check_key
from workers.containers.safetensors.header import INDEX, read_safetensors_header
from workers.data.text import parse_json_object
from workers.sources.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from workers.sources.files import range_reader
from workers.sources.gguf_source import resolve_gguf_source
from workers.sources.places import Place, hub_place, open_place
from workers.sources.source import Adapter, Source, WeightFile
from workers.sources.tying import head_differs
from workers.tokenizer.loading import TOKENIZER_FILE

LICENCE = re.compile(r"(licen[cs]e|notice|copying)([-_.]\w+)?", re.IGNORECASE)
_VOCABULARY = re.compile(r"(tokenizer|vocab|tekken)\.\w+|.*\.model")
_OWN_CODE = re.compile(r"\w[\w.-]*\.(py|model|tiktoken)")
_SIDE_FILES = {
    INDEX,
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
}


def is_side_file(name: str) -> bool:
    return bool(name in _SIDE_FILES or LICENCE.fullmatch(name) or TOKENIZER_FILE.fullmatch(name))


def _pickled(model: str) -> InputError:
    script = (
        "import sys, transformers as t; "
        "[k.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2]) "
        "for k in (t.AutoModelForCausalLM, t.AutoTokenizer)]"
    )
    return InputError(
        f"{model} has no model.safetensors. Pickled weights are never loaded. "
        f"If you trust them, convert them:\n  {shlex.join(['python', '-c', script, model, 'converted'])}"
    )


def _weight_names(place: Place, side_files: dict[str, bytes]) -> list[str]:
    names, model = place.names, place.uri
    chosen = parse_json_object(side_files["config.json"], f"config.json of {place.id}").get(
        "transformers_weights"
    )
    if chosen not in (None, "model.safetensors", INDEX):
        raise InputError(
            f"config.json of {model} names other weights, {chosen!r}. "
            "Give them their usual name, and remove transformers_weights."
        )
    if "model.safetensors" in names and chosen != INDEX:  # As in transformers, it outranks an older index.
        return ["model.safetensors"]
    if INDEX in side_files:
        weight_map = parse_json_object(side_files[INDEX], INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise InputError(f"{INDEX} of {model} has no valid weight_map. Restore it from the original.")
        listed = sorted({check_key(name) for name in weight_map.values()})
        if absent := [name for name in listed if "/" not in name and name not in names]:
            raise InputError(
                f"{model} is incomplete: {INDEX} lists {absent[0]}, which is missing. Copy it again."
            )
        return listed
    if {"pytorch_model.bin", "pytorch_model.bin.index.json"} & set(names):  # transformers would load that.
        raise _pickled(model)
    if found := [name for name in names if name.endswith(".safetensors") and name != ADAPTER_WEIGHTS]:
        return found
    if any(name.endswith((".bin", ".pt", ".pth")) and name != "training_args.bin" for name in names):
        raise _pickled(model)
    raise InputError(f"{model} has no .safetensors weights. Copy it again.")


def _with_header(place: Place, name: str) -> WeightFile:
    file = place.describe(name)
    tensors = read_safetensors_header(range_reader(file.location), file.size, f"{name} of {place.uri}")
    return WeightFile(**file.model_dump(), tensors=tuple(tensors))


def _declared_license(place: Place) -> str | None:
    card = place.read("README.md") if "README.md" in place.names else b""
    front_matter = re.match(rb"(?:\xef\xbb\xbf)?\s*---(.*?)\n---", card, re.DOTALL)
    found = front_matter and re.search(rb"^license:[\s'\"\[-]*([\w.+-]{1,64})", front_matter[1], re.MULTILINE)
    return found[1].decode() if found else None


def _read_side_files(place: Place) -> dict[str, bytes]:
    wanted = list(filter(is_side_file, place.names))
    with ThreadPoolExecutor(8) as pool:
        side_files = dict(zip(wanted, pool.map(place.read, wanted), strict=True))
        configs = [side_files.get(name, b"") for name in ("config.json", "tokenizer_config.json")]
        if any(re.search(rb'"(configuration|fast_tokenizer)_files":\s*\[\s*"', each) for each in configs):
            raise InputError(
                f"{place.uri} has files for certain versions of transformers. Give the right ones their "
                "usual names, and remove configuration_files and fast_tokenizer_files from its configs."
            )
        if any(b'"auto_map"' in config for config in configs):
            # The model's own code, which runtimes need. Here it is only copied.
            own = [name for name in place.names if name not in wanted and _OWN_CODE.fullmatch(name)]
            side_files |= zip(own, pool.map(place.read, own), strict=True)
    return side_files


def _whole_model(place: Place) -> tuple[dict[str, bytes], list[WeightFile]]:
    model = place.uri
    if "config.json" not in place.names:
        gguf = next((name for name in place.names if name.endswith(".gguf") and "mmproj" not in name), None)
        if gguf:
            raise InputError(f"{model} has no config.json. Name a file in it, as in {model}/{gguf}.")
        raise InputError(f"{model} has no config.json. Give a model as transformers saves it.")
    side_files = _read_side_files(place)
    with ThreadPoolExecutor(8) as pool:
        return side_files, list(pool.map(partial(_with_header, place), _weight_names(place, side_files)))


def _base_of(place: Place, settings: dict[str, Any]) -> Place:
    """As in transformers, weights beside an adapter are its base in a folder, but not on the Hub."""
    named, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    is_hub_id = isinstance(named, str) and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", named))
    has_weights = any(name.endswith(".safetensors") and name != ADAPTER_WEIGHTS for name in place.names)
    if has_weights and "config.json" in place.names and not (place.kind == "hub" and is_hub_id):
        return place
    # Someone else's adapter must not choose files of this machine to be published.
    if not (is_hub_id or (isinstance(named, str) and named and place.kind == "folder")):
        raise InputError(f"It is {named!r}, which is no Hub id.")
    if place.kind == "folder" and (not is_hub_id or os.path.isdir(str(named))):
        base = open_place(str(named))
    else:
        base = hub_place(f"{named}@{revision}" if revision else str(named))
    if ADAPTER_CONFIG in base.names and base.uri != place.uri:
        raise InputError(f"{named} has an adapter itself.")
    return base


def _with_adapter(
    place: Place, keep: Callable[[bytes], Blob]
) -> tuple[dict[str, bytes], list[WeightFile], Adapter, Place]:
    if ADAPTER_WEIGHTS not in place.names:
        raise InputError(
            f"{place.uri} has {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS}. Pickled weights are never loaded. "
            f"Save the adapter again with peft or, if it is merged already, remove {ADAPTER_CONFIG}."
        )
    settings = read_adapter_config(config := place.read(ADAPTER_CONFIG), place.id)
    try:
        side_files, weights = _whole_model(base := _base_of(place, settings))
    except InputError as error:
        raise InputError(
            f"Cannot read the base model of the adapter {place.uri}. {error} "
            f"Correct base_model_name_or_path in {ADAPTER_CONFIG}, or copy the base model beside it."
        ) from None
    if base is not place:
        own = _read_side_files(place)
        if any(map(_VOCABULARY.fullmatch, own)):
            side_files = {
                name: data for name, data in side_files.items() if not TOKENIZER_FILE.fullmatch(name)
            }
        if b'"chat_template"' in own.get("tokenizer_config.json", b""):  # The base's files would outrank it.
            side_files = {name: data for name, data in side_files.items() if "chat_template" not in name}
        side_files |= {name: data for name, data in own.items() if TOKENIZER_FILE.fullmatch(name)}
        licences = (name for name in own if LICENCE.fullmatch(name) and own[name] != side_files.get(name))
        side_files |= {
            "LICENSE-adapter" if name in side_files else name: own[name] for name in list(licences)
        }
    named = None if base is place else "@".join(filter(None, [base.id, base.revision]))
    return (
        side_files,
        [*weights, _with_header(place, ADAPTER_WEIGHTS)],
        Adapter(config=keep(config), base=named),
        base,
    )


def _resolve(model: str, keep: Callable[[bytes], Blob]) -> Source:
    place = base = open_place(model)
    if ADAPTER_CONFIG in place.names:
        side_files, weights, adapter, base = _with_adapter(place, keep)
    else:
        (side_files, weights), adapter = _whole_model(place), None
    used = {*side_files, *(file.name for file in weights), ADAPTER_CONFIG}
    unused = [name for name in place.names if name not in used and not name.startswith(".")]
    return Source(
        kind=place.kind,
        id=place.id,
        revision=place.revision,
        weights=tuple(weights),
        side_files={name: keep(data) for name, data in side_files.items()},
        unused_files=tuple(sorted({re.sub("/.*", "/", name) for name in unused})),
        license=_declared_license(place) or (None if base is place else _declared_license(base)),
        adapter=adapter,
        has_own_head=head_differs(weights, side_files["config.json"]),
    )


def resolve_source(model: str, keep: Callable[[bytes], Blob]) -> Source:
    """Read headers and small files only. `keep` is given the bytes of each small file."""
    try:
        is_gguf = model.lower().endswith(".gguf") and not os.path.isdir(model)
        return resolve_gguf_source(model, keep) if is_gguf else _resolve(model, keep)
    except (StoreError, Unavailable) as error:
        raise InputError(f"Cannot read the model. {error}") from None
