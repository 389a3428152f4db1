"""A tiny random checkpoint of any causal family of transformers, made by shrinking its default config."""

import json
import re
from copy import deepcopy
from dataclasses import fields
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as MULTIMODAL

VOCABULARY = 640
MARKERS = 16  # The last ids stand for images and the like, and the tokenizer never gives them.
MAX_PARAMETERS = 4_000_000
ONLY_MULTIMODAL = ["idefics3", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm"]

DEPTH = "num_hidden_layers|n_layers?|num_layers|(num_)?(de|en)coder_layers|depth|num_blocks"
# A field takes the value of the first pattern that matches its whole name.
SIZES: dict[str, Any] = {
    "(decoder_|shape_|pronunciation_|unpadded_)?vocab_size|vocab_size_per_layer_input": VOCABULARY,
    "max_position_embeddings|n_positions|model_max_length|n_ctx|max_seq_len": 256,
    "max_target_positions|context_length": 256,
    "(out_)?hidden_size|d_model|n_embd|emb_dim|(input_|output_)?embedding_(size|dim)|.*_embed_dim": 64,
    "word_embed_proj_dim|lru_width|projector_.*_dim|vision_output_dim": 64,
    "adapter_(in_dim|out_dim|input_size)|downsample_hidden_size": 64,
    "(moe|shared).*_intermediate_size|expert_ffn_hidden_size": 32,
    ".*intermediate_size(_mlp)?|.*ffn_dim|ffn_hidden_size|d_inner|dff|dim_ff|mlp_dim|feed_forward_size": 96,
    "(swa_)?num_key_value_heads|kv_n_heads|linear_num_key_heads": 2,
    ".*attention_heads(_per_layer)?|n_heads?|(linear_)?num_heads": 4,
    "linear_num_value_heads|index(er)?_n(um)?_heads": 4,
    "qk_(rope|nope)_head_dim|v_head_dim|(swa_|linear_(key_|value_)?)?head_dim|dim_head|kv_channels": 16,
    "index(er)?_head_dim|.*_rank|hc_lowrank|hidden_size_per_layer_input|router_hidden_size": 32,
    "(moe_)?num_(local_)?experts|n_routed_experts": 4,
    "num_experts_per_tok(en)?|top_k_experts|moe_(k|top_?k)|n_group|num_expert_group|zero_expert_num": 2,
    "topk_group|n_groups|indexer_kv_heads": 1,
    "sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size|local_attention": 24,
    "index_(topk|pool_size|block_size)|indexer_budget|d_rel|attention_head_size": 16,
    "index_compression|indexer_compress_ratio|index_num_(local|sink)_tokens": 4,
    "index_topk_blocks|n_layers_per_attn_res_block": 2,
    "(mamba_)?chunk_size|(ssm_)?state_size|mamba_d_state|query_pre_attn_scalar": 16,
    "mamba_n(um)?_heads|rotary_dim": 8,
    "mamba_(d_head|head_dim)": 16,
    "num_position_embeddings|hidden_size_global|nemo_conv_channels|ngram_vocab_size_base": 64,
    "first_k_dense_replace|num_dense_layers|max_window_layers|split_ngram_parts": 1,
    "(embedding|residual|key|lm_head|(attention|ssm)_(in|out))_multiplier|logits?_scal(e|ing)": 0.75,
    "attention_multiplier": 0.2,
    "routed_scaling_factor": 1.5,
    ".*logit_softcapping|.*logits?_soft_cap": 5.0,  # Low enough to bend logits of about 1.
}
SLIDING, FULL, LINEAR, INDEXED = (f"{kind}_attention" for kind in ("sliding", "full", "linear", "indexed"))


def _stack(*kinds: str, field: str = "layer_types", **settings: Any) -> dict[str, Any]:
    return {"num_hidden_layers": len(kinds), field: list(kinds)} | settings


def _mrope(*section: int) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section)}}


