"""Kimi Linear and K3: mostly Kimi Delta Attention, with latent attention without RoPE in between."""

from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.kv.spec import Recurrent
from podline.runner.loading.naming import Naming
from podline.runner.models.config import (
    AttentionResiduals,
    BlockConfig,
    Json,
    LatentExperts,
    MlpConfig,
    ModelConfig,
    Wiring,
)
from podline.runner.models.families.common import (
    FULL,
    LINEAR,
    by_layer,
    decoder,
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
from podline.runner.models.families.deepseek import latent_attention
from podline.runner.models.families.mistral import MIXTRAL_NAMES
from podline.runner.models.gating import Situ
from podline.runner.models.mixer_config import AttentionConfig, KimiDeltaConfig, MixerConfig

_USUAL_KEYS = {
    "max_position_embeddings": "model_max_length",
    "n_group": "num_expert_group",
    "n_routed_experts": "num_experts",
    "norm_topk_prob": "moe_renormalize",
    "num_experts_per_tok": "num_experts_per_token",
}


def kimi_linear(raw: Json, latent_norm_eps: float = 1e-6) -> ModelConfig:
    raw = {**raw, **{usual: raw[own] for usual, own in _USUAL_KEYS.items()}}
    require(raw, mla_use_nope=True, moe_layer_freq=1, moe_router_activation_func="sigmoid")
    require(raw, use_grouped_topk=True, topk_method="noaux_tc")
    refuse(raw, "dsa_config")
    mixers: dict[str, MixerConfig] = {FULL: _attention(raw, latent_norm_eps), LINEAR: _delta_attention(raw)}
    kinds, (dense, sparse) = by_layer(raw, "layer_types", *mixers), _mlps(raw)
    every = raw.get("attn_res_block_size") is not None and size(raw, "attn_res_block_size")
    blocks = (
        BlockConfig(mixers[kind], dense if is_dense else sparse, bool(every) and layer % every == 0)
        for layer, (kind, is_dense) in enumerate(zip(kinds, listed_dense_layers(raw), strict=True))
    )
    naming = Naming(joined=(("conv1d", "q_conv1d", "k_conv1d", "v_conv1d"),))
    model = decoder(
        raw, blocks, wiring=Wiring(streams=AttentionResiduals() if every else None), naming=naming
    )
    return with_spare_layers(model, raw.get("num_nextn_predict_layers"))


def text_of_kimi_k3(raw: Json) -> ModelConfig:
    """vLLM's model gives the latents' norms the eps of all others, and transformers' Kimi Linear doesn't."""
    text = text_part(raw, "kimi_linear")
    return without_encoder(raw, kimi_linear(text, text["rms_norm_eps"]))


def _attention(raw: Json, norm_eps: float) -> AttentionConfig:
    """It has the numbers that RoPE would turn, and they stand still."""
    still = {**raw, "rope_parameters": {"rope_theta": 1.0}, "partial_rotary_factor": None}
    mixer = latent_attention(still, interleaved=False, norm_eps=norm_eps)
    gate = "g_proj" if raw.get("mla_use_output_gate") else None
    return replace(mixer, rope=replace(mixer.rope, turning_share=0.0), gate=gate)


def _delta_attention(raw: Json) -> KimiDeltaConfig:
    heads, head_dim, taps = (
        size(raw, f"linear_{name}") for name in ("num_heads", "head_dim", "conv_kernel_dim")
    )
    own = raw.get("linear_attn_config") or {}
    if (least := own.get("gate_lower_bound")) is not None and least >= 0:
        raise SetupError(f"The model's gate_lower_bound must be below 0, not {least}.")
    state = Recurrent(heads, 1, head_dim, head_dim, taps, decays=head_dim)
    return KimiDeltaConfig(state, bool(own.get("use_full_rank_gate")), least)


def _mlps(raw: Json) -> tuple[MlpConfig, MlpConfig]:
    gating = None
    if raw["hidden_act"] == "situ":
        gating = Situ(raw.get("activation_situ_beta") or 1.0, raw.get("activation_situ_linear_beta"))
    else:
        require(raw, hidden_act="silu")
    dense = mlp({**raw, "hidden_act": "silu"}, gating=gating)
    experts = steered_experts(
        raw,
        shared_size=(raw["num_shared_experts"] or 0) * size(raw, "moe_intermediate_size"),
        shared_projections=dense.projections,
    )
    if raw.get("routed_expert_hidden_size") is not None:
        names = (f"routed_expert_{part}" for part in ("down_proj", "up_proj", "norm"))
        latent = LatentExperts(size(raw, "routed_expert_hidden_size"), *names)
        experts = replace(
            experts, latent=latent if raw.get("latent_moe_use_norm") else replace(latent, norm=None)
        )
    return dense, replace(dense, size=raw["moe_intermediate_size"], experts=experts, **MIXTRAL_NAMES)
