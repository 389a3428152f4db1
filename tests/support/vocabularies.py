"""Small tokenizers of each kind, trained on text that no one has to ship."""

import io
import json
from functools import cache
from pydoc_data.topics import topics

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from workers.containers.gguf.splitting import LLAMA3_PATTERN, QWEN2_PATTERN, QWEN35_PATTERN, TEKKEN_PATTERN

VOCABULARY = 640
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROBES = [
    "def f(x):\n\treturn x**2  # square\r\n\n\n    print(f'{x!r:>10}')",
    "Emoji: 🦙🚀 👨‍👩‍👧 ❤️, and accents: naïve café",
    "中文字符，日本語のテキスト、한국어 문장",
    "runs   of      spaces \n \n  \t\t trailing   ",
    "In 2024, 1234567 people paid $3.50; they'd've said \"it's fine\". I'M SURE",
]


def prose(*names):
    """Pages of the Python language reference, which every Python has."""
    return "\n".join(topics[name].strip() for name in names).strip()


CALIBRATION_TEXT = prose("types", "calls", "import")
EVALUATION_TEXT = prose("execmodel", "comparisons")


@cache
def bpe_tokenizer(rules="smollm", bos=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=rules in ("llama-bpe", "tekken")))
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    only_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    steps = {
        "gpt-2": [words],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), words],
        "llama-bpe": [pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated"), only_bytes],
        "smaug-bpe": [pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated"), only_bytes],
        "qwen2": [pre_tokenizers.Split(Regex(QWEN2_PATTERN), "isolated"), only_bytes],
        "qwen35": [pre_tokenizers.Split(Regex(QWEN35_PATTERN), "isolated"), only_bytes],
        "tekken": [pre_tokenizers.Split(Regex(TEKKEN_PATTERN), "isolated"), only_bytes],
        "unknown": [pre_tokenizers.Punctuation(), words],
    }
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps[rules])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # The probes are repeated so that merges exist which the wrong rules would apply differently.
    tokenizer.train_from_iterator([CALIBRATION_TEXT, *PROBES[3:] * 200], trainer)
    tokenizer.add_tokens(["<think>"])
    if bos:
        special = [("<|im_start|>", 0)]
        tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=special)
    return tokenizer


@cache
def sentencepiece_model(size=VOCABULARY - 8, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CALIBRATION_TEXT.splitlines()),
        model_writer=model,
        vocab_size=size,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        **settings,
    )
    return model.getvalue()


def sentencepiece_as_json(size=VOCABULARY - 8):
    """The same vocabulary as Llama 2's tokenizer.json states it."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(size))
    vocabulary = {processor.id_to_piece(index): index for index in range(len(processor))}
    halves = ((piece[:cut], piece[cut:]) for piece in vocabulary for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def write_tokenizer(folder, kind="smollm", bos=False):
    """`kind` is a name of llama.cpp's for splitting rules, a form of SentencePiece, or a key of PUBLISHED."""
    from tests.support.published_tokenizers import PUBLISHED

    if kind in PUBLISHED:
        PUBLISHED[kind].write(folder)
        return
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    if kind == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
        settings |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    elif kind == "sentencepiece-json":
        sentencepiece_as_json().save(str(folder / "tokenizer.json"))
    else:
        bpe_tokenizer(kind, bos).save(str(folder / "tokenizer.json"))
        settings = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
