"""Our token ids and rendered chats against transformers', for real tokenizers and altered copies of them."""

import json
import random
from datetime import datetime
from types import SimpleNamespace

import pytest
import transformers

from tests.support.models import edit_json
from tests.support.vocabularies import EVALUATION_TEXT, PROBES, TEMPLATE
from workers.data.rows import read_row
from workers.sources.places import hub_place
from workers.sources.resolve import is_side_file
from workers.tokenizer import read_tokenizer
from workers.tokenizer.chat import Chat

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "openai-community/gpt2",
]
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}


def configure(folder, **settings):
    edit_json(folder / "tokenizer_config.json", **settings)


def add_tokens_in_the_config(folder):
    """And not in tokenizer.json, as some trainers do."""
    described = json.loads((folder / "tokenizer.json").read_text())
    size = 1 + max([*described["model"]["vocab"].values(), *(t["id"] for t in described["added_tokens"])])
    added = json.loads((folder / "tokenizer_config.json").read_text()).get("added_tokens_decoder", {})
    added[size] = {"content": "<|turn|>", "special": True, "lstrip": True}
    added[size + 1] = {"content": "the", "special": False, "single_word": True}
    configure(folder, added_tokens_decoder=added, eos_token="<|turn|>")


def name_special_tokens(folder):
    (folder / "special_tokens_map.json").write_text('{"pad_token": "<|pad|>"}')
    configure(folder, extra_special_tokens=["<|one|>", "<|two|>"])


def add_a_template_for_tools(folder):
    for file in folder.glob("chat_template.*"):
        file.unlink()
    templates = {"default": "{{ bos_token }}" + TEMPLATE, "tool_use": "{{ tools | tojson }}" + TEMPLATE}
    configure(folder, chat_template=[{"name": name, "template": text} for name, text in templates.items()])


def keep_only_vocabulary_and_merges(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    merges = (pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"])
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    (folder / "tokenizer.json").unlink()
    configure(folder, tokenizer_class="GPT2Tokenizer")


CHANGES = [
    add_tokens_in_the_config,
    name_special_tokens,
    add_a_template_for_tools,
    lambda folder: configure(folder, add_bos_token=True),
    lambda folder: configure(folder, add_prefix_space=True),
    lambda folder: configure(folder, tokenizer_class="Qwen2Tokenizer"),
    lambda folder: (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}'),
    keep_only_vocabulary_and_merges,
]


def some_text(rng, markers):
    start = rng.randrange(len(EVALUATION_TEXT))
    return "".join(
        [
            "Now ",
            *rng.sample([EVALUATION_TEXT[start : start + 80], *PROBES[1:], *rng.choices(markers, k=3)], 4),
        ]
    )


def some_chat(rng, markers):
    roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randint(1, 2)
    messages = [{"role": role, "content": some_text(rng, markers)} for role in roles]
    return {"messages": messages, "tools": rng.choice([None, [TOOL]])}


@pytest.mark.parametrize("is_altered", [False, True], ids=["as published", "altered"])
@pytest.mark.parametrize("name", MODELS)
def test_ids_chats_and_stops_are_transformers(name, is_altered, tmp_path, monkeypatch):
    published, rng = hub_place(name), random.Random(name)
    for file in filter(is_side_file, published.names):
        (tmp_path / file).write_bytes(published.read(file))
    # Every change is made to some model, among others chosen by chance.
    own = CHANGES[MODELS.index(name) :: len(MODELS)]
    for change in (each for each in CHANGES if is_altered and (each in own or rng.random() < 0.4)):
        change(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = read_tokenizer({file.name: file.read_bytes() for file in tmp_path.iterdir()}, len(theirs))
    assert ours.tokens == theirs.convert_ids_to_tokens(range(len(theirs)))
    stops = transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id
    assert set(ours.stop_ids) == {theirs.eos_token_id, *(stops if isinstance(stops, list) else [stops])}

    markers = sorted(theirs.get_added_vocab())
    for text in (some_text(rng, markers) for _ in range(40)):
        assert ours.encode(text, parse_special=True) == theirs(text).input_ids
        assert ours.encode(text, parse_special=False) == theirs(text, split_special_tokens=True).input_ids
    if theirs.chat_template is None:
        assert not ours.chat_templates
        return

    clock = SimpleNamespace(now=lambda: datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    chats = [some_chat(rng, markers) for _ in range(12)]
    rows = [read_row(chat, None, set()) for chat in chats]
    for chat, text in zip(
        chats, ours.render_chats([Chat(r["messages"], {"tools": r["tools"]}) for r in rows]), strict=True
    ):
        messages = chat["messages"]
        if (tmp_path / "chat_template.json").exists():  # A processor's, which is given parts.
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        assert text == theirs.apply_chat_template(messages, tools=chat["tools"], tokenize=False)
        ids = theirs.apply_chat_template(messages, tools=chat["tools"]).input_ids
        assert ours.encode(text, parse_special=True) in (ids, [ours.encoder.bos, *ids])
