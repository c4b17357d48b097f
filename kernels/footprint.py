"""Adds up the fast memory that a program's Pallas kernels take, from its trace and so before it compiles."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax import pallas as pl
from jax.extend.core import jaxprs_in_params
from jax.pallas import tpu as pltpu

_LANES, _TILE_ROW_BYTES = 128, 32
_DEFAULT_VMEM_LIMIT = 16 << 20  # The least that any generation gives a kernel that asks for nothing.
_SMEM_WORD = 4
_ELSEWHERE = str(pl.ANY), str(pltpu.HBM), str(pltpu.SEMAPHORE)


class Footprint(NamedTuple):
    """In bytes, on one core."""

    name: str
    vmem: int
    vmem_limit: int
    smem: int
    smem_limit: int


def equations(jaxpr: Any) -> Iterator[Any]:
    """With those of its loops, branches, calls and kernels."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def footprints(jaxpr: Any) -> list[Footprint]:
    """Call it under the mesh that `jaxpr` was traced for."""
    return [_footprint(each) for each in equations(jaxpr) if each.primitive.name == "pallas_call"]


def _footprint(call: Any) -> Footprint:
    kernel, grid, chip = call.params["jaxpr"], call.params["grid_mapping"], pltpu.get_tpu_info()
    pipelined = range(len(kernel.invars))[grid.slice_block_ops]
    vmem = smem = 0
    for place, ref in enumerate(variable.aval for variable in kernel.invars):
        space = str(pltpu.SMEM) if place < grid.num_index_operands else str(ref.memory_space)
        # The next block arrives while the kernel works on this one.
        copies = 2 if place in pipelined else 1
        if space == str(pltpu.SMEM):
            smem += copies * _SMEM_WORD * _padded_size(ref.shape, _LANES)
        elif space not in _ELSEWHERE:
            vmem += copies * _tiled_bytes(ref)
    # Values that outgrow the registers are spilled. The largest, with one operand, stands for them all.
    values = (result.aval for each in equations(kernel) for result in each.outvars)
    vmem += 2 * max(map(_tiled_bytes, values), default=0)
    asked = getattr(call.params["compiler_params"], "vmem_limit_bytes", None) or _DEFAULT_VMEM_LIMIT
    name = call.params["name"] or kernel.debug_info.func_name
    return Footprint(name, vmem, min(asked, chip.vmem_capacity_bytes), smem, chip.smem_capacity_bytes)


def _tiled_bytes(array: Any) -> int:
    """A tile has 128 lanes, and up to 8 rows of 32 bits. Fewer rows are padded to a power of two."""
    if not array.shape:
        return 0
    size, rows = array.dtype.itemsize, math.prod(array.shape[-2:-1])
    tile_rows = min(_TILE_ROW_BYTES // size, max(1 << (rows - 1).bit_length(), 4 // size))
    return size * _padded_size((*array.shape[:-2], rows + -rows % tile_rows, array.shape[-1]), _LANES)


def _padded_size(shape: tuple[int, ...], multiple: int) -> int:
    *others, last = shape or (1,)
    return math.prod(others) * (last + -last % multiple)
