"""The recurrent rules on the CPU. The kernel is in kernels/cpu/recurrence.h."""

import jax
import jax.numpy as jnp

from podline.kernels import native
from podline.kernels.recurrent.route import Segments
from podline.kernels.recurrent.rule import Inputs, Mamba2, Rule


def recur(inputs: Inputs, matrices: jax.Array, segments: Segments, rule: Rule) -> tuple[jax.Array, jax.Array]:
    """See `podline.kernels.recurrent.plain.recur`. A segment outside its arrays fails the call."""
    gates = jnp.exp(inputs.log_decays), inputs.rates
    gates = rule.spread(*gates, inputs.values.shape[3]) if isinstance(rule, Mamba2) else gates
    operands = *inputs[:3], *gates, matrices
    results = jax.ShapeDtypeStruct.like(inputs.values), jax.ShapeDtypeStruct.like(matrices)
    call = native.kernel("recur", results, {len(inputs): 1})
    result, matrices = call(*operands, segments.chunk_bounds[-1:], *segments[1:], form=rule.name)
    return result, matrices
