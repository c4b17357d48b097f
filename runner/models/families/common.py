"""Reads the keys that the config.json of nearly every family has."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

from podline.runner.errors import SetupError
from podline.runner.models.config import Activation, BlockConfig, Experts, Json, MlpConfig, ModelConfig
from podline.runner.models.mixer_config import AttentionConfig
from podline.runner.models.rope import NO_ROPE, Rope

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
FUSED_GATE = ("gate_up_proj", "down_proj")
_ACTIVATION_ALIASES: Json = dict.fromkeys(("gelu_new", "gelu_fast"), "gelu_pytorch_tanh")


def size(raw: Json, key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int) or value < 1:
        raise SetupError(f"The model's config.json needs a positive whole number as {key}, not {value!r}.")
    return value


def refuse(raw: Json, *keys: str) -> None:
    for key in filter(raw.get, keys):
        raise SetupError(f"A model with {key} set to {raw[key]!r} is not supported. One without it is.")


def require(raw: Json, **values: Any) -> None:
    """For the keys that a model's own code reads, and transformers takes for granted."""
    for key, value in values.items():
        if raw.get(key, value) not in (value, None):
            raise SetupError(
                f"A model with {key} set to {raw[key]!r} is not supported. One with {value!r} is."
            )


def with_spare_layers(model: ModelConfig, count: int | None) -> ModelConfig:
    """After the last layer, checkpoints hold those that were trained to predict further tokens."""
    extra = range(model.layers, model.layers + (count or 0))
    return replace(model, spare_tensors=tuple(rf".*model\.layers\.{layer}\..*" for layer in extra))


def text_part(raw: Json, *types: str) -> Json:
    if (kind := raw["text_config"].get("model_type", types[0])) not in types:
        raise SetupError(f"This model's text_config must be of the type {types[0]!r}, not {kind!r}.")
    return raw["text_config"]


def without_encoder(raw: Json, text: ModelConfig) -> ModelConfig:
    """The text of a model that is laid out like LLaVA."""
    encoder = r"(model\.)?(vision_tower|vision_model|multi_modal_projector|mm_projector)\..*"
    return replace(
        text,
        tied_embeddings=bool(raw["tie_word_embeddings"]),
        prefix="language_model.model",
        head="language_model.lm_head",
        spare_tensors=(*text.spare_tensors, encoder),
        mtp=None,
    )


def layers(raw: Json) -> range:
    return range(size(raw, "num_hidden_layers"))


def by_layer(raw: Json, key: str, *known: str, default: Iterable[str] = ()) -> list[str]:
    kinds = list(raw.get(key) or default)
    if len(kinds) != len(layers(raw)) or not set(kinds) <= set(known):
        raise SetupError(f"The model's {key} must give {' or '.join(known)} for each of its layers.")
    return kinds


def layer_types(raw: Json, default: Iterable[str] = ()) -> list[str]:
    return by_layer(raw, "layer_types", SLIDING, FULL, default=default)


def windows(raw: Json, default: Iterable[str] = ()) -> list[int | None]:
    slides = (kind == SLIDING and raw["sliding_window"] is not None for kind in layer_types(raw, default))
    return [size(raw, "sliding_window") if each else None for each in slides]


def rope_flags(raw: Json) -> list[bool]:
    """Whether each layer has RoPE. The key's name misleads: 1 is for a layer that has it."""
    if len(flags := raw["no_rope_layers"]) < len(layers(raw)):
        raise SetupError("The model's no_rope_layers must give 0 or 1 for each of its layers.")
    return [bool(flags[layer]) for layer in layers(raw)]


def of_layer_type(raw: Json, kind: str) -> dict[str, Any]:
    """For a family whose types of layers each have their own RoPE."""
    if not (rope := raw["rope_parameters"].get(kind)):
        raise SetupError(f"The model's rope_parameters, or its rope_scaling, must have a part for {kind}.")
    return {**raw, "rope_parameters": rope}


