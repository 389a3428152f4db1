"""Small tokenizers with the rules, classes, markers and files that each family's own is published with."""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, field, replace
from itertools import pairwise

import regex
import sentencepiece
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from tests.support.vocabularies import (
    CALIBRATION_TEXT,
    PROBES,
    TEMPLATE,
    VOCABULARY,
    sentencepiece_as_json,
    sentencepiece_model,
)
from workers.containers.gguf.splitting import (
    DEEPSEEK3_PATTERNS,
    LLAMA3_PATTERN,
    O200K_PATTERN,
    QWEN2_PATTERN,
    TEKKEN_PATTERN,
)
from workers.tokenizer.kimi import KIMI_PATTERN

_ORDINARY = VOCABULARY - 24


@dataclass(frozen=True)
class Published:
    model_type: str
    written_as: str  # The GGUF's `tokenizer.ggml.pre`, or else its model.
    turn: tuple[str, str]  # The markers around a message.
    stops: tuple[str, ...]  # eos comes first.
    patterns: tuple[str, ...] = ()
    bos: str | None = None
    others: tuple[str, ...] = ()
    tokenizer_class: str = "PreTrainedTokenizerFast"
    ignore_merges: bool = False
    keeps_matches: bool = False
    settings: dict = field(default_factory=dict)

    @property
    def markers(self):
        return list(dict.fromkeys(filter(None, [self.bos, *self.stops, *self.turn, *self.others])))

    def backend(self, folder):
        tokenizer = Tokenizer(models.BPE(ignore_merges=self.ignore_merges))
        how = ("removed", True) if self.keeps_matches else ("isolated", False)
        splits = [pre_tokenizers.Split(Regex(pattern), *how) for pattern in self.patterns]
        only_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, only_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=_ORDINARY, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator([CALIBRATION_TEXT, *[*PROBES[2:], "नमस्ते नमस्ते"] * 200], trainer)
        return tokenizer

    def save(self, backend, folder):
        """Returns more settings."""
        backend.save(str(folder / "tokenizer.json"))
        return {}

    def write(self, folder):
        backend = self.backend(folder)
        backend.add_special_tokens(self.markers)
        if self.bos:
            special = [(self.bos, backend.token_to_id(self.bos))]
            backend.post_processor = processors.TemplateProcessing([self.bos, "$A"], special_tokens=special)
        template = TEMPLATE.replace("<|im_start|>", self.turn[0]).replace("<|im_end|>", self.turn[1])
        settings = {"tokenizer_class": self.tokenizer_class, "chat_template": template, **self.settings}
        settings |= {"bos_token": self.bos or self.stops[0], "eos_token": self.stops[0]}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | self.save(backend, folder)))
        stops = {"eos_token_id": list(map(backend.token_to_id, self.stops))}
        (folder / "generation_config.json").write_text(json.dumps(stops))


class Ranks(Published):
    def save(self, backend, folder):
        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        ranked = sorted(backend.get_vocab(with_added_tokens=False).items(), key=lambda item: item[1])
        lines = (b"%s %d\n" % (b64encode(bytes(map(byte_of.get, text))), rank) for text, rank in ranked)
        (folder / "tiktoken.model").write_bytes(b"".join(lines))
        (folder / "tokenization_kimi.py").write_text("raise SystemExit('This is never run.')")
        added = backend.get_added_tokens_decoder()
        named = {index: {"content": token.content, "special": True} for index, token in added.items()}
        named[max(named) + 3] = {"content": "<think>", "special": False}  # After ids that have no name.
        code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
        return {"added_tokens_decoder": named, "auto_map": code}


