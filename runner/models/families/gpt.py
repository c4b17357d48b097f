"""GPT-2, and the families that have kept its LayerNorm with a bias and mostly its MLP without a gate."""

from dataclasses import replace

from podline.runner.loading.naming import Naming
from podline.runner.models.config import (
    BlockConfig,
    Json,
    ModelConfig,
    Names,
    Wiring,
)
from podline.runner.models.families.common import (
    alike,
    attention,
    decoder,
    mlp,
    refuse,
    size,
)

_GPT_MLP: Json = {"gated": False, "projections": ("c_fc", "c_proj")}
_MASKS = (r".*\.(attn|attention)\.(masked_)?bias",)  # Older checkpoints hold the causal mask.


def gpt2(raw: Json) -> ModelConfig:
    refuse(raw, "add_cross_attention")
    hidden, heads, length = size(raw, "n_embd"), size(raw, "n_head"), size(raw, "n_positions")
    raw = {
        **raw,
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), heads),
        "hidden_size": hidden,
        "head_dim": hidden // heads,
        "max_position_embeddings": length,
        "n_inner": size(raw, "n_inner", 4 * hidden),
    }
    mixer = attention(raw, bias=True, has_rope=False, name="attn", fused="c_attn", output="c_proj")
    scale = mixer.scale if raw["scale_attn_weights"] else 1.0
    divisors = (
        layer + 1 if raw["scale_attn_by_inverse_layer_idx"] else 1 for layer in range(size(raw, "n_layer"))
    )
    own_mlp = mlp(raw, "n_inner", "activation_function", bias=True, **_GPT_MLP)
    return decoder(
        raw,
        (BlockConfig(replace(mixer, scale=scale / divisor), own_mlp) for divisor in divisors),
        eps_key="layer_norm_epsilon",
        norm="layer",
        wiring=Wiring("ln_1", "ln_2"),
        learnt_positions=length,
        prefix="transformer",
        names=Names("wte", "h", "ln_f"),
        naming=Naming(transposed=("c_attn.weight", "c_proj.weight", "c_fc.weight")),
        spare_tensors=_MASKS,
    )


def gpt_neox(raw: Json) -> ModelConfig:
    names: Json = {"name": "attention", "fused": "query_key_value", "fused_by_head": True, "output": "dense"}
    return alike(
        raw,
        attention({**raw, "num_key_value_heads": None}, raw["attention_bias"], partial_rope=True, **names),
        mlp(raw, bias=True, gated=False, projections=("dense_h_to_4h", "dense_4h_to_h")),
        eps_key="layer_norm_eps",
        norm="layer",
        wiring=Wiring(parallel=raw["use_parallel_residual"]),
        prefix="gpt_neox",
        head="embed_out",
        names=Names("embed_in", norm="final_layer_norm"),
        spare_tensors=_MASKS,
    )


def starcoder2(raw: Json) -> ModelConfig:
    mixer = attention(raw, raw["use_bias"], window=raw["sliding_window"])
    return alike(raw, mixer, mlp(raw, bias=raw["use_bias"], **_GPT_MLP), eps_key="norm_epsilon", norm="layer")


def stablelm(raw: Json) -> ModelConfig:
    refuse(raw, "qk_layernorm")
    wiring = Wiring(before_mlp="input_layernorm", parallel=True) if raw["use_parallel_residual"] else Wiring()
    mixer = attention(raw, partial_rope=True, qkv_bias=raw["use_qkv_bias"])
    return alike(raw, mixer, mlp(raw), eps_key="layer_norm_eps", norm="layer", wiring=wiring)


def nemotron(raw: Json) -> ModelConfig:
    ungated = mlp(raw, bias=raw["mlp_bias"], gated=False, projections=("up_proj", "down_proj"))
    mixer = attention(raw, raw["attention_bias"], partial_rope=True)
    return alike(raw, mixer, ungated, eps_key="norm_eps", norm="layer", norm_offset=1.0)
