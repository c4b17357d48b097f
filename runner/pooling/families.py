"""The config.json of each family of encoders."""

from collections.abc import Iterable
from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Json, MlpConfig, ModelConfig, Names
from podline.runner.models.families.common import SLIDING, layer_types, layers, refuse, require, size
from podline.runner.models.mixer_config import AttentionConfig
from podline.runner.models.rope import NO_ROPE, Rope
from podline.runner.pooling.config import (
    DISTANCE_BUCKETS,
    BertConfig,
    BlockNames,
    Classifier,
    Dense,
    DenseActivation,
    EncoderConfig,
    ModernBertConfig,
    Standardize,
)

# Heads from pretraining predict masked words, and no result depends on them.
_SPARE = (
    r".*embeddings\.(position|token_type)_ids",
    r".*pooler\.dense\..*",
    r"(cls|lm_head|vocab_(transform|layer_norm|projector)|head|decoder)\..*",
)
_BERT = BlockNames(
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)
_MPNET = _BERT._replace(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    output="attention.attn.o",
    after_attention="attention.LayerNorm",
)
_DISTILBERT = BlockNames(
    ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)
_HEAD_ACTIVATIONS: dict[str, DenseActivation] = {
    "gelu": "GELU",
    "relu": "ReLU",
    "silu": "SiLU",
    "tanh": "Tanh",
}


def bert(raw: Json) -> ModelConfig:
    head = Classifier((Dense("bert.pooler.dense", size(raw, "hidden_size"), activation="Tanh"),))
    return _like_bert(raw, "bert", BertConfig("encoder.layer", head, _BERT, size(raw, "type_vocab_size")))


def roberta(raw: Json) -> ModelConfig:
    config = BertConfig("encoder.layer", _robertas_head(raw), _BERT, size(raw, "type_vocab_size"))
    return _like_bert(raw, "roberta", replace(config, first_position=raw["pad_token_id"] + 1))


def mpnet(raw: Json) -> ModelConfig:
    """transformers takes the padding token to be 1 and the buckets to be 32, whatever the config says."""
    require(raw, relative_attention_num_buckets=DISTANCE_BUCKETS)
    config = BertConfig("encoder.layer", _robertas_head(raw), _MPNET, first_position=2)
    return _like_bert(raw, "mpnet", replace(config, distance_bias="encoder.relative_attention_bias"))


def distilbert(raw: Json) -> ModelConfig:
    """With `sinusoidal_pos_embds` too, the checkpoint holds the positions' embeddings."""
    require(raw, activation="gelu")
    in_berts_words = {
        "hidden_size": size(raw, "dim"),
        "intermediate_size": size(raw, "hidden_dim"),
        "num_attention_heads": size(raw, "n_heads"),
        "num_hidden_layers": size(raw, "n_layers"),
        "layer_norm_eps": 1e-12,
    }
    head = Classifier((Dense("pre_classifier", size(raw, "dim"), activation="ReLU"),))
    config = BertConfig("transformer.layer", head, _DISTILBERT)
    return _like_bert({**raw, **in_berts_words}, "distilbert", config)


def modernbert(raw: Json) -> ModelConfig:
    require(raw, hidden_activation="gelu")
    if (activation := _HEAD_ACTIVATIONS.get(raw["classifier_activation"])) is None:
        raise SetupError(
            f"The classifier_activation {raw['classifier_activation']!r} is not supported. "
            f"These are: {', '.join(_HEAD_ACTIVATIONS)}."
        )
    transform = (
        Dense("head.dense", size(raw, "hidden_size"), raw["classifier_bias"], activation),
        Standardize("head.norm", raw["norm_eps"], raw["norm_bias"]),
    )
    head = Classifier(transform, mode="MEAN" if raw["classifier_pooling"] == "mean" else "CLS")
    # Wi holds two matrices, as the gate and the values of any gated MLP are.
    mlp = MlpConfig(size(raw, "intermediate_size"), bias=raw["mlp_bias"], projections=("Wi", "Wi", "Wo"))

    def block(kind: str) -> BlockConfig:
        rope = Rope.parse({**raw, "rope_parameters": raw["rope_parameters"][kind]})
        radius = size(raw, "local_attention") // 2 if kind == SLIDING else None
        return BlockConfig(replace(_attention(raw, rope, raw["attention_bias"]), radius=radius), mlp)

    config, length = ModernBertConfig("layers", head), size(raw, "max_position_embeddings")
    model = _encoder(raw, "model", config, map(block, layer_types(raw)), raw["norm_eps"], length)
    return replace(
        model, norm="layer" if raw["norm_bias"] else "layer_without_bias", names=Names(norm="final_norm")
    )


def _robertas_head(raw: Json) -> Classifier:
    dense = Dense("classifier.dense", size(raw, "hidden_size"), activation="Tanh")
    return Classifier((dense,), "classifier.out_proj")


def _like_bert(raw: Json, prefix: str, config: BertConfig) -> ModelConfig:
    require(raw, hidden_act="gelu", position_embedding_type="absolute")
    names = config.names
    mlp = MlpConfig(
        size(raw, "intermediate_size"), bias=True, gated=False, projections=(names.up, names.down)
    )
    block = BlockConfig(_attention(raw, NO_ROPE, bias=True), mlp)
    length = size(raw, "max_position_embeddings") - config.first_position
    config = replace(config, positions=size(raw, "max_position_embeddings"))
    return _encoder(raw, prefix, config, (block for _ in layers(raw)), raw["layer_norm_eps"], length)


def _attention(raw: Json, rope: Rope, bias: bool) -> AttentionConfig:
    heads = size(raw, "num_attention_heads")
    head_dim = size(raw, "hidden_size") // heads
    return AttentionConfig(heads, heads, head_dim, rope, head_dim**-0.5, qkv_bias=bias, output_bias=bias)


def _encoder(
    raw: Json, prefix: str, config: EncoderConfig, blocks: Iterable[BlockConfig], eps: float, length: int
) -> ModelConfig:
    refuse(raw, "is_decoder", "is_causal", "add_cross_attention")
    return ModelConfig(
        architecture="",
        blocks=tuple(blocks),
        hidden_size=size(raw, "hidden_size"),
        vocab_size=size(raw, "vocab_size"),
        norm_eps=eps,
        context_length=length,
        longest_context=length,
        tied_embeddings=False,
        prefix=prefix,
        spare_tensors=_SPARE,
        encoder=config,
    )
