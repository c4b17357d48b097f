"""Attention layers: the ordinary kind with grouped heads, and multi-head latent attention."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from podline.kernels.attention import rotate_and_attend
from podline.kernels.attention.latent import attend_latent
from podline.kernels.attention.pages import Pages
from podline.kernels.attention.rows import Rows
from podline.kernels.fusion import normalize, rotate
from podline.kernels.sparse import IndexedPages, pick_positions, reader_of
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.config import AttentionConfig, IndexerConfig, ModelConfig
from podline.runner.models.layers import LayerNorm, Linear, RMSNorm, Tokens, widened
from podline.runner.sharding import sum_shards

_LATENT_NORM_EPS = _KEY_NORM_EPS = 1e-6  # whatever the model's other norms have


class Rotation(NamedTuple):
    cos: jax.Array  # [tokens, 1, rotary_dim / 2]
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, config: AttentionConfig) -> "Rotation":
        """`positions` is [tokens], or with M-RoPE [tokens, 3]."""
        by_wave = positions[:, None] if positions.ndim == 1 else positions[:, np.array(config.rope.axes)]
        angles = by_wave.astype(jnp.float32)[:, None] * config.rope.frequencies(config.rotary_dim)
        # In a loop over waves, a CPU's compiler would unroll the cosine, which takes it half a second.
        flat = lax.optimization_barrier(angles.ravel())
        cos, sin = jnp.cos(flat) * config.rope.amplitude, jnp.sin(flat) * config.rope.amplitude
        return cls(cos.reshape(angles.shape), sin.reshape(angles.shape))

    def apply(self, heads: jax.Array, interleaved: bool) -> jax.Array:
        return rotate(heads, self.cos, self.sin, interleaved)


class Context(NamedTuple):
    """What a layer needs to know about a step's tokens."""

    rows: Rows
    rotation: Rotation
    tokens: Tokens
    ahead: jax.Array | None = None  # [tokens]: how many tokens of its image follow each


class Indexer(nnx.Module):
    """The indexer of sparse attention. Every shard runs all of it, so that all pick the same positions."""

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
        """`compressed` is what the attention's queries are made from. No constant factor changes a pick."""
        config, keys = self.config, self.key_norm(self.keys(x, *context.tokens))
        queries = self.queries(compressed, *context.tokens).reshape(len(x), config.heads, -1)
        return pick_positions(
            context.rotation.apply(queries, config.interleaved),
            jnp.einsum("ti,hi->th", x.astype(jnp.float32), self.mix[...], precision="highest"),
            context.rotation.apply(keys[:, None], config.interleaved)[:, 0],
            pages,
            context.rows,
            count=config.picks,
            backend=self.backend,
        )


class NormAcrossHeads(nnx.Module):
    """One RMSNorm over all of a token's queries, and one over its keys, whichever shards hold them."""

    def __init__(self, weights: Weights, name: str, heads: Axis, kv_heads: Axis, eps: float) -> None:
        tensors = {f"{name}.q_norm.weight": (heads,), f"{name}.k_norm.weight": (kv_heads,)}
        self.scale = nnx.Param(weights.vector(tensors))
        self.sizes = heads.shard_size(weights.shards), kv_heads.shard_size(weights.shards)
        self.shards, self.eps = weights.shards, eps

    def __call__(self, projected: jax.Array) -> jax.Array:
        *parts, values = jnp.split(projected.astype(jnp.float32), np.cumsum(self.sizes), axis=1)
        squares = sum_shards(jnp.stack([jnp.mean(part * part, axis=1, keepdims=True) for part in parts]))
        factors = lax.rsqrt(squares / self.shards + self.eps)
        normed = jnp.concatenate([part * factor for part, factor in zip(parts, factors, strict=True)], axis=1)
        return jnp.concatenate([normed * self.scale[...], values], axis=1).astype(projected.dtype)


