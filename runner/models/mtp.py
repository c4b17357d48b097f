"""A checkpoint's own head for multi-token prediction (MTP): one more block, between the target's embedding
and output head, that reads a token together with the final hidden state from before it."""

import jax
import jax.numpy as jnp
from flax import nnx

from podline.runner.errors import SetupError
from podline.runner.kv.cache import Entry
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.config import BlockConfig, ModelConfig, MtpConfig
from podline.runner.models.decoder import DecoderBlock, Head
from podline.runner.models.layers import Linear, RMSNorm, Vocabulary
from podline.runner.models.mixer import Context
from podline.runner.sharding import join_shards
from podline.runner.tensors import JaxIntermediateTensors


class Mtp(nnx.Module):
    def __init__(
        self, weights: Weights, model: ModelConfig, config: MtpConfig, embedding: Vocabulary, head: Head
    ) -> None:
        if not weights.has(f"{config.projection}.weight"):
            raise SetupError(
                f"--speculative-config asks for mtp, and this checkpoint has no MTP head: it lacks "
                f"{config.projection}.weight. transformers drops the head when it saves a model."
            )
        size = model.hidden_size
        self.embedding, self.target_norm, self.vocabulary = embedding, head.norm, head.vocabulary
        self.token_norm = RMSNorm.of(weights, config.token_norm, model)
        self.hidden_norm = RMSNorm.of(weights, config.hidden_norm, model)
        self.projection = Linear(weights, {config.projection: Axis(size, split=True)}, Axis(2 * size))
        self.block = DecoderBlock(weights, model, config.block, BlockConfig(config.attention, config.mlp))
        self.norm = RMSNorm.of(weights, config.norm, model)

    def read(self, tensors: JaxIntermediateTensors, live: jax.Array) -> jax.Array:
        return self.target_norm(join_shards(tensors.hidden))

    def __call__(
        self, tokens: jax.Array, hidden: jax.Array, pages: Entry, context: Context
    ) -> tuple[jax.Array, Entry]:
        embedded = self.token_norm(self.embedding.embed(tokens, hidden.dtype))
        joined = jnp.concatenate([embedded, self.hidden_norm(hidden)], axis=-1)
        live, _, split = context.tokens
        x, pages, *_ = self.block(split.from_columns(self.projection(joined, live)), pages, context, None)
        return split.gather(self.norm(x)), pages

    def logits(self, hidden: jax.Array, live: jax.Array) -> jax.Array:
        return self.vocabulary.logits(hidden, None, live)

    def to_target(self, draft_tokens: jax.Array) -> jax.Array:
        return draft_tokens
