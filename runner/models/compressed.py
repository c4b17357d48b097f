"""DeepSeek-V4's attention: the latest tokens as they are, and all earlier ones compressed."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from podline.kernels.attention.rows import locate_tokens
from podline.kernels.fusion import normalize
from podline.kernels.invariance import product
from podline.kernels.sparse import IndexedPages, store_keys
from podline.kernels.sparse.compressed import (
    Compressed,
    attend_compressed,
    compress,
    new_entries,
    store_vectors,
)
from podline.runner.loading.weights import Axis, Weights, one_unit
from podline.runner.models.config import ModelConfig
from podline.runner.models.latent import pick_by_shard
from podline.runner.models.layers import AnyNorm, Linear, RMSNorm
from podline.runner.models.mixer import Context, Mixed, Rotation
from podline.runner.models.mixer_config import CompressedAttentionConfig


class Candidates(nnx.Module):
    """What each token offers to the compressed vectors of one kind: entries, or an indexer's keys."""

    def __init__(
        self, weights: Weights, name: str, model: ModelConfig, config: CompressedAttentionConfig, width: int
    ) -> None:
        offered = Axis(1 + config.overlaps, width)
        projections = {f"{name}.kv_proj": offered, f"{name}.gate_proj": offered}
        self.projection = Linear(weights, projections, Axis(model.hidden_size))
        self.biases = weights.param(f"{name}.position_bias", Axis(config.rate), offered)
        self.norm = RMSNorm.of(weights, f"{name}.kv_norm", model, width)
        self.width = width


class Compressor(nnx.Module):
    """Every shard runs all of it, since each holds all entries."""

    def __init__(
        self, weights: Weights, name: str, model: ModelConfig, config: CompressedAttentionConfig
    ) -> None:
        self.kinds = nnx.List([Candidates(weights, name, model, config, config.head_dim)])
        if index := config.indexer:
            self.kinds.append(Candidates(weights, f"{name}.indexer", model, config, index.head_dim))
            queries = {f"{name}.indexer.q_b_proj": Axis(index.heads, index.head_dim)}
            self.queries = Linear(weights, queries, Axis(config.query_rank))
            mix = f"{name}.indexer.scorer.weights_proj.weight"
            self.mix = weights.param(mix, Axis(index.heads), Axis(model.hidden_size))
        self.config, self.backend = config, weights.backend

    @jax.named_scope("compressor")
    def __call__(
        self, x: jax.Array, narrow: jax.Array, waiting: Any, pages: Any, context: Context
    ) -> tuple[Compressed, list[Any]]:
        """`narrow` is what the attention's queries are made from. Returns what to read, and both pools."""
        config, backend, (waiting_rows, rows) = self.config, self.backend, context.other_rows
        offers = self._side_by_side([kind.projection(x, *context.tokens) for kind in self.kinds])
        waiting = store_vectors(offers, waiting, waiting_rows, backend)
        biases = self._side_by_side([kind.biases[...] for kind in self.kinds])
        means, entries = (
            compress(waiting, waiting_rows, biases, len(x), config.overlaps),
            new_entries(rows, config.rate),
        )
        rotation = Rotation.at(locate_tokens(entries, len(means))[1] * config.rate, config)
        parts = zip(self.kinds, jnp.split(means, [config.head_dim], axis=1), strict=False)
        vectors, *keys = (
            _turn(kind.norm(part)[:, None], rotation)[:, 0].astype(x.dtype) for kind, part in parts
        )
        if not (index := config.indexer):
            pages = store_vectors(vectors, pages, entries, backend)
            return Compressed(pages, rows, config.rate), [waiting, pages]
        pages = IndexedPages(
            store_vectors(vectors, pages.latents, entries, backend),
            store_keys(keys[0], pages.keys, entries, backend),
        )
        queries = _turn(
            self.queries(narrow, *context.tokens).reshape(len(x), index.heads, -1), context.rotation
        )
        shares = product("ti,hi->th", x.astype(jnp.float32), self.mix[...])
        picks = pick_by_shard(
            queries, shares, pages.keys, rows, count=index.picks, rate=config.rate, backend=backend
        )
        return Compressed(pages.latents, rows, config.rate, picks), [waiting, pages]

    def _side_by_side(self, by_kind: list[jax.Array]) -> jax.Array:
        """As if entries and keys were one vector, so that one pool and one pass serve both."""
        parts = [
            each.reshape(len(each), -1, kind.width) for each, kind in zip(by_kind, self.kinds, strict=True)
        ]
        return jnp.concatenate(parts, axis=2).reshape(len(parts[0]), -1)


