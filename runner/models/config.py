"""What a model's config.json says, in the terms that the layers use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from podline.runner.errors import SetupError
from podline.runner.models.rope import Rope

Json = Mapping[str, Any]


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    norm_eps: float
    rope: Rope
    context_length: int
    tied_embeddings: bool
    sliding_window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden_size * (attention + 3 * self.mlp_size)

    @property
    def head_parameters(self) -> int:
        return self.hidden_size * self.vocab_size


def _dense(raw: Json) -> ModelConfig:
    if (activation := raw.get("hidden_act", "silu")) != "silu":
        raise SetupError(f"The activation {activation!r} is not supported. Only 'silu' is.")
    heads = _size(raw, "num_attention_heads")
    rope = Rope.parse(raw)
    positions = _size(raw, "max_position_embeddings")
    return ModelConfig(
        architecture=raw["architectures"][0],
        layers=_size(raw, "num_hidden_layers"),
        hidden_size=_size(raw, "hidden_size"),
        mlp_size=_size(raw, "intermediate_size"),
        heads=heads,
        kv_heads=_size(raw, "num_key_value_heads", heads),
        head_dim=_size(raw, "head_dim", _size(raw, "hidden_size") // heads),
        vocab_size=_size(raw, "vocab_size"),
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope=rope,
        # The other kinds of scaling state the stretched length themselves.
        context_length=int(positions * rope.factor) if rope.kind == "linear" else positions,
        tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
    )


def _llama(raw: Json) -> ModelConfig:
    bias = bool(raw.get("attention_bias"))
    return replace(_dense(raw), qkv_bias=bias, output_bias=bias, mlp_bias=bool(raw.get("mlp_bias")))


def _mistral(raw: Json) -> ModelConfig:
    return replace(_dense(raw), sliding_window=raw.get("sliding_window", 4096))


def _qwen2(raw: Json) -> ModelConfig:
    return replace(_dense(raw), qkv_bias=True, sliding_window=_qwen_window(raw))


def _qwen3(raw: Json) -> ModelConfig:
    bias = bool(raw.get("attention_bias"))
    config = _dense({"head_dim": 128, **raw})
    return replace(config, qkv_bias=bias, output_bias=bias, qk_norm=True, sliding_window=_qwen_window(raw))


def _qwen_window(raw: Json) -> int | None:
    if kinds := raw.get("layer_types"):
        slides = "sliding_attention" in kinds
    else:
        slides = raw.get("max_window_layers", 28) < raw["num_hidden_layers"]
    return raw.get("sliding_window", 4096) if slides and raw.get("use_sliding_window") else None


def _size(raw: Json, key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int) or value < 1:
        raise SetupError(f"The model's config.json needs a positive whole number as {key}, not {value!r}.")
    return value


FAMILIES: dict[str, Callable[[Json], ModelConfig]] = {
    "LlamaForCausalLM": _llama,
    "MistralForCausalLM": _mistral,
    "Qwen2ForCausalLM": _qwen2,
    "Qwen3ForCausalLM": _qwen3,
}


def parse_model_config(raw: Json) -> ModelConfig:
    architecture = (raw.get("architectures") or [None])[0]
    if architecture not in FAMILIES:
        raise SetupError(
            f"The architecture {architecture} is not supported. These are: {', '.join(FAMILIES)}."
        )
    if quantization := raw.get("quantization_config"):
        raise SetupError(f"Checkpoints quantized by {quantization.get('quant_method')} are not supported.")
    return FAMILIES[architecture](raw)
