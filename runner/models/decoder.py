"""The decoder of every family, or the part of it that one stage holds."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from podline.runner.kv.cache import Entry
from podline.runner.loading.weights import Axis, Weights
from podline.runner.lora.low_rank import LowRank
from podline.runner.models.attention import Attention
from podline.runner.models.block_inputs import BlockEnding, BlockInputs
from podline.runner.models.config import (
    BlockConfig,
    ConvolutionConfig,
    DeltaNetConfig,
    MixerConfig,
    ModelConfig,
)
from podline.runner.models.convolution import GatedConvolution
from podline.runner.models.deltanet import GatedDeltaNet
from podline.runner.models.experts import load_mlp
from podline.runner.models.latent import LatentAttention
from podline.runner.models.layers import Tokens, Vocabulary, load_norm, vocabulary_axis
from podline.runner.models.mixer import Context, Mixed, RecurrentContext
from podline.runner.pooling.bert import BertBlock, BertEmbedding
from podline.runner.pooling.config import BertConfig, ModernBertConfig
from podline.runner.pooling.head import PoolingHead
from podline.runner.pooling.modernbert import ModernBertBlock, ModernBertEmbedding


def _load_mixer(
    weights: Weights, block: str, model: ModelConfig, config: MixerConfig
) -> Callable[..., Mixed]:
    name = f"{block}.{config.name}"
    match config:
        case DeltaNetConfig():
            return GatedDeltaNet(weights, name, model, config)
        case ConvolutionConfig():
            return GatedConvolution(weights, name, model, config)
    return (LatentAttention if config.latent else Attention)(weights, name, model, config)


class Branch(nnx.Module):
    """What surrounds a mixer or an MLP: a norm before it, and the way of its result into the residual stream.

    Both are handed to the part where they can be, since its first and last matmul do them in passing.
    """

    def __init__(
        self, weights: Weights, block: str, model: ModelConfig, before: str | None, after: str | None
    ) -> None:
        self.norm, self.after = (
            load_norm(weights, f"{block}.{name}", model) if name else None for name in (before, after)
        )
        self.gain = model.wiring.gain
        self.is_plain = after is None and self.gain == 1

    def residual(self, stream: jax.Array) -> jax.Array | None:
        return stream if self.is_plain else None

    def add(self, stream: jax.Array, y: jax.Array) -> jax.Array:
        return y if self.is_plain else stream + self.gain * (y if self.after is None else self.after(y))


class DecoderBlock(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig, name: str, config: BlockConfig) -> None:
        wiring = model.wiring
        self.first = Branch(weights, name, model, wiring.before_mixer, wiring.after_mixer)
        self.mixer = _load_mixer(weights, name, model, config.attention)
        self.second = Branch(weights, name, model, wiring.before_mlp, wiring.after_mlp)
        self.mlp = load_mlp(weights, name, model, config.mlp)
        self.ending = BlockEnding(weights, name, model, config.mlp.activation)
        self.parallel = wiring.parallel

    @jax.jit  # Blocks that are alike then share one trace.
    def __call__(
        self, x: jax.Array, pages: Entry, context: Context | RecurrentContext, own_input: jax.Array | None
    ) -> Mixed:
        """`x` and the result are for the tokens that this shard holds, and `own_input` is for all."""
        first, second = self.first, self.second
        with jax.named_scope("attention"):
            y, pages, picks = self.mixer(x, pages, context, first.norm, first.residual(x))
            stream = first.add(x, y)
        with jax.named_scope("mlp"):
            y = self.mlp(x if self.parallel else stream, context.tokens, second.norm, second.residual(stream))
            stream = second.add(stream, y)
        return Mixed(self.ending(stream, own_input, context.tokens), pages, picks)


def load_embedding(weights: Weights, model: ModelConfig) -> Vocabulary:
    return Vocabulary(weights, model.embedding, model.vocab_size, model.hidden_size)


class Embedding(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig) -> None:
        self.vocabulary = load_embedding(weights, model)
        outputs = {model.embedding: Axis(model.hidden_size)}
        self.adapters = LowRank.of(weights, outputs, vocabulary_axis(model.vocab_size))
        self.gain = model.embedding_gain
        table, rows = f"{model.prefix}.{model.names.positions}", model.learnt_positions
        self.positions = Vocabulary(weights, table, rows, model.hidden_size) if rows else None

    @jax.named_scope("embedding")
    def __call__(self, ids: jax.Array, positions: jax.Array, tokens: Tokens, dtype: Any) -> jax.Array:
        embedded = self.vocabulary.embed(ids, dtype, self.adapters, tokens.adapter_slots, tokens.split)
        if self.positions is not None:
            embedded += self.positions.embed(positions, dtype, split=tokens.split)
        return embedded * self.gain


AnyEmbedding = Embedding | BertEmbedding | ModernBertEmbedding


class Head(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig, embedding: AnyEmbedding | None) -> None:
        self.norm = load_norm(weights, f"{model.prefix}.{model.names.norm}", model)
        if embedding and model.tied_tensors and weights.can_share(*model.tied_tensors):
            self.vocabulary = embedding.vocabulary
        else:
            self.vocabulary = Vocabulary(weights, model.head, model.vocab_size, model.hidden_size)
        outputs = {model.head: vocabulary_axis(model.vocab_size)}
        self.adapters = LowRank.of(weights, outputs, Axis(model.hidden_size))
        self.gain, self.cap = model.logit_gain, model.logit_cap

    @jax.named_scope("head")
    def __call__(self, hidden: jax.Array, tokens: Tokens) -> jax.Array:
        return self.vocabulary.logits(
            hidden, self.norm, tokens.live, self.adapters, tokens.adapter_slots, self.gain, self.cap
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
            return ModernBertEmbedding(weights, model)
    return Embedding(weights, model)


def _load_block(
    weights: Weights, model: ModelConfig, layer: int
) -> DecoderBlock | BertBlock | ModernBertBlock:
    match model.encoder:
        case BertConfig():
            return BertBlock(weights, model, model.encoder, layer)
        case ModernBertConfig():
            return ModernBertBlock(weights, model, layer)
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
