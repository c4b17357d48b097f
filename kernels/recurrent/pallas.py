"""A recurrent layer's convolution and rule as one Pallas TPU kernel, on the same states as the plain form.

For each key head, the grid walks the stream in chunks. The running state stays in VMEM from one segment to
the next. While a segment runs, the next one's state and tail come in from HBM, and the last one's goes out.

Inputs are *staged* behind those of the last chunk. A row's tail overwrites the lines just before the row,
which are done with by then, so the convolution needs no gather.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu

from podline.kernels.chip import kernel_vmem_bytes
from podline.kernels.invariance import is_invariant
from podline.kernels.recurrent.convolution import Parameters, Stream, weigh_taps
from podline.kernels.recurrent.route import CHUNK, GO_ON, Segments
from podline.kernels.recurrent.rule import MOST_STEPS, Inputs, Rule, activate, normed, only

_TILE = 8  # lines of float32


class _Scratch(NamedTuple):
    incoming: Any  # [values_per_key, key_dim, value_dim]
    running: Any
    outgoing: Any
    tail: Any  # [lines, width]
    staged: Any  # [lines + CHUNK, width]
    queries: Any  # [CHUNK, key_dim]
    keys: Any
    values: Any  # [values_per_key, CHUNK, value_dim]
    semaphores: Any  # of the incoming state, the outgoing one and the tail
    is_storing: Any  # [1]
    next_row: Any  # [1]: whose tail is fetched next


@partial(jax.jit, static_argnames="rule")
def recur(
    stream: Stream,
    parameters: Parameters,
    log_decays: jax.Array,
    rates: jax.Array,
    matrices: jax.Array,
    segments: Segments,
    rule: Rule,
) -> tuple[jax.Array, jax.Array]:
    """Like `podline.kernels.recurrent.plain.recur`, from the inputs of the convolution on."""
    (tokens, heads, width), (group, key_dim, value_dim) = stream.own.shape, matrices.shape[2:]
    chunks, earlier = pl.cdiv(tokens, CHUNK), len(parameters.filters) - 1
    lines = pl.align_to(max(earlier, 1), _TILE)

    def padded(part: jax.Array) -> jax.Array:
        return jnp.pad(part, [(0, -tokens % CHUNK)] + [(0, 0)] * (part.ndim - 1))

    def chunk_of(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, group, CHUNK, lanes), lambda head, chunk, _: (head, 0, chunk, 0))

    def of_head(part: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *part.shape[1:]), lambda head, *_: (head, 0, 0))

    gates = [jnp.moveaxis(padded(part), 0, -2) for part in rule.spread(log_decays, rates, value_dim)]
    tails = jnp.pad(stream.tails[:, :, :earlier], ((0, 0), (0, 0), (0, lines - earlier), (0, 0)))
    filters, bias, skips = parameters
    parameters = Parameters(filters.swapaxes(0, 1), None if bias is None else bias[:, None], skips)
    in_hbm, by_chunk = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec((CHUNK, width), lambda *at: at[1::-1])
    arguments = padded(stream.own).reshape(chunks * CHUNK, -1), gates, parameters, tails, matrices
    buffers = [*3 * [matrices.shape[2:]], (lines, width), (lines + CHUNK, width), *2 * [(CHUNK, key_dim)]]
    result, matrices = pl.pallas_call(
        partial(_run_chunk, rule),
        out_shape=(
            jax.ShapeDtypeStruct((heads, group, chunks * CHUNK, value_dim), jnp.float32),
            jax.ShapeDtypeStruct.like(matrices),
        ),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(heads, chunks),
            in_specs=[
                by_chunk,
                [chunk_of(part.shape[3]) for part in gates],
                jax.tree.map(of_head, parameters),
                in_hbm,
                in_hbm,
            ],
            out_specs=(chunk_of(value_dim), in_hbm),
            scratch_shapes=[
                *(pltpu.VMEM(shape, jnp.float32) for shape in (*buffers, (group, CHUNK, value_dim))),
                pltpu.SemaphoreType.DMA((3,)),
                *2 * [pltpu.SMEM((1,), jnp.int32)],
            ],
        ),
        input_output_aliases={len(jax.tree.leaves((segments, arguments))) - 1: 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["arbitrary", "arbitrary"], vmem_limit_bytes=kernel_vmem_bytes()
        ),
        name=rule.name,
    )(segments, *arguments)
    return jnp.moveaxis(result, -2, 0)[:tokens], matrices


def _run_chunk(
    rule: Rule,
    segments: Segments,
    own: jax.Ref,
    gates: list[jax.Ref],
    parameters: Parameters,
    tails: jax.Ref,
    _aliased: jax.Ref,
    result: jax.Ref,
    pool: jax.Ref,
    *refs: jax.Ref,
) -> None:
    head, chunk, scratch = pl.program_id(0), pl.program_id(1), _Scratch(*refs)
    count = segments.chunk_bounds[pl.num_programs(1)]
    lines, earlier = scratch.tail.shape[0], parameters.filters.shape[0] - 1

    def load_tail(row: jax.Array | int) -> Any:
        return pltpu.make_async_copy(tails.at[row, head], scratch.tail, scratch.semaphores.at[2])

    def load(state: jax.Array | int) -> Any:
        return pltpu.make_async_copy(pool.at[state, head], scratch.incoming, scratch.semaphores.at[0])

    def store(state: jax.Array | int) -> Any:
        return pltpu.make_async_copy(scratch.outgoing, pool.at[state, head], scratch.semaphores.at[1])

    def prefetch(segment: jax.Array | int) -> None:
        @pl.when(segment < count)
        def start_load() -> None:
            pl.when(segments.sources[segment] > 0)(lambda: load(segments.sources[segment]).start())

            @pl.when(segments.sources[segment] != GO_ON)
            def start_row() -> None:
                load_tail(scratch.next_row[0]).start()
                scratch.next_row[0] += 1

    def finish_store() -> None:
        pl.when(scratch.is_storing[0] > 0)(store(0).wait)

    @pl.when(chunk == 0)
    def begin_head() -> None:
        scratch.is_storing[0] = scratch.next_row[0] = 0
        prefetch(0)

    scratch.staged[:lines] = scratch.staged[CHUNK:]
    scratch.staged[lines:] = own[...]
    result[...] = jnp.zeros(result.shape, result.dtype)

    @pl.loop(segments.chunk_bounds[chunk], segments.chunk_bounds[chunk + 1])
    def run_segment(segment: jax.Array) -> None:
        source, target = segments.sources[segment], segments.targets[segment]
        start, end = (segments.bounds[segment + side] - chunk * CHUNK for side in (0, 1))

        @pl.when(source == 0)
        def start_afresh() -> None:
            scratch.running[...] = jnp.zeros(scratch.running.shape, jnp.float32)

        @pl.when(source > 0)
        def take_state() -> None:
            load(source).wait()
            scratch.running[...] = scratch.incoming[...]

        @pl.when(source != GO_ON)
        def take_tail() -> None:
            load_tail(0).wait()
            for line in range(earlier):
                scratch.staged[pl.ds(start + lines - earlier + line, 1)] = scratch.tail[line : line + 1]

        prefetch(segment + 1)
        _advance(rule, scratch, gates, parameters, result, start, end)

        @pl.when(target > 0)
        def give_state() -> None:
            finish_store()
            scratch.outgoing[...] = scratch.running[...]
            store(target).start()
            scratch.is_storing[0] = 1

    pl.when(chunk == pl.num_programs(1) - 1)(finish_store)


def _advance(
    rule: Rule,
    scratch: _Scratch,
    gates: list[jax.Ref],
    parameters: Parameters,
    result: jax.Ref,
    start: jax.Array,
    end: jax.Array,
) -> None:
    states, (filters, bias, skips) = scratch.running, parameters
    (group, key_dim, value_dim), taps = states.shape, range(filters.shape[0])

    def convolve(first: jax.Array | int, count: int) -> None:
        oldest, lines = first + scratch.tail.shape[0] + 1 - len(taps), pl.ds(first, count)
        inputs = [scratch.staged[pl.ds(oldest + tap, count)] for tap in taps]

        def part(channel: int, width: int) -> jax.Array:
            lanes = slice(channel, channel + width)
            mixed = weigh_taps(
                [each[:, lanes] for each in inputs], [filters[tap : tap + 1, lanes] for tap in taps]
            )
            return activate(mixed if bias is None else mixed + bias[:, lanes])

        scratch.queries[lines], scratch.keys[lines] = normed(rule, part(0, key_dim), part(key_dim, key_dim))
        for each in range(group):
            scratch.values[each, lines] = part(2 * key_dim + each * value_dim, value_dim)

    def run(move: Any, each: jax.Array | int, lines: pl.Slice | slice) -> jax.Array:
        by_value = (part[each, lines] for part in (scratch.values, *gates))
        inputs = Inputs(scratch.queries[lines], scratch.keys[lines], *by_value)
        own, states[each] = move(states[each], inputs)
        return own if skips is None else own + inputs.values * skips[pl.ds(each, 1)]

    def take_step(token: jax.Array) -> None:
        convolve(token, 1)
        for each in range(group):  # Unrolled, so that they share the turning of the key and query.
            result[each, pl.ds(token, 1)] = run(rule.step, each, pl.ds(token, 1))

    def take_chunk() -> None:
        convolve(0, CHUNK)

        @pl.loop(0, group)
        def take_value(each: jax.Array) -> None:
            token = lax.broadcasted_iota(jnp.int32, (CHUNK, 1), 0)
            is_own = (start <= token) & (token < end)
            own = run(lambda state, inputs: rule.chunk(state, only(is_own, inputs)), each, slice(None))
            result[each] = jnp.where(is_own, own, result[each])

    if is_invariant.value:  # A chunk's matmuls sum in another order than steps do.
        pl.loop(start, end)(take_step)
        return
    is_short = end - start <= MOST_STEPS
    pl.when(is_short)(partial(pl.loop(start, end), take_step))
    pl.when(~is_short)(take_chunk)
