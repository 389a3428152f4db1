import io
import json
import re
from pathlib import Path

import pytest
import sentencepiece
import transformers
from gguf import TokenType
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers

from benchmarks import llama_cpp as judge
from cluster.errors import InputError
from tests.support.models import edit_json
from tests.support.published_tokenizers import PUBLISHED, ranked_ids
from tests.support.vocabularies import (
    CALIBRATION_TEXT,
    PROBES,
    TEMPLATE,
    VOCABULARY,
    bpe_tokenizer,
    sentencepiece_model,
    write_tokenizer,
)
from workers.containers.gguf.header import pack_header, parse_gguf
from workers.containers.gguf.splitting import LLAMA3_PATTERN, SAME_RULES
from workers.containers.gguf.tokenizer import (
    tokenizer_metadata,
    tokenizer_of_gguf,
    tokenizer_probes,
    tokenizer_warnings,
)
from workers.stages.tokenize import Text, TokenizeText
from workers.tokenizer import read_tokenizer
from workers.tokenizer.chat import Chat

TEXT = "|".join(PROBES)
CHAT = [{"role": role, "content": "<é>"} for role in ("user", "assistant", "user")]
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


def read(folder, size=VOCABULARY):
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    return read_tokenizer(files, size)


def their_ids(folder, text=TEXT):
    return transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids


def header_of(tokenizer):
    return pack_header({"general.architecture": "llama", **tokenizer_metadata(tokenizer)}, [])


def configure(folder, **settings):
    edit_json(folder / "tokenizer_config.json", **settings)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tiny").mkdir()
    write_tokenizer(tmp_path / "tiny")
    return tmp_path / "tiny"


def assert_all_agree(folder, text):
    """transformers, our encoder, llama.cpp, and the tokenizer that is rebuilt from the header."""
    tokenizer, expected = read(folder), their_ids(folder, text)
    header = header_of(tokenizer)
    (gguf := Path(folder, "vocabulary.gguf")).write_bytes(header)
    assert judge.tokenize(gguf, text) == expected == tokenizer.encode(text, parse_special=True)
    rebuilt = tokenizer_of_gguf(parse_gguf(header, "header").metadata)
    assert rebuilt.encode(text, parse_special=True) == expected
    assert (rebuilt.tokens, rebuilt.chat_template) == (tokenizer.tokens, tokenizer.chat_template)
    assert rebuilt.stop_ids[: len(tokenizer.stop_ids)] == tokenizer.stop_ids


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_source_tokenizers_ids(kind, tmp_path, llama_cpp):
    write_tokenizer(tmp_path, kind, bos=kind == "llama-bpe")
    markers = "" if "sentencepiece" in kind else "<|im_start|>user\n<think>hi<|im_end|>"
    assert_all_agree(tmp_path, TEXT + markers)


def published(folder, kind):
    write_tokenizer(folder, kind)
    (folder / "config.json").write_text(json.dumps({"model_type": PUBLISHED[kind].model_type}))
    return read(folder)


@pytest.mark.parametrize("kind", PUBLISHED)
def test_each_familys_tokenizer_as_it_is_published(kind, tmp_path, llama_cpp):
    family, tokenizer = PUBLISHED[kind], published(tmp_path, kind)
    text = TEXT + "".join(f"{marker}so" for marker in family.markers) + "\n\n" + " " * 9 + "a/b.\n/c"
    expected = ranked_ids(tmp_path, text) if kind == "kimi-k2" else their_ids(tmp_path, text)
    metadata = tokenizer_metadata(tokenizer)
    assert family.written_as in (metadata["tokenizer.ggml.model"], metadata.get("tokenizer.ggml.pre"))
    (gguf := tmp_path / "vocabulary.gguf").write_bytes(header_of(tokenizer))
    done = judge.run("llama-tokenize", "-m", gguf, "--stdin", "--ids", "--no-escape", stdin=text)
    rebuilt = tokenizer_of_gguf(parse_gguf(gguf.read_bytes(), "header").metadata)
    assert json.loads(done.stdout) == expected
    assert tokenizer.encode(text, parse_special=True) == rebuilt.encode(text, parse_special=True) == expected
    stops = {int(index) for index in re.findall(r"load: +- (\d+) \(", done.stderr)}
    assert {tokenizer.tokens.index(stop) for stop in family.stops} <= set(rebuilt.stop_ids) <= stops


