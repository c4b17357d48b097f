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


def layer_types(raw: Json, default: Iterable[str]) -> list[str]:
    kinds = list(raw.get("layer_types") or default)
    if len(kinds) != len(layers(raw)) or not set(kinds) <= {SLIDING, FULL}:
        raise SetupError(f"The model's layer_types must give {SLIDING} or {FULL} for each of its layers.")
    return kinds


def attention(raw: Json, **differences: Any) -> AttentionConfig:
    heads = size(raw, "num_attention_heads")
    head_dim = size(raw, "head_dim", size(raw, "hidden_size") // heads)
    bias = bool(raw.get("attention_bias"))
    usual = {"scale": head_dim**-0.5, "qkv_bias": bias, "output_bias": bias}
    return AttentionConfig(
        heads, size(raw, "num_key_value_heads", heads), head_dim, Rope.parse(raw), **usual | differences
    )


def mlp(raw: Json, key: str = "intermediate_size", **differences: Any) -> MlpConfig:
    activation = raw.get("hidden_activation") or raw.get("hidden_act", "silu")
    if activation not in (known := get_args(Activation)):
        raise SetupError(f"The activation {activation!r} is not supported. These are: {', '.join(known)}.")
    return MlpConfig(size(raw, key), activation, **differences)


def _stretched_length(raw: Json) -> int:
    """The other kinds of scaling state it themselves."""
    rope = Rope.parse(raw)
    return int(size(raw, "max_position_embeddings") * (rope.factor if rope.kind == "linear" else 1))


def decoder(
    raw: Json, blocks: Iterable[BlockConfig], context_length: int = 0, **differences: Any
) -> ModelConfig:
    return ModelConfig(
        architecture="",
        blocks=tuple(blocks),
        hidden_size=size(raw, "hidden_size"),
        vocab_size=size(raw, "vocab_size"),
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
        context_length=context_length or _stretched_length(raw),
        **differences,
    )
