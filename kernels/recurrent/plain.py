"""A recurrent rule over a stream in JAX alone: the oracle for the other forms, and the fallback."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.recurrent.route import CHUNK, GO_ON, Segments
from podline.kernels.recurrent.rule import MOST_STEPS, Inputs, Rule, only

_Carry = tuple[jax.Array, jax.Array]  # the result, and the running state


@partial(jax.jit, static_argnames="rule")
def recur(inputs: Inputs, matrices: jax.Array, segments: Segments, rule: Rule) -> tuple[jax.Array, jax.Array]:
    """The result, shaped like the values and zero for padding, and the pool of matrices."""
    tokens, inputs = (
        len(inputs.keys),
        Inputs(*inputs[:3], *rule.spread(inputs.log_decays, inputs.rates, inputs.values.shape[3])),
    )
    # A chunk starts where its segment does, and a slice that doesn't fit would be shifted.
    inputs = Inputs(*(jnp.pad(part, [(0, CHUNK)] + [(0, 0)] * (part.ndim - 1)) for part in inputs))

    def advance(size: int, end: jax.Array, first: jax.Array, carry: _Carry) -> _Carry:
        is_own = (first + jnp.arange(size) < end)[:, None]
        one_head = rule.step if size == 1 else lambda state, own: rule.chunk(state, only(is_own, own))
        one_group = jax.vmap(one_head, (0, Inputs(None, None, 1, 1, 1)), (1, 0))  # type: ignore[arg-type]
        own = Inputs(*(lax.dynamic_slice_in_dim(part, first, size) for part in inputs))
        result, state = jax.vmap(one_group, (0, 1), (1, 0))(carry[1], own)
        return lax.dynamic_update_slice_in_dim(carry[0], result, first, axis=0), state

    def run_segment(index: jax.Array, both: tuple[_Carry, jax.Array]) -> tuple[_Carry, jax.Array]:
        (result, state), matrices = both
        start, end, source = segments.bounds[index], segments.bounds[index + 1], segments.sources[index]
        state = jnp.where(source == GO_ON, state, jnp.where(source > 0, matrices[source], 0))
        is_short = end - start <= MOST_STEPS
        carry = lax.fori_loop(
            start, jnp.where(is_short, end, start), partial(advance, 1, end), (result, state)
        )
        carry = lax.fori_loop(start, start + ~is_short, partial(advance, CHUNK, end), carry)
        return carry, lax.dynamic_update_index_in_dim(matrices, carry[1], segments.targets[index], axis=0)

    start = (jnp.zeros_like(inputs.values), jnp.zeros_like(matrices[0])), matrices
    (result, _), matrices = lax.fori_loop(0, segments.chunk_bounds[-1], run_segment, start)
    return result[:tokens], matrices
