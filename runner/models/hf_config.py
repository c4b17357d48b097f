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
)
# What a model's makers and their tools note for themselves.
_NOTES = re.compile(r"_.*|.*_token_id|.*_version|unsloth.*|auto_map|transformers\.js_config|is_llama_config")


def load_config(raw: Json, model_type: str) -> "PreTrainedConfig":
    kind = _config_class(model_type)
    try:
        return kind(**{key: copy.deepcopy(value) for key, value in raw.items() if key != "model_type"})
    except Exception as error:  # Its checks raise errors of many types.
        raise SetupError(
            f"transformers refuses the model's config.json: {' '.join(str(error).split())}"
        ) from None


def unknown_keys(raw: Json, model_type: str) -> Iterator[str]:
    """Those that are set, and that neither transformers nor a family reads."""
    kind = _config_class(model_type)
    text = _text_class(kind)
    fields = _fields(kind) | (_fields(text) if text and "text_config" not in raw else set())
    for key, value in raw.items():
        if key == "text_config" and text and isinstance(value, Mapping):
            yield from (f"{key}.{each}" for each in unknown_keys(value, text.model_type))
        elif value and key not in fields and not (_READ.fullmatch(key) or _NOTES.fullmatch(key)):
            yield key


def with_overrides(raw: Json, overrides: Json, model_type: str) -> dict[str, Any]:
    """Sections, such as text_config, are merged. A key of the text model reaches it from the top too."""
    kind = _config_class(model_type)
    sections = {key for key, value in raw.items() if key in kind.sub_configs and isinstance(value, Mapping)}
    nested = {key: dict(overrides[key]) for key in sections if isinstance(overrides.get(key), Mapping)}
    top = {key: value for key, value in overrides.items() if key not in nested}
    if "text_config" in sections:
        for key in top.keys() - _fields(kind) - {"quantization_config", "model_type"}:
            nested.setdefault("text_config", {}).setdefault(key, top.pop(key))
    return _override(raw, top) | {key: _override(raw[key], changes) for key, changes in nested.items()}


def _override(raw: Json, changes: Json) -> dict[str, Any]:
    """RoPE has two spellings, and the one in the file must not win over the other in `changes`."""
    merged = {key: value for key, value in {**raw, **changes}.items() if key not in _ROPE}
    old = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    new = next((changes[key] or {} for key in _ROPE if key in changes), None)
    if new is None and "rope_theta" not in changes:
        return {**raw, **changes}

    def change(rope: Json) -> Json:
        kept = {key: rope[key] for key in ("rope_theta", "mrope_section") if key in rope}
        theta = {"rope_theta": changes["rope_theta"]} if "rope_theta" in changes else {}
        return {**rope, **theta} if new is None else {**kept, **theta, **new}

    if new and "full_attention" in new:
        return merged | {"rope_parameters": new}
    if "full_attention" in old:  # The old spelling means these layers alone.
        return merged | {"rope_parameters": {**old, "full_attention": change(old["full_attention"])}}
    return merged | {"rope_scaling": change(old)}


def _config_class(model_type: str) -> type["PreTrainedConfig"]:
    from transformers import CONFIG_MAPPING  # It brings torch, which a stage does without.

    return CONFIG_MAPPING[model_type]


def _text_class(kind: type["PreTrainedConfig"]) -> type["PreTrainedConfig"] | None:
    text = kind.sub_configs.get("text_config")
    return text and (text if hasattr(text, "model_type") else _config_class("llama"))


def _fields(kind: type["PreTrainedConfig"]) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)} | kind.attribute_map.keys()
