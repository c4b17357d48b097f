"""DeepSeek-V2, V3 and Kimi K2: latent attention, and experts chosen from groups, beside shared ones."""

from dataclasses import replace
from typing import Any

from podline.runner.errors import SetupError
from podline.runner.models.config import AttentionConfig, BlockConfig, Experts, Json, Latent, ModelConfig
from podline.runner.models.families.common import (
    attention,
    decoder,
    layers,
    mlp,
    refuse,
    require,
    size,
    text_part,
    with_spare_layers,
    without_encoder,
)


def deepseek_v2(raw: Json) -> ModelConfig:
    refuse(raw, "norm_topk_prob", "mlp_bias")
    if (method := raw["topk_method"]) not in ("greedy", "group_limited_greedy"):
        raise SetupError(f"The topk_method {method!r} is not supported.")
    require(raw, scoring_func="softmax")
    mixer, groups = _latent_attention(raw, interleaved=True), {} if method == "greedy" else _groups(raw)
    return _with_experts(raw, mixer, normalize=False, **groups)


def deepseek_v3(raw: Json) -> ModelConfig:
    return with_steered_experts(raw, _latent_attention(raw, raw["rope_interleave"]))


def text_of_kimi_k25(raw: Json) -> ModelConfig:
    return without_encoder(raw, deepseek_v3(text_part(raw, "deepseek_v3", "kimi_k2")))


def with_steered_experts(raw: Json, mixer: AttentionConfig) -> ModelConfig:
    """All of DeepSeek-V3 but its attention."""
    require(raw, scoring_func="sigmoid", topk_method="noaux_tc")
    model = _with_experts(raw, mixer, normalize=raw["norm_topk_prob"], scoring="sigmoid", **_groups(raw))
    return with_spare_layers(model, raw.get("num_nextn_predict_layers") or raw.get("num_mtp_layers"))


def _groups(raw: Json) -> dict[str, int]:
    return {"groups": size(raw, "n_group"), "chosen_groups": size(raw, "topk_group")}


def _with_experts(raw: Json, mixer: AttentionConfig, **routing: Any) -> ModelConfig:
    require(raw, moe_layer_freq=1)
    experts = Experts(
        size(raw, "n_routed_experts"),
        size(raw, "num_experts_per_tok"),
        gain=float(raw["routed_scaling_factor"]),
        shared_size=(raw.get("n_shared_experts") or 0) * size(raw, "moe_intermediate_size"),
        **routing,
    )
    if (
        experts.count % experts.groups
        or experts.chosen > experts.count // experts.groups * experts.chosen_groups
    ):
        raise SetupError(
            "The model's n_group and topk_group don't leave num_experts_per_tok experts to choose."
        )
    dense, sparse = mlp(raw), mlp(raw, "moe_intermediate_size", experts=experts)
    mlps = (dense if layer < raw["first_k_dense_replace"] else sparse for layer in layers(raw))
    return decoder(raw, (BlockConfig(mixer, each) for each in mlps))


def _latent_attention(raw: Json, interleaved: bool) -> AttentionConfig:
    refuse(raw, "attention_bias")
    head_dim, rope_dim = size(raw, "qk_nope_head_dim"), size(raw, "qk_rope_head_dim")
    latent = Latent(raw["q_lora_rank"], size(raw, "kv_lora_rank"), rope_dim, size(raw, "v_head_dim"))
    plain = attention({**raw, "head_dim": head_dim}, latent=latent)
    return replace(
        plain,
        rope=replace(plain.rope, interleaved=interleaved),
        scale=(head_dim + rope_dim) ** -0.5 * plain.rope.whole_head_gain**2,
    )
