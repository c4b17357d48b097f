"""The arithmetic of the Pallas attention kernels, on what is already in VMEM.

8-bit entries go into the matmuls unscaled. Their scales multiply the scores and the weights instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.typing import DTypeLike

from podline.kernels.attention.pallas_blocks import LANES, Blocks, aligned_slice


@dataclass(frozen=True)
class Layout:
    blocks: Blocks
    page_dtype: DTypeLike
    pages_per_slot: int
    scale: float
    cap: float | None
    window: int | None
    chunked: bool
    latent_dim: int | None
    folds: int


@dataclass(frozen=True)
class Context:
    """A block of one row's context, in VMEM."""

    layout: Layout
    value_width: int
    entries: jax.Ref  # [kv_heads, positions, width]
    scales: jax.Ref | None = None  # [kv_heads, 2, positions]

    @property
    def _value_part(self) -> int:
        return 0 if self.layout.latent_dim else 1

    @property
    def _value_lanes(self) -> pl.Slice:
        return pl.ds(self._value_part * (self.entries.shape[2] - self.value_width), self.value_width)

    def _load(self, *index: slice | pl.Slice) -> jax.Array:
        return lax.bitcast_convert_type(self.entries[index], self.layout.page_dtype)

    def clear_values_from(self, used: jax.Array, end: jax.Array | int) -> None:
        """An unused position may hold NaN, which even a weight of zero would spread."""

        @pl.loop(lax.div(used, LANES), lax.div(end, LANES))
        def clear(index: jax.Array) -> None:
            def clear_along(axis: int, ref: jax.Ref) -> None:
                is_used = lax.broadcasted_iota(jnp.int32, ref.shape, axis) < used - index * LANES
                ref[...] = jnp.where(is_used, ref[...], jnp.zeros(ref.shape, ref.dtype))

            if jnp.issubdtype(self.layout.page_dtype, jnp.floating):
                clear_along(1, self.entries.at[:, aligned_slice(index, LANES), self._value_lanes])
            if self.scales is not None:
                clear_along(2, self.scales.at[:, :, aligned_slice(index, LANES)])

    def scores(self, queries: jax.Array, heads: pl.Slice, positions: pl.Slice) -> jax.Array:
        """In base 2."""
        scores, cap = self._products(queries, heads, positions), (self.layout.cap or 0) * math.log2(math.e)
        return cap * jnp.tanh(scores * (1 / cap)) if cap else scores

    def _products(self, queries: jax.Array, heads: pl.Slice, positions: pl.Slice) -> jax.Array:
        factor, latent_dim = self.layout.scale * math.log2(math.e), self.layout.latent_dim

        def part_scores(part: int, lanes: slice) -> jax.Array:
            scores = _matmul("hld,hsd->hls", queries[..., lanes], self._load(heads, positions, lanes))
            if self.scales is None:
                return scores * factor
            return scores * (factor * self.scales[heads, pl.ds(part, 1), positions])

        if latent_dim and latent_dim < queries.shape[2] and self.scales is not None:
            return part_scores(0, slice(latent_dim)) + part_scores(1, slice(latent_dim, None))
        scores, folds = part_scores(0, slice(queries.shape[2])), self.layout.folds
        if folds == 1:
            return scores
        wholes = (parts.sum(axis=0) for parts in jnp.split(scores, len(scores) // folds))
        return jnp.stack([whole for whole in wholes for _ in range(folds)])

    def weigh(self, weights: jax.Array, heads: pl.Slice, positions: pl.Slice, dtype: DTypeLike) -> jax.Array:
        """The sum of the values under each line of weights."""
        if self.scales is not None:
            weights *= self.scales[heads, pl.ds(self._value_part, 1), positions]
        return _matmul("hls,hsd->hld", weights.astype(dtype), self._load(heads, positions, self._value_lanes))


@dataclass(frozen=True)
class OnlineSoftmax:
    """A base-2 softmax for each line of a block.

    `peak` repeats its value in every lane. The lanes of `total` are added up only at the end.
    """

    tile_lines: int
    peak: jax.Ref
    total: jax.Ref
    weighted: jax.Ref

    def reset(self, sinks: jax.Ref | None = None) -> None:
        @self._for_each_tile
        def reset_tile(lines: tuple[Any, ...]) -> None:
            # A finite peak leaves a line unchanged when all of its scores are masked.
            for state, start in (self.peak, jnp.finfo(jnp.float32).min), (self.total, 0), (self.weighted, 0):
                state[lines] = jnp.full((self.tile_lines, state.shape[2]), start, jnp.float32)

        if sinks is not None:
            size = sinks.shape[1]

            @pl.loop(0, self.peak.shape[1] // size)
            def start_from_sinks(tile: jax.Array) -> None:
                self.peak[:, aligned_slice(tile, size)] = sinks[...]
                self.total[:, aligned_slice(tile, size)] = jnp.full(sinks.shape, 1 / LANES, jnp.float32)

    def add(
        self,
        lines: tuple[Any, ...],
        in_run: jax.Array | bool,
        scores: jax.Array,
        weigh: Callable[[jax.Array], jax.Array],
    ) -> None:
        old_peak, old_weighted = self.peak[lines], self.weighted[lines]
        peak = jnp.maximum(old_peak, scores.max(axis=-1, keepdims=True))
        weights = jnp.exp2(scores - across(peak, scores))
        decay = jnp.exp2(old_peak - peak)
        weighted = across(decay, old_weighted) * old_weighted + weigh(weights)
        self.peak[lines] = peak
        self.total[lines] = sum(jnp.split(weights, weights.shape[-1] // LANES, -1), decay * self.total[lines])
        # One request's overflowed values must not reach the requests that share its tile.
        self.weighted[lines] = jnp.where(in_run, weighted, old_weighted)

    def write_result(self, result: jax.Ref, log_totals: jax.Ref | None = None) -> None:
        @self._for_each_tile
        def write_tile(lines: tuple[Any, ...]) -> None:
            # The peak itself has weight 1, so only padding has a smaller total, and it comes out as zero.
            total = jnp.maximum(self.total[lines].sum(axis=-1, keepdims=True), 1)
            result[lines] = (self.weighted[lines] / total).astype(result.dtype)
            if log_totals is not None:
                log_totals[lines] = self.peak[lines] * math.log(2) + jnp.log(total)

    def _for_each_tile(self, action: Callable[[tuple[Any, ...]], None]) -> None:
        @pl.loop(0, self.peak.shape[0])
        def in_head(head: jax.Array) -> None:
            tiles = self.peak.shape[1] // self.tile_lines
            pl.loop(0, tiles)(lambda tile: action((head, aligned_slice(tile, self.tile_lines))))


def across(column: jax.Array, like: jax.Array) -> jax.Array:
    """Repeat what is the same in every lane, to the width of `like`."""
    return jnp.tile(column, like.shape[-1] // LANES)


def _matmul(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(
        subscripts, left, right.astype(left.dtype), precision=precision, preferred_element_type=jnp.float32
    )