def attention(
    raw: Json,
    bias: bool = False,
    partial_rope: bool = False,
    interleaved: bool = False,
    has_rope: bool = True,
    **differences: Any,
) -> AttentionConfig:
    refuse(raw, "per_layer_config")
    heads = size(raw, "num_attention_heads")
    head_dim = size(raw, "head_dim", size(raw, "hidden_size") // heads)
    usual = {"scale": head_dim**-0.5, "qkv_bias": bias, "output_bias": bias}
    kv_heads = size(raw, "num_key_value_heads", heads)
    rope = replace(Rope.parse(raw, partial_rope), interleaved=interleaved) if has_rope else NO_ROPE
    config = AttentionConfig(heads, kv_heads, head_dim, rope, **usual | differences)
    if any(2 * len(each) != config.rotary_dim for each in (rope.stretches, rope.long_stretches) if each):
        raise SetupError(
            f"The model's short_factor and long_factor must each have {config.rotary_dim // 2} numbers."
        )
    if has_rope and (config.rotary_dim % 2 or not config.rotary_dim):
        raise SetupError(
            f"RoPE turns pairs of numbers, and this model gives it {config.rotary_dim} in a head."
        )
    return config


def attentions_by_type(raw: Json, **differences: Any) -> list[AttentionConfig]:
    """Each layer's, with the RoPE and the window of its type."""
    return [
        attention(of_layer_type(raw, kind), raw["attention_bias"], window=window, **differences)
        for kind, window in zip(layer_types(raw), windows(raw), strict=True)
    ]


def mlp(
    raw: Json, key: str = "intermediate_size", activation_key: str = "hidden_act", **differences: Any
) -> MlpConfig:
    activation = _ACTIVATION_ALIASES.get(raw[activation_key]) or raw[activation_key]
    if activation not in (known := get_args(Activation)):
        raise SetupError(
            f"The {activation_key} {activation!r} is not supported. These are: {', '.join(known)}."
        )
    return MlpConfig(size(raw, key), activation, **differences)


def grouped_experts(raw: Json, normalize: bool, by_groups: bool = True, **differences: Any) -> Experts:
    """By DeepSeek's keys, which many families have taken over."""
    groups, chosen_groups = (size(raw, key) if by_groups else 1 for key in ("n_group", "topk_group"))
    count, chosen = size(raw, "n_routed_experts"), size(raw, "num_experts_per_tok")
    if count % groups or chosen > count // groups * chosen_groups:
        raise SetupError(
            "The model's n_group and topk_group don't leave num_experts_per_tok experts to choose."
        )
    gain = float(raw["routed_scaling_factor"])
    return Experts(count, chosen, normalize, gain, groups, chosen_groups, **differences)


def steered_experts(raw: Json, **differences: Any) -> Experts:
    """As in DeepSeek-V3, a learnt bias steers the choice."""
    require(raw, scoring_func="sigmoid", topk_method="noaux_tc")
    steering: Json = {"scoring": "sigmoid", "correction": "gate.e_score_correction_bias"}
    return grouped_experts(raw, raw["norm_topk_prob"], **steering, **differences)


def ungated_mlp(raw: Json) -> MlpConfig:
    return mlp(raw, bias=raw["mlp_bias"], gated=False, projections=("up_proj", "down_proj"))


def listed_mlps(raw: Json, sparse: MlpConfig) -> list[MlpConfig]:
    return [mlp(raw) if is_dense else sparse for is_dense in listed_dense_layers(raw)]


def listed_dense_layers(raw: Json) -> list[bool]:
    return [kind == "dense" for kind in by_layer(raw, "mlp_layer_types", "dense", "sparse")]


def alike(raw: Json, mixer: AttentionConfig, own_mlp: MlpConfig, **differences: Any) -> ModelConfig:
    """A decoder whose blocks are all of one kind."""
    return decoder(raw, (BlockConfig(mixer, own_mlp) for _ in layers(raw)), **differences)


def decoder(
    raw: Json,
    blocks: Iterable[BlockConfig],
    stretches: bool = True,
    eps_key: str = "rms_norm_eps",
    **differences: Any,
) -> ModelConfig:
    """With `stretches`, max_position_embeddings is the length from before linear RoPE scaling."""
    if not raw.get("is_causal", True):
        raise SetupError("A model with is_causal set to false is not supported.")
    blocks, length = tuple(blocks), size(raw, "max_position_embeddings")
    ropes = (block.attention.rope for block in blocks if isinstance(block.attention, AttentionConfig))
    if (rope := next(ropes, None)) is None:
        raise SetupError(f"A model with no {FULL} among its layer_types is not supported.")
    if stretches and rope.kind == "linear":
        length = int(length * rope.factor)
    return ModelConfig(
        architecture="",
        blocks=blocks,
        hidden_size=size(raw, "hidden_size"),
        vocab_size=size(raw, "vocab_size"),
        norm_eps=raw[eps_key],
        tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
        # Past that length, LongRoPE changes the answers to short prompts too, so it has to be asked for.
        context_length=min(length, rope.trained_length) if rope.long_stretches else length,
        # Model cards add YaRN to a config, and leave its length as it was.
        longest_context=max(length, int(rope.trained_length * rope.factor) if rope.kind == "yarn" else 0),
        **differences,
    )
