"""A config.json as transformers reads it: with its defaults, its checks, and old spellings made new."""

import copy
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from podline.runner.errors import SetupError
from podline.runner.models.config import Json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_ROPE = ("rope_scaling", "rope_parameters")
# Keys that are no field of every config class, but that it or a family reads all the same.
_READ = re.compile(
    r"model_type|torch_dtype|quantization_config|rope_(theta|scaling|local_base_freq)|_?sliding_window_pattern"
    r"|head_dim|(num_)?global_(head_dim|key_value_heads)|per_layer_config|partial_rotary_factor|qk_head_dim"
    r"|original_max_position_embeddings|is_causal|tie_word_embeddings|scoring_func|topk_method|moe_layer_freq"
    r"|rotary_dim|attn_type_list|qk_norm_type|use_(qk_norm|routing_bias)|norm_topk_prob|num_nextn_predict_layers"
    r"|default_output_length|num_mtp_modules|(indexer_)?rope_interleave|full_attention_interval|attn_output_gate"
    r"|mtp_(num_hidden_layers|use_dedicated_embeddings)|mamba_ssm_dtype|index_(topk_\w+|skip_topk_offset)"
    r"|position_embedding_type|classifier_from_token|is_original_qwen3_reranker|sentence_transformers|num_labels"
    r"|sbert_ce_default_activation_function|is_matryoshka|matryoshka_dimensions|use_sep_token|output_past"
)
# Old spellings, and keys of a model's own code. --hf-overrides must refuse them in any other family.
_READ_BY = {
    "deepseek_v4": (
        *("compress_ratios", "compress_rate_csa", "compress_rate_hca", "expert_dtype", "num_hash_layers"),
        "qk_rope_head_dim",
    ),
    "glm_moe_dsa": ("index_share_for_mtp_iteration",),
    "kimi_linear": (
        *("activation_situ_beta", "activation_situ_linear_beta", "attn_res_block_size", "dsa_config"),
        *("first_k_dense_replace", "latent_moe_use_norm", "linear_attn_config", "mla_use_nope"),
        *(
            "mla_use_output_gate",
            "moe_router_activation_func",
            "routed_expert_hidden_size",
            "use_grouped_topk",
        ),
    ),
    "mimo_v2_flash": (
        *("add_full_attention_sink_bias", "add_swa_attention_sink_bias", "hybrid_layer_pattern"),
        *("layernorm_epsilon", "n_shared_experts", "sliding_window_size", "swa_head_dim", "swa_rope_theta"),
        *("swa_num_attention_heads", "swa_num_key_value_heads", "swa_v_head_dim"),
    ),
    "minimax_m3_vl_text": (
        "attention_output_gate",
        "n_shared_experts",
        "sparse_attention_config",
        "use_gemma_norm",
    ),
    "nemotron_h": ("hybrid_override_pattern", "mtp_hybrid_override_pattern", "num_hidden_layers"),
    "modernbert": ("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"),
    "gpt_neox": ("rotary_emb_base", "rotary_pct"),
    "lfm2": ("block_ff_dim", "tie_embedding"),
    "lfm2_moe": ("tie_embedding",),
}
_FULL_THETAS, _LOCAL_THETAS = (
    ("rope_theta", "global_rope_theta", "rotary_emb_base"),
    ("rope_local_base_freq", "local_rope_theta"),
)
_FULL = "full_attention"
_IN_ROPE = re.compile(
    r"(rope_)?type|rope_theta|(attention_|partial_rotary_|low_freq_|high_freq_)?factor|truncate"
    r"|beta_(fast|slow)|mscale(_all_dim)?|mrope_(section|interleaved)|original_max_position_embeddings"
)
# By the type of RoPE or of the model.
_IN_SOME_ROPES = {
    "longrope": ("short_factor", "long_factor"),
    "ministral3": ("llama_4_scaling_beta", "max_position_embeddings"),
}
# What a model's makers and their tools note for themselves.
_NOTES = re.compile(
    r"_.*|.*_token_id|.*_version|finetuning_task|tie_weights_|unsloth.*|auto_map|transformers\.js_config|is_llama_config"
)


def load_config(raw: Json, model_type: str) -> "PreTrainedConfig":
    kind = config_class(model_type)
    raw = kind._decode_special_floats(dict(raw))  # transformers saves infinity in a form of its own.
    try:
        config = kind(**{key: copy.deepcopy(value) for key, value in raw.items() if key != "model_type"})
    except Exception as error:  # Its checks raise errors of many types.
        raise SetupError(
            f"transformers refuses the model's config.json: {' '.join(str(error).split())}"
        ) from None
    # transformers takes what it needs from this one and drops it, and the family has to check the rest.
    if sparse := (raw.get("text_config") or raw).get("sparse_attention_config"):
        config.get_text_config().sparse_attention_config = sparse
    return config


def config_class(model_type: str) -> type["PreTrainedConfig"]:
    """Never by CONFIG_MAPPING, in which vLLM replaces some of transformers' classes with its own."""
    import transformers  # It brings torch, which a stage does without.
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    if model_type == "kimi_k3":
        from podline.runner.models.kimi_k3_config import KimiK3Config

        return KimiK3Config
    return getattr(transformers, CONFIG_MAPPING_NAMES[model_type])


