"""The indexer of sparse attention. Every shard runs all of it, so that all pick the same positions."""

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.attention.pages import Pages
from podline.kernels.attention.rows import Rows
from podline.kernels.fusion import normalize, rotate
from podline.kernels.sparse import pick_positions
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.config import IndexerConfig
from podline.runner.models.layers import Linear, Tokens

_KEY_NORM_EPS = 1e-6  # whatever the model's other norms have


class Indexer(nnx.Module):
    def __init__(
        self, weights: Weights, name: str, hidden_size: int, rank: int, config: IndexerConfig
    ) -> None:
        hidden, key = Axis(hidden_size), Axis(config.head_dim)
        self.queries = Linear(weights, {f"{name}.wq_b": Axis(config.heads, config.head_dim)}, Axis(rank))
        self.keys = Linear(weights, {f"{name}.wk": key}, hidden)
        self.key_scale = nnx.Param(weights.vector({f"{name}.k_norm.weight": (key,)}))
        self.key_bias = nnx.Param(weights.vector({f"{name}.k_norm.bias": (key,)}))
        self.mix = nnx.Param(weights.vector({f"{name}.weights_proj.weight": (Axis(config.heads), hidden)}))
        self.config, self.backend = config, weights.backend

    @jax.named_scope("indexer")
    def __call__(
        self,
        x: jax.Array,
        compressed: jax.Array,
        pages: Pages,
        rows: Rows,
        rotation: tuple[jax.Array, jax.Array],
        tokens: Tokens,
    ) -> tuple[jax.Array, Pages]:
        """`compressed` is what the attention's queries are made from. No constant factor changes a pick."""
        config, keys = self.config, self.keys(x, *tokens).astype(jnp.float32)
        keys = normalize(keys - keys.mean(axis=1, keepdims=True), _KEY_NORM_EPS)
        keys = (keys * self.key_scale[...] + self.key_bias[...]).astype(x.dtype)
        queries = self.queries(compressed, *tokens).reshape(len(x), config.heads, -1)
        return pick_positions(
            rotate(queries, *rotation, config.interleaved),
            jnp.einsum("ti,hi->th", x.astype(jnp.float32), self.mix[...], precision="highest"),
            rotate(keys[:, None], *rotation, config.interleaved)[:, 0],
            pages,
            rows,
            count=config.picks,
            backend=self.backend,
        )