@pytest.mark.parametrize(
    ("kind", "token", "printed"),
    [("gemma3", "▁▁▁", "   "), ("gemma4", '<|"|>', '<|"|>'), ("gemma4", "<|channel>", "<|channel>")],
)
def test_spaces_and_a_parsers_markers_are_not_hidden(kind, token, printed, tmp_path):
    metadata = parse_gguf(header_of(published(tmp_path, kind)), "").metadata
    found = metadata["tokenizer.ggml.token_type"][metadata["tokenizer.ggml.tokens"].index(token)]
    assert {TokenType.NORMAL: token.replace("▁", " "), TokenType.USER_DEFINED: token}.get(found) == printed


@pytest.mark.parametrize("kind", ["gpt-oss", "kimi-k2", "ministral3", "deepseek-v3", "glm4"])
def test_a_difference_at_combining_marks_is_warned_of_and_fails_no_gate(kind, tmp_path, llama_cpp):
    tokenizer = published(tmp_path, kind)
    (gguf := tmp_path / "vocabulary.gguf").write_bytes(header_of(tokenizer))
    differs = judge.tokenize(gguf, "नमस्ते") != tokenizer.encode("नमस्ते", parse_special=True)
    assert differs <= ("combining marks" in "".join(tokenizer_warnings(tokenizer)))
    for probe in tokenizer_probes(tokenizer):
        assert judge.tokenize(gguf, probe) == tokenizer.encode(probe, parse_special=True)


def test_gemma_3s_image_token_may_lack_an_embedding(tmp_path):
    size = published(tmp_path, "gemma3").tokens.index("<image_soft_token>")
    assert max(read(tmp_path, size).encode("<image_soft_token>", parse_special=True)) < size


def test_glm_ends_a_turn_at_the_user_and_a_message_at_an_observation(tmp_path):
    tokenizer = published(tmp_path, "glm4")
    ids = [tokenizer_metadata(tokenizer)[f"tokenizer.ggml.{role}_token_id"] for role in ("eot", "eom")]
    assert [tokenizer.tokens[index] for index in ids] == ["<|user|>", "<|observation|>"]


@pytest.mark.parametrize(("kind", "names"), SAME_RULES.items())
def test_a_gguf_source_may_name_the_rules_otherwise(kind, names, tmp_path, llama_cpp):
    write_tokenizer(tmp_path, {"gpt-4o": "gpt-oss"}.get(kind, kind))
    metadata = {"general.architecture": "llama", **tokenizer_metadata(read(tmp_path))}
    del metadata["tokenizer.ggml.add_bos_token"]
    for name in names:
        (gguf := tmp_path / "g.gguf").write_bytes(pack_header(metadata | {"tokenizer.ggml.pre": name}, []))
        rebuilt = tokenizer_of_gguf(parse_gguf(gguf.read_bytes(), name).metadata)
        assert rebuilt.encode(TEXT, parse_special=True) == judge.tokenize(gguf, TEXT)


@pytest.mark.parametrize("damage", [b"", b"IQ== 0\n", b"!! 1", b"\xff\xfe", b"IQ== x"])
def test_damaged_ranks_are_refused(damage, tmp_path):
    write_tokenizer(tmp_path, "kimi-k2")
    (tmp_path / "tiktoken.model").write_bytes(damage)
    with pytest.raises(InputError, match=r"tiktoken\.model.*damaged"):
        read(tmp_path)


def test_a_split_that_keeps_its_matches_as_olmo_2s_does(folder, llama_cpp):
    backend = Tokenizer.from_str(bpe_tokenizer("smaug-bpe").to_str())
    backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "removed", invert=True)
    backend.save(str(folder / "tokenizer.json"))
    assert_all_agree(folder, TEXT)


