"""MiniMax-M3's attention: each KV head reads only the blocks of positions that an indexer has picked."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from podline.kernels.sparse import IndexedPages, pick, store_keys
from podline.kernels.sparse.blocks import attend_blocks
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.attention import Attention
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import Linear, RMSNorm
from podline.runner.models.mixer import Context
from podline.runner.models.mixer_config import AttentionConfig


class BlockSparseAttention(Attention):
    def __init__(self, weights: Weights, name: str, model: ModelConfig, config: AttentionConfig) -> None:
        super().__init__(weights, name, model, config)
        assert config.block_indexer is not None
        self.indexer, size = config.block_indexer, config.block_indexer.head_dim
        queries, keys = Axis(config.kv_heads, size, split=True), Axis(size)
        projections = {f"{name}.index_q_proj": queries, f"{name}.index_k_proj": keys}
        self.index = Linear(weights, projections, Axis(model.hidden_size))
        self.index_query_norm = RMSNorm.of(weights, f"{name}.index_q_norm", model, size)
        self.index_key_norm = RMSNorm.of(weights, f"{name}.index_k_norm", model, size)

    def attend(
        self, projected: jax.Array, pages: Any, context: Context, normed: Callable[[], jax.Array]
    ) -> tuple[jax.Array, Any]:
        entries = self.store(projected, pages[0], context)
        picks, keys = self._pick(normed(), pages[1].keys, context)
        queries = context.rotation.apply(projected[:, : self.heads], interleaved=False)
        options: Any = {"block": self.indexer.block, "scale": self.config.scale, "backend": self.backend}
        return attend_blocks(queries, picks, entries, context.rows, **options), [
            entries,
            IndexedPages(None, keys),
        ]

    @jax.named_scope("indexer")
    def _pick(self, x: jax.Array, pages: Any, context: Context) -> tuple[jax.Array, Any]:
        config, (rows,) = self.indexer, context.other_rows
        heads = self.index(x, *context.tokens).reshape(len(x), -1, config.head_dim)
        queries = context.rotation.apply(self.index_query_norm(heads[:, :-1]), interleaved=False)
        keys = context.rotation.apply(self.index_key_norm(heads[:, -1:]), interleaved=False)
        pages = store_keys(keys[:, 0], pages, rows, self.backend)
        # The kernels add up relu(query . key), and a plain product is the difference of two of those.
        signs = jnp.broadcast_to(jnp.array([1.0, -1.0], jnp.float32), (len(x), 2))
        sizes = {"count": config.picks, "block": config.block, "latest": config.latest}
        picks = [
            pick(jnp.stack([query, -query], axis=1), signs, pages, rows, backend=self.backend, **sizes)
            for query in jnp.unstack(queries, axis=1)
        ]
        return jnp.stack(picks, axis=1), pages