SHARED_KV = _stack(SLIDING, FULL, SLIDING, FULL, num_kv_shared_layers=2, final_logit_softcapping=5.0)
GEMMA4 = SHARED_KV | {"global_head_dim": 32}
MAMBA = {"mamba_d_ssm": 128, "mlp_multipliers": [0.8, 1.2], "ssm_multipliers": [0.8, 0.9, 1.1, 1.2, 0.7]}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"num_attention_heads": 2, "num_key_value_heads": 2}
DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse"]}
RATES = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 16}
LOOP = {"loop_layer_index_start": 2, "loop_layer_index_end": 4}
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere2_moe": {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    "cohere_compass_text": {"rope_parameters": {FULL: _mrope(3, 3, 2)["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"o_groups": 2, "head_dim": 32, "compress_rates": RATES},
    "dory": _stack(SLIDING, FULL, SLIDING, FULL, n_input_layers=1, n_recurrent_layers=2, n_output_layers=1),
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {f"swa_{name}": value for name, value in LATENT.items()},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "codebook_size": 64},
    "falcon_h1": MAMBA,
    "fuyu": {"patch_size": 32},
    "gemma3n_text": SHARED_KV | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95] + [0.0] * 3},
    "gemma4_text": GEMMA4 | {"enable_moe_block": True, "moe_intermediate_size": 32},
    "gemma4_unified_text": GEMMA4,
    "got_ocr2_vision": {"image_size": 64, "output_channels": 32, "global_attn_indexes": [1]},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _stack(LINEAR, FULL),
    "inkling2_loop_text": _stack(*["hybrid_sliding", "hybrid"] * 3) | LOOP,
    "inkling_text": {"layer_types": ["hybrid_sliding", "hybrid", "hybrid"]},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 3, "num_hidden_layers": 4},
    "kimi_linear": {"linear_head_dim": 32},
    "kolibri1_1": _stack(SLIDING, INDEXED, SLIDING, INDEXED, index_num_heads=2, kv_source_layers=None),
    "laguna": {"layer_types": [FULL, SLIDING, FULL]},
    "lfm2": _stack("conv", FULL, full_attn_idxs=None, block_multiple_of=32),
    "lfm2_moe": _stack("conv", FULL, "conv"),
    "llama4_text": _stack("chunked_attention", FULL, no_rope_layers=[1, 0], moe_layers=[1], floor_scale=16),
    "llama4_vision_model": {"patch_size": 16},
    "mamba2": {"num_heads": 8},
    "mellum": _stack(SLIDING, FULL) | DENSE_FIRST,
    "minimax_m3_vl_text": _stack(FULL, "minimax_m3_sparse", index_n_heads=2) | DENSE_FIRST,
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "mllama_vision_model": {"num_global_layers": 1, "image_size": 28, "intermediate_layers_indices": [0]},
    "moshi": {"ffn_dim": 128},
    "phi4_multimodal_audio": {"depthwise_separable_out_channel": 64, "ext_pw_out_channel": 64},
    "qwen2_5_vl_text": _mrope(2, 3, 3),
    "recurrent_gemma": {"num_hidden_layers": 3, "intermediate_size": 128},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 16},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _stack(LINEAR, "hybrid", LINEAR, "hybrid", field="layers_block_type"),
    "zamba2": _stack(LINEAR, "hybrid", LINEAR, "hybrid", field="layers_block_type"),
    "zaya": {"num_experts_per_tok": 1},
}


def families() -> list[str]:
    return sorted({*CAUSAL, *ONLY_MULTIMODAL})


