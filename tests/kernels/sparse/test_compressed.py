"""Compressed entries, attention over them and a window, and attention over picked blocks, in every form."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.pallas import tpu as pltpu

from podline.kernels.attention import attend, describe_page
from podline.kernels.attention.latent import describe_latent_page
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.sparse import describe_key_page, pick, store_keys
from podline.kernels.sparse.blocks import attend_blocks
from podline.kernels.sparse.compressed import (
    Compressed,
    attend_compressed,
    compress,
    new_entries,
    store_vectors,
)
from support.attention import SCALE, STRICT

WIDTH, HEADS, WINDOW, PICKS, TOKENS, SLOTS, LONGEST = 128, 20, 24, 6, 48, 4, 1536
# Each row is (tokens already cached, new tokens). They begin and end within entries.
SPANS = [(1301, 1), (0, 2), (121, 37), (15, 1)]
ENDS = np.array([cached + new for cached, new in SPANS])
POSITIONS = [(row, cached + token) for row, (cached, new) in enumerate(SPANS) for token in range(new)]
FORMS = [
    pytest.param(backend, dtype, marks=[pytest.mark.slow] * (backend == Backend.PALLAS and dtype == "int8"))
    for backend in Backend
    for dtype in ("float32", "int8")
]


def draw(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def rows_of(spans, page_size):
    tables = np.random.default_rng(0).permutation(SLOTS * LONGEST // page_size).reshape(SLOTS, -1)
    fields = [SLOTS], np.cumsum([0, *(new for _, new in spans)]), np.sum(spans, 1), range(SLOTS), tables
    return Rows(*(jnp.asarray(np.array(field), jnp.int32) for field in fields))


def pool_of(page, page_size):
    """With NaN wherever nothing will be stored."""

    def blank(leaf):
        return jnp.full(
            (SLOTS * LONGEST // page_size, *leaf.shape), 0 if leaf.dtype == "int8" else np.nan, leaf.dtype
        )

    return jax.tree.map(blank, page)


def filled(store, page, sequences, page_size, rate=1):
    """With each row's whole sequence, by the plain form."""
    counts = ENDS // rate
    lines = np.concatenate([own[:count] for own, count in zip(sequences, counts, strict=True)])
    return store(
        lines, pool_of(page, page_size), rows_of([(0, count) for count in counts], page_size), Backend.PLAIN
    )


def as_stored(vectors, dtype, parts=1):
    if dtype == "float32":
        return vectors
    split = vectors.reshape(*vectors.shape[:-1], parts, -1)
    scales = np.abs(split).max(-1, keepdims=True) / np.float32(127)
    return (np.rint(split / scales) * scales).reshape(vectors.shape)


def run(function, *arguments):
    with pltpu.force_tpu_interpret_mode(STRICT):
        return jax.device_get(jax.jit(function)(*arguments))


def attended(queries, keys, values, sinks=-np.inf):
    weights = np.exp(SCALE * queries.astype(np.float64) @ keys.T)
    return weights @ values / (weights.sum(1) + np.exp(sinks))[:, None]


