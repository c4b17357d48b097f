"""The decoder of every family, or the part of it that one stage holds."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from podline.runner.kv.cache import Entry
from podline.runner.loading.weights import Axis, Weights
from podline.runner.lora.low_rank import LowRank
from podline.runner.models.attention import Attention, Context, LatentAttention
from podline.runner.models.block_inputs import BlockInputMixer, BlockInputs
from podline.runner.models.config import AttentionConfig, BlockConfig, DeltaNetConfig, ModelConfig
from podline.runner.models.deltanet import GatedDeltaNet, RecurrentContext
from podline.runner.models.experts import load_mlp
from podline.runner.models.layers import RMSNorm, Tokens, Vocabulary, vocabulary_axis
from podline.runner.pooling.bert import BertBlock, BertEmbedding
from podline.runner.pooling.config import BertConfig, ModernBertConfig
from podline.runner.pooling.head import PoolingHead
from podline.runner.pooling.modernbert import ModernBertBlock, ModernBertEmbedding


def _load_attention(
    weights: Weights, name: str, model: ModelConfig, config: AttentionConfig | DeltaNetConfig
) -> Callable[..., tuple[jax.Array, Entry]]:
    if isinstance(config, DeltaNetConfig):
        return GatedDeltaNet(weights, name, model, config)
    return (LatentAttention if config.latent else Attention)(weights, name, model, config)


class DecoderBlock(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig, name: str, config: BlockConfig) -> None:
        def norm(part: str) -> RMSNorm:
            return RMSNorm.of(weights, f"{name}.{part}_layernorm", model)

        self.before_attention = norm("input")
        self.attention = _load_attention(weights, f"{name}.{config.attention.name}", model, config.attention)
        self.after_attention = norm("post_attention") if model.output_norms else None
        self.before_mlp = norm("pre_feedforward" if model.output_norms else "post_attention")
        self.mlp = load_mlp(weights, name, model, config.mlp)
        self.after_mlp = norm("post_feedforward") if model.output_norms else None
        self.mixer = (
            BlockInputMixer(weights, name, model, config.mlp.activation) if model.block_input_size else None
        )
        self.gain = weights.param(f"{name}.layer_scalar", Axis(1)) if model.block_gains else None

    @jax.jit  # Blocks that are alike then share one trace.
    def __call__(
        self, x: jax.Array, pages: Entry, context: Context | RecurrentContext, own_input: jax.Array | None
    ) -> tuple[jax.Array, Entry]:
        """`x` and the result are for the tokens that this shard holds, and `own_input` is for all."""
        with jax.named_scope("attention"):
            residual = x if self.after_attention is None else None
            y, pages = self.attention(x, pages, context, self.before_attention, residual)
            x = y if self.after_attention is None else x + self.after_attention(y)
        with jax.named_scope("mlp"):
            y = self.mlp(x, context.tokens, self.before_mlp, x if self.after_mlp is None else None)
            x = y if self.after_mlp is None else x + self.after_mlp(y)
        if own_input is not None:
            own_input = context.tokens.split.own(own_input)
            x += own_input if self.mixer is None else self.mixer(x, own_input, context.tokens.own)
        return x if self.gain is None else (x * self.gain[...]).astype(x.dtype), pages


def load_embedding(weights: Weights, model: ModelConfig) -> Vocabulary:
    return Vocabulary(weights, f"{model.prefix}.embed_tokens", model.vocab_size, model.hidden_size)


class Embedding(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig) -> None:
        self.vocabulary = load_embedding(weights, model)
        outputs = {f"{model.prefix}.embed_tokens": Axis(model.hidden_size)}
        self.adapters = LowRank.of(weights, outputs, vocabulary_axis(model.vocab_size))
        self.gain = model.embedding_gain

    @jax.named_scope("embedding")
    def __call__(self, ids: jax.Array, positions: jax.Array, tokens: Tokens, dtype: Any) -> jax.Array:
        embedded = self.vocabulary.embed(ids, dtype, self.adapters, tokens.adapter_slots, tokens.split)
        return embedded * self.gain


AnyEmbedding = Embedding | BertEmbedding | ModernBertEmbedding


class Head(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig, embedding: AnyEmbedding | None) -> None:
        self.norm = RMSNorm.of(weights, f"{model.prefix}.norm", model)
        if embedding and model.tied_tensors and weights.can_share(*model.tied_tensors):
            self.vocabulary = embedding.vocabulary
        else:
            self.vocabulary = Vocabulary(weights, model.head, model.vocab_size, model.hidden_size)
        outputs = {model.head: vocabulary_axis(model.vocab_size)}
        self.adapters = LowRank.of(weights, outputs, Axis(model.hidden_size))
        self.cap = model.logit_cap

    @jax.named_scope("head")
    def __call__(self, hidden: jax.Array, tokens: Tokens) -> jax.Array:
        return self.vocabulary.logits(
            hidden, self.norm, tokens.live, self.adapters, tokens.adapter_slots, self.cap
        )


class Trunk(nnx.Module):
    """A run of blocks, after the embedding if it starts at the first."""

    def __init__(self, weights: Weights, model: ModelConfig, layers: range) -> None:
        is_first = layers.start == 0
        self.embedding = _load_first(weights, model) if is_first else None
        self.block_inputs = BlockInputs(weights, model) if is_first and model.block_input_size else None
        self.blocks = nnx.List([_load_block(weights, model, layer) for layer in layers])


def _load_first(weights: Weights, model: ModelConfig) -> AnyEmbedding:
    match model.encoder:
        case BertConfig():
            return BertEmbedding(weights, model, model.encoder)
        case ModernBertConfig():
            return ModernBertEmbedding(weights, model, model.encoder)
    return Embedding(weights, model)


def _load_block(
    weights: Weights, model: ModelConfig, layer: int
) -> DecoderBlock | BertBlock | ModernBertBlock:
    match model.encoder:
        case BertConfig():
            return BertBlock(weights, model, model.encoder, layer)
        case ModernBertConfig():
            return ModernBertBlock(weights, model, model.encoder, layer)
    return DecoderBlock(weights, model, f"{model.block_prefix}.{layer}", model.blocks[layer])


def load_model(
    weights: Weights, model: ModelConfig, layers: range
) -> tuple[Trunk, Head | PoolingHead | None]:
    trunk = Trunk(weights, model, layers)
    if layers.stop < model.layers:
        return trunk, None
    if model.pooling:
        return trunk, PoolingHead(weights, model, model.pooling)
    return trunk, Head(weights, model, trunk.embedding)


def lend_embedding(weights: Weights, model: ModelConfig, trunk: Trunk, head: Head) -> Vocabulary:
    """For a drafter, on the last stage. It is loaded only if the stage doesn't hold it anyway."""
    if trunk.embedding:
        return trunk.embedding.vocabulary
    if model.tied_tensors and weights.can_share(*model.tied_tensors):
        return head.vocabulary
    return load_embedding(weights, model)