class Attention(nnx.Module):
    def __init__(
        self, weights: Weights, name: str, model: ModelConfig, config: AttentionConfig, inputs: int = 0
    ) -> None:
        heads = Axis(config.heads, config.head_dim, split=True)
        kv_heads = Axis(config.kv_heads, config.head_dim, split=True)
        stored = "" if config.kv_source is not None else "k" if config.values_from_keys else "kv"
        queries = Axis(config.heads, (1 + config.output_gate) * config.head_dim, split=True)
        projections = {f"{name}.q_proj": queries} | {f"{name}.{letter}_proj": kv_heads for letter in stored}
        self.qkv = Linear(weights, projections, Axis(inputs or model.hidden_size), config.qkv_bias)
        self.output = Linear(weights, {f"{name}.o_proj": Axis(model.hidden_size)}, heads, config.output_bias)
        self.q_norm, self.k_norm = (
            RMSNorm.of(weights, f"{name}.{norm}", model, config.head_dim) if config.qk_norm and used else None
            for norm, used in (("q_norm", True), ("k_norm", stored))
        )
        self.norm_across = (
            NormAcrossHeads(weights, name, heads, kv_heads, model.norm_eps)
            if config.norm_across_heads
            else None
        )
        self.sinks = weights.param(f"{name}.sinks", Axis(config.heads, split=True)) if config.sinks else None
        self.config = config
        self.heads = config.heads // weights.shards
        self.norm_eps = model.norm_eps
        self.backend = weights.backend

    def __call__(
        self, x: jax.Array, pages: Pages, context: Context, norm: RMSNorm | None, residual: jax.Array | None
    ) -> tuple[jax.Array, Pages]:
        config, (x, norm) = self.config, context.tokens.gather(x, norm)
        projected = self.qkv(x, *context.tokens, norm=norm)
        if self.norm_across is not None:
            projected = self.norm_across(projected)
        projected, gates = self._without_gates(projected.reshape(len(x), -1, config.head_dim))
        if config.qk_norm or config.value_norm or config.values_from_keys:
            projected = self._adjust_heads(projected)
        mixed, pages = rotate_and_attend(
            projected,
            context.rotation,
            pages,
            context.rows,
            heads=self.heads,
            scale=config.scale,
            window=config.window,
            sinks=None if self.sinks is None else self.sinks[...],
            ahead=context.ahead if config.sees_whole_images else None,
            backend=self.backend,
        )
        mixed = mixed if gates is None else mixed * jax.nn.sigmoid(gates)
        return self.output(mixed.reshape(len(x), -1), *context.tokens, residual=residual), pages

    def _without_gates(self, projected: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if not self.config.output_gate:
            return projected, None
        pairs, others = jnp.split(projected, [2 * self.heads], axis=1)
        return jnp.concatenate([pairs[:, ::2], others], axis=1), pairs[:, 1::2]

    def _adjust_heads(self, projected: jax.Array) -> jax.Array:
        queries, others = jnp.split(projected, [self.heads], axis=1)
        queries = queries if self.q_norm is None else self.q_norm(queries)
        if self.config.kv_source is not None:
            return queries
        keys, values = (others, others) if self.config.values_from_keys else jnp.split(others, 2, axis=1)
        if self.config.value_norm:
            values = normalize(values, self.norm_eps).astype(values.dtype)
        return jnp.concatenate([queries, keys if self.k_norm is None else self.k_norm(keys), values], axis=1)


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
        self.query_norm = RMSNorm(weights, f"{name}.q_a_layernorm", rank, _LATENT_NORM_EPS) if rank else None
        self.query_up = Linear(weights, {f"{name}.q_b_proj": queries}, Axis(rank)) if rank else None
        self.latent_norm = RMSNorm(weights, f"{name}.kv_a_layernorm", latent.kv_rank, _LATENT_NORM_EPS)
        keys_and_values = Axis(config.heads, config.head_dim + latent.value_dim, split=True)
        self.kv_up = nnx.data(
            weights.matrix({f"{name}.kv_b_proj.weight": (keys_and_values, Axis(latent.kv_rank))})
        )
        values = Axis(config.heads, latent.value_dim, split=True)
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
        self, x: jax.Array, pages: Any, context: Context, norm: RMSNorm | None, residual: jax.Array | None
    ) -> tuple[jax.Array, Pages | IndexedPages]:
        config, latent, read = self.config, self.latent, None
        cuts = [self.down.outputs - latent.rope_dim - latent.kv_rank, self.down.outputs - latent.rope_dim]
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
            picks, keys = self.indexer(x if norm is None else norm(x), compressed, pages.keys, context)
            pages, read = pages.latents, reader_of(picks, self.backend)
        queries, rope_queries = jnp.split(
            queries.reshape(len(queries), self.heads, -1), [config.head_dim], axis=2
        )

        outputs = self.heads * (config.head_dim + latent.value_dim)
        kv_up = widened(self.kv_up, outputs, latent.kv_rank, self.backend, x.dtype)
        key_up, value_up = jnp.split(kv_up.reshape(self.heads, -1, latent.kv_rank), [config.head_dim], axis=1)
        precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
        mixed, pages = attend_latent(
            jnp.einsum("thd,hdl->thl", queries, key_up, precision=precision),
            context.rotation.apply(rope_queries, config.rope.interleaved),
            self.latent_norm(latents),
            context.rotation.apply(rope_keys[:, None], config.rope.interleaved)[:, 0],
            pages,
            context.rows,
            scale=config.scale,
            backend=self.backend,
            read=read,
        )
        pages = pages if self.indexer is None else IndexedPages(pages, keys)
        values = jnp.einsum("thl,hvl->thv", mixed, value_up, precision=precision)
        return self.output(values.reshape(len(values), -1), *context.tokens, residual=residual), pages