def test_only_vocab_json_and_merges(folder, llama_cpp):
    (folder / "tokenizer.json").unlink()
    bpe_tokenizer("gpt-2").model.save(str(folder))
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    assert_all_agree(folder, TEXT)


def test_a_leftover_sentencepiece_model_does_not_shorten_the_vocabulary(tmp_path, llama_cpp):
    write_tokenizer(tmp_path, "sentencepiece-json")
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"zq": len(model["vocab"])}
    edit_json(tmp_path / "tokenizer.json", model=model | {"merges": [["z", "q"], *model["merges"]]})
    assert read(tmp_path).tokens[model["vocab"]["zq"]] == "zq"
    assert_all_agree(tmp_path, TEXT + "zq")


def test_a_sentencepiece_model_with_no_class_named(tmp_path, llama_cpp):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    assert_all_agree(tmp_path, " " + TEXT)


def test_the_probes_reach_the_end_of_the_vocabulary(folder):
    tokenizer, size = read(folder), bpe_tokenizer().get_vocab_size()
    *_, ordinary, added = tokenizer_probes(tokenizer)
    assert ordinary == bpe_tokenizer().decode([size - 2]).strip()
    assert tokenizer.encode(added, parse_special=True) == [size - 1]


def test_sentencepiece_keeps_its_own_ids_and_scores(tmp_path):
    write_tokenizer(tmp_path, "sentencepiece")
    own, tokenizer = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model()), read(tmp_path)
    assert tokenizer.encode(TEXT, parse_special=False) == own.encode(TEXT, add_bos=True)
    header = parse_gguf(header_of(tokenizer), "")
    assert header.metadata["tokenizer.ggml.scores"][: len(own)] == own.get_score(list(range(len(own))))


@pytest.mark.parametrize("kind", ["Unigram", "WordPiece", "Punctuation"])
def test_only_a_gguf_is_refused_a_tokenizer_that_llama_cpp_lacks(folder, kind):
    backend = bpe_tokenizer("unknown")
    if kind != "Punctuation":
        backend = Tokenizer(getattr(models, kind)())
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        settings = {"vocab_size": 300, "special_tokens": ["[UNK]", "[CLS]", "[SEP]"], "show_progress": False}
        unknown = {"unk_token": "[UNK]"} if kind == "Unigram" else {}
        trainer = getattr(trainers, f"{kind}Trainer")(**settings, **unknown)
        backend.train_from_iterator([CALIBRATION_TEXT], trainer)
        backend.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 1)])
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = read(folder)
    assert tokenizer.encode(TEXT, parse_special=True) == their_ids(folder)
    with pytest.raises(InputError, match=f"{kind}.*safetensors variant"):
        tokenizer_metadata(tokenizer)


def test_a_tokenizer_that_lacks_its_unknown_token_is_refused(folder):
    (folder / "config.json").write_text('{"model_type": "gemma3_text"}')
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer")
    with pytest.raises(InputError, match=r"cannot encode text.*<unk>"):
        read(folder).encode(TEXT, parse_special=False)


def test_a_familys_class_outranks_the_rules_in_tokenizer_json(folder):
    before = read(folder).encode(TEXT, parse_special=True)
    (folder / "config.json").write_text('{"model_type": "qwen2"}')
    assert before != read(folder).encode(TEXT, parse_special=True) == their_ids(folder)


def test_only_a_named_special_token_may_lack_an_embedding(folder):
    size = bpe_tokenizer().get_vocab_size()
    configure(folder, pad_token="<pad>")
    assert max(read(folder, size).encode("a<pad>", parse_special=True)) < size
    with pytest.raises(InputError, match=f"{size} tokens and the model {size - 1} embeddings"):
        read(folder, size - 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_with_settings_for_training(folder, encoding):
    expected = their_ids(folder)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=4096, direction="left", pad_token="<|im_start|>")
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("a\nb")
    for file in folder.iterdir():
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    tokenizer = read(folder)
    assert (tokenizer.encode(TEXT, parse_special=True), tokenizer.chat_template) == (expected, "a\nb")


