"""Matmuls on the CPU. The kernels are in kernels/cpu/matmul.h."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from podline.kernels import native
from podline.kernels.fusion import Norm, finish
from podline.kernels.matmul.layout import PANEL_WIDTH
from podline.kernels.matmul.nibbles import Nibbles

_GATES = "silu", "gelu_pytorch_tanh"  # that the kernel has


def matmul(
    x: jax.Array,
    packed: jax.Array | Nibbles,
    scales: jax.Array | None,
    live: jax.Array,
    outputs: int,
    norm: Norm | None,
    gate: str | None,
    residual: jax.Array | None,
    may_round: bool,
) -> jax.Array:
    # The kernel pairs whole panels of gates and values.
    if gate and (outputs % (2 * PANEL_WIDTH) or gate not in _GATES):
        return finish(matmul(x, packed, scales, live, outputs, norm, None, None, may_round), gate, residual)
    result = jax.ShapeDtypeStruct((len(x), outputs // 2 if gate else outputs), jnp.float32)
    return native.kernel("matmul", result)(
        x.astype(jnp.float32),
        *_operands(packed, scales),
        live,
        native.ABSENT if norm is None else norm.gains,
        native.ABSENT if residual is None else residual.astype(jnp.float32),
        norm_eps=np.float32(0 if norm is None else norm.eps),
        gate=gate or "",
        form=_form(packed),
        may_round=may_round,
    )


def grouped_matmul(
    x: jax.Array,
    packed: jax.Array | Nibbles,
    sizes: jax.Array,
    scales: jax.Array | None,
    outputs: int,
    may_round: bool,
) -> jax.Array:
    call = native.kernel("grouped_matmul", jax.ShapeDtypeStruct((len(x), outputs), jnp.float32))
    return call(
        x.astype(jnp.float32), *_operands(packed, scales), sizes, form=_form(packed), may_round=may_round
    )


def _operands(packed: jax.Array | Nibbles, scales: jax.Array | None) -> tuple[Any, ...]:
    panels = packed.words if isinstance(packed, Nibbles) else packed
    return panels, native.ABSENT if scales is None else scales


def _form(packed: jax.Array | Nibbles) -> str:
    if not isinstance(packed, Nibbles):
        return ""
    return f"{packed.form} with zeros" if packed.has_zeros else packed.form
