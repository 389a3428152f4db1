"""llama.cpp's server, on a tiny random model."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import llama_cpp as judge
from cluster.errors import InputError, QuantfleetError
from tests.support.models import edit_weights, make_model
from tests.support.vocabularies import PROBES, bpe_tokenizer
from workers.runtimes.llama_cpp import find_llama_cpp, try_gguf

END = 1
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def runtime(with_llama_cpp):
    return find_llama_cpp()


def greedy(folder, prompts, count):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    replies = (model.generate(torch.tensor([p]), max_new_tokens=count, do_sample=False) for p in prompts)
    return [tuple(reply[0, len(prompt) :].tolist()) for prompt, reply in zip(prompts, replies, strict=True)]


def test_a_file_is_tried_and_a_cut_one_is_refused(runtime, quantize, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "gemma")
    model, tokenizer = make_model(tmp_path / "tiny", bos=True), bpe_tokenizer("smollm", True)
    prompts = [[0, 40 + number, 300, 7 * number + 2] for number in range(4)]
    third = greedy(model, prompts[:1], 3)[0][-1]

    def end_early(weights):
        weights["lm_head.weight"][[END, third]] = weights["lm_head.weight"][[third, END]]

    edit_weights(model, end_early)
    file = Path(quantize(model, "F16", eval_tokens=0).variants[0].files[0])
    probes = [*PROBES, "", "a<|im_end|>b"]
    tried = try_gguf(runtime, file, probes, prompts, CHAT, max_tokens=8, threads=1)

    assert tried.probe_tokens == tuple(tuple(tokenizer.encode(probe).ids) for probe in probes)
    assert tried.chat_prompt == "user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert judge.tokenize(file, tried.chat_prompt)[:2].count(0) == 1  # Template and tokenizer both add a BOS.
    expected = greedy(model, prompts, 8)
    assert [reply.tokens for reply in tried.replies] == expected
    assert [reply.stopped for reply in tried.replies] == [tokens[-1] == END for tokens in expected]
    assert {reply.stopped for reply in tried.replies} == {True, False}
    texts = [tokenizer.decode([token for token in tokens if token != END], False) for tokens in expected]
    assert any("\N{REPLACEMENT CHARACTER}" in text for text in texts)
    assert [reply.text for reply in tried.replies] == texts

    cut = tmp_path / "cut.gguf"
    cut.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(QuantfleetError, match=r"(?s)before it was ready.*not within the file bounds"):
        try_gguf(runtime, cut, [], [], None, max_tokens=1, threads=1)


def test_finding_llama_cpp(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_LLAMA_CPP", str(tmp_path))
    with pytest.raises(InputError, match="has no llama-server"):
        find_llama_cpp()
    shutil.copy(shutil.which("false"), tmp_path / "llama-server")
    with pytest.raises(InputError, match=r"not usable.*Set QUANTFLEET_LLAMA_CPP"):
        find_llama_cpp()
    monkeypatch.delenv("QUANTFLEET_LLAMA_CPP")
    monkeypatch.setenv("PATH", str(runtime.program.parent))
    assert find_llama_cpp() == runtime
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert find_llama_cpp() is None
