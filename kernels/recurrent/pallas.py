"""A recurrent rule as a Pallas TPU kernel, on the same states as the plain form.

For each key head, the grid walks the stream in chunks. The running state stays in VMEM from one segment to
the next. While a segment runs, the next one's state comes in from HBM, and the last one's goes out.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu

from podline.kernels.recurrent.route import CHUNK, Segments
from podline.kernels.recurrent.rule import MOST_STEPS, Inputs, Rule, only


class _Scratch(NamedTuple):
    incoming: jax.Ref  # [values_per_key, key_dim, value_dim]
    running: jax.Ref
    outgoing: jax.Ref
    semaphores: jax.Ref  # of the incoming and the outgoing state
    is_storing: jax.Ref  # [1]


@partial(jax.jit, static_argnames="rule")
def recur(inputs: Inputs, matrices: jax.Array, segments: Segments, rule: Rule) -> tuple[jax.Array, jax.Array]:
    """See `podline.kernels.recurrent.plain.recur`."""
    tokens, shape = len(inputs.keys), inputs.values.shape

    def by_head(part: jax.Array) -> jax.Array:
        return jnp.moveaxis(jnp.pad(part, [(0, -tokens % CHUNK)] + [(0, 0)] * (part.ndim - 1)), 0, -2)

    def chunk_of(part: jax.Array) -> pl.BlockSpec:
        group = part.shape[1:-2]
        return pl.BlockSpec(
            (None, *group, CHUNK, part.shape[-1]), lambda head, chunk, _: (head, *[0] * len(group), chunk, 0)
        )

    inputs = Inputs(*map(by_head, rule.spread(inputs)))
    in_hbm, state = pl.BlockSpec(memory_space=pl.ANY), pltpu.VMEM(matrices.shape[2:], jnp.float32)
    result, matrices = pl.pallas_call(
        partial(_run_chunk, rule),
        out_shape=(jax.ShapeDtypeStruct.like(inputs.values), jax.ShapeDtypeStruct.like(matrices)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(shape[1], pl.cdiv(tokens, CHUNK)),
            in_specs=[jax.tree.map(chunk_of, inputs), in_hbm],
            out_specs=(chunk_of(inputs.values), in_hbm),
            scratch_shapes=[state, state, state, pltpu.SemaphoreType.DMA((2,)), pltpu.SMEM((1,), jnp.int32)],
        ),
        input_output_aliases={len(segments) + len(inputs): 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=["arbitrary", "arbitrary"]),
        name=rule.name,
    )(segments, inputs, matrices)
    return jnp.moveaxis(result, -2, 0)[:tokens], matrices


def _run_chunk(
    rule: Rule,
    segments: Segments,
    inputs: Inputs,
    _aliased: jax.Ref,
    result: jax.Ref,
    pool: jax.Ref,
    *refs: jax.Ref,
) -> None:
    head, chunk, scratch = pl.program_id(0), pl.program_id(1), _Scratch(*refs)
    count = segments.chunk_bounds[pl.num_programs(1)]

    def load(state: jax.Array | int) -> Any:
        return pltpu.make_async_copy(pool.at[state, head], scratch.incoming, scratch.semaphores.at[0])

    def store(state: jax.Array | int) -> Any:
        return pltpu.make_async_copy(scratch.outgoing, pool.at[state, head], scratch.semaphores.at[1])

    def prefetch(segment: jax.Array | int) -> None:
        @pl.when(segment < count)
        def start_load() -> None:
            pl.when(segments.sources[segment] > 0)(lambda: load(segments.sources[segment]).start())

    def finish_store() -> None:
        pl.when(scratch.is_storing[0] > 0)(store(0).wait)

    @pl.when(chunk == 0)
    def begin_head() -> None:
        scratch.is_storing[0] = 0
        prefetch(0)

    result[...] = jnp.zeros(result.shape, result.dtype)

    @pl.loop(segments.chunk_bounds[chunk], segments.chunk_bounds[chunk + 1])
    def run_segment(segment: jax.Array) -> None:
        source, target = segments.sources[segment], segments.targets[segment]

        @pl.when(source == 0)
        def start_afresh() -> None:
            scratch.running[...] = jnp.zeros(scratch.running.shape, jnp.float32)

        @pl.when(source > 0)
        def take_state() -> None:
            load(source).wait()
            scratch.running[...] = scratch.incoming[...]

        prefetch(segment + 1)
        start, end = (segments.bounds[segment + side] - chunk * CHUNK for side in (0, 1))
        _advance(rule, scratch.running, inputs, result, start, end)

        @pl.when(target > 0)
        def give_state() -> None:
            finish_store()
            scratch.outgoing[...] = scratch.running[...]
            store(target).start()
            scratch.is_storing[0] = 1

    pl.when(chunk == pl.num_programs(1) - 1)(finish_store)


def _advance(
    rule: Rule, states: jax.Ref, inputs: Inputs, result: jax.Ref, start: jax.Array, end: jax.Array
) -> None:
    def read(value_head: jax.Array | int, lines: pl.Slice | slice) -> Inputs:
        return Inputs(
            inputs.queries[lines], inputs.keys[lines], *(part[value_head, lines] for part in inputs[2:])
        )

    def take_step(token: jax.Array) -> None:
        line = pl.ds(token, 1)
        for each in range(states.shape[0]):  # Unrolled, so that they share the turning of the key and query.
            result[each, line], states[each] = rule.step(states[each], read(each, line))

    def take_chunk(each: jax.Array) -> None:
        token = lax.broadcasted_iota(jnp.int32, (CHUNK, 1), 0)
        is_own = (start <= token) & (token < end)
        own, states[each] = rule.chunk(states[each], only(is_own, read(each, slice(None))))
        result[each] = jnp.where(is_own, own, result[each])

    is_short = end - start <= MOST_STEPS
    pl.when(is_short)(partial(pl.loop(start, end), take_step))
    pl.when(~is_short)(partial(pl.loop(0, states.shape[0]), take_chunk))
