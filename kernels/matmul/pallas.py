"""Grouped matmuls on a TPU: JAX's megablox kernel, or for weights with scales a Pallas kernel of our own.

Both cut the rows into tiles, and make one *visit* for each group that has rows in a tile. `lax.ragged_dot`
does not serve: with weights as [outputs, inputs], XLA multiplies every row by every group.

A kernel takes its arrays in row-major order, but XLA stores an array in the order that needs the least
padding, and would copy it on every call. So weights and scales go in transposed to the order they are in.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jax.pallas import tpu as pltpu
from jax.typing import DTypeLike

_LANES = 128
_SUBLANES = 8

# 7x has the least VMEM, 64 MiB. Each tile is held twice, so that the next can arrive meanwhile.
_VMEM_BYTES = 48 << 20
_WEIGHT_TILE_BYTES = 8 << 20
_ROW_TILE_BYTES = 4 << 20
_TILE_OUTPUTS = 1024
# Megablox has only the default VMEM, which is 16 MiB on v5e.
_MEGABLOX_TILE_BYTES = 2 << 20


@partial(jax.jit, static_argnames=("out_dtype", "interpret"))
def grouped_matmul(
    x: jax.Array,
    weights: jax.Array,
    sizes: jax.Array,
    scales: jax.Array | None,
    *,
    out_dtype: DTypeLike,
    interpret: Any = False,
) -> jax.Array:
    """See `podline.kernels.matmul.grouped.grouped_matmul`."""
    (rows, inputs), (groups, outputs, _) = x.shape, weights.shape
    if scales is None:
        x = x.astype(weights.dtype)
    # A visit costs a whole tile, however few of its rows are the group's. Powers of two spare most padding.
    most_rows = min(256 if rows >= 256 * groups else 128, _ROW_TILE_BYTES // (inputs * x.itemsize))
    tile_rows = max(min(pl.next_power_of_2(rows), pl.next_power_of_2(most_rows + 1) // 2), 2 * _SUBLANES)
    x = jnp.pad(x, ((0, -rows % tile_rows), (0, 0)))
    inputs_last = inputs % _LANES == 0 or outputs % _LANES != 0
    if not inputs_last:
        weights = weights.swapaxes(1, 2)

    with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
        if scales is not None:
            return _scaled(x, weights, sizes, scales, tile_rows, inputs_last, out_dtype, interpret)[:rows]
        tile_outputs = _tile_size(outputs, _TILE_OUTPUTS)
        tile_inputs = _tile_size(inputs, _MEGABLOX_TILE_BYTES // (tile_outputs * x.itemsize))
        tiling = tile_rows, tile_inputs, tile_outputs
        return gmm(x, weights, sizes, out_dtype, tiling, transpose_rhs=inputs_last, interpret=interpret)[
            :rows
        ]


def _tile_size(size: int, limit: int) -> int:
    """All of `size` if it is within `limit`, or else whole lanes that cut it into nearly equal tiles."""
    tiles = pl.cdiv(size, max(limit // _LANES, 1) * _LANES)
    return size if tiles == 1 else pl.align_to(pl.cdiv(size, tiles), _LANES)


def _scaled(
    x: jax.Array,
    weights: jax.Array,
    sizes: jax.Array,
    scales: jax.Array,
    tile_rows: int,
    inputs_last: bool,
    out_dtype: DTypeLike,
    interpret: Any,
) -> jax.Array:
    """A tile spans all the inputs, so a group's weight is fetched once, however many visits it makes."""
    (rows, inputs), (groups, outputs, blocks) = x.shape, scales.shape
    tile_outputs = _tile_size(outputs, min(_TILE_OUTPUTS, _WEIGHT_TILE_BYTES // inputs))
    visit_count, *visits = _plan_visits(sizes, rows // tile_rows, tile_rows)

    def spec(shape: tuple[int | None, ...], place: Any) -> pl.BlockSpec:
        """`place` finds a block from the visit's group, its tile of rows and the tile of outputs."""
        return pl.BlockSpec(
            shape, lambda column, visit, group, tile, _: place(group[visit], tile[visit], column)
        )

    if inputs_last:
        weight_spec = spec((None, tile_outputs, inputs), lambda group, _, column: (group, column, 0))
    else:
        weight_spec = spec((None, inputs, tile_outputs), lambda group, _, column: (group, 0, column))
    # XLA keeps the blocks next to the outputs only if that needs no padding.
    blocks_first = groups % _SUBLANES == 0 and blocks % _SUBLANES != 0 and _SUBLANES % blocks != 0
    if blocks_first:
        scales = scales.transpose(2, 0, 1)
        scale_spec = spec(
            (blocks, _SUBLANES, tile_outputs), lambda group, _, column: (0, group // _SUBLANES, column)
        )
    else:
        scales = scales.transpose(0, 2, 1)
        scale_spec = spec((None, blocks, tile_outputs), lambda group, _, column: (group, 0, column))

    return pl.pallas_call(
        partial(_visit, blocks=blocks, inputs_last=inputs_last, blocks_first=blocks_first),
        out_shape=jax.ShapeDtypeStruct((rows, outputs), out_dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(pl.cdiv(outputs, tile_outputs), visit_count),
            in_specs=[spec((tile_rows, inputs), lambda _, tile, __: (tile, 0)), weight_spec, scale_spec],
            out_specs=spec((tile_rows, tile_outputs), lambda _, tile, column: (tile, column)),
            scratch_shapes=[pltpu.VMEM((tile_rows, tile_outputs), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["parallel", "arbitrary"], vmem_limit_bytes=_VMEM_BYTES
        ),
        interpret=interpret,
        name="scaled_grouped_matmul",
    )(*visits, x, weights, scales)


def _plan_visits(sizes: jax.Array, tiles: int, tile_rows: int) -> tuple[jax.Array, ...]:
    """The number of visits, each visit's group and tile, and the groups' bounds among the rows."""
    bounds = jnp.cumulative_sum(sizes, include_initial=True)
    end_tiles = -(-bounds[1:] // tile_rows)
    end_visits = jnp.cumsum(jnp.where(sizes > 0, end_tiles - bounds[:-1] // tile_rows, 0))
    visit = jnp.arange(tiles + len(sizes) - 1)
    group = jnp.sum(end_visits[:-1] <= visit[:, None], axis=1)
    tile = visit + (end_tiles - end_visits)[group]
    return end_visits[-1], group, tile.clip(0, tiles - 1), bounds


def _visit(
    groups: Any,
    tiles: Any,
    bounds: Any,
    x: Any,
    weight: Any,
    scales: Any,
    result: Any,
    sums: Any,
    *,
    blocks: int,
    inputs_last: bool,
    blocks_first: bool,
) -> None:
    """Widen the weight a stride of inputs at a time. The scales multiply the sums, so nothing is rounded."""
    visit, (tile_rows, inputs) = pl.program_id(1), x.shape
    group, block_inputs = groups[visit], inputs // blocks
    stride = next(
        size
        for size in (4 * _LANES, 2 * _LANES, _LANES, inputs)
        if inputs % size == 0 and (size % block_inputs == 0 or block_inputs % size == 0)
    )
    piece, input_axis = min(stride, block_inputs), int(inputs_last)

    def add_stride(first: Any) -> None:
        span = pl.ds(first, stride)
        stride_x, widened = x[:, span], (weight[:, span] if inputs_last else weight[span, :]).astype(x.dtype)
        total = sums[...]
        for offset in range(0, stride, piece):
            block = (first + offset) // block_inputs
            scale = (
                scales[block, pl.ds(group % _SUBLANES, 1), :] if blocks_first else scales[pl.ds(block, 1), :]
            )
            total += scale * lax.dot_general(
                stride_x[:, offset : offset + piece],
                lax.slice_in_dim(widened, offset, offset + piece, axis=input_axis),
                (((1,), (input_axis,)), ((), ())),
                preferred_element_type=jnp.float32,
            )
        sums[...] = total

    sums[...] = jnp.zeros_like(sums)
    if stride == inputs:
        add_stride(0)
    else:
        pl.loop(0, inputs // stride)(lambda index: add_stride(pl.multiple_of(index * stride, stride)))

    # The visits to a tile follow each other, and the tile stays in VMEM between them.
    row = tiles[visit] * tile_rows + lax.broadcasted_iota(jnp.int32, sums.shape, 0)
    is_own = (row >= bounds[group]) & (row < bounds[group + 1])
    result[...] = jnp.where(is_own, sums[...], result[...].astype(jnp.float32)).astype(result.dtype)