def ranked_ids(folder, text):
    """tiktoken's way, for what Ranks wrote: the neighbours that make the token of lowest rank are joined."""
    lines = (folder / "tiktoken.model").read_bytes().splitlines()
    ranks = {b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    markers, ids = {token["content"]: int(index) for index, token in added.items()}, []
    for piece in regex.split(f"({'|'.join(map(regex.escape, markers))})", text):
        if piece in markers:
            ids.append(markers[piece])
            continue
        for word in regex.findall(KIMI_PATTERN, piece, regex.V1):
            parts = [bytes([byte]) for byte in word.encode()]
            while joins := [
                (ranks[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in ranks
            ]:
                at = min(joins)[1]
                parts[at : at + 2] = [parts[at] + parts[at + 1]]
            ids += map(ranks.get, parts)
    return ids


class Llama2(Published):
    def backend(self, folder):
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(_ORDINARY))
        return sentencepiece_as_json(_ORDINARY)


class Gemma(Published):
    def backend(self, folder):
        runs = tuple(letter * count for letter in "\n▁" for count in range(1, 7) if letter * count != "▁")
        model = sentencepiece_model(_ORDINARY, add_dummy_prefix=False, user_defined_symbols=runs)
        pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
        ids = {pieces.id_to_piece(index): index for index in range(len(pieces))}
        merges = generate_merges(ids, {text: pieces.get_score(index) for text, index in ids.items()})
        ids["<bos>"], ids["<eos>"] = ids.pop("<s>"), ids.pop("</s>")
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        tokenizer.add_special_tokens(["<unk>", "<pad>", "<mask>"])
        if self.written_as == "llama":
            (folder / "tokenizer.model").write_bytes(model)
            tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
        return tokenizer


_CHATML, _TEXT_END = ("<|im_start|>", "<|im_end|>"), "<|endoftext|>"
_CL100K = Published(
    "phi3",
    "smaug-bpe",
    _CHATML,
    ("<|im_end|>", _TEXT_END),
    (LLAMA3_PATTERN,),
    tokenizer_class="GPT2Tokenizer",
    keeps_matches=True,
)
_TEKKEN = Published(
    "mistral3", "tekken", ("[INST]", "[/INST]"), ("</s>",), (TEKKEN_PATTERN,), "<s>", ignore_merges=True
)
_GEMMA4_PAIRS = [
    form.format(name)
    for name in ("channel", "tool_call", "tool_response", "image")
    for form in ("<|{}>", "<{}|>")
]
PUBLISHED = {
    "gemma3": Gemma(
        "gemma3",
        "llama",
        ("<start_of_turn>", "<end_of_turn>"),
        ("<eos>", "<end_of_turn>"),
        bos="<bos>",
        others=("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
        tokenizer_class="GemmaTokenizer",
        settings={"extra_special_tokens": {"image_token": "<image_soft_token>"}},
    ),
    "gemma4": Gemma(
        "gemma4",
        "gemma4",
        ("<|turn>", "<turn|>"),
        ("<eos>", "<turn|>", "<|tool_response>"),
        bos="<bos>",
        others=(*_GEMMA4_PAIRS, '<|"|>', "<|image|>"),
        tokenizer_class="GemmaTokenizer",
    ),
    "gpt-oss": Published(
        "gpt_oss",
        "gpt-4o",
        ("<|start|>", "<|end|>"),
        ("<|return|>", _TEXT_END, "<|call|>"),
        (O200K_PATTERN,),
        others=("<|channel|>", "<|message|>"),
        ignore_merges=True,
    ),
    "deepseek-v3": Published(
        "deepseek_v3",
        "deepseek-v3",
        ("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"),
        ("<\uff5cend▁of▁sentence\uff5c>",),
        tuple(pattern.replace(r"\r\n", "\r\n") for pattern in DEEPSEEK3_PATTERNS),
        "<\uff5cbegin▁of▁sentence\uff5c>",
        tokenizer_class="LlamaTokenizerFast",
        settings={"legacy": True, "add_bos_token": True},
    ),
    "kimi-k2": Ranks(
        "kimi_k2",
        "kimi-k2",
        ("<|im_user|>", "<|im_end|>"),
        ("[EOS]", "<|im_end|>"),
        (KIMI_PATTERN,),
        tokenizer_class="TikTokenTokenizer",
    ),
    "glm4": Published(
        "glm4_moe",
        "llama-bpe",
        ("<|assistant|>", "<|user|>"),
        (_TEXT_END, "<|user|>", "<|observation|>"),
        (LLAMA3_PATTERN,),
        others=("[gMASK]", "<sop>"),
        tokenizer_class="PreTrainedTokenizer",
        ignore_merges=True,
    ),
    "nemotron": replace(
        _TEKKEN, model_type="nemotron_h", turn=_CHATML, stops=("<|im_end|>", "</s>"), bos=None
    ),
    "ministral3": _TEKKEN,
    "lfm2": Published("lfm2", "smaug-bpe", _CHATML, ("<|im_end|>",), (LLAMA3_PATTERN,), "<|startoftext|>"),
    "lfm2.5": Published(
        "lfm2_moe",
        "smaug-bpe",
        _CHATML,
        ("<|im_end|>",),
        (
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s",
        ),
    ),
    "minimax-m2": replace(
        _CL100K,
        model_type="minimax_m2",
        written_as="gpt-4o",
        turn=("]~b]", "[e~["),
        stops=("[e~[",),
        patterns=(O200K_PATTERN,),
    ),
    "qwen3-vl": Published(
        "qwen3_vl",
        "qwen2",
        _CHATML,
        ("<|im_end|>", _TEXT_END),
        (QWEN2_PATTERN,),
        others=("<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
        tokenizer_class="Qwen2Tokenizer",
    ),
    "mixtral": Llama2(
        "mixtral", "llama", ("[INST]", "[/INST]"), ("</s>",), bos="<s>", tokenizer_class="LlamaTokenizer"
    ),
    "granite4": replace(
        _CL100K,
        model_type="granitemoehybrid",
        turn=("<|start_of_role|>", "<|end_of_text|>"),
        stops=("<|end_of_text|>",),
    ),
    "phi3": Llama2(
        "phi3",
        "llama",
        ("<|user|>", "<|end|>"),
        (_TEXT_END, "<|assistant|>", "<|end|>"),
        bos="<s>",
        tokenizer_class="LlamaTokenizer",
    ),
    "phi4": _CL100K,
    "phi4-mini": replace(
        _CL100K,
        written_as="gpt-4o",
        turn=("<|user|>", "<|end|>"),
        stops=(_TEXT_END, "<|end|>"),
        patterns=(O200K_PATTERN,),
    ),
    "smolvlm": replace(
        _CL100K,
        model_type="idefics3",
        turn=("<|im_start|>", "<end_of_utterance>"),
        stops=("<end_of_utterance>",),
        others=("<fake_token_around_image>", "<global-img>"),
        tokenizer_class="PreTrainedTokenizerFast",
    ),
    "olmo3": replace(_CL100K, model_type="olmo3"),
}
