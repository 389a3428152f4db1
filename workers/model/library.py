"""All that we use of transformers' models. Much of it is not public API, so its minor version is pinned."""

import copy
import inspect
import re
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import transformers
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from quantfleet_kernels.precision import tf32_products
from workers.model.attention import LONGEST_WHOLE_WINDOW, LazyMask, attend_in_bands

MAX_COMPUTED_ELEMENTS = 2**28
VERSION = transformers.__version__
LINEAR_LAYERS = (nn.Linear, Conv1D)
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MULTIMODAL = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
RUNS_AS = {"kimi_k2": "deepseek_v3"}  # Its own code is a copy of that family's.
_our_configs: WeakValueDictionary[int, Any] = WeakValueDictionary()  # By id: they are not hashable.


class Tf32Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        with tf32_products():
            return super().forward(input)


def _mask(make: Callable[..., Any], **named: Any) -> Any:
    """A long window of one of our models gets a lazy mask, and that alone makes attention run in bands."""
    tokens, is_ours = named["q_length"], id(named.get("config")) in _our_configs
    is_window = named["kv_length"] == tokens and not (named.get("q_offset") or named.get("kv_offset"))
    if not (is_ours and tokens > LONGEST_WHOLE_WINDOW and is_window):
        return make(**named)

    def part(queries: range, keys: range) -> Tensor:
        where = {
            "q_offset": queries.start,
            "q_length": len(queries),
            "kv_offset": keys.start,
            "kv_length": len(keys),
        }
        return make(**named | where | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})

    is_causal = named.get("allow_is_causal_skip")  # transformers clears it for any mask that sees further.
    return LazyMask(part, tokens, (named.get("local_size") or tokens) if is_causal else None)


@cache
def _allow_bands() -> None:
    """An implementation of our own would need another name, and some families' masks depend on the name."""
    for name in ("sdpa", "eager"):
        ALL_MASK_ATTENTION_FUNCTIONS[name] = partial(_mask, ALL_MASK_ATTENTION_FUNCTIONS[name])
    find = ALL_ATTENTION_FUNCTIONS.get_interface
    ALL_ATTENTION_FUNCTIONS.get_interface = lambda *which: partial(attend_in_bands, find(*which))


def _adapt(model: Any) -> None:
    _allow_bands()
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Tf32Linear
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            _our_configs[id(config)] = config


def causal_class(model_type: str) -> str | None:
    return _CAUSAL.get(model_type)


def is_known(model_type: str) -> bool:
    return model_type in _CAUSAL or model_type in _MULTIMODAL or model_type in RUNS_AS


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's layers hold their matrices as [inputs, outputs]."""
    return isinstance(module, Conv1D)


def empty_model(config_json: str, rope_divisors: Sequence[float], device: torch.device) -> tuple[Any, Any]:
    """The model, with only the buffers that it computes for itself, and all that a checkpoint fills."""
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        Path(folder, "config.json").write_text(config_json)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise ValueError("it has an encoder, and is no causal language model")
        text = config.get_text_config()
        has_towers = text is not config and config.model_type in _MULTIMODAL
        kind = transformers.AutoModelForMultimodalLM if has_towers else transformers.AutoModelForCausalLM
        # PyTorch's fused attention would leave a soft cap out.
        attention = {"attn_implementation": "eager"} if getattr(text, "attn_logit_softcapping", None) else {}
        with torch.device("meta"):
            model = kind.from_config(config, dtype=torch.float32, trust_remote_code=False, **attention)
        _fill_buffers(model, rope_divisors)
    _adapt(model)
    saved = model.state_dict(keep_vars=True)
    for part in (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)):
        # A model takes its device to be that of its first parameter, which would be the meta device.
        anchor = nn.Parameter(torch.empty(0, dtype=torch.int8), requires_grad=False)
        part._parameters = {"device_anchor": anchor, **part._parameters}
    model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))
    return model.eval().requires_grad_(False), saved


