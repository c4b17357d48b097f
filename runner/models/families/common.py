"""Reads the keys that the config.json of nearly every family has."""

from collections.abc import Iterable
from typing import Any, get_args

from podline.runner.errors import SetupError
from podline.runner.models.config import (
    Activation,
    AttentionConfig,
    BlockConfig,
    Json,
    MlpConfig,
    ModelConfig,
)
from podline.runner.models.rope import Rope

SLIDING, FULL = "sliding_attention", "full_attention"


def size(raw: Json, key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int) or value < 1:
        raise SetupError(f"The model's config.json needs a positive whole number as {key}, not {value!r}.")
    return value


def refuse(raw: Json, *keys: str) -> None:
    for key in filter(raw.get, keys):
        raise SetupError(f"A model with {key} set to {raw[key]!r} is not supported.")


def layers(raw: Json) -> range:
    return range(size(raw, "num_hidden_layers"))


def layer_types(raw: Json, default: Iterable[str] = ()) -> list[str]:
    kinds = list(raw.get("layer_types") or default)
    if len(kinds) != len(layers(raw)) or not set(kinds) <= {SLIDING, FULL}:
        raise SetupError(f"The model's layer_types must give {SLIDING} or {FULL} for each of its layers.")
    return kinds


def attention(raw: Json, bias: bool = False, **differences: Any) -> AttentionConfig:
    refuse(raw, "per_layer_config")
    heads = size(raw, "num_attention_heads")
    head_dim = size(raw, "head_dim", size(raw, "hidden_size") // heads)
    usual = {"scale": head_dim**-0.5, "qkv_bias": bias, "output_bias": bias}
    return AttentionConfig(
        heads, size(raw, "num_key_value_heads", heads), head_dim, Rope.parse(raw), **usual | differences
    )


def mlp(
    raw: Json, key: str = "intermediate_size", activation_key: str = "hidden_act", **differences: Any
) -> MlpConfig:
    activation = raw[activation_key]
    if activation not in (known := get_args(Activation)):
        raise SetupError(
            f"The {activation_key} {activation!r} is not supported. These are: {', '.join(known)}."
        )
    return MlpConfig(size(raw, key), activation, **differences)


def decoder(
    raw: Json, blocks: Iterable[BlockConfig], stretches: bool = True, **differences: Any
) -> ModelConfig:
    """With `stretches`, max_position_embeddings is the length from before linear RoPE scaling."""
    if not raw.get("is_causal", True):
        raise SetupError("A model with is_causal set to false is not supported.")
    blocks, length = tuple(blocks), size(raw, "max_position_embeddings")
    rope = blocks[0].attention.rope
    if stretches and rope.kind == "linear":
        length = int(length * rope.factor)
    return ModelConfig(
        architecture="",
        blocks=blocks,
        hidden_size=size(raw, "hidden_size"),
        vocab_size=size(raw, "vocab_size"),
        norm_eps=raw["rms_norm_eps"],
        tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
        context_length=length,
        # Model cards add YaRN to a config, and leave its length as it was.
        longest_context=max(length, int(rope.trained_length * rope.factor) if rope.kind == "yarn" else 0),
        **differences,
    )
