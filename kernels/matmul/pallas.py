"""Grouped matmuls on a TPU: JAX's megablox kernel, or for 8-bit weights a Pallas kernel of our own.

`lax.ragged_dot` does not serve: with weights as [outputs, inputs], XLA multiplies every row by every group.

The kernels cut the rows into tiles, and make one *visit* for each group that has rows in a tile.

A kernel takes its arrays in row-major order, but XLA stores an array in the order that needs the least
padding, and would copy it on every call. So weights and scales go in transposed to the order they are in.
"""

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

LANES = 128
SUBLANES = 8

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
    inputs_last = inputs % LANES == 0 or outputs % LANES != 0
    if not inputs_last:
        weights = weights.swapaxes(1, 2)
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
    (rows, inputs), (groups, outputs, blocks) = x.shape, scales.shape
    tile_outputs = tile_size(outputs, min(_TILE_OUTPUTS, weight_tile_bytes() // inputs))
    if inputs_last:
        weight_spec = part_of_weight((None, tile_outputs, inputs), lambda group, column: (group, column, 0))
    else:
        weight_spec = part_of_weight((None, inputs, tile_outputs), lambda group, column: (group, 0, column))
    # XLA keeps the blocks next to the outputs only if that needs no padding.
    blocks_first = groups % SUBLANES == 0 and blocks % SUBLANES != 0 and SUBLANES % blocks != 0
    if blocks_first:
        scales = scales.transpose(2, 0, 1)
        scale_spec = part_of_weight(
            (blocks, SUBLANES, tile_outputs), lambda group, column: (0, group // SUBLANES, column)
        )
    else:
        scales = scales.transpose(0, 2, 1)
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
    """The weight gets x's type a stride at a time. The scales multiply the sums, so nothing is rounded."""
    (weight, scales), inputs = parts, x.shape[1]
    block_inputs = inputs // blocks
    stride = next(
        size
        for size in (4 * LANES, 2 * LANES, LANES, inputs)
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
                scales[block, pl.ds(group % SUBLANES, 1), :] if blocks_first else scales[pl.ds(block, 1), :]
            )
            total += scale * lax.dot_general(
                stride_x[:, offset : offset + piece],
                lax.slice_in_dim(widened, offset, offset + piece, axis=input_axis),
                (((1,), (input_axis,)), ((), ())),
                preferred_element_type=sum_dtype(x.dtype),
            ).astype(jnp.float32)
        sums[...] = total

    if stride == inputs:
        add_stride(0)
    else:
        pl.loop(0, inputs // stride)(lambda index: add_stride(pl.multiple_of(index * stride, stride)))


def weight_tile_bytes() -> int:
    """A tile of rows gets half as much. Each is held twice, so that the next can arrive meanwhile."""
    return min(8 << 20, kernel_vmem_bytes() // 6)


def tile_size(size: int, limit: int) -> int:
    """All of `size` if it is within `limit`, or else whole lanes that cut it into nearly equal tiles."""
    tiles = pl.cdiv(size, max(limit // LANES, 1) * LANES)
    return size if tiles == 1 else pl.align_to(pl.cdiv(size, tiles), LANES)


def _rows_in_tile(x: jax.Array, groups: int) -> int:
    """A visit costs a whole tile, however few of its rows are the group's. Powers of two spare padding."""
    rows, inputs = x.shape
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
