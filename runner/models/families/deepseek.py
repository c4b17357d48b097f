"""DeepSeek-V2 and V3: latent attention, and experts chosen from groups, beside shared ones."""

from dataclasses import replace
from typing import Any

from podline.runner.errors import SetupError
from podline.runner.models.config import AttentionConfig, BlockConfig, Experts, Json, Latent, ModelConfig
from podline.runner.models.families.common import attention, decoder, layers, mlp, refuse, size


def deepseek_v2(raw: Json) -> ModelConfig:
    refuse(raw, "norm_topk_prob", "mlp_bias")
    if (method := raw["topk_method"]) not in ("greedy", "group_limited_greedy"):
        raise SetupError(f"The topk_method {method!r} is not supported.")
    _require(raw, scoring_func="softmax")
    return _deepseek(raw, interleaved=True, normalize=False, **({} if method == "greedy" else _groups(raw)))


def deepseek_v3(raw: Json) -> ModelConfig:
    _require(raw, scoring_func="sigmoid", topk_method="noaux_tc")
    routing = {"normalize": raw["norm_topk_prob"], "scoring": "sigmoid", **_groups(raw)}
    model = _deepseek(raw, raw["rope_interleave"], **routing)
    # After the last layer, checkpoints hold those that were trained to predict further tokens.
    extra = range(model.layers, model.layers + (raw.get("num_nextn_predict_layers") or 0))
    return replace(model, spare_tensors=tuple(rf"model\.layers\.{layer}\..*" for layer in extra))


def _require(raw: Json, **values: Any) -> None:
    """For the keys that DeepSeek's own code reads, and transformers takes for granted."""
    refuse(raw, *(key for key, value in values.items() if raw.get(key, value) != value))


def _groups(raw: Json) -> dict[str, int]:
    return {"groups": size(raw, "n_group"), "chosen_groups": size(raw, "topk_group")}


def _deepseek(raw: Json, interleaved: bool, **routing: Any) -> ModelConfig:
    _require(raw, moe_layer_freq=1)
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
    return decoder(raw, (BlockConfig(_latent_attention(raw, interleaved), each) for each in mlps))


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