@pytest.mark.parametrize("backend", Backend)
@pytest.mark.parametrize(("rate", "overlaps"), [(4, True), (16, False)])
def test_a_step_stores_the_entries_that_it_completes(backend, rate, overlaps):
    width, rows = WIDTH * (1 + overlaps), rows_of(SPANS, 64)
    offers, biases = draw(SLOTS, LONGEST, 2 * width), draw(rate, width)
    waiting = filled(store_vectors, describe_latent_page(64, 2 * width, 0, "float32", backend), offers, 64)

    def step(waiting, pages):
        means = compress(waiting, rows, biases, TOKENS, overlaps)
        return store_vectors(means, pages, new_entries(rows, rate), backend)

    pages = run(step, waiting, pool_of(describe_latent_page(64 // rate, WIDTH, 0, "float32", backend), 64))
    expected = np.full(pages.shape, np.nan)
    for row, last in (each for each in POSITIONS if (each[1] + 1) % rate == 0):
        both = offers[row, : last + 1].reshape(-1, rate, 2, width) + np.stack([0 * biases, biases], axis=1)
        lines = np.concatenate([both[-1, ..., -WIDTH:], *(both[-2:-1, ..., :WIDTH] if overlaps else ())])
        means = (np.exp(lines[:, 1]) * lines[:, 0]).sum(0) / np.exp(lines[:, 1]).sum(0)
        expected[rows.page_tables[row, last // 64], 0, last % 64 // rate] = means
    np.testing.assert_allclose(pages, expected, atol=1e-5)


@pytest.mark.parametrize(("backend", "dtype"), FORMS)
@pytest.mark.parametrize("picked", [True, False], ids=["picks", "all entries"])
def test_one_softmax_over_the_window_the_entries_and_the_sink(backend, dtype, picked):
    size, rate = 512 if dtype == "int8" else 64, 4
    latest, entries, keys = (draw(SLOTS, LONGEST + seed, WIDTH) for seed in range(3))
    queries, probes, shares, sinks = (
        draw(TOKENS, HEADS, WIDTH),
        -draw(TOKENS, HEADS + 1, WIDTH),
        draw(TOKENS, HEADS + 1),
        draw(HEADS),
    )
    pools = [
        filled(store_vectors, describe_latent_page(size, WIDTH, 0, dtype, backend), latest, size),
        filled(
            store_vectors, describe_latent_page(size // rate, WIDTH, 0, dtype, backend), entries, size, rate
        ),
        filled(store_keys, describe_key_page(size // rate, WIDTH, dtype, backend), keys, size, rate),
    ]

    def step(window, compressed, indexed, rows):
        picks = (
            pick(probes, shares, indexed, rows, count=PICKS, rate=rate, backend=backend) if picked else None
        )
        older = Compressed(compressed, rows, rate, picks)
        return attend_compressed(
            queries, window, rows, older, sinks, scale=SCALE, window=WINDOW, backend=backend
        )

    result = run(step, *pools, rows_of(SPANS, size))
    for token, (row, position) in enumerate(POSITIONS):
        seen = (position + 1) // rate
        scores = (
            shares[token] @ np.maximum(probes[token] @ as_stored(keys[row, :seen], dtype, 2).T, 0)
            if seen
            else []
        )
        older = entries[row, np.argsort(scores).astype(int)[-PICKS * picked :]]
        read = as_stored(np.concatenate([latest[row, : position + 1][-WINDOW:], older]), dtype)
        np.testing.assert_allclose(result[token], attended(queries[token], read, read, sinks), atol=2e-4)
    assert np.isfinite(result).all()


@pytest.mark.parametrize(("backend", "dtype"), FORMS)
@pytest.mark.parametrize("larger_pages", [pytest.param(False, marks=pytest.mark.slow), True])
def test_each_kv_head_reads_its_own_blocks(backend, dtype, larger_pages):
    block = 128 if dtype == "int8" else 32
    size = 2 * block if larger_pages else block if dtype == "int8" else block // 2
    keys, values, index = (
        draw(SLOTS, LONGEST, 2, WIDTH),
        draw(SLOTS, LONGEST + 1, 2, WIDTH),
        draw(SLOTS, LONGEST, WIDTH),
    )
    queries, probes = draw(TOKENS, 4, WIDTH), draw(2, TOKENS, WIDTH)

    def store(lines, pages, rows, _):
        form = backend if backend == Backend.NATIVE else Backend.PLAIN
        return attend(
            lines[:, :2], lines[:, :2], lines[:, 2:], pages, rows, scale=1.0, window=1, backend=form
        )[1]

    both = np.concatenate([keys, values[:, :LONGEST]], axis=2)
    pages = filled(store, describe_page(2, size, WIDTH, dtype, backend), both, size)
    indexed = filled(store_keys, describe_key_page(size, WIDTH, dtype, backend), index, size)

    def step(pages, indexed, rows):
        best = partial(pick, pages=indexed, rows=rows, count=3, block=block, latest=1, backend=backend)
        picks = [best(np.stack([each, -each], 1), np.float32([[1, -1]] * TOKENS)) for each in probes]
        return attend_blocks(
            queries, jnp.stack(picks, 1), pages, rows, block=block, scale=SCALE, backend=backend
        )

    result = run(step, pages, indexed, rows_of(SPANS, size))
    for token, (row, position) in enumerate(POSITIONS):
        for head, own in enumerate((slice(2), slice(2, 4))):
            scores = as_stored(index[row, : position + 1], dtype, 2) @ probes[head, token]
            earlier = scores[: position // block * block].reshape(-1, block).max(1).argsort()[-2:]
            read = np.flatnonzero(np.isin(np.arange(position + 1) // block, [*earlier, position // block]))
            expected = attended(
                queries[token, own], *(as_stored(each[row, read, head], dtype) for each in (keys, values))
            )
            np.testing.assert_allclose(result[token, own], expected, atol=2e-4)
    assert np.isfinite(result).all()
