"""The gated delta rule on the CPU. The kernel is in kernels/cpu/delta_rule.h."""

import jax
import jax.numpy as jnp

from podline.kernels import native
from podline.kernels.recurrent.route import Segments
from podline.kernels.recurrent.rule import Inputs


def delta_rule(inputs: Inputs, matrices: jax.Array, segments: Segments) -> tuple[jax.Array, jax.Array]:
    """See `podline.kernels.recurrent.plain.delta_rule`. A segment outside its arrays fails the call."""
    operands = *inputs._replace(log_decays=jnp.exp(inputs.log_decays)), matrices
    results = jax.ShapeDtypeStruct.like(inputs.values), jax.ShapeDtypeStruct.like(matrices)
    call = native.kernel("delta_rule", results, {len(inputs): 1})
    result, matrices = call(*operands, segments.chunk_bounds[-1:], *segments[1:])
    return result, matrices
