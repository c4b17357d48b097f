"""Sinks, tokens that see ahead, folded heads and RoPE on part of a head, in every form."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.pallas import tpu as pltpu

from podline.kernels import native
from podline.kernels.attention import describe_page, pallas, plain, rotate_and_attend
from podline.kernels.attention.pallas_blocks import Blocks, Step
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from support.attention import MIXED, SCALE, STRICT, make_case

BACKENDS = [Backend.PLAIN, Backend.PALLAS, *[Backend.NATIVE] * native.available()]
SINKS = np.float32([-3, 0, 1, 2.5, 4, -30])


def seeing_ahead(tokens, *images):
    ahead = np.zeros(tokens, np.int32)
    for first, end in images:
        ahead[first:end] = np.arange(end - first)[::-1]
    return ahead


@pytest.mark.parametrize(("window", "cap"), [(None, None), (20, None), (20, 0.8)])
def test_plain_equals_dense_attention(window, cap):
    ahead = seeing_ahead(80, (5, 40), (41, 73), (74, 76))
    options = {"window": window, "cap": cap, "sinks": SINKS, "ahead": ahead}
    case = make_case(MIXED, 80, heads=6, **options)
    np.testing.assert_allclose(
        plain.attend(*case.arguments, scale=SCALE, **options)[0], case.result, atol=1e-5
    )


@pytest.mark.parametrize("window", [30, pytest.param(None, marks=pytest.mark.slow)])
def test_pallas_sees_ahead_across_the_edges_of_its_blocks(window):
    options = {"window": window, "sinks": SINKS, "ahead": seeing_ahead(210, (4, 150), (160, 202))}
    case = make_case([(140, 1), (5, 2), (100, 200), (9, 1)], 210, heads=6, **options)
    queries, *_, rows = case.arguments
    blocks = Blocks(tokens=64, context=128, prefill=Step(1, 96, 128), decode=Step(2, 16, 128))
    result = pallas.read(queries, case.pages, rows, scale=SCALE, blocks=blocks, interpret=STRICT, **options)
    np.testing.assert_allclose(result, case.result, atol=1e-5)


@pytest.mark.slow
def test_pallas_sees_a_window_on_either_side_as_modernbert_does():
    options = {"window": 21, "ahead": seeing_ahead(210, (0, 7), (7, 207)).clip(max=20)}
    case = make_case([(0, 7), (0, 200)], 210, heads=6, **options)
    queries, *_, rows = case.arguments
    blocks = Blocks(tokens=64, context=128, prefill=Step(1, 96, 128), decode=Step(2, 16, 128))
    result = pallas.read(queries, case.pages, rows, scale=SCALE, blocks=blocks, interpret=STRICT, **options)
    np.testing.assert_allclose(result, case.result, atol=1e-5)


def test_chunks_that_cut_through_rows_and_blocks():
    options = {"window": 64, "chunked": True}
    case = make_case([(128, 1), (63, 2), (100, 200), (191, 1)], 210, heads=6, **options)
    np.testing.assert_allclose(
        plain.attend(*case.arguments, scale=SCALE, **options)[0], case.result, atol=1e-5
    )
    queries, *_, rows = case.arguments
    blocks = Blocks(tokens=64, context=128, prefill=Step(1, 96, 128), decode=Step(2, 16, 128))
    result = pallas.read(queries, case.pages, rows, scale=SCALE, blocks=blocks, interpret=STRICT, **options)
    np.testing.assert_allclose(result, case.result, atol=1e-5)
    if native.available():
        np.testing.assert_allclose(
            *(two_steps(each, **options) for each in (Backend.NATIVE, Backend.PLAIN)), atol=2e-5
        )


def two_steps(backend, folds=1, dtype="float32", waves=64, **options):
    """The results for two prompts and for their next tokens, from empty pages. Heads have 128 numbers."""
    rng, results = np.random.default_rng(0), []
    page = describe_page(2 * folds, 128, 128 // folds, dtype, backend)
    pages = jax.tree.map(lambda leaf: jnp.zeros((4, *leaf.shape), leaf.dtype), page)
    step = jax.jit(partial(rotate_and_attend, heads=6, scale=SCALE, backend=backend, **options))
    for bounds, lengths in ([0, 140, 150], [140, 10]), ([0, 1, 4], [141, 13]):
        rows = Rows(*map(np.int32, ([2], bounds, lengths, [1, 0], [[2, 0], [3, 1]])))
        angles = rng.normal(size=(150, 1, waves)).astype(np.float32)
        projected = rng.normal(size=(150, 10, 128)).astype(np.float32)
        with pltpu.force_tpu_interpret_mode(STRICT):
            result, pages = step(projected, (np.cos(angles), np.sin(angles)), pages, rows)
        results.append(result)
    return np.concatenate(results)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2e-5), pytest.param("int8", 0.06, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("cap", [None, 2.0])
def test_all_at_once_in_folded_heads(backend, dtype, tolerance, cap):
    options = {"window": 50, "cap": cap, "sinks": SINKS, "waves": 24, "ahead": seeing_ahead(150, (5, 135))}
    expected = two_steps(Backend.PLAIN, **options)
    np.testing.assert_allclose(two_steps(backend, 2, dtype, **options), expected, atol=tolerance)


def test_native_with_folded_scales(instruction_set):
    np.testing.assert_array_equal(two_steps(Backend.NATIVE, 2, "int8"), two_steps(Backend.NATIVE, 1, "int8"))
