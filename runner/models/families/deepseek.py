"""DeepSeek-V2 and V3: latent attention, and experts chosen from groups, beside shared ones."""

from dataclasses import replace
from typing import Any

from podline.runner.errors import SetupError
from podline.runner.models.config import AttentionConfig, BlockConfig, Experts, Json, Latent, ModelConfig
from podline.runner.models.families.common import attention, decoder, layers, mlp, refuse, size


def deepseek_v2(raw: Json) -> ModelConfig:
    refuse(raw, "norm_topk_prob", "mlp_bias")
    if (method := raw.get("topk_method", "greedy")) not in ("greedy", "group_limited_greedy"):
        raise SetupError(f"The topk_method {method!r} is not supported.")
    return _deepseek(raw, normalize=False, **({} if method == "greedy" else _groups(raw)))


def deepseek_v3(raw: Json) -> ModelConfig:
    model = _deepseek(raw, normalize=raw.get("norm_topk_prob", True), scoring="sigmoid", **_groups(raw))
    # After the last layer, checkpoints hold those that were trained to predict further tokens.
    extra = range(model.layers, model.layers + (raw.get("num_nextn_predict_layers") or 0))
    return replace(model, spare_tensors=tuple(rf"model\.layers\.{layer}\..*" for layer in extra))


def _groups(raw: Json) -> dict[str, int]:
    return {"groups": size(raw, "n_group"), "chosen_groups": size(raw, "topk_group")}


def _deepseek(raw: Json, **routing: Any) -> ModelConfig:
    experts = Experts(
        size(raw, "n_routed_experts"),
        size(raw, "num_experts_per_tok"),
        gain=float(raw.get("routed_scaling_factor", 1)),
        shared_size=(raw.get("n_shared_experts") or 0) * size(raw, "moe_intermediate_size"),
        **routing,
    )
    dense, sparse = mlp(raw), mlp(raw, "moe_intermediate_size", experts=experts)
    mlps = (dense if layer < raw.get("first_k_dense_replace", 0) else sparse for layer in layers(raw))
    return decoder(raw, (BlockConfig(_latent_attention(raw), each) for each in mlps))


def _latent_attention(raw: Json) -> AttentionConfig:
    refuse(raw, "attention_bias")
    head_dim, rope_dim = size(raw, "qk_nope_head_dim"), size(raw, "qk_rope_head_dim")
    latent = Latent(
        raw.get("q_lora_rank", 1536), size(raw, "kv_lora_rank"), rope_dim, size(raw, "v_head_dim")
    )
    plain = attention({**raw, "head_dim": head_dim}, latent=latent)
    return replace(
        plain,
        rope=replace(plain.rope, interleaved=raw.get("rope_interleave", True)),
        scale=(head_dim + rope_dim) ** -0.5 * plain.rope.whole_head_gain**2,
    )
