"""Multi-head latent attention, and the indexer that makes it sparse."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from podline.kernels.attention.latent import attend_latent
from podline.kernels.attention.pages import Pages
from podline.kernels.attention.rows import Rows, rows_within
from podline.kernels.invariance import product
from podline.kernels.sparse import IndexedPages, pick, reader_of, store_keys
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import AnyNorm, LayerNorm, Linear, RMSNorm, widened
from podline.runner.models.mixer import Context, Mixed
from podline.runner.models.mixer_config import AttentionConfig, IndexerConfig
from podline.runner.sharding import MODEL
from podline.runner.token_split import TokenSplit

_KEY_NORM_EPS = 1e-6  # whatever the model's other norms have


def pick_by_shard(
    queries: jax.Array, shares: jax.Array, keys: Pages, rows: Rows, **options: Any
) -> jax.Array:
    """Each shard picks for a run of the tokens. Sending picks costs less than reading every context."""
    if lax.axis_size(MODEL) == 1:
        return pick(queries, shares, keys, rows, **options)
    split = TokenSplit(len(queries))
    own = rows_within(rows, split.first, split.run)
    return split.gather(pick(split.own(queries), split.own(shares), keys, own, **options))


class Indexer(nnx.Module):
    """The indexer of sparse attention. Every shard has all of its weights and keys."""

    def __init__(
        self, weights: Weights, name: str, hidden_size: int, rank: int, config: IndexerConfig
    ) -> None:
        hidden = Axis(hidden_size)
        self.queries = Linear(weights, {f"{name}.wq_b": Axis(config.heads, config.head_dim)}, Axis(rank))
        self.keys = Linear(weights, {f"{name}.wk": Axis(config.head_dim)}, hidden)
        self.key_norm = LayerNorm(weights, f"{name}.k_norm", config.head_dim, _KEY_NORM_EPS)
        self.mix = weights.param(f"{name}.weights_proj.weight", Axis(config.heads), hidden)
        self.config, self.backend = config, weights.backend

    @jax.named_scope("indexer")
    def __call__(
        self, x: jax.Array, compressed: jax.Array, pages: Pages, context: Context
    ) -> tuple[jax.Array, Pages]:
        """`x` has the tokens that this shard holds, and `compressed` what all of their queries are made from.

        No constant factor changes a pick.
        """
        config, tokens = self.config, context.tokens
        shares = product("ti,hi->th", x.astype(jnp.float32), self.mix[...])
        keys, shares = tokens.split.gather((self.key_norm(self.keys(x, *tokens.own)), shares))
        queries = self.queries(compressed, *tokens).reshape(len(keys), config.heads, -1)
        queries, keys = (
            context.rotation.apply(each, config.interleaved) for each in (queries, keys[:, None])
        )
        pages = store_keys(keys[:, 0], pages, context.rows, self.backend)
        picks = pick_by_shard(queries, shares, pages, context.rows, count=config.picks, backend=self.backend)
        return picks, pages


class LatentAttention(nnx.Module):
    """Keys and values are never formed: their projections are applied to the queries and the result."""

    def __init__(self, weights: Weights, name: str, model: ModelConfig, config: AttentionConfig) -> None:
        latent = config.latent
        assert latent is not None
        hidden = Axis(model.hidden_size)
        queries = Axis(config.heads, config.head_dim + latent.rope_dim, split=True)
        rank = latent.query_rank
        projections = {f"{name}.q_a_proj": Axis(rank)} if rank else {f"{name}.q_proj": queries}
        projections[f"{name}.kv_a_proj_with_mqa"] = Axis(latent.kv_rank + latent.rope_dim)
        self.down = Linear(weights, projections, hidden)
        self.query_norm = RMSNorm(weights, f"{name}.q_a_layernorm", rank, latent.norm_eps) if rank else None
        self.query_up = Linear(weights, {f"{name}.q_b_proj": queries}, Axis(rank)) if rank else None
        self.latent_norm = RMSNorm(weights, f"{name}.kv_a_layernorm", latent.kv_rank, latent.norm_eps)
        keys_and_values = Axis(config.heads, config.head_dim + latent.value_dim, split=True)
        self.kv_up = nnx.data(
            weights.matrix({f"{name}.kv_b_proj.weight": (keys_and_values, Axis(latent.kv_rank))})
        )
        values = Axis(config.heads, latent.value_dim, split=True)
        self.gate = Linear(weights, {f"{name}.{config.gate}": values}, hidden) if config.gate else None
        self.output = Linear(weights, {f"{name}.o_proj": hidden}, values)
        self.indexer = (
            Indexer(weights, f"{name}.indexer", model.hidden_size, rank, config.indexer)
            if rank and config.indexer
            else None
        )
        self.config = config
        self.latent = latent
        self.heads = config.heads // weights.shards
        self.backend = weights.backend

    def __call__(
        self, x: jax.Array, pages: Any, context: Context, norm: AnyNorm | None, residual: jax.Array | None
    ) -> Mixed:
        config, latent, picks = self.config, self.latent, context.picks
        cuts = [self.down.outputs - latent.rope_dim - latent.kv_rank, self.down.outputs - latent.rope_dim]
        held = x if norm is None else norm(x)
        if config.compresses_input:
            projected = context.tokens.split.gather(self.down(x, *context.tokens.own, norm=norm))
        else:
            x, norm = context.tokens.gather(x, norm)
            projected = self.down(x, *context.tokens, norm=norm)
        queries, latents, rope_keys = jnp.split(projected, cuts, axis=1)
        if self.query_norm is not None and self.query_up is not None:
            compressed = self.query_norm(queries)
            queries = self.query_up(compressed, *context.tokens)
        if self.indexer is not None:
            picks, keys = self.indexer(held, compressed, pages.keys, context)
            pages = pages.latents
        queries, rope_queries = jnp.split(
            queries.reshape(len(queries), self.heads, -1), [config.head_dim], axis=2
        )

        outputs = self.heads * (config.head_dim + latent.value_dim)
        kv_up = widened(self.kv_up, outputs, latent.kv_rank, self.backend, x.dtype)
        key_up, value_up = jnp.split(kv_up.reshape(self.heads, -1, latent.kv_rank), [config.head_dim], axis=1)
        # Summed in bfloat16, these two products have made other servers' answers repeat themselves.
        mixed, pages = attend_latent(
            product("thd,hdl->thl", queries, key_up).astype(x.dtype),
            context.rotation.apply(rope_queries, config.rope.interleaved),
            self.latent_norm(latents),
            context.rotation.apply(rope_keys[:, None], config.rope.interleaved)[:, 0],
            pages,
            context.rows,
            scale=config.scale,
            backend=self.backend,
            read=None if picks is None else reader_of(picks, self.backend),
        )
        pages = pages if self.indexer is None else IndexedPages(pages, keys)
        values = product("thl,hvl->thv", mixed, value_up).astype(x.dtype).reshape(len(mixed), -1)
        if self.gate is not None:
            values *= jax.nn.sigmoid(self.gate(x, *context.tokens, norm=norm))
        return Mixed(self.output(values, *context.tokens, residual=residual), pages, picks)
