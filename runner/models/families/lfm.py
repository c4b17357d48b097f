"""LFM2: most layers have a short convolution in the place of attention."""

from podline.runner.errors import SetupError
from podline.runner.kv.spec import Recurrent
from podline.runner.models.config import BlockConfig, Experts, Json, MlpConfig, ModelConfig, Names, Wiring
from podline.runner.models.families.common import FULL, attention, by_layer, decoder, layers, size
from podline.runner.models.mixer_config import ConvolutionConfig

_MLP: Json = {"name": "feed_forward", "projections": ("w1", "w3", "w2")}


def lfm2(raw: Json) -> ModelConfig:
    return _hybrid(raw, [MlpConfig(_inner_size(raw), **_MLP)] * len(layers(raw)))


def lfm2_moe(raw: Json) -> ModelConfig:
    experts = Experts(
        size(raw, "num_experts"),
        size(raw, "num_experts_per_tok"),
        raw["norm_topk_prob"],
        gain=raw["routed_scaling_factor"],
        scoring="sigmoid",
        correction="expert_bias" if raw["use_expert_bias"] else None,
    )
    dense = MlpConfig(size(raw, "intermediate_size"), **_MLP)
    sparse = MlpConfig(size(raw, "moe_intermediate_size"), experts=experts, **_MLP)
    return _hybrid(raw, [dense if layer < raw["num_dense_layers"] else sparse for layer in layers(raw)])


def _hybrid(raw: Json, mlps: list[MlpConfig]) -> ModelConfig:
    kinds = by_layer(raw, "layer_types", "conv", FULL)
    full = attention(raw, qk_norm=True, output="out_proj", norms=("q_layernorm", "k_layernorm"))
    channels, rest = divmod(size(raw, "hidden_size"), full.heads)
    if rest or (taps := size(raw, "conv_L_cache")) < 2:
        raise SetupError("The model's heads must divide its hidden_size, and its conv_L_cache be at least 2.")
    convolution = ConvolutionConfig(Recurrent(full.heads, 1, 0, channels, taps), raw["conv_bias"])
    return decoder(
        raw,
        map(BlockConfig, (full if kind == FULL else convolution for kind in kinds), mlps),
        eps_key="norm_eps",
        wiring=Wiring("operator_norm", "ffn_norm"),
        names=Names(norm="embedding_norm"),
    )


def _inner_size(raw: Json) -> int:
    inner, factor = size(raw, "intermediate_size"), raw["block_ffn_dim_multiplier"]
    if not raw["block_auto_adjust_ff_dim"]:
        return inner
    if factor is None:
        return 2 * inner // 3
    inner = int(factor * (2 * inner // 3))
    return inner + -inner % size(raw, "block_multiple_of")
