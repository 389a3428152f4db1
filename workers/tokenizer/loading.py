"""Has transformers load a tokenizer from a folder that holds nothing but data."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cluster.errors import InputError
from cluster.memory import release_free_memory
from workers.data.text import decode_text, parse_json_object
from workers.model.network import Unsupported
from workers.tokenizer.kimi import RANKS, kimi_as_data

MAX_MADE_UP_TOKENS = 2**14  # Those that a class makes from a number, such as T5's `extra_ids`.
TOKENIZER_FILE = re.compile(
    r"(added_tokens|chat_template|special_tokens_map|tekken|tokenizer|tokenizer_config|vocab)\.json"
    r"|(merges|vocab)\.txt|(sentencepiece|sentencepiece\.bpe|spiece|spm|tiktoken|tokenizer)\.model"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_PATH_SETTING = re.compile(r"\w+_files?|vocab|merges|init_inputs|\w+_spm|\w+_kwargs")
_CLASS_SETTINGS = ("model_type", "model_name", "tokenizer_class")


def cleaned(name: str, data: bytes) -> bytes:
    """As plain UTF-8, and without the settings by which transformers would open other files."""
    if name.endswith(".model"):
        return data
    document = parse_json_object(data, name) if name.endswith(".json") else {}
    if name == "config.json":
        document = {key: document[key] for key in _CLASS_SETTINGS if key in document}
    elif name in ("tokenizer_config.json", "special_tokens_map.json"):
        document = {key: value for key, value in document.items() if not _PATH_SETTING.fullmatch(key)}
    else:
        return decode_text(data, name).encode()
    for key, count in document.items():
        if re.search("extra_ids|^num_", key) and isinstance(count, int) and count > MAX_MADE_UP_TOKENS:
            raise InputError(f"{name} gives {key} as {count:,}, over the limit of {MAX_MADE_UP_TOKENS:,}.")
    # transformers takes any class of its own, and an Auto class would ask whether to run the model's code.
    if str(document.get("tokenizer_class")).startswith("Auto"):
        raise InputError(f"tokenizer_class in {name} names no tokenizer. Correct or remove it.")
    return json.dumps(document).encode()


def load_tokenizer(files: Mapping[str, bytes]) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    # Given ranks, transformers would guess at the pattern that goes with them.
    files = {name: data for name, data in files.items() if name != RANKS} | kimi_as_data(files)
    with tempfile.TemporaryDirectory(prefix="quantfleet-tokenizer-") as folder:
        Path(folder, "additional_chat_templates").mkdir()
        for name in ("config.json", *filter(TOKENIZER_FILE.fullmatch, files)):
            Path(folder, name).write_bytes(cleaned(name, files.get(name, b"{}")))
        release_free_memory()  # Loading is a plan's peak.
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True, mistral_format=False
            )
        except Exception as error:  # tokenizers raises nothing narrower.
            cause = " ".join(str(error).replace(folder, "the model").split())[:300]
            names_code = b'"auto_map"' in files.get("tokenizer_config.json", b"")
            raise (Unsupported if names_code else InputError)(
                "The tokenizer's files are damaged or missing, or need the model's own code, which is never "
                f"run ({type(error).__name__}: {cause}). Give a tokenizer.json that transformers loads."
            ) from None
    if not hasattr(loaded, "backend_tokenizer"):
        raise Unsupported(
            f"{type(loaded).__name__} is not built on the `tokenizers` library, so it is not supported. "
            "Give a tokenizer.json, and remove tokenizer_class from tokenizer_config.json."
        )
    # Without its files, a family's class makes up a vocabulary of a few special tokens.
    if len(loaded) <= len(loaded.added_tokens_decoder) + 1:
        raise InputError("The tokenizer's vocabulary is missing. Copy tokenizer.json from the original.")
    loaded._vocab = loaded._merges = None  # Copies of what the backend was built from, and as large.
    return loaded
