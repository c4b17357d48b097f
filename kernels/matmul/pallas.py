"""Grouped matmuls on a TPU: JAX's megablox kernel, or for 8-bit weights a Pallas kernel of our own.

`lax.ragged_dot` does not serve: with weights as [outputs, inputs], XLA multiplies every row by every group.

The kernels cut the rows into tiles, and make one *visit* for each group that has rows in a tile.

A kernel takes its arrays in row-major order, but XLA stores an array in the order that needs the least
padding, and would copy it on every call. So weights and scales go in transposed to the order they are in.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jax.pallas import tpu as pltpu
from jax.typing import DTypeLike

from podline.kernels.chip import kernel_vmem_bytes
from podline.kernels.eight_bits import sum_dtype
from podline.kernels.invariance import is_invariant
from podline.kernels.matmul.layout import has_blocks

LANES = 128
SUBLANES = 8

STRIDE = 256  # inputs: the depth of the largest matrix unit

_SUMS_BYTES = 2048  # for each output, twice over: its sums, results and widened weights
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
    """See `podline.kernels.matmul.grouped_matmul`."""
    (rows, inputs), (groups, outputs, _) = x.shape, weights.shape
    inputs_last = not has_blocks(scales) and (inputs % LANES == 0 or outputs % LANES != 0)
    if not has_blocks(scales):
        weights = weights if inputs_last else weights.swapaxes(1, 2)
        scales = None if scales is None else scales.swapaxes(1, 2)
    if scales is not None:
        if x.itemsize == 1 and pltpu.is_tpu_device():
            # bfloat16 holds every 8-bit number, so a chip without such products gets the same sums.
            x = x if pltpu.get_tpu_info().is_matmul_supported(x.dtype, x.dtype) else x.astype(jnp.bfloat16)
        return _scaled(x, weights, sizes, scales, inputs_last, out_dtype, interpret)

    x = x.astype(weights.dtype)
    tile_rows, tile_outputs = _rows_in_tile(x, groups), tile_size(outputs, _TILE_OUTPUTS)
    tiling = tile_rows, tile_size(inputs, _MEGABLOX_TILE_BYTES // (tile_outputs * x.itemsize)), tile_outputs
    x = jnp.pad(x, ((0, -rows % tile_rows), (0, 0)))
    with _precision_for(x):
        product = gmm(x, weights, sizes, out_dtype, tiling, transpose_rhs=inputs_last, interpret=interpret)
    return product[:rows]


def _scaled(
    x: jax.Array,
    weights: jax.Array,
    sizes: jax.Array,
    scales: jax.Array,
    inputs_last: bool,
    out_dtype: DTypeLike,
    interpret: Any,
) -> jax.Array:
    (rows, inputs), (groups, blocks, outputs) = x.shape, scales.shape
    tile_outputs = outputs_in_tile(outputs, inputs)
    if inputs_last:
        weight_spec = part_of_weight((None, tile_outputs, inputs), lambda group, column: (group, column, 0))
    else:
        weight_spec = part_of_weight((None, inputs, tile_outputs), lambda group, column: (group, 0, column))
    # XLA keeps the blocks next to the outputs only if that needs no padding.
    blocks_first = groups % SUBLANES == 0 and blocks % SUBLANES != 0 and SUBLANES % blocks != 0
    if blocks_first:
        scales = scales.swapaxes(0, 1)
        scale_spec = part_of_weight(
            (blocks, SUBLANES, tile_outputs), lambda group, column: (0, group // SUBLANES, column)
        )
    else:
        scale_spec = part_of_weight((None, blocks, tile_outputs), lambda group, column: (group, 0, column))

    return visit_groups(
        partial(_add_product, blocks=blocks, inputs_last=inputs_last, blocks_first=blocks_first),
        x,
        sizes,
        (weights, scales),
        (weight_spec, scale_spec),
        jax.ShapeDtypeStruct((rows, outputs), out_dtype),
        tile_outputs,
        interpret=interpret,
        name="scaled_grouped_matmul",
    )


def _add_product(
    group: jax.Array, x: Any, parts: Any, sums: Any, *, blocks: int, inputs_last: bool, blocks_first: bool
) -> None:
    """The weight gets x's type a stride at a time.

    A short block would fill only part of the matrix unit, so its scales multiply the weight. Otherwise, and
    where x has 8 bits too, they multiply the sums.
    """
    (weight, scales), inputs = parts, x.shape[1]
    block_inputs = inputs // blocks
    scales_weight = blocks > 1 and x.dtype.itemsize > 1 and block_inputs % STRIDE != 0
    stride = STRIDE if scales_weight or blocks == 1 else block_inputs

    def scale_at(first: Any) -> jax.Array:
        block = first // block_inputs
        return scales[block, pl.ds(group % SUBLANES, 1), :] if blocks_first else scales[pl.ds(block, 1), :]

    def add_stride(first: Any, size: int) -> None:
        span = pl.ds(first, size)
        widened = weight[:, span] if inputs_last else weight[span, :]
        if scales_weight:
            widened = widened.astype(jnp.float32) * spread(scale_at, first, size, block_inputs)
        product = lax.dot_general(
            x[:, span],
            widened.astype(x.dtype),
            (((1,), (int(inputs_last),)), ((), ())),
            preferred_element_type=sum_dtype(x.dtype),
        ).astype(jnp.float32)
        sums[...] += product if scales_weight else product * scale_at(first)

    for_each_stride(add_stride, inputs, stride)


def for_each_stride(add: Callable[[Any, int], None], inputs: int, stride: int = STRIDE) -> None:
    """Calls `add(first, size)`. Only whole lanes can be found in a loop."""
    looped = inputs // stride if stride % LANES == 0 else 0
    if looped:
        pl.loop(0, looped)(lambda index: add(pl.multiple_of(index * stride, stride), stride))
    for first in range(looped * stride, inputs, stride):
        add(first, min(stride, inputs - first))


def spread(row_at: Callable[[Any], jax.Array], first: Any, size: int, run: int) -> jax.Array:
    """A row for each input of a stride, where `run` inputs share one."""
    piece = math.gcd(run, size, STRIDE)
    rows = (row_at(first + at) for at in range(0, size, piece))
    return jnp.concatenate([jnp.broadcast_to(row, (piece, row.shape[1])) for row in rows])


def outputs_in_tile(outputs: int, output_bytes: int) -> int:
    """As many as VMEM holds weights and sums for, since the rows are fetched again for each tile of them."""
    return tile_size(outputs, weight_tile_bytes() // max(output_bytes, _SUMS_BYTES))


def weight_tile_bytes() -> int:
    """A tile of rows gets half as much. Each is held twice, so that the next can arrive meanwhile."""
    return kernel_vmem_bytes() // 5


def tile_size(size: int, limit: int) -> int:
    """All of `size` if it is within `limit`, or else whole lanes that cut it into nearly equal tiles."""
    tiles = pl.cdiv(size, max(limit // LANES, 1) * LANES)
    return size if tiles == 1 else pl.align_to(pl.cdiv(size, tiles), LANES)


def _rows_in_tile(x: jax.Array, groups: int) -> int:
    """A visit costs a whole tile, however few of its rows are the group's. Powers of two spare padding."""
    rows, inputs = 128 if is_invariant.value else len(x), x.shape[1]
    most = min(256 if rows >= 256 * groups else 128, weight_tile_bytes() // 2 // (inputs * x.itemsize))
    return max(
        min(pl.next_power_of_2(rows), pl.next_power_of_2(most + 1) // 2), max(2, 4 // x.itemsize) * SUBLANES
    )


def _precision_for(x: jax.Array) -> Any:
    return jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default")


def part_of_weight(shape: tuple[int | None, ...], place: Callable[[Any, Any], Any]) -> pl.BlockSpec:
    """`place` finds a block from the visit's group and the tile of outputs."""
    return pl.BlockSpec(shape, lambda column, visit, groups, *_: place(groups[visit], column))


def visit_groups(
    add_product: Callable[..., None],
    x: jax.Array,
    sizes: jax.Array,
    weight: Any,
    weight_specs: Any,
    result: jax.ShapeDtypeStruct,
    tile_outputs: int,
    scratch: Sequence[Any] = (),
    **options: Any,
) -> jax.Array:
    """Each visit calls `add_product(group, x, weight, sums, *scratch)` on its tiles.

    A tile spans all the inputs, so a group's weight is fetched once, however many visits it makes.
    """
    tile_rows = _rows_in_tile(x, len(sizes))
    x = jnp.pad(x, ((0, -len(x) % tile_rows), (0, 0)))
    visit_count, *visits = _plan_visits(sizes, len(x) // tile_rows, tile_rows)

    def kernel(
        groups: Any, tiles: Any, bounds: Any, x: Any, weight: Any, out: Any, sums: Any, *more: Any
    ) -> None:
        visit = pl.program_id(1)
        group = groups[visit]
        sums[...] = jnp.zeros_like(sums)
        add_product(group, x, weight, sums, *more)
        # The visits to a tile follow each other, and the tile stays in VMEM between them.
        row = tiles[visit] * tile_rows + lax.broadcasted_iota(jnp.int32, sums.shape, 0)
        is_own = (row >= bounds[group]) & (row < bounds[group + 1])
        out[...] = jnp.where(is_own, sums[...], out[...].astype(jnp.float32)).astype(out.dtype)

    x_spec = pl.BlockSpec((tile_rows, x.shape[1]), lambda _, visit, __, tiles, ___: (tiles[visit], 0))
    tile = tile_rows, tile_outputs
    with _precision_for(x):
        return pl.pallas_call(
            kernel,
            out_shape=result.update(shape=(len(x), result.shape[1])),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=3,
                grid=(pl.cdiv(result.shape[1], tile_outputs), visit_count),
                in_specs=[x_spec, weight_specs],
                out_specs=pl.BlockSpec(tile, lambda column, visit, _, tiles, __: (tiles[visit], column)),
                scratch_shapes=[pltpu.VMEM(tile, jnp.float32), *scratch],
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=["parallel", "arbitrary"], vmem_limit_bytes=kernel_vmem_bytes()
            ),
            **options,
        )(*visits, x, weight)[: result.shape[0]]


def _plan_visits(sizes: jax.Array, tiles: int, tile_rows: int) -> tuple[jax.Array, ...]:
    """The number of visits, each visit's group and tile, and the groups' bounds among the rows."""
    bounds = jnp.cumulative_sum(sizes, include_initial=True)
    end_tiles = -(-bounds[1:] // tile_rows)
    end_visits = jnp.cumsum(jnp.where(sizes > 0, end_tiles - bounds[:-1] // tile_rows, 0))
    visit = jnp.arange(tiles + len(sizes) - 1)
    group = jnp.sum(end_visits[:-1] <= visit[:, None], axis=1)
    tile = visit + (end_tiles - end_visits)[group]
    return end_visits[-1], group, tile.clip(0, tiles - 1), bounds