@pytest.mark.parametrize("name", ["OwnTokenizer", "AutoTokenizer"])
def test_a_models_own_code_is_never_run(folder, tmp_path, monkeypatch, capfd, name):
    monkeypatch.setattr("sys.stdin", answers := io.StringIO("y\n"))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    configure(folder, tokenizer_class=name, auto_map={"AutoTokenizer": ["own.OwnTokenizer", None]})
    with pytest.raises(InputError, match=r"own code|names no tokenizer"):
        read(folder)
    assert not (tmp_path / "ran").exists()
    assert (answers.tell(), *capfd.readouterr()) == (0, "", "")


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("key", ["tokenizer_file", "fast_tokenizer_files", "vocab", "init_inputs"])
def test_settings_cannot_name_a_file_elsewhere(folder, tmp_path, file, key):
    outside = (folder / "tokenizer.json").rename(tmp_path / "tokenizer.1.0.json")
    vocabulary, _ = bpe_tokenizer().model.save(str(tmp_path))
    (folder / "merges.txt").write_bytes((tmp_path / "merges.txt").read_bytes())
    paths = {"tokenizer_file": str(outside), "fast_tokenizer_files": [str(outside)], "vocab": vocabulary}
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    (folder / file).write_text(json.dumps({key: paths.get(key, [vocabulary])}))
    with pytest.raises(InputError, match="missing"):
        read(folder)


def test_a_tokenizer_written_in_python_is_refused_by_name(folder):
    configure(folder, tokenizer_class="ByT5Tokenizer")
    with pytest.raises(InputError, match="ByT5Tokenizer is not built on"):
        read(folder)


def test_every_stop_id_reaches_the_gguf_or_it_is_refused(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [300, 1, 301]}')
    metadata = tokenizer_metadata(read(folder))
    assert [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [1, 300, 301]
    assert tokenizer_of_gguf(parse_gguf(header_of(read(folder)), "").metadata).stop_ids == (1, 300, 301)
    (folder / "generation_config.json").write_text('{"eos_token_id": [300, 301, 302]}')
    with pytest.raises(InputError, match="room for three"):
        tokenizer_metadata(read(folder))


def test_matching_flags_that_a_gguf_loses_are_named(folder):
    assert tokenizer_warnings(read(folder)) == []
    configure(folder, added_tokens_decoder={"633": {"content": "<mask>", "lstrip": True}})
    assert "beside <mask>." in tokenizer_warnings(read(folder))[0]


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
    output = TokenizeText.model_construct(texts=parts, count=count, spread=spread, width=32)
    return output.cut(tokenizer.encoder, texts).array()


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(tmp_path):
    write_tokenizer(tmp_path, bos=True)
    tokenizer = read(tmp_path)
    chat = tokenizer.render_prompts([[{"role": "user", "content": "word " * 99}]])[0]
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


def test_rows_with_tools_take_the_template_for_tools(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}" + TEMPLATE)
    tokenizer = read(folder)
    with_tools, without = tokenizer.render_chats([Chat(CHAT, {"tools": [{"name": "é"}]}), Chat(CHAT)])
    assert with_tools == '[{"name": "é"}]' + without
    assert tokenizer_metadata(tokenizer)["tokenizer.chat_templates"] == ["tool_use"]


def test_a_processors_template_gets_content_as_parts(folder):
    expected = read(folder).render_prompts([CHAT])[0]
    configure(folder, chat_template=None)
    template = TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert read(folder).render_prompts([CHAT])[0] == expected


def test_templates_see_a_fixed_date(folder):
    configure(folder, chat_template="{{ bos_token }}{{ strftime_now('%d %b %Y') }}")
    assert read(folder).render_prompts([CHAT])[0] == "<|im_start|>01 Jan 2025"


def test_templates_run_in_a_sandbox(folder):
    configure(folder, chat_template="{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(InputError, match="SecurityError"):
        read(folder).render_prompts([CHAT])[0]
