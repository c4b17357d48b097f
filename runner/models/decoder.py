"""The decoder of every family, or the part of it that one stage holds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from podline.kernels.fusion import normalize
from podline.runner.loading.weights import Axis, Weights
from podline.runner.lora.low_rank import LowRank
from podline.runner.models.attention import Attention
from podline.runner.models.block_inputs import BlockEnding, BlockInputs
from podline.runner.models.block_sparse import BlockSparseAttention
from podline.runner.models.branches import Stream, load_branches, load_confluence
from podline.runner.models.compressed import CompressedAttention
from podline.runner.models.config import BlockConfig, ModelConfig
from podline.runner.models.convolution import GatedConvolution
from podline.runner.models.deltanet import GatedDeltaNet
from podline.runner.models.experts import load_mlp, run_mlp
from podline.runner.models.kimi_delta import KimiDeltaAttention
from podline.runner.models.latent import LatentAttention
from podline.runner.models.layers import Tokens, Vocabulary, load_norm, vocabulary_axis
from podline.runner.models.mamba import Mamba
from podline.runner.models.mixer import AnyContext, Mixed
from podline.runner.models.mixer_config import (
    AttentionConfig,
    CompressedAttentionConfig,
    ConvolutionConfig,
    DeltaNetConfig,
    KimiDeltaConfig,
    MambaConfig,
    MixerConfig,
    NoMixer,
)
from podline.runner.pooling.bert import BertBlock, BertEmbedding
from podline.runner.pooling.config import BertConfig, ModernBertConfig
from podline.runner.pooling.head import PoolingHead
from podline.runner.pooling.modernbert import ModernBertBlock, ModernBertEmbedding

_MIXERS: dict[type, Callable[..., Callable[..., Mixed]]] = {
    AttentionConfig: Attention,
    CompressedAttentionConfig: CompressedAttention,
    ConvolutionConfig: GatedConvolution,
    DeltaNetConfig: GatedDeltaNet,
    KimiDeltaConfig: KimiDeltaAttention,
    MambaConfig: Mamba,
}


def _load_mixer(
    weights: Weights, block: str, model: ModelConfig, config: MixerConfig
) -> Callable[..., Mixed]:
    kind = _MIXERS[type(config)]
    if isinstance(config, AttentionConfig):
        kind = LatentAttention if config.latent else BlockSparseAttention if config.block_indexer else kind
    return kind(weights, f"{block}.{config.name}", model, config)


class DecoderBlock(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig, name: str, config: BlockConfig) -> None:
        self.before_mixer, self.before_mlp = load_branches(weights, name, model, config)
        self.mixer = _load_mixer(weights, name, model, config.attention)
        self.mlp = load_mlp(weights, name, model, config.mlp)
        self.ending = BlockEnding(weights, name, model, config.mlp.activation)
        self.parallel = model.wiring.parallel

    @jax.jit  # Blocks that are alike then share one trace.
    def __call__(self, stream: Stream, pages: Any, context: AnyContext, own_input: jax.Array | None) -> Mixed:
        """`stream` and the result are for the tokens that this shard holds, and `own_input` is for all."""
        with jax.named_scope("attention"):
            x, norm, residual, add = self.before_mixer(stream)
            y, pages, picks, _ = self.mixer(x, pages, context, norm, residual)
            stream = add(y)
        with jax.named_scope("mlp"):
            x, norm, residual, add = self.before_mlp(stream, x if self.parallel else None)
            y, experts = run_mlp(self.mlp, x, context.tokens, norm, residual, context.ids)
        return Mixed(self.ending(add(y), own_input, context.tokens), pages, picks, experts)


class HalfBlock(nnx.Module):
    """Only a mixer or only an MLP, as in Nemotron."""

    def __init__(self, weights: Weights, model: ModelConfig, name: str, config: BlockConfig) -> None:
        self.norm = load_norm(weights, f"{name}.{model.wiring.before_mixer}", model)
        self.mixer = None if config.mlp.size else _load_mixer(weights, name, model, config.attention)
        self.mlp = load_mlp(weights, name, model, config.mlp) if config.mlp.size else None

    @jax.jit
    def __call__(self, x: jax.Array, pages: Any, context: AnyContext, own_input: None) -> Mixed:
        if self.mixer is not None:
            with jax.named_scope("attention"):
                return self.mixer(x, pages, context, self.norm, x)
        assert self.mlp is not None
        with jax.named_scope("mlp"):
            y, experts = run_mlp(self.mlp, x, context.tokens, self.norm, x)
        return Mixed(y, pages, None, experts)


def load_embedding(weights: Weights, model: ModelConfig) -> Vocabulary:
    return Vocabulary(weights, model.embedding, model.vocab_size, model.hidden_size)


class Embedding(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig) -> None:
        self.vocabulary = load_embedding(weights, model)
        outputs = {model.embedding: Axis(model.hidden_size)}
        self.adapters = LowRank.of(weights, outputs, vocabulary_axis(model.vocab_size))
        self.gain, self.norm_eps = model.embedding_gain, model.norm_eps if model.unit_embedding else None
        table, rows = f"{model.prefix}.{model.names.positions}", model.learnt_positions
        self.positions = Vocabulary(weights, table, rows, model.hidden_size) if rows else None

    @jax.named_scope("embedding")
    def __call__(self, ids: jax.Array, positions: jax.Array, tokens: Tokens, dtype: Any) -> jax.Array:
        embedded = self.vocabulary.embed(ids, dtype, self.adapters, tokens.adapter_slots, tokens.split)
        if self.positions is not None:
            embedded += self.positions.embed(positions, dtype, split=tokens.split)
        if self.norm_eps is not None:
            embedded = normalize(embedded, self.norm_eps).astype(dtype)
        return embedded * self.gain


AnyEmbedding = Embedding | BertEmbedding | ModernBertEmbedding


class Head(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig, embedding: AnyEmbedding | None) -> None:
        offset = model.norm_offset if model.last_norm_offset is None else model.last_norm_offset
        self.norm = load_norm(
            weights, f"{model.prefix}.{model.names.norm}", replace(model, norm_offset=offset)
        )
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
        self.confluence = load_confluence(weights, model) if layers.stop == model.layers else None


def _load_first(weights: Weights, model: ModelConfig) -> AnyEmbedding:
    match model.encoder:
        case BertConfig():
            return BertEmbedding(weights, model, model.encoder)
        case ModernBertConfig():
            return ModernBertEmbedding(weights, model)
    return Embedding(weights, model)


def _load_block(
    weights: Weights, model: ModelConfig, layer: int
) -> DecoderBlock | HalfBlock | BertBlock | ModernBertBlock:
    match model.encoder:
        case BertConfig():
            return BertBlock(weights, model, model.encoder, layer)
        case ModernBertConfig():
            return ModernBertBlock(weights, model, layer)
    config = model.blocks[layer]
    kind = HalfBlock if isinstance(config.attention, NoMixer) or not config.mlp.size else DecoderBlock
    return kind(weights, model, f"{model.block_prefix}.{layer}", config)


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
