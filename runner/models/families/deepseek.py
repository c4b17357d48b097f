"""DeepSeek-V2 to V3.2 and Kimi K2: latent attention, and experts chosen from groups, beside shared ones."""

from collections.abc import Sequence
from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig, MtpConfig
from podline.runner.models.families.common import (
    attention,
    by_layer,
    decoder,
    grouped_experts,
    layers,
    listed_dense_layers,
    mlp,
    refuse,
    require,
    size,
    steered_experts,
    text_part,
    with_spare_layers,
    without_encoder,
)
from podline.runner.models.mixer_config import AttentionConfig, IndexerConfig, Latent


def deepseek_v2(raw: Json) -> ModelConfig:
    refuse(raw, "norm_topk_prob", "mlp_bias")
    if (method := raw["topk_method"]) not in ("greedy", "group_limited_greedy"):
        raise SetupError(f"The topk_method {method!r} is not supported.")
    require(raw, scoring_func="softmax")
    experts = grouped_experts(raw, normalize=False, by_groups=method != "greedy")
    return _with_experts(raw, latent_attention(raw, interleaved=True), (), experts)


def deepseek_v3(raw: Json, dense_layers: Sequence[bool] = ()) -> ModelConfig:
    return with_steered_experts(raw, latent_attention(raw, raw["rope_interleave"]), dense_layers)


def deepseek_v32(raw: Json, interleaved_indexer: bool = False) -> ModelConfig:
    require(raw, rope_interleave=True, indexer_rope_interleave=interleaved_indexer)
    by_layer(raw, "layer_types", "indexed_attention")
    size(raw, "q_lora_rank")
    heads, head_dim, picks = (size(raw, f"index_{name}") for name in ("n_heads", "head_dim", "topk"))
    mixer = latent_attention(raw, interleaved=True)
    indexer = IndexerConfig(heads, head_dim, picks, interleaved_indexer)
    if head_dim < mixer.rotary_dim or head_dim % 2:
        raise SetupError("The model's index_head_dim must be even, and no less than its qk_rope_head_dim.")
    return with_steered_experts(raw, replace(mixer, indexer=indexer), listed_dense_layers(raw))


def text_of_kimi_k25(raw: Json) -> ModelConfig:
    return without_encoder(raw, deepseek_v3(text_part(raw, "deepseek_v3", "kimi_k2")))


def with_steered_experts(raw: Json, mixer: AttentionConfig, dense_layers: Sequence[bool] = ()) -> ModelConfig:
    """All of DeepSeek-V3 but its attention."""
    model = _with_experts(raw, mixer, dense_layers, steered_experts(raw))
    if not (heads := raw.get("num_nextn_predict_layers") or raw.get("num_mtp_layers")):
        return model
    name = f"{model.prefix}.layers.{model.layers}"
    parts = (f"{name}.{part}" for part in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))
    return replace(with_spare_layers(model, heads), mtp=MtpConfig(mixer, model.blocks[-1].mlp, name, *parts))


def _with_experts(
    raw: Json, mixer: AttentionConfig, dense_layers: Sequence[bool], experts: Experts
) -> ModelConfig:
    require(raw, moe_layer_freq=1)
    experts = replace(
        experts, shared_size=(raw.get("n_shared_experts") or 0) * size(raw, "moe_intermediate_size")
    )
    dense, sparse = mlp(raw), mlp(raw, "moe_intermediate_size", experts=experts)
    dense_layers = dense_layers or [layer < raw["first_k_dense_replace"] for layer in layers(raw)]
    return decoder(raw, (BlockConfig(mixer, dense if is_dense else sparse) for is_dense in dense_layers))


def latent_attention(raw: Json, interleaved: bool, norm_eps: float = 1e-6) -> AttentionConfig:
    refuse(raw, "attention_bias")
    head_dim, rope_dim = size(raw, "qk_nope_head_dim"), size(raw, "qk_rope_head_dim")
    latent = Latent(
        raw["q_lora_rank"], size(raw, "kv_lora_rank"), rope_dim, size(raw, "v_head_dim"), norm_eps
    )
    plain = attention({**raw, "head_dim": head_dim}, interleaved=interleaved, latent=latent)
    return replace(plain, scale=(head_dim + rope_dim) ** -0.5 * plain.rope.whole_head_gain**2)
