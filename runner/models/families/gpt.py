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
    mlp,
    refuse,
    size,
    ungated_mlp,
)

_GPT_SIZES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}
_GPT_MLP: Json = {"gated": False, "projections": ("c_fc", "c_proj")}
_MASKS = (r".*\.(attn|attention)\.(masked_)?bias",)  # Older checkpoints hold the causal mask.


def gpt2(raw: Json) -> ModelConfig:
    model = _with_learnt_positions(raw, size(raw, "n_head"))
    if raw["scale_attn_by_inverse_layer_idx"]:
        mixers = (
            replace(each, scale=each.scale / (1 + layer)) for layer, each in enumerate(model.attentions)
        )
        model = replace(model, blocks=tuple(BlockConfig(each, model.blocks[0].mlp) for each in mixers))
    return replace(model, naming=Naming(transposed=("c_attn.weight", "c_proj.weight", "c_fc.weight")))


def gpt_bigcode(raw: Json) -> ModelConfig:
    if raw["multi_query"]:
        return _with_learnt_positions(raw, kv_heads=1)
    return _with_learnt_positions(raw, size(raw, "n_head"), fused_by_head=True)


def _with_learnt_positions(raw: Json, kv_heads: int, fused_by_head: bool = False) -> ModelConfig:
    refuse(raw, "add_cross_attention")
    raw = {
        **raw,
        **{usual: size(raw, own) for usual, own in _GPT_SIZES.items()},
        "num_key_value_heads": kv_heads,
        "head_dim": None,
        "n_inner": size(raw, "n_inner", 4 * size(raw, "n_embd")),
    }
    names: Json = {"name": "attn", "fused": "c_attn", "fused_by_head": fused_by_head, "output": "c_proj"}
    mixer = attention(raw, bias=True, has_rope=False, **names)
    return alike(
        raw,
        mixer if raw["scale_attn_weights"] else replace(mixer, scale=1.0),
        mlp(raw, "n_inner", "activation_function", bias=True, **_GPT_MLP),
        eps_key="layer_norm_epsilon",
        norm="layer",
        wiring=Wiring("ln_1", "ln_2"),
        learnt_positions=raw["n_positions"],
        prefix="transformer",
        names=Names("wte", "h", "ln_f"),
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


def jais2(raw: Json) -> ModelConfig:
    mixer = attention(raw, raw["attention_bias"])
    return alike(raw, mixer, ungated_mlp(raw), eps_key="layer_norm_eps", norm="layer")


def nemotron(raw: Json) -> ModelConfig:
    mixer = attention(raw, raw["attention_bias"], partial_rope=True)
    return alike(raw, mixer, ungated_mlp(raw), eps_key="norm_eps", norm="layer", norm_offset=1.0)
