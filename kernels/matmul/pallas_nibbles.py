"""The grouped matmul with 4-bit weights on a TPU.

A run of 16 or 32 inputs would fill little of the matrix unit, so the scales multiply the weights, in VMEM.
All is decoded with integer arithmetic, which every generation of chip has.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu
from jax.typing import DTypeLike

from podline.kernels.matmul.nibbles import CHUNK, PER_WORD, Form, Nibbles
from podline.kernels.matmul.pallas import (
    STRIDE,
    SUBLANES,
    for_each_stride,
    outputs_in_tile,
    part_of_weight,
    spread,
    visit_groups,
)


@partial(jax.jit, static_argnames=("outputs", "out_dtype", "interpret"))
def grouped_matmul(
    x: jax.Array,
    weight: Nibbles,
    sizes: jax.Array,
    *,
    outputs: int,
    out_dtype: DTypeLike,
    interpret: Any = False,
) -> jax.Array:
    """See `podline.kernels.matmul.grouped_matmul`."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % CHUNK)))
    _, runs, columns = weight.scales.shape
    # Half a byte for each input, and at most as much again for the scales and their decoded copy.
    tile = outputs_in_tile(columns, x.shape[1])
    parts = jax.tree.leaves(weight)
    specs = [part_of_weight((None, part.shape[1], tile), lambda group, at: (group, 0, at)) for part in parts]
    return visit_groups(
        partial(_add_product, form=weight.form, run=weight.run),
        x,
        sizes,
        parts,
        specs,
        jax.ShapeDtypeStruct((len(x), columns), out_dtype),
        tile,
        scratch=[pltpu.VMEM((runs, tile), jnp.float32) for _ in parts[1:]],
        interpret=interpret,
        name="nibble_grouped_matmul",
    )[:, :outputs]


def _add_product(
    _group: jax.Array, x: Any, parts: Any, sums: Any, scales: Any, zeros: Any = None, *, form: Form, run: int
) -> None:
    # Only 32-bit rows can be loaded one at a time.
    scales[...] = _decode_scales(parts[1][...].astype(jnp.int32), form)
    if zeros is not None:
        zeros[...] = parts[2][...].astype(jnp.int32).astype(jnp.float32)

    def add_stride(first: Any, size: int) -> None:
        def span(per_row: int) -> pl.Slice:
            return pl.ds(pl.multiple_of(first // per_row, STRIDE // per_row), size // per_row)

        def by_input(by_run: Any) -> jax.Array:
            return spread(lambda at: by_run[pl.ds(at // run, 1), :], first, size, run)

        chunks = jnp.split(parts[0][span(PER_WORD), :], size // PER_WORD // SUBLANES)
        codes = jnp.concatenate([words << 28 - 4 * place for words in chunks for place in range(PER_WORD)])
        values = _decode_codes(codes >> 28, form)
        widened = (values if zeros is None else values - by_input(zeros)) * by_input(scales)
        sums[...] += jnp.dot(x[:, span(1)], widened.astype(x.dtype), preferred_element_type=jnp.float32)

    for_each_stride(add_stride, x.shape[1])


def _decode_codes(signed: jax.Array, form: Form) -> jax.Array:
    if form == "int4":
        return signed.astype(jnp.float32)
    return _small_float(signed < 0, signed & 7, mantissa_bits=1, bias=1)


def _decode_scales(signed: jax.Array, form: Form) -> jax.Array:
    if form == "int4":
        return _small_float(signed < 0, signed & 0x7FFF, mantissa_bits=10, bias=15)
    if form == "nvfp4":
        return _small_float(signed < 0, signed & 0x7F, mantissa_bits=3, bias=7)
    return lax.bitcast_convert_type((signed & 0xFF) << 23, jnp.float32)


def _small_float(is_negative: jax.Array, bits: jax.Array, mantissa_bits: int, bias: int) -> jax.Array:
    """A subnormal is first read as if it had a leading one, which is then taken off."""
    normal = lax.bitcast_convert_type((bits << 23 - mantissa_bits) + (127 - bias << 23), jnp.float32)
    magnitude = jnp.minimum(normal, 2 * normal - 2.0 ** (1 - bias))
    return jnp.where(is_negative, -magnitude, magnitude)
