"""The layers of BERT and its kin. Most use the decoders' attention, over pages that last for one step."""

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.attention import attend
from podline.kernels.attention.pages import Pages
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import LayerNorm, Linear, Tokens, Vocabulary
from podline.runner.models.mixer import Context, Mixed
from podline.runner.pooling.config import DISTANCE_BUCKETS, BertConfig
from podline.runner.pooling.distances import attend_by_distance


class BertEmbedding(nnx.Module):
    """The tokens of a pair's second text come with the vocabulary's size added to their ids."""

    def __init__(self, weights: Weights, model: ModelConfig, config: BertConfig) -> None:
        name, size = f"{model.prefix}.embeddings", model.hidden_size
        self.vocabulary = Vocabulary(weights, f"{name}.word_embeddings", model.vocab_size, size)
        self.positions, self.types = (
            weights.param(f"{name}.{kind}_embeddings.weight", Axis(count), Axis(size)) if count else None
            for kind, count in (("position", config.positions), ("token_type", config.token_types))
        )
        self.norm = LayerNorm(weights, f"{name}.LayerNorm", size, model.norm_eps)
        self.first_position = config.first_position

    @jax.named_scope("embedding")
    def __call__(self, ids: jax.Array, positions: jax.Array, tokens: Tokens, dtype: jnp.dtype) -> jax.Array:
        types, words = jnp.divmod(ids, self.vocabulary.size)
        types, positions = map(tokens.split.own, (types, self.first_position + positions))
        x = self.vocabulary.embed(words, jnp.float32, split=tokens.split)
        for table, rows in (self.types, types), (self.positions, positions):
            if table is not None:
                x += table[...].at[rows].get(mode="clip")
        return self.norm(x).astype(dtype)


class BertBlock(nnx.Module):
    def __init__(self, weights: Weights, model: ModelConfig, encoder: BertConfig, layer: int) -> None:
        name, names, config = f"{model.block_prefix}.{layer}", encoder.names, model.attentions[layer]
        hidden, heads = Axis(model.hidden_size), Axis(config.heads, config.head_dim, split=True)
        inner = weights.inner_axis(model.blocks[layer].mlp.size)
        self.qkv = Linear(weights, {f"{name}.{part}": heads for part in names.qkv}, hidden, bias=True)
        self.output = Linear(weights, {f"{name}.{names.output}": hidden}, heads, bias=True)
        self.up = Linear(weights, {f"{name}.{names.up}": inner}, hidden, bias=True)
        self.down = Linear(weights, {f"{name}.{names.down}": hidden}, inner, bias=True)
        self.after_attention, self.after_mlp = (
            LayerNorm(weights, f"{name}.{part}", model.hidden_size, model.norm_eps)
            for part in (names.after_attention, names.after_mlp)
        )
        # The checkpoint has one small table for all blocks, and each holds a copy.
        table, axes = encoder.distance_bias, (Axis(DISTANCE_BUCKETS), Axis(config.heads, split=True))
        self.distance_bias = weights.param(f"{model.prefix}.{table}.weight", *axes) if table else None
        self.config, self.backend = config, weights.backend

    @jax.jit  # All blocks then share one trace.
    def __call__(self, x: jax.Array, pages: Pages, context: Context, own_input: None) -> Mixed:
        tokens, gather = context.tokens, context.tokens.split.gather
        with jax.named_scope("attention"):
            mixed, pages = self._attend(self.qkv(gather(x), *tokens), pages, context)
            x = self.after_attention(self.output(mixed.reshape(len(mixed), -1), *tokens, residual=x))
        with jax.named_scope("mlp"):
            inner = jax.nn.gelu(self.up(gather(x), *tokens), approximate=False)
            return Mixed(self.after_mlp(self.down(inner, *tokens, residual=x)), pages)

    def _attend(self, projected: jax.Array, pages: Pages, context: Context) -> tuple[jax.Array, Pages]:
        heads = projected.reshape(len(projected), -1, self.config.head_dim)
        if self.distance_bias is not None:
            return attend_by_distance(heads, context.rows, self.distance_bias[...]), pages
        queries, keys, values = jnp.split(heads, 3, axis=1)
        return attend(
            queries,
            keys,
            values,
            pages,
            context.rows,
            scale=self.config.scale,
            backend=self.backend,
            ahead=context.ahead,
        )
