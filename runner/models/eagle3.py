"""The Eagle3 draft model: one block that reads a token together with a hidden state from before it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from podline.runner.kv.cache import Entry
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.attention import Attention
from podline.runner.models.layers import Linear, Mlp, RMSNorm, Vocabulary
from podline.runner.models.mixer import Context
from podline.runner.sharding import join_shards
from podline.runner.spec.config import EagleConfig
from podline.runner.tensors import JaxIntermediateTensors


class Eagle3(nnx.Module):
    """`borrow` gives the target's embedding, for a checkpoint that has none of its own."""

    def __init__(self, weights: Weights, config: EagleConfig, borrow: Callable[[], Vocabulary]) -> None:
        model, (block,) = config.model, config.model.blocks
        size, eps = model.hidden_size, model.norm_eps
        name = "midlayer" if weights.has("midlayer.hidden_norm.weight") else "layers.0"
        has_own = weights.has("embed_tokens.weight")
        self.embedding = Vocabulary(weights, "embed_tokens", model.vocab_size, size) if has_own else borrow()
        self.combine = Linear(weights, {"fc": Axis(size)}, Axis(len(config.aux_layers) * size))
        self.token_norm = RMSNorm(weights, f"{name}.input_layernorm", size, eps)
        self.hidden_norm = RMSNorm(weights, f"{name}.hidden_norm", size, eps)
        self.attention = Attention(weights, f"{name}.self_attn", model, model.attentions[0], inputs=2 * size)
        self.mlp_norm = RMSNorm(weights, f"{name}.post_attention_layernorm", size, eps)
        self.mlp = Mlp(weights, f"{name}.mlp", size, block.mlp)
        self.norm = RMSNorm(weights, "norm", size, eps)
        self.head = Vocabulary(weights, "lm_head", config.draft_vocab_size, size)
        reduced = config.draft_vocab_size != model.vocab_size
        self.offsets = nnx.Param(weights.integers("d2t", (config.draft_vocab_size,))) if reduced else None
        self.norm_before_residual = config.norm_before_residual

    def read(self, tensors: JaxIntermediateTensors, live: jax.Array) -> jax.Array:
        return self.combine(jnp.concatenate([join_shards(aux) for aux in tensors.aux], axis=-1), live)

    def __call__(
        self, tokens: jax.Array, hidden: jax.Array, pages: Any, context: Context
    ) -> tuple[jax.Array, Entry]:
        normed = self.hidden_norm(hidden)
        embedded = self.token_norm(self.embedding.embed(tokens, hidden.dtype))
        residual = normed if self.norm_before_residual else hidden
        joined = jnp.concatenate([embedded, normed], axis=-1)
        x, pages, *_ = self.attention(joined, pages, context, None, residual)
        return self.mlp(x, context.tokens, self.mlp_norm, x), pages

    def logits(self, hidden: jax.Array, live: jax.Array) -> jax.Array:
        return self.head.logits(hidden, self.norm, live)

    def to_target(self, draft_tokens: jax.Array) -> jax.Array:
        return draft_tokens if self.offsets is None else draft_tokens + self.offsets[...][draft_tokens]
