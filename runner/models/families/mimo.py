"""MiMo-V2: short windows with sinks between full layers, and values that are narrower than keys."""

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Json, ModelConfig
from podline.runner.models.families.common import (
    FULL,
    SLIDING,
    attention,
    decoder,
    layer_types,
    listed_dense_layers,
    listed_mlps,
    mlp,
    of_layer_type,
    refuse,
    require,
    size,
    steered_experts,
    windows,
)
from podline.runner.models.mixer_config import AttentionConfig


def mimo_v2_flash(raw: Json) -> ModelConfig:
    _check_own_keys(raw)
    if size(raw, "v_head_dim") > size(raw, "head_dim"):
        raise SetupError("A model whose v_head_dim is more than its head_dim is not supported.")
    mixers = (
        _attention(raw, kind, window) for kind, window in zip(layer_types(raw), windows(raw), strict=True)
    )
    mlps = listed_mlps(raw, mlp(raw, "moe_intermediate_size", experts=steered_experts(raw)))
    return decoder(raw, map(BlockConfig, mixers, mlps), spare_tensors=(r"model\.mtp\..*",))


def _attention(raw: Json, kind: str, window: int | None) -> AttentionConfig:
    kv_heads, gain = size(raw, "num_key_value_heads") * (1 + (kind == SLIDING)), raw["attention_value_scale"]
    return attention(
        of_layer_type(raw, kind) | {"num_key_value_heads": kv_heads, "partial_rotary_factor": 0.334},
        partial_rope=True,
        qkv_bias=raw["attention_bias"],
        window=window,
        sinks=kind == SLIDING,
        value_dim=raw["v_head_dim"],
        value_gain=1.0 if gain is None else gain,
    )


def _check_own_keys(raw: Json) -> None:
    """Those of the model's own code, in whose place transformers has defaults."""
    full, sliding = (of_layer_type(raw, kind)["rope_parameters"] for kind in (FULL, SLIDING))
    refuse(raw, "n_shared_experts", "add_full_attention_sink_bias")
    require(
        raw,
        add_swa_attention_sink_bias=True,
        hybrid_layer_pattern=[int(kind == SLIDING) for kind in layer_types(raw)],
        layernorm_epsilon=raw["rms_norm_eps"],
        moe_layer_freq=[int(not is_dense) for is_dense in listed_dense_layers(raw)],
        partial_rotary_factor=full.get("partial_rotary_factor", 0.334),
        rope_theta=full.get("rope_theta"),
        swa_head_dim=raw["head_dim"],
        swa_num_attention_heads=raw["num_attention_heads"],
        swa_num_key_value_heads=2 * size(raw, "num_key_value_heads"),
        swa_rope_theta=sliding.get("rope_theta"),
        swa_v_head_dim=raw["v_head_dim"],
    )
