"""A DFlash draft model. It reads the last token and some masks as one block, and guesses them all at once.

Its layers' keys and values for earlier positions are made straight from the target's hidden states.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from podline.runner.kv.cache import Entry
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.attention import Attention
from podline.runner.models.decoder import DecoderBlock
from podline.runner.models.layers import Linear, RMSNorm, Vocabulary
from podline.runner.models.mixer import Context
from podline.runner.sharding import join_shards
from podline.runner.spec.config import DFlashConfig
from podline.runner.tensors import JaxIntermediateTensors


class DFlash(nnx.Module):
    """The target lends its embedding and its output head, unless the checkpoint has its own."""

    def __init__(
        self,
        weights: Weights,
        config: DFlashConfig,
        borrow_embedding: Callable[[], Vocabulary],
        borrow_head: Callable[[], Vocabulary],
    ) -> None:
        model, size = config.model, config.model.hidden_size
        is_reduced = config.draft_vocab_size != model.vocab_size
        own_embedding, own_head = weights.stores("embed_tokens.weight"), weights.stores("lm_head.weight")
        self.embedding = (
            Vocabulary(weights, "embed_tokens", model.vocab_size, size)
            if own_embedding
            else borrow_embedding()
        )
        self.combine = Linear(weights, {"fc": Axis(size, split=True)}, Axis(len(config.aux_layers) * size))
        self.hidden_norm = RMSNorm.of(weights, "hidden_norm", model)
        self.blocks = nnx.List(
            DecoderBlock(weights, model, f"layers.{layer}", block) for layer, block in enumerate(model.blocks)
        )
        self.norm = RMSNorm.of(weights, "norm", model)
        self.head = (
            Vocabulary(weights, "lm_head", config.draft_vocab_size, size)
            if own_head or is_reduced
            else borrow_head()
        )
        self.offsets = nnx.Param(weights.integers("d2t", (config.draft_vocab_size,))) if is_reduced else None

    def remember(self, tensors: JaxIntermediateTensors, pages: list[Any], context: Context) -> list[Any]:
        """Stores each layer's keys and values for the tokens that the target has run."""
        read = jnp.concatenate([join_shards(aux) for aux in tensors.aux], axis=-1)
        hidden, stored = self.hidden_norm(join_shards(self.combine(read, context.tokens.live))), []
        for block, own in zip(self.blocks, pages, strict=True):
            attention = block.mixer
            assert isinstance(attention, Attention)
            stored.append(attention.store(attention.project(hidden, context, None)[0], own, context))
        return stored

    def __call__(self, x: jax.Array, pages: list[Entry], context: Context) -> tuple[jax.Array, list[Entry]]:
        pages = list(pages)
        for layer, block in enumerate(self.blocks):
            x, pages[layer], *_ = block(x, pages[layer], context, None)
        return x, pages

    def logits(self, hidden: jax.Array, live: jax.Array) -> jax.Array:
        return self.head.logits(hidden, self.norm, live)

    def to_target(self, draft_tokens: jax.Array) -> jax.Array:
        return draft_tokens if self.offsets is None else draft_tokens + self.offsets[...][draft_tokens]
