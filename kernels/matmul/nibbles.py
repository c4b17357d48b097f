"""Weights of four bits, and how each backend wants them laid out.

`weight[o, i] = (value of code[o, i] - zeros[o, i // run]) * scales[o, i // run]`

Eight codes fill an int32 *word*, the first in its lowest bits. Scales are held as the integers with their
bits, since neither a TPU's kernels nor XLA on a CPU index such floats in place.

The plain layout has a row for each output. The native one is [panels, runs, words], where a run has its
scales, any zeros and then its codes: that is one stream to read, and one argument of a launch, not three.
The Pallas layout has a column for each output, and deals each `CHUNK` of inputs out over eight words in turn:
one shift of those then gives eight inputs in a row, which fill a vector register and share a scale.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from podline.kernels.backend import Backend
from podline.kernels.matmul import layout

Form = Literal["int4", "mxfp4", "nvfp4"]  # int4's codes are two's complement, and the others' are e2m1
SCALE_DTYPES: dict[str, Any] = {"int4": jnp.float16, "mxfp4": jnp.float8_e8m0fnu, "nvfp4": jnp.float8_e4m3fn}
PER_WORD = 8
CHUNK = 64

_SUBLANES, _LANES = 8, 128
_VALUES = {
    "int4": np.array([*range(8), *range(-8, 0)], np.float32),
    "e2m1": np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Nibbles:
    """The leaves may have a leading axis of groups."""

    words: Any
    scales: Any  # None in the native layout
    zeros: Any  # int8, or None there and where all are 0
    has_zeros: bool = field(metadata={"static": True})
    form: Form = field(metadata={"static": True})
    run: int = field(metadata={"static": True})  # a multiple of PER_WORD that divides the inputs


def describe(outputs: int, inputs: int, form: Form, run: int, has_zeros: bool, backend: Backend) -> Nibbles:
    if run % PER_WORD or inputs % run:
        raise ValueError(f"Runs of {run} don't cut {inputs} inputs into whole words")
    scale_size = jnp.dtype(SCALE_DTYPES[form]).itemsize
    if backend == Backend.NATIVE:
        panels, runs, width = layout.packed_shape(outputs, inputs // run, backend)
        run_words = width * (scale_size + has_zeros + run // 2) // 4
        return Nibbles(
            jax.ShapeDtypeStruct((panels, runs, run_words), jnp.int32), None, None, has_zeros, form, run
        )
    words, scales = (outputs, inputs // PER_WORD), (outputs, inputs // run)
    if backend == Backend.PALLAS:
        # Whole tiles, or XLA would store the arrays in another order than the kernel takes, and copy them.
        columns, padded = _round_up(outputs, _LANES), _round_up(inputs, CHUNK)
        words, scales = (padded // PER_WORD, columns), (_round_up(-(-padded // run), _SUBLANES), columns)
    return Nibbles(
        jax.ShapeDtypeStruct(words, jnp.int32),
        jax.ShapeDtypeStruct(scales, f"int{8 * scale_size}"),
        jax.ShapeDtypeStruct(scales, jnp.int8) if has_zeros else None,
        has_zeros,
        form,
        run,
    )


def pack(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, form: Form, backend: Backend
) -> Nibbles:
    """`codes` is [outputs, inputs], with a byte for each. `scales` and `zeros` are [outputs, runs]."""
    (outputs, inputs), run = codes.shape, codes.shape[1] // scales.shape[1]
    specs = describe(outputs, inputs, form, run, zeros is not None, backend)
    if backend == Backend.PALLAS:
        chunks = np.pad(codes, ((0, 0), (0, -inputs % CHUNK))).reshape(outputs, -1, PER_WORD, _SUBLANES)
        codes = chunks.swapaxes(2, 3).reshape(outputs, -1)
    words = np.ascontiguousarray(codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32)
    scales = scales.astype(SCALE_DTYPES[form])
    if backend == Backend.NATIVE:
        parts = (layout.pack(part, backend) for part in (scales, zeros, words) if part is not None)
        by_run = [part.view(np.int32).reshape(*specs.words.shape[:2], -1) for part in parts]
        return replace(specs, words=np.concatenate(by_run, axis=2))

    def arrange(matrix: np.ndarray, spec: jax.ShapeDtypeStruct) -> np.ndarray:
        matrix = matrix.view(spec.dtype)
        if backend == Backend.PLAIN:
            return matrix
        return np.pad(matrix.T, ((0, spec.shape[0] - matrix.shape[1]), (0, spec.shape[1] - outputs)))

    return jax.tree.map(arrange, replace(specs, words=words, scales=scales, zeros=zeros), specs)


def check_packed(
    weight: Any, scales: Any, groups: tuple[int, ...], outputs: int, inputs: int, backend: Backend
) -> None:
    """Like `layout.check_packed`, for a weight of any width."""
    if not isinstance(weight, Nibbles):
        layout.check_packed(weight, scales, groups, outputs, inputs, backend)
        return
    expected = describe(outputs, inputs, weight.form, weight.run, weight.has_zeros, backend)
    for leaf, spec in zip(jax.tree.leaves(weight), jax.tree.leaves(expected), strict=True):
        if (leaf.shape, leaf.dtype) != ((*groups, *spec.shape), spec.dtype):
            raise ValueError(
                f"{leaf.shape} is no part of a {[*groups, outputs, inputs]} weight for {backend}"
            )


def widen(weight: Nibbles, outputs: int, inputs: int, backend: Backend) -> jax.Array:
    """The weight, [outputs, inputs], in float32. It is a copy, so a fast path uses it only for small ones."""

    def by_output(leaf: jax.Array) -> jax.Array:
        return (leaf.T if backend == Backend.PALLAS else leaf)[:outputs]

    def spread(by_run: jax.Array) -> jax.Array:
        return by_run[:, : inputs // weight.run].astype(jnp.float32).repeat(weight.run, axis=1)

    weight = jax.tree.map(by_output, _taken_apart(weight) if backend == Backend.NATIVE else weight)
    codes = weight.words[..., None] >> 4 * jnp.arange(PER_WORD) & 15
    if backend == Backend.PALLAS:
        codes = codes.reshape(outputs, -1, _SUBLANES, PER_WORD).swapaxes(2, 3)
    table = _VALUES["int4" if weight.form == "int4" else "e2m1"]
    values = jax.lax.select_n(codes, *(jnp.full(codes.shape, value) for value in table))
    values = values.reshape(outputs, -1)[:, :inputs]
    if weight.zeros is not None:
        values -= spread(weight.zeros)
    return values * spread(weight.scales.view(SCALE_DTYPES[weight.form]))


def _taken_apart(weight: Nibbles) -> Nibbles:
    """From the native layout to the plain one."""
    width, scale_size = layout.PANEL_WIDTH, jnp.dtype(SCALE_DTYPES[weight.form]).itemsize
    ends = np.cumsum([scale_size, weight.has_zeros]) * width // 4
    scales, zeros, words = jnp.split(weight.words, ends, axis=2)

    def by_output(part: jax.Array) -> jax.Array:
        return part.reshape(len(part), -1, width).swapaxes(1, 2).reshape(len(part) * width, -1)

    return replace(
        weight,
        words=by_output(words),
        scales=by_output(scales.view(f"int{8 * scale_size}")),
        zeros=by_output(zeros.view(jnp.int8)) if weight.has_zeros else None,
    )


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