def _fill_buffers(model: Any, rope_divisors: Sequence[float]) -> None:
    computed = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    if sum(buffer.numel() for buffer in computed.values()) > MAX_COMPUTED_ELEMENTS:
        raise ValueError(f"its tables of positions are over the limit of {MAX_COMPUTED_ELEMENTS:,} numbers")
    for name, buffer in computed.items():
        module, _, last = name.rpartition(".")
        setattr(model.get_submodule(module), last, torch.zeros_like(buffer, device="cpu"))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # Drawing random numbers takes long even for a meta tensor.
    model.initialize_weights()
    for name in (name for name in computed if rope_divisors and name.endswith(".inv_freq")):
        model.get_buffer(name).div_(torch.tensor(rope_divisors))


def unread_token_ids(model: Any) -> set[str]:
    """Fine-tunes often change these, and few models' code looks at them."""
    modules = {inspect.getmodule(each) for each in model.modules() if hasattr(each, "config")}
    code = "".join(inspect.getsource(module) for module in modules if module)
    return {key for key in ("bos_token_id", "eos_token_id") if key not in code}


def is_left_out_on_loading(model: Any, name: str) -> bool:
    """Whether transformers expects a saved tensor and has no use for it, as with MTP layers."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def needs_full_precision(model: Any, saved: Mapping[str, Tensor]) -> set[str]:
    """The tensors that bfloat16 would spoil: tables of integers, and such as a router's correction."""
    listed = model._keep_in_fp32_modules_strict or ()
    return {n for n, tensor in saved.items() if not tensor.is_floating_point() or any(p in n for p in listed)}


class Destination(NamedTuple):
    """Where loading puts a saved tensor."""

    name: str  # Of the parameter. The first, if the tensor is split.
    operations: dict[str, Any]  # By class name: what is done to it on the way.
    pattern: str | None  # What its name matched, if anything is done.
    sources: list[str]  # All the patterns whose tensors are joined.


class Loading:
    """transformers' rules between the names in checkpoints and those in the model."""

    def __init__(self, model: Any, held: dict[str, Tensor]) -> None:
        rules = get_model_conversion_mapping(model)
        self._model, self._held = model, held
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._by_pattern = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}
        self._stacked: dict[str, Destination] = {}

    def destination(self, saved: str) -> Destination | None:
        """The rules are slow, and send one matrix of all a mixture's experts to the same stack."""
        any_expert = re.sub(r"\.experts\.\d+\.", ".experts.*.", saved)
        found = self._stacked.get(any_expert) or self._by_the_rules(saved)
        if found and "MergeModulelist" in found.operations:
            self._stacked[any_expert] = found
        return found

    def _by_the_rules(self, saved: str) -> Destination | None:
        for rules in ((self._renamings, self._converters), ([], [])):
            name, pattern = loading.rename_source_key(
                saved, *rules, self._model.base_model_prefix, self._held
            )
            if name in self._held:
                rule = self._by_pattern.get(pattern)
                operations = {type(each).__name__: each for each in rule.operations} if rule else {}
                return Destination(name, operations, pattern, rule.source_patterns if rule else [])
        return None

    def convert(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Join, split or reorder tensors as loading does. Returns them by the model's names."""
        rules: dict[str, Any] = {}
        for name in sorted(saved, key=loading.dot_natural_key):
            to = self.destination(name)
            assert to is not None
            rule = rules.setdefault(to.name, copy.deepcopy(self._by_pattern[to.pattern]))
            rule.add_tensor(to.name, name, to.pattern, lambda name=name: saved[name])
        made = (
            rule.convert(name, model=self._model, config=self._model.config) for name, rule in rules.items()
        )
        return {name: one[0] if isinstance(one, list) else one for each in made for name, one in each.items()}


def generate(model: Any, prompts: Tensor, width: int, choose: Any) -> None:
    """Continue `prompts` to `width` tokens. `choose` turns the tokens so far and their logits into scores."""
    model.generation_config = transformers.GenerationConfig(max_length=width, disable_compile=True)
    model.generate(prompts, attention_mask=torch.ones_like(prompts), logits_processor=[choose])