class CompressedAttention(nnx.Module):
    """A shard has whole groups of heads."""

    def __init__(
        self, weights: Weights, name: str, model: ModelConfig, config: CompressedAttentionConfig
    ) -> None:
        hidden, rank = Axis(model.hidden_size), Axis(config.query_rank)
        self.down = Linear(
            weights, {f"{name}.q_a_proj": rank, f"{name}.kv_proj": Axis(config.head_dim)}, hidden
        )
        self.query_norm = RMSNorm.of(weights, f"{name}.q_a_norm", model, config.query_rank)
        self.entry_norm = RMSNorm.of(weights, f"{name}.kv_norm", model, config.head_dim)
        self.query_up = Linear(
            weights, {f"{name}.q_b_proj": Axis(config.heads, config.head_dim, split=True)}, rank
        )
        self.sinks = weights.param(f"{name}.sinks", Axis(config.heads, split=True))
        self.compressor = Compressor(weights, f"{name}.compressor", model, config) if config.rate else None
        groups = Axis(config.groups, config.group_rank, split=True)
        group = Axis(config.heads // config.groups, config.head_dim)
        self.by_group = nnx.List(
            Linear(weights, {f"{name}.o_a_proj": one_unit(groups, place)}, group, adaptable=False)
            for place in range(config.groups // weights.shards)
        )
        self.output = Linear(weights, {f"{name}.{config.output}": hidden}, groups)
        self.config, self.norm_eps, self.backend = config, model.norm_eps, weights.backend

    def __call__(
        self, x: jax.Array, pages: Any, context: Context, norm: AnyNorm | None, residual: jax.Array | None
    ) -> Mixed:
        config, rotation, tokens = self.config, context.rotation, context.tokens
        x = tokens.split.gather(x if norm is None else norm(x))
        narrow, entries = jnp.split(self.down(x, *tokens), [config.query_rank], axis=1)
        narrow, entries = self.query_norm(narrow), _turn(self.entry_norm(entries)[:, None], rotation)[:, 0]
        queries = self.query_up(narrow, *tokens).reshape(len(x), -1, config.head_dim)
        queries = _turn(normalize(queries, self.norm_eps), rotation).astype(x.dtype)

        latest, *others = pages if self.compressor is not None else [pages]
        latest, compressed = store_vectors(entries, latest, context.rows, self.backend), None
        if self.compressor is not None:
            compressed, others = self.compressor(x, narrow, others[0], others[1], context)
        mixed = attend_compressed(
            queries,
            latest,
            context.rows,
            compressed,
            self.sinks[...],
            scale=config.scale,
            window=config.window,
            backend=self.backend,
        )
        # The values were turned with their keys, so the result is turned back.
        mixed = _turn(mixed, rotation._replace(sin=-rotation.sin)).astype(x.dtype).reshape(len(x), -1)
        groups = zip(self.by_group, jnp.split(mixed, len(self.by_group), axis=1), strict=True)
        narrowed = jnp.concatenate([narrowing(part, *tokens) for narrowing, part in groups], axis=1)
        return Mixed(
            self.output(narrowed, *tokens, residual=residual), [latest, *others] if others else latest
        )


def _turn(heads: jax.Array, rotation: Rotation) -> jax.Array:
    """RoPE on the last numbers of each head, which stay interleaved."""
    still, waves = jnp.split(heads, [heads.shape[2] - 2 * rotation.cos.shape[2]], axis=2)
    turned = jnp.stack(jnp.split(rotation.apply(waves, interleaved=True), 2, axis=2), axis=3)
    return jnp.concatenate([still, turned.reshape(waves.shape)], axis=2)