def _blocks(values: dict[str, Any]) -> dict[str, Any]:
    """Cuts the lists with an entry for each block down to the first block of each kind, and the last."""
    depths = {name: value for name, value in values.items() if re.fullmatch(DEPTH, name) and value}
    depth = max(depths.values(), default=None)
    lists = {name: v for name, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
    kinds = [str(kind) for kind in zip(*lists.values(), strict=True)]
    kept = sorted({0, len(kinds) - 1, *map(kinds.index, kinds)})[:6]
    cut = {name: [value[index] for index in kept] for name, value in lists.items()}
    return dict.fromkeys(depths, len(kept)) | cut


def _settings(default: PreTrainedConfig) -> dict[str, Any]:
    """Arguments for the config's class, so that it derives and validates the other fields itself."""
    stored = {field.name: default.attribute_map.get(field.name, field.name) for field in fields(default)}
    values = {name: vars(default).get(alias) for name, alias in stored.items()}
    settings = _blocks(values)
    markers = iter(range(VOCABULARY - MARKERS, VOCABULARY))
    for name, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, PreTrainedConfig):
            settings[name] = _settings(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif name == "is_decoder":
            settings[name] = True
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            known = {"bos": 0, "eos": 1, "pad": 2, "decoder": 0}.get(name.split("_")[0])
            settings[name] = next(markers) if known is None else known
        # None mostly means "off" or "derived", but some defaults leave out sizes that the model needs.
        elif size and (value is not None or re.search("head|expert|group|q_lora|indexer", name)):
            settings[name] = [size] * len(settings[name]) if name in settings else size
        elif size and name == "sliding_window":
            settings[name] = None  # A wrapper may turn off the window of its text model's class.
    if "kv_lora_rank" in settings:  # Latent attention has a key for every head.
        settings["num_key_value_heads"] = 4
    return settings | deepcopy(OVERRIDES.get(default.model_type, {}))


def tiny_config(model_type: str) -> PreTrainedConfig:
    default = AutoConfig.for_model(model_type)
    return type(default)(**_settings(default))


def _auto_class(config: PreTrainedConfig) -> Any:
    if config.model_type in MULTIMODAL:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _logits(model: PreTrainedModel) -> torch.Tensor:
    tokens = torch.randint(3, VOCABULARY - MARKERS, (1, 64), generator=torch.Generator().manual_seed(0))
    logits = model(input_ids=tokens, use_cache=False).logits
    if not logits.isfinite().all() or logits.std() == 0:
        raise ValueError("The logits are constant or not finite")
    return logits


def _randomize(model: PreTrainedModel) -> None:
    """Matrices keep the scale of their input. Vectors stay near their own start, be it 0 or 1."""
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if parameter.squeeze().ndim < 2 or name.endswith(("bias", "A_log")):
            parameter.nan_to_num_(0, 0, 0).add_(torch.randn_like(parameter), alpha=0.1)
        elif isinstance(owner, torch.nn.modules.conv._ConvNd):
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
            buffer.add_(torch.randn_like(buffer), alpha=0.05)
        elif name.endswith("tid2eid"):  # A table from tokens to experts, which starts as zeros.
            buffer.copy_(torch.rand(len(buffer), 4).argsort()[:, : buffer.shape[1]])
    # Scales and caps differ by family, so the head is fitted to them.
    head = model.get_output_embeddings()
    for _ in range(3 if hasattr(head, "weight") else 0):
        head.weight /= _logits(model).std()


@cache
def _tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - MARKERS,
        special_tokens=["<s>", "</s>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([topics["types"], topics["calls"], topics["import"]], trainer)
    return tokenizer


@torch.no_grad()
def save_tiny_model(model_type: str, folder: Path, seed: int = 0) -> None:
    """Raises unless the checkpoint loads whole and gives finite logits."""
    config = tiny_config(model_type)
    build = _auto_class(config).from_config
    with torch.device("meta"):
        size = build(tiny_config(model_type)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"{model_type} still has {size:,} parameters")
    deterministic = torch.are_deterministic_algorithms_enabled()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        torch.use_deterministic_algorithms(True)  # So torch.empty gives NaN, and not old memory.
        try:
            model = build(config).eval()
        finally:
            torch.use_deterministic_algorithms(deterministic)
        _randomize(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    _tokenizer().save(str(folder / "tokenizer.json"))
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    settings = {"tokenizer_class": "TokenizersBackend"} | tokens
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    _logits(load_model(folder))


def load_model(folder: Path) -> PreTrainedModel:
    load = _auto_class(AutoConfig.from_pretrained(folder)).from_pretrained
    model, report = load(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"{folder} lacks {sorted(report['missing_keys'])}")
    return model.eval()


def transformers_perplexity(folder: Path, windows: list[list[int]]) -> float:
    """Of the whole model in float32, at llama-perplexity's positions."""
    model, tokens = load_model(folder), torch.as_tensor(windows).long()
    half = tokens.shape[1] // 2
    with torch.no_grad():
        logits = torch.cat(
            [model(input_ids=window[None], use_cache=False).logits[0, half:-1] for window in tokens]
        )
    return torch.nn.functional.cross_entropy(logits, tokens[:, half + 1 :].flatten()).exp().item()
