"""Pallas TPU kernels that move only the live rows between tokens and experts.

A copy from HBM can't address one row. So some columns of every token stay in VMEM, in 32 bits, where single
rows can be loaded and stored, while the experts' rows pass by in tiles.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jax.typing import DTypeLike

from podline.kernels.attention.pallas_blocks import LANES, TILE
from podline.kernels.chip import kernel_vmem_bytes

_TILE_ROWS, _MOST_COLUMNS, _UNROLLED = 128, 2048, 8


def columns_at_once(tokens: int, width: int, dtype: DTypeLike) -> int:
    """Or 0, if the chip has no room for these tokens or their width has no whole lanes."""
    # Two blocks and a widened copy, beside as much again for what is on its way between them.
    column_bytes = 2 * (tokens + _TILE_ROWS) * (2 * jnp.dtype(dtype).itemsize + 4)
    most = min(_MOST_COLUMNS, kernel_vmem_bytes() // column_bytes) // LANES * LANES
    return next((columns for columns in range(most, 0, -LANES) if width % columns == 0), 0)


@jax.jit
def take_rows(x: jax.Array, tokens: jax.Array, live: jax.Array) -> jax.Array:
    """See `podline.kernels.routing.take_rows`."""

    def kernel(_: jax.Ref, tokens: jax.Ref, x: jax.Ref, rows: jax.Ref, held: jax.Ref, tile: jax.Ref) -> None:
        @pl.when(pl.program_id(1) == 0)
        def widen() -> None:
            held[...] = x[...].astype(jnp.float32)

        @_for_each_row
        def take(row: jax.Array) -> None:
            tile[pl.ds(row, 1)] = held[pl.ds(tokens[0, row], 1)]

        rows[...] = tile[...].astype(rows.dtype)

    shape = pl.align_to(len(tokens), _TILE_ROWS), x.shape[1]
    return _move_rows(kernel, "take_rows", live, [tokens], x, shape, towards_rows=True)[: len(tokens)]


@partial(jax.jit, static_argnames="count")
def add_rows(rows: jax.Array, tokens: jax.Array, shares: jax.Array, live: jax.Array, count: int) -> jax.Array:
    """See `podline.kernels.routing.add_rows`."""

    def kernel(live: jax.Ref, tokens: jax.Ref, shares: jax.Ref, *refs: jax.Ref) -> None:
        (rows, sums, held, tile), step = refs, pl.program_id(1)

        @pl.when(step == 0)
        def clear() -> None:
            held[...] = jnp.zeros(held.shape, jnp.float32)

        is_live = step * _TILE_ROWS + lax.broadcasted_iota(jnp.int32, tile.shape, 0) < live[0]
        tile[...] = jnp.where(is_live, rows[...].astype(jnp.float32), 0)

        @_for_each_row
        def add(row: jax.Array) -> None:
            held[pl.ds(tokens[0, row], 1)] += shares[0, row] * tile[pl.ds(row, 1)]

        @pl.when(step == pl.num_programs(1) - 1)
        def narrow() -> None:
            sums[...] = held[...].astype(sums.dtype)

    shares = jnp.where(jnp.arange(len(shares)) < live, shares, 0).astype(jnp.float32)
    shape = pl.align_to(count, TILE), rows.shape[1]
    return _move_rows(kernel, "add_rows", live, [tokens, shares], rows, shape, towards_rows=False)[:count]


def _for_each_row(move: Callable[[jax.Array], None]) -> None:
    @pl.loop(0, _TILE_ROWS, step=_UNROLLED)
    def move_some(first: jax.Array) -> None:
        for offset in range(_UNROLLED):
            move(first + offset)


def _move_rows(
    kernel: Callable[..., None],
    name: str,
    live: jax.Array,
    by_row: list[jax.Array],
    source: jax.Array,
    shape: tuple[int, int],
    *,
    towards_rows: bool,
) -> jax.Array:
    tokens, width = source.shape if towards_rows else shape
    columns = columns_at_once(tokens, width, source.dtype)
    of_tokens = pl.BlockSpec((tokens, columns), lambda column, *_: (0, column))
    of_rows = pl.BlockSpec((_TILE_ROWS, columns), lambda column, tile, _: (tile, column))
    scalars = pl.BlockSpec((None, 1, _TILE_ROWS), lambda _, tile, __: (tile, 0, 0), memory_space=pltpu.SMEM)
    source_spec, result_spec = (of_tokens, of_rows) if towards_rows else (of_rows, of_tokens)
    tiled = (jnp.pad(each, (0, -len(each) % _TILE_ROWS)).reshape(-1, 1, _TILE_ROWS) for each in by_row)
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(shape, source.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(width // columns, jnp.maximum(pl.cdiv(live, _TILE_ROWS), 1)),
            in_specs=[*(scalars for _ in by_row), source_spec],
            out_specs=result_spec,
            scratch_shapes=[pltpu.VMEM((rows, columns), jnp.float32) for rows in (tokens, _TILE_ROWS)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["parallel", "arbitrary"], vmem_limit_bytes=kernel_vmem_bytes()
        ),
        name=name,
    )(live[None], *tiled, source)
