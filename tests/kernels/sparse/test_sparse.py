"""The indexer's picks, and latent attention over only those."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.pallas import tpu as pltpu

from podline.kernels.attention.latent import attend_latent, describe_latent_page
from podline.kernels.attention.pages import ScaledPages, unpack
from podline.kernels.attention.rows import rows_within
from podline.kernels.backend import Backend
from podline.kernels.sparse import describe_key_page, pick, plain, read_entries, reader_of, store_keys
from support import tpu
from support.attention import (
    MIXED,
    SCALE,
    STRICT,
    abstract_pool,
    abstract_rows,
    assert_matches,
    byte_count,
    make_case,
)

COUNT, TOKENS, HEADS, HALF = 24, 80, 20, 64
FORMS = [
    pytest.param(backend, dtype, marks=[pytest.mark.slow] * (dtype == "float32"))
    for backend in Backend
    for dtype in ("float32", "int8")
]


def pick_positions(queries, weights, keys, pages, rows, *, count, backend):
    pages = store_keys(keys, pages, rows, backend)
    return pick(queries, weights, pages, rows, count=count, backend=backend), pages


def contexts(pages, rows, first_width):
    """For each live token: the places of the positions that it may see, and their entries."""
    entries, scales = unpack(pages)
    wide = entries[:, 0].view(pages.dtype).astype(np.float64)
    if scales is not None:
        wide *= scales[:, 0].swapaxes(1, 2).repeat([first_width, wide.shape[2] - first_width], axis=2)
    count, bounds, lengths, slots, tables = map(np.asarray, rows)
    for row in range(count[0]):
        for token in range(bounds[row], bounds[row + 1]):
            page, offset = np.divmod(np.arange(lengths[row] - bounds[row + 1] + token + 1), entries.shape[2])
            yield (tables[slots[row], page], offset), wide[tables[slots[row], page], offset]


def assert_picks_the_best(backend, page_dtype, spans=MIXED, gain=1, count=COUNT, page_size=128):
    case = make_case(
        spans, TOKENS, heads=HEADS, head_dim=HALF, rope_dim=HALF, page_size=page_size, page_dtype=page_dtype
    )
    *parts, pages, rows = case.arguments
    queries, keys = np.concatenate(parts[:2], axis=-1), np.concatenate(parts[2:], axis=-1)
    weights = gain * np.random.default_rng(0).normal(size=(TOKENS, HEADS)).astype(np.float32)
    with pltpu.force_tpu_interpret_mode(STRICT):
        step = jax.jit(partial(pick_positions, count=count, backend=backend))
        picks, pages = jax.device_get(step(queries, weights, keys, pages, rows))
    assert_matches((0, pages), 0, case.pages, tolerance=0)
    for token, (_, context) in enumerate(contexts(case.pages, rows, HALF)):
        scores = weights[token] @ np.maximum(queries[token] @ context.T, 0)
        best = np.argsort(-scores, kind="stable")[:count]
        assert sorted(picks[token, : len(best)]) == sorted(best) and (picks[token, len(best) :] == -1).all()


@pytest.mark.parametrize(("backend", "page_dtype"), FORMS)
def test_the_indexer_picks_the_best_positions(backend, page_dtype):
    assert_picks_the_best(backend, page_dtype)


@pytest.mark.parametrize("backend", Backend)
@pytest.mark.parametrize("gain", [1, 0], ids=["scores", "ties"])
def test_a_context_of_several_blocks(backend, gain):
    assert_picks_the_best(backend, "bfloat16", [(4500, 2), (3, 1)], gain)


@pytest.mark.parametrize("gain", [1, 0], ids=["scores", "ties"])
def test_a_context_of_several_tiles_of_scores(gain):
    assert_picks_the_best(Backend.PALLAS, "bfloat16", [(17000, 2), (3, 1)], gain, count=200, page_size=2048)


@pytest.mark.parametrize("backend", Backend)
def test_runs_of_the_tokens_get_the_picks_that_all_get_together(backend):
    case = make_case(
        MIXED, TOKENS, heads=HEADS, head_dim=HALF, rope_dim=HALF, page_size=128, page_dtype="float32"
    )
    queries, rows = np.concatenate(case.arguments[:2], axis=-1), jax.tree.map(jnp.asarray, case.arguments[-1])
    weights, run = np.random.default_rng(0).normal(size=(TOKENS, HEADS)).astype(np.float32), 16

    def sorted_picks(own, rows, backend):
        return np.sort(pick(queries[own], weights[own], case.pages, rows, count=COUNT, backend=backend))

    with pltpu.force_tpu_interpret_mode(STRICT):
        runs = [
            sorted_picks(slice(first, first + run), rows_within(rows, first, run), backend)
            for first in range(0, TOKENS, run)
        ]
    live = rows.bounds[rows.count[0]]
    assert (np.concatenate(runs)[:live] == sorted_picks(slice(None), rows, Backend.PLAIN)[:live]).all()


def test_every_instruction_set_picks_alike(instruction_set):
    assert_picks_the_best(Backend.NATIVE, "float8_e4m3fn")


def gatherer_of(picks):
    """How a TPU reads a row whose context is too long to stream."""
    return lambda *arguments, **options: plain.read_entries(*arguments, picks, **options)[0]


@pytest.mark.parametrize(("backend", "page_dtype"), FORMS)
def test_attention_reads_only_what_was_picked(backend, page_dtype):
    reader = gatherer_of if backend == Backend.PALLAS else partial(reader_of, backend=backend)
    assert_attends_to_picks(backend, page_dtype, reader, poison=np.nan)


@pytest.mark.parametrize("page_dtype", [pytest.param("float32", marks=pytest.mark.slow), "int8"])
def test_behind_a_mask_only_what_was_picked_counts(page_dtype):
    """The other entries are read there and weighed by zero, which only a finite number survives."""
    assert_attends_to_picks(
        Backend.PALLAS, page_dtype, partial(reader_of, backend=Backend.PALLAS), poison=1e30
    )


def assert_attends_to_picks(backend, page_dtype, reader, poison):
    case = make_case(
        MIXED, TOKENS, heads=HEADS, head_dim=128, rope_dim=128, page_size=128, page_dtype=page_dtype
    )
    *vectors, pages, rows = case.arguments
    queries, dice = np.concatenate(vectors[:2], axis=-1), np.random.default_rng(0)
    picks, expected = np.full((TOKENS, COUNT), -1, np.int32), np.zeros_like(case.result)
    is_read = np.zeros((len(unpack(pages)[0]), 128), bool)
    for token, ((page, offset), context) in enumerate(contexts(case.pages, rows, 128)):
        own = picks[token, : len(context)] = dice.permutation(len(context))[:COUNT]
        chances = np.exp(SCALE * queries[token] @ context[own].T)
        expected[token] = chances @ context[own, :128] / chances.sum(1, keepdims=True)
        is_read[page[own], offset[own]] = True
    if isinstance(pages, ScaledPages):
        scales = np.where(is_read[:, None, None], pages.scales, np.float32(poison))
        pages = ScaledPages(pages.entries, scales, pages.dtype)
    else:
        pages = np.where(is_read[:, None, :, None], pages, np.float32(poison))
    with pltpu.force_tpu_interpret_mode(STRICT):
        result, _ = jax.jit(partial(attend_latent, scale=SCALE, backend=backend, read=reader(picks)))(
            *vectors, pages, rows
        )
    np.testing.assert_allclose(result, expected, atol=2e-5)


def test_rows_behind_a_mask_and_gathered_ones_in_one_step():
    """In turn: too long for one token, a prompt in two tiles of the mask, a short one, and past the mask."""
    spans, count, heads = [(3000, 1), (16370, 34), (200, 1), (33000, 20)], 200, 16
    case = make_case(spans, 64, heads=heads, head_dim=128, rope_dim=128, page_size=2048, page_dtype="float32")
    queries, rows = np.concatenate(case.arguments[:2], axis=-1), case.arguments[-1]
    picks, dice = np.full((64, count), -1, np.int32), np.random.default_rng(0)
    for token, position in enumerate(first + each for first, new in spans for each in range(new)):
        picks[token] = [position, *dice.permutation(position)[: count - 1]]

    def read(backend):
        program = jax.jit(partial(read_entries, backend=backend, scale=SCALE, latent_dim=128))
        return [part[:56] for part in jax.device_get(program(queries, case.pages, rows, picks))]

    with pltpu.force_tpu_interpret_mode(STRICT):
        for ours, expected in zip(read(Backend.PALLAS), read(Backend.PLAIN), strict=True):
            np.testing.assert_allclose(ours, expected, atol=2e-5)


def lower(mesh, tokens, page_dtype):
    """One of eight shards of DeepSeek-V3.2, for sequences of 65,536 tokens."""

    def layer(pools, indexing, attending, rows):
        picks, keys = pick_positions(*indexing, pools[0], rows, count=2048, backend=Backend.PALLAS)
        result, latents = attend_latent(
            *attending,
            pools[1],
            rows,
            scale=SCALE,
            backend=Backend.PALLAS,
            read=reader_of(picks, Backend.PALLAS),
        )
        return result, (keys, latents)

    def vectors(*shapes, dtype=jnp.bfloat16):
        return [jax.ShapeDtypeStruct((tokens, *shape), dtype) for shape in shapes]

    pages = (
        describe_key_page(128, 128, page_dtype, Backend.PALLAS),
        describe_latent_page(128, 512, 64, page_dtype, Backend.PALLAS),
    )
    pools = abstract_pool(pages, 10 << 30)
    indexing = [*vectors((64, 128)), *vectors((64,), dtype=jnp.float32), *vectors((128,))]
    attending = vectors((16, 512), (16, 64), (512,), (64,))
    return tpu.lower_for(mesh, layer, pools, indexing, attending, abstract_rows(), donate_argnums=0), pools


each_chip_and_step = pytest.mark.parametrize(
    ("generation", "tokens", "page_dtype"),
    [("v5e", 4, "int8"), ("v6e", 256, "float8_e4m3fn"), ("7x", 2048, "bfloat16")],
)


@each_chip_and_step
def test_it_lowers_and_takes_over_both_pools(generation, tokens, page_dtype):
    lowered, pools = lower(tpu.abstract_mesh(generation), tokens, page_dtype)
    assert "indexer_picks" in tpu.kernels_in(lowered)
    assert tpu.donations(lowered) == len(jax.tree.leaves(pools))


@pytest.mark.libtpu
@each_chip_and_step
def test_it_compiles_without_copying_a_pool(generation, tokens, page_dtype):
    lowered, pools = lower(tpu.mesh(generation), tokens, page_dtype)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < byte_count(pools[0])
