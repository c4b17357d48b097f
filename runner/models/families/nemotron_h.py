"""Nemotron-H and Nemotron 3. Each layer is one thing: Mamba-2, attention without RoPE, an MLP, or experts."""

import math
from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.kv.spec import Recurrent
from podline.runner.models.config import NO_MLP, BlockConfig, Json, LatentExperts, ModelConfig, Names, Wiring
from podline.runner.models.families.common import (
    FULL,
    LINEAR,
    attention,
    by_layer,
    decoder,
    mlp,
    refuse,
    require,
    size,
    steered_experts,
)
from podline.runner.models.mixer_config import MambaConfig, NoMixer

_LANES = 128


def nemotron_h(raw: Json) -> ModelConfig:
    raw = {**raw, "num_hidden_layers": len(raw["layers_block_type"])}
    refuse(raw, "mlp_bias", "sliding_window", "block_configs")
    dense = mlp(
        raw, activation_key="mlp_hidden_act", name="mixer", gated=False, projections=("up_proj", "down_proj")
    )
    experts = steered_experts(raw, shared_size=size(raw, "moe_shared_expert_intermediate_size"))
    if raw["moe_latent_size"] is not None:
        latent = LatentExperts(size(raw, "moe_latent_size"), "fc1_latent_proj", "fc2_latent_proj")
        experts = replace(experts, latent=latent)
    blocks = {
        LINEAR: BlockConfig(_mamba(raw), NO_MLP),
        FULL: BlockConfig(attention(raw, has_rope=False, name="mixer"), NO_MLP),
        "mlp": BlockConfig(NoMixer(), dense),
        "moe": BlockConfig(
            NoMixer(), replace(dense, size=size(raw, "moe_intermediate_size"), experts=experts)
        ),
    }
    return decoder(
        {**raw, "tie_word_embeddings": False},  # transformers never ties them.
        (blocks[kind] for kind in by_layer(raw, "layers_block_type", *blocks)),
        eps_key="layer_norm_epsilon",
        prefix="backbone",
        names=Names("embeddings", norm="norm_f"),
        wiring=Wiring(before_mixer="norm"),
        spare_tensors=(r"mtp\..*",),
    )


def _mamba(raw: Json) -> MambaConfig:
    require(raw, mamba_hidden_act="silu")
    if tuple(raw["time_step_limit"]) != (
        0,
        math.inf,
    ):  # transformers applies it to prompts, and not to answers.
        raise SetupError("A model with a time_step_limit is not supported. One without it is.")
    groups, heads, head_dim = (size(raw, key) for key in ("n_groups", "mamba_num_heads", "mamba_head_dim"))
    if heads % groups:
        raise SetupError("The model's n_groups must divide its mamba_num_heads.")
    side_by_side = math.gcd(heads // groups, max(_LANES // head_dim, 1))
    sizes = heads // groups // side_by_side, size(raw, "ssm_state_size"), side_by_side * head_dim
    state = Recurrent(groups, *sizes, size(raw, "conv_kernel"), side_by_side)
    return MambaConfig(state, raw["use_bias"], raw["use_conv_bias"])
