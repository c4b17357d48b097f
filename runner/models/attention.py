"""The ordinary kind of attention, with grouped heads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from podline.kernels.attention import rotate_and_attend
from podline.kernels.attention.pages import Pages
from podline.kernels.fusion import normalize
from podline.kernels.invariance import sum_lines
from podline.runner.loading.weights import Axis, Weights, fused
from podline.runner.models.config import ModelConfig
from podline.runner.models.layers import AnyNorm, Linear, load_norm
from podline.runner.models.mixer import Context, Mixed
from podline.runner.models.mixer_config import AttentionConfig
from podline.runner.sharding import sum_shards


class NormAcrossHeads(nnx.Module):
    """One RMSNorm over all of a token's queries, and one over its keys, whichever shards hold them."""

    def __init__(self, weights: Weights, name: str, heads: Axis, kv_heads: Axis, eps: float) -> None:
        tensors = {f"{name}.q_norm.weight": (heads,), f"{name}.k_norm.weight": (kv_heads,)}
        self.scale = nnx.Param(weights.vector(tensors))
        self.sizes = heads.shard_size(weights.shards), kv_heads.shard_size(weights.shards)
        self.shards, self.eps = weights.shards, eps

    def __call__(self, projected: jax.Array) -> jax.Array:
        *parts, values = jnp.split(projected.astype(jnp.float32), np.cumsum(self.sizes), axis=1)
        squares = sum_shards(jnp.stack([sum_lines(part * part) / part.shape[1] for part in parts]))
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
        value_dim = config.value_dim or config.head_dim
        axes = {"q": queries, "k": kv_heads, "v": replace(kv_heads, width=value_dim)}
        projections = {f"{name}.{letter}_proj": axes[letter] for letter in "q" + stored}
        if config.fused:
            by_head = Axis(config.heads, 3 * config.head_dim, split=True)
            outputs = by_head if config.fused_by_head else fused(*projections.values())
            projections = {f"{name}.{config.fused}": outputs}
        hidden = Axis(model.hidden_size)
        self.qkv = Linear(weights, projections, Axis(inputs or model.hidden_size), config.qkv_bias)
        results = replace(heads, width=value_dim)
        self.gate = Linear(weights, {f"{name}.{config.gate}": results}, hidden) if config.gate else None
        self.output = Linear(weights, {f"{name}.{config.output}": hidden}, results, config.output_bias)

        def head_norm(part: str, count: int) -> AnyNorm:
            own = Axis(count, split=True) if config.norms_by_head else None
            return load_norm(weights, f"{name}.{part}", model, config.head_dim, own)

        self.q_norm = head_norm(config.norms[0], config.heads) if config.qk_norm else None
        self.k_norm = head_norm(config.norms[1], config.kv_heads) if config.qk_norm and stored else None
        self.norm_across = (
            NormAcrossHeads(weights, name, heads, kv_heads, model.norm_eps)
            if config.norm_across_heads
            else None
        )
        self.sinks = weights.param(f"{name}.sinks", Axis(config.heads, split=True)) if config.sinks else None
        self.config = config
        self.heads = config.heads // weights.shards
        self.kv_heads = kv_heads.shard_size(weights.shards) // config.head_dim
        self.norm_eps = model.norm_eps
        self.backend = weights.backend

    def __call__(
        self, x: jax.Array, pages: Any, context: Context, norm: AnyNorm | None, residual: jax.Array | None
    ) -> Mixed:
        config, (x, norm) = self.config, context.tokens.gather(x, norm)
        projected, gates = self.project(x, context, norm)
        mixed, pages = self.attend(projected, pages, context, lambda: x if norm is None else norm(x))
        mixed = mixed[..., : config.value_dim].reshape(len(x), -1)
        gates = gates if self.gate is None else self.gate(x, *context.tokens, norm=norm)
        mixed = mixed if gates is None else mixed * jax.nn.sigmoid(gates.reshape(mixed.shape))
        mixed = mixed if config.value_gain == 1 else mixed * config.value_gain
        return Mixed(self.output(mixed, *context.tokens, residual=residual), pages)

    def project(
        self, x: jax.Array, context: Context, norm: AnyNorm | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """All queries, keys and values as they are before RoPE, and any gates that come with them."""
        config, projected = self.config, self.qkv(x, *context.tokens, norm=norm)
        if self.norm_across is not None:
            projected = self.norm_across(projected)
        if config.value_dim:
            others, values = jnp.split(projected, [(self.heads + self.kv_heads) * config.head_dim], axis=1)
            zeros = (0, 0), (0, 0), (0, config.head_dim - config.value_dim)
            values = jnp.pad(values.reshape(len(x), self.kv_heads, -1), zeros)
            projected = jnp.concatenate([others, values.reshape(len(x), -1)], axis=1)
        projected, gates = self._sort_heads(projected.reshape(len(x), -1, config.head_dim))
        if config.adjusts_heads:
            projected = self._adjust_heads(projected, context.rotation.query_gains)
        return projected, gates

    def attend(
        self, projected: jax.Array, pages: Any, context: Context, normed: Callable[[], jax.Array]
    ) -> tuple[jax.Array, Any]:
        """`normed` gives the layer's input, for a kind of attention that chooses by it what to read."""
        config = self.config
        return rotate_and_attend(
            projected,
            context.rotation.waves,
            pages,
            context.rows,
            heads=self.heads,
            scale=config.scale,
            cap=config.cap,
            window=config.window,
            chunked=config.chunked,
            sinks=None if self.sinks is None else self.sinks[...],
            ahead=context.ahead if config.sees_whole_images or config.sees_ahead else None,
            backend=self.backend,
        )

    def store(self, projected: jax.Array, pages: Pages, context: Context) -> Pages:
        """Only the keys and values. The native kernel can't store without reading, so it reads one entry."""
        few, waves = projected[:, self.heads - self.kv_heads :], context.rotation.waves
        options: Any = {"heads": self.kv_heads, "scale": 1.0, "window": 1, "backend": self.backend}
        return rotate_and_attend(few, waves, pages, context.rows, **options)[1]

    def _sort_heads(self, projected: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """All queries, all keys and all values. Any gates are given apart."""
        if self.config.fused_by_head:
            return jnp.concatenate([projected[:, part::3] for part in range(3)], axis=1), None
        if not self.config.output_gate:
            return projected, None
        pairs, others = jnp.split(projected, [2 * self.heads], axis=1)
        return jnp.concatenate([pairs[:, ::2], others], axis=1), pairs[:, 1::2]

    def _adjust_heads(self, projected: jax.Array, query_gains: jax.Array | None) -> jax.Array:
        queries, others = jnp.split(projected, [self.heads], axis=1)
        queries = self._before_rope(queries, self.q_norm)
        queries = queries if query_gains is None else (queries * query_gains).astype(queries.dtype)
        if self.config.kv_source is not None:
            return queries
        keys, values = (others, others) if self.config.values_from_keys else jnp.split(others, 2, axis=1)
        if self.config.value_norm:
            values = normalize(values, self.norm_eps).astype(values.dtype)
        return jnp.concatenate([queries, self._before_rope(keys, self.k_norm), values], axis=1)

    def _before_rope(self, heads: jax.Array, norm: AnyNorm | None) -> jax.Array:
        """The kernels hold a wave's two numbers apart. Sorting queries and keys alike changes no score."""
        heads, end = heads if norm is None else norm(heads), self.config.rotary_dim
        if self.config.unit_heads:
            heads = normalize(heads, self.norm_eps).astype(heads.dtype)
        if not self.config.rope.interleaved:
            return heads
        return jnp.concatenate([heads[..., :end:2], heads[..., 1:end:2], heads[..., end:]], axis=-1)