def unknown_keys(raw: Json, model_type: str) -> Iterator[str]:
    """Those that are set, and that neither transformers nor a family reads."""
    return (key for key, value in _unknown_in(raw, load_config(raw, model_type)) if value)


def _unknown_in(raw: Json, config: "PreTrainedConfig") -> Iterator[tuple[str, Any]]:
    fields = _fields(config) | (set() if "text_config" in raw else _fields(config.get_text_config()))
    for key, value in raw.items():
        if key in config.sub_configs and isinstance(value, Mapping):
            yield from ((f"{key}.{each}", inner) for each, inner in _unknown_in(value, getattr(config, key)))
        elif key in _ROPE and isinstance(value, Mapping):
            parts = [part for part in value.values() if isinstance(part, Mapping)] or [value]
            yield from ((f"{key}.{each}", True) for part in parts for each in _unknown_in_rope(part, config))
        elif key not in fields and not (_READ.fullmatch(key) or _NOTES.fullmatch(key)):
            yield key, value


def _unknown_in_rope(rope: Json, config: "PreTrainedConfig") -> Iterator[str]:
    kinds = rope.get("rope_type") or rope.get("type"), config.get_text_config().model_type
    own = {key for kind in kinds for key in _IN_SOME_ROPES.get(str(kind), ())}
    return (key for key in rope if key not in own and not _IN_ROPE.fullmatch(key))


def with_overrides(raw: Json, overrides: Json, model_type: str) -> dict[str, Any]:
    """A key that would change nothing, as a misspelt one, is refused."""
    if not overrides:
        return dict(raw)
    merged, given = _merge(raw, overrides, model_type), set(_keys_in(overrides))
    if types := sorted(overrides.keys() & {"dtype", "torch_dtype"}):
        raise SetupError(f"--hf-overrides can't set {types[0]}. Use --dtype.")
    for key, _ in _unknown_in(merged, load_config(merged, model_type)):
        if key.rpartition(".")[2] in given:
            raise SetupError(f"--hf-overrides sets {key}, which means nothing to this model.")
    return merged


def _keys_in(section: Json) -> Iterator[str]:
    for key, value in section.items():
        yield key
        yield from _keys_in(value) if isinstance(value, Mapping) else ()


def _merge(raw: Json, overrides: Json, model_type: str) -> dict[str, Any]:
    """Sections, such as text_config, are merged. A key of the text model reaches it from the top too."""
    config = load_config(raw, model_type)
    sections = {key for key, value in raw.items() if key in config.sub_configs and isinstance(value, Mapping)}
    nested = {key: dict(overrides[key]) for key in sections if isinstance(overrides.get(key), Mapping)}
    top = {key: value for key, value in overrides.items() if key not in nested}
    if "text_config" in sections:
        for key in top.keys() - _fields(config) - {"quantization_config", "model_type"}:
            nested.setdefault("text_config", {}).setdefault(key, top.pop(key))
    merged = {key: _override(raw[key], changes, getattr(config, key)) for key, changes in nested.items()}
    return _override(raw, top, config.get_text_config()) | merged


def _override(raw: Json, changes: Json, config: "PreTrainedConfig") -> dict[str, Any]:
    """RoPE has several spellings, and the one in the file must not win over the one in `changes`."""
    merged = {**raw, **changes}
    if changes.keys().isdisjoint((*_ROPE, *_FULL_THETAS, *_LOCAL_THETAS)):
        return merged
    if not hasattr(config, "rope_parameters"):
        raise SetupError("--hf-overrides changes RoPE, and this model has none.")
    new = next((changes[key] or {"rope_type": "default"} for key in _ROPE if key in changes), {})
    theta = _theta(changes, _FULL_THETAS)
    rope: Json = config.rope_parameters
    if _FULL in rope:  # It has a part for each type of layer. The old spellings are for one part each.
        parts = new if new.keys() & rope.keys() else {_FULL: new}
        local = _theta(changes, _LOCAL_THETAS)
        rope = {
            kind: _change(part, (theta if kind == _FULL else local) | parts.get(kind, {}))
            for kind, part in rope.items()
        }
    else:
        rope = _change(rope, theta | new)
    return {key: value for key, value in merged.items() if key not in _ROPE} | {"rope_parameters": rope}


def _theta(changes: Json, spellings: tuple[str, ...]) -> dict[str, Any]:
    return next(({"rope_theta": changes[key]} for key in spellings if key in changes), {})


def _change(rope: Json, new: Json) -> Json:
    """One that names its type stands by itself, but for what all types have."""
    if new.keys().isdisjoint(("rope_type", "type")):
        return {**rope, **new}
    common = "rope_theta", "mrope_section", "mrope_interleaved", "partial_rotary_factor"
    return {key: rope[key] for key in common if key in rope} | dict(new)


def _fields(config: "PreTrainedConfig") -> set[str]:
    names = {field.name for field in dataclasses.fields(config)}
    return {
        *names,
        *config.attribute_map,
        *config.attribute_map.values(),
        *_READ_BY.get(config.model_type, ()),
    }
