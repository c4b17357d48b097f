"""Qwen2, Qwen3 and Qwen3-MoE."""

from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig
from podline.runner.models.families.common import attention, decoder, layers, mlp, size, windows


def qwen2(raw: Json) -> ModelConfig:
    attentions = (attention(raw, qkv_bias=True, output_bias=False, window=each) for each in windows(raw))
    return decoder(raw, (BlockConfig(each, mlp(raw)) for each in attentions))


def qwen3(raw: Json) -> ModelConfig:
    attentions = (attention(raw, raw["attention_bias"], qk_norm=True, window=each) for each in windows(raw))
    return decoder(raw, (BlockConfig(each, mlp(raw)) for each in attentions))


def qwen3_moe(raw: Json) -> ModelConfig:
    count = size(raw, "num_local_experts")
    experts = Experts(count, size(raw, "num_experts_per_tok"), normalize=raw["norm_topk_prob"])
    dense_layers, step = raw["mlp_only_layers"], size(raw, "decoder_sparse_step")

    def block(layer: int) -> BlockConfig:
        is_dense = layer in dense_layers or (layer + 1) % step
        return BlockConfig(
            attention(raw, raw["attention_bias"], qk_norm=True, window=raw["sliding_window"]),
            mlp(raw) if is_dense else mlp(raw, "moe_intermediate_size", experts=experts),
        )

    return decoder(raw, map(block, layers(raw)))
