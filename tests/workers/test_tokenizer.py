from pathlib import Path

import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer

from benchmarks import llama_cpp as judge
from cluster.errors import InputError
from tests.support.models import PROBES, TEMPLATE, VOCABULARY, edit_json, write_tokenizer
from workers.containers.gguf.header import parse_gguf
from workers.stages.tokenize import Text, TokenizeText
from workers.tokenizer import read_tokenizer
from workers.tokenizer.chat import render_chat
from workers.tokenizer.from_gguf import tokenizer_of_gguf

KINDS = [
    "gpt-2",
    "smollm",
    "llama-bpe",
    "smaug-bpe",
    "qwen2",
    "qwen35",
    "tekken",
    "sentencepiece",
    "sentencepiece-json",
]


def read(folder):
    return read_tokenizer({p.name: p.read_bytes() for p in folder.iterdir() if p.is_file()}, VOCABULARY)


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_source_tokenizers_ids(kind, model, quantize, llama_cpp):
    (model / "tokenizer.json").unlink()
    write_tokenizer(model, kind, bos=kind == "llama-bpe")
    gguf = quantize(model, "BF16", eval_tokens=0).variants[0].files[0]
    text = "|".join(PROBES)
    if kind == "sentencepiece":
        expected = sentencepiece.SentencePieceProcessor(str(model / "tokenizer.model")).encode(
            text, add_bos=True
        )
    else:
        text += "" if kind == "sentencepiece-json" else "<|im_start|>user\n<think>hi<|im_end|>"
        expected = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
    assert judge.tokenize(gguf, text) == expected == read(model).encoder.encode(text, parse_special=True)
    from_header = tokenizer_of_gguf(parse_gguf(Path(gguf).read_bytes(), kind).metadata)
    assert from_header.encoder.encode(text, parse_special=True) == expected


def test_splitting_rules_that_llama_cpp_lacks_are_refused(tmp_path):
    write_tokenizer(tmp_path, "unknown")
    with pytest.raises(InputError, match=r"no known match in llama\.cpp.*Punctuation"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("kind", "marker", "expected"), [("smollm", "<|im_end|>", 1), ("sentencepiece", "</s>", 2)]
)
def test_markers_become_control_ids_only_on_request(tmp_path, kind, marker, expected):
    write_tokenizer(tmp_path, kind)
    encoder = read(tmp_path).encoder
    assert expected in encoder.encode(f"a{marker}b", parse_special=True)
    assert expected not in encoder.encode(f"a{marker}b", parse_special=False)


def windows(tokenizer, texts, count, spread):
    parts = [Text.model_construct(parse_special=True, weight=None) for _ in texts]
    output = TokenizeText.model_construct(
        texts=parts, count=count, spread=spread, encoding=tokenizer.encoder.settings, width=32
    )
    return output.cut(tokenizer.encoder, texts).array()


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(tmp_path):
    write_tokenizer(tmp_path, bos=True)
    tokenizer = read(tmp_path)
    chat = render_chat(tokenizer.chat_template, [{"role": "user", "content": "word " * 99}], {})
    cut = windows(tokenizer, [chat], 3, spread=False)
    assert cut[:, 0].tolist() == [0, 0, 0]
    assert 0 not in cut[:, 1]


@pytest.mark.parametrize("length", [2_000, 1_000_000])
def test_calibration_windows_come_from_all_of_the_text(tmp_path, length):
    write_tokenizer(tmp_path)
    tokenizer = read(tmp_path)
    cut = windows(tokenizer, ["1 " * length + "2 " * length, "", "3 " * 50, "4 " * 50], 8, spread=True)
    seen = "".join(tokenizer.tokens[token] for token in cut.ravel())
    assert cut.shape == (8, 32)
    assert all(digit in seen for digit in "1234")


def test_chats_render_as_in_transformers(tmp_path):
    write_tokenizer(tmp_path)
    template = (
        "{{ bos_token }}{% generation %}" + TEMPLATE + "{% endgeneration %}\n  {{ messages[0] | tojson }}"
    )
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    chat = [{"role": role, "content": "<é>"} for role in ("user", "assistant", "user")]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ours = read(tmp_path)
    expected = theirs.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert render_chat(ours.chat_template, chat, ours.special_texts) == expected


def test_templates_run_in_a_sandbox():
    with pytest.raises(InputError, match="SecurityError"):
        render_chat("{{ messages.__class__.__mro__[1].__subclasses__() }}", [], {})
