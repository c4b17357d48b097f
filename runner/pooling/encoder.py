"""The layers of BERT and its kin. Their attention is the decoders', over pages that last for one step."""

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.attention import attend
from podline.kernels.attention.pages import Pages
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.attention import Context
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import LayerNorm, Linear, Tokens, Vocabulary
from podline.runner.pooling.config import EncoderConfig


class EncoderEmbedding(nnx.Module):
    """The tokens of a pair's second text come with the vocabulary's size added to their ids."""

    def __init__(self, weights: Weights, model: ModelConfig, config: EncoderConfig) -> None:
        name, size = f"{model.prefix}.embeddings", model.hidden_size
        self.vocabulary = Vocabulary(weights, f"{name}.word_embeddings", model.vocab_size, size)
        self.positions, self.types = (
            weights.param(f"{name}.{kind}_embeddings.weight", Axis(count), Axis(size))
            for kind, count in (("position", config.positions), ("token_type", config.token_types))
        )
        self.norm = LayerNorm(weights, f"{name}.LayerNorm", size, model.norm_eps)
        self.first_position = config.first_position

    @jax.named_scope("embedding")
    def __call__(self, ids: jax.Array, positions: jax.Array, tokens: Tokens, dtype: jnp.dtype) -> jax.Array:
        types, words = jnp.divmod(ids, self.vocabulary.size)
        types, positions = map(tokens.split.own, (types, self.first_position + positions))
        x = self.vocabulary.embed(words, jnp.float32, split=tokens.split)
        x += self.types[...].at[types].get(mode="clip") + self.positions[...].at[positions].get(mode="clip")
        return self.norm(x).astype(dtype)


class EncoderBlock(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig, name: str) -> None:
        self.config = config = model.attentions[0]
        hidden, heads = Axis(model.hidden_size), Axis(config.heads, config.head_dim, split=True)
        inner = weights.inner_axis(model.blocks[0].mlp.size)
        projections = {f"{name}.attention.self.{part}": heads for part in ("query", "key", "value")}
        self.qkv = Linear(weights, projections, hidden, bias=True)
        self.output = Linear(weights, {f"{name}.attention.output.dense": hidden}, heads, bias=True)
        self.up = Linear(weights, {f"{name}.intermediate.dense": inner}, hidden, bias=True)
        self.down = Linear(weights, {f"{name}.output.dense": hidden}, inner, bias=True)
        self.after_attention, self.after_mlp = (
            LayerNorm(weights, f"{name}.{part}.LayerNorm", model.hidden_size, model.norm_eps)
            for part in ("attention.output", "output")
        )
        self.backend = weights.backend

    @jax.jit  # All blocks then share one trace.
    def __call__(
        self, x: jax.Array, pages: Pages, context: Context, own_input: None
    ) -> tuple[jax.Array, Pages]:
        tokens, gather = context.tokens, context.tokens.split.gather
        with jax.named_scope("attention"):
            projected = self.qkv(gather(x), *tokens)
            heads = projected.reshape(len(projected), -1, self.config.head_dim)
            queries, keys, values = jnp.split(heads, 3, axis=1)
            mixed, pages = attend(
                queries,
                keys,
                values,
                pages,
                context.rows,
                scale=self.config.scale,
                backend=self.backend,
                ahead=context.ahead,
            )
            x = self.after_attention(self.output(mixed.reshape(len(mixed), -1), *tokens, residual=x))
        with jax.named_scope("mlp"):
            inner = jax.nn.gelu(self.up(gather(x), *tokens), approximate=False)
            return self.after_mlp(self.down(inner, *tokens, residual=x)), pages
