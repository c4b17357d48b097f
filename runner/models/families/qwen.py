"""Qwen2, Qwen3 and Qwen3-MoE."""

from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig
from podline.runner.models.families.common import (
    FULL,
    SLIDING,
    attention,
    decoder,
    layer_types,
    layers,
    mlp,
    size,
)


def qwen2(raw: Json) -> ModelConfig:
    attentions = (attention(raw, qkv_bias=True, output_bias=False, window=each) for each in _windows(raw))
    return decoder(raw, (BlockConfig(each, mlp(raw)) for each in attentions))


def qwen3(raw: Json) -> ModelConfig:
    raw = {"head_dim": 128, **raw}
    attentions = (attention(raw, qk_norm=True, window=each) for each in _windows(raw))
    return decoder(raw, (BlockConfig(each, mlp(raw)) for each in attentions))


def qwen3_moe(raw: Json) -> ModelConfig:
    count = size(raw, "num_experts", raw.get("num_local_experts"))
    experts = Experts(count, size(raw, "num_experts_per_tok"), normalize=bool(raw.get("norm_topk_prob")))
    dense_layers, step = raw.get("mlp_only_layers") or (), size(raw, "decoder_sparse_step", 1)

    def block(layer: int) -> BlockConfig:
        is_dense = layer in dense_layers or (layer + 1) % step
        return BlockConfig(
            attention(raw, qk_norm=True, window=_window(raw)),
            mlp(raw) if is_dense else mlp(raw, "moe_intermediate_size", experts=experts),
        )

    return decoder(raw, map(block, layers(raw)))


def _window(raw: Json) -> int | None:
    return raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None


def _windows(raw: Json) -> list[int | None]:
    usual = (FULL if layer < raw.get("max_window_layers", 28) else SLIDING for layer in layers(raw))
    return [_window(raw) if kind == SLIDING else None for kind in layer_types(raw, usual)]
