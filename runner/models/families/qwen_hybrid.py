"""Qwen3-Next and Qwen3.5: mostly Gated DeltaNet layers, with gated attention in between."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.kv.spec import Recurrent
from podline.runner.models.config import BlockConfig, Json, MlpConfig, ModelConfig, MtpConfig
from podline.runner.models.families.common import (
    FULL,
    LINEAR,
    attention,
    by_layer,
    decoder,
    layers,
    mlp,
    require,
    size,
)
from podline.runner.models.families.qwen import (
    sparse_in_steps,
    with_gated_shared_expert,
    with_interleaved_positions,
)
from podline.runner.models.mixer_config import DeltaNetConfig
from podline.runner.vision.config import Qwen3Vision

_MTP_PARTS = ("layers.0", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def qwen3_next(raw: Json) -> ModelConfig:
    mlps = sparse_in_steps(raw, with_gated_shared_expert(raw, raw["norm_topk_prob"]))
    return _hybrid(raw, mlps, fused=True)


def qwen3_5_text(raw: Json) -> ModelConfig:
    return _hybrid(raw, [mlp(raw)] * len(layers(raw)), fused=False)


def qwen3_5_moe_text(raw: Json) -> ModelConfig:
    require(raw, norm_topk_prob=True, mlp_only_layers=[])
    return _hybrid(raw, [with_gated_shared_expert(raw, normalize=True)] * len(layers(raw)), fused=False)


def qwen3_5(raw: Json, text: Callable[[Json], ModelConfig] = qwen3_5_text) -> ModelConfig:
    require(raw["vision_config"], deepstack_visual_indexes=[])
    vision = Qwen3Vision.parse(
        {**raw, "vision_config": {**raw["vision_config"], "deepstack_visual_indexes": []}}
    )
    return with_interleaved_positions(raw, text(raw["text_config"]), [11, 11, 10], vision)


def qwen3_5_moe(raw: Json) -> ModelConfig:
    return qwen3_5(raw, qwen3_5_moe_text)


def _hybrid(raw: Json, mlps: Sequence[MlpConfig], fused: bool) -> ModelConfig:
    require(raw, hidden_act="silu", attn_output_gate=True, mtp_use_dedicated_embeddings=False)
    kinds = by_layer(raw, "layer_types", LINEAR, FULL)
    keys, values, key_dim, value_dim, taps = (
        size(raw, f"linear_{name}")
        for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    )
    if values % keys:
        raise SetupError("The model's linear_num_value_heads must be a multiple of its linear_num_key_heads.")
    linear = DeltaNetConfig(Recurrent(keys, values // keys, key_dim, value_dim, taps), fused)
    full = attention(raw, raw["attention_bias"], partial_rope=True, qk_norm=True, output_gate=True)
    blocks = (
        BlockConfig(full if kind == FULL else linear, own) for kind, own in zip(kinds, mlps, strict=True)
    )
    model = decoder(raw, blocks, norm_offset=1.0, spare_tensors=(r"mtp\..*",))
    if raw.get("mtp_num_hidden_layers") == 0:
        return model
    return replace(model, mtp=MtpConfig(full, mlps[0], *(f"mtp.{part}" for part in _MTP_PARTS)))
