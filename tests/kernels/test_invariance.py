"""With `is_invariant`, a TPU's kernels give a token the same bits in any step, in the interpreter."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podline.kernels.attention import pallas
from podline.kernels.invariance import is_invariant
from podline.kernels.matmul import pallas as matmuls
from support.attention import SCALE, STRICT, make_case

CONTEXT, NEW = 1010, 40  # They cross the end of a block of the context.


def attend_in_chunks(case, sizes, window):
    *vectors, pages, rows = case.arguments
    results, start = [], 0
    for size in sizes:
        padded = [np.pad(each[start : start + size], ((0, -size % 16), (0, 0), (0, 0))) for each in vectors]
        start += size
        own = rows._replace(
            bounds=jnp.minimum(rows.bounds, size), lengths=rows.lengths.at[0].set(CONTEXT + start)
        )
        result, pages = pallas.attend(*padded, pages, own, scale=SCALE, window=window, interpret=STRICT)
        results.append(result[:size])
    return np.concatenate(results)


@pytest.mark.parametrize("window", [None, pytest.param(700, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_on", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_attention_over_a_long_context(window, is_on):
    """Without it the bits differ, which shows that this test can fail."""
    case = make_case([(CONTEXT, NEW)], NEW, page_size=128, window=window)
    with is_invariant(is_on):
        whole, cut = (attend_in_chunks(case, sizes, window) for sizes in ([NEW], [1, 14, 1, 24]))
    np.testing.assert_allclose(cut, case.result, atol=1e-5)
    assert np.array_equal(whole, cut) == is_on


def test_a_matmul_of_many_tiles():
    dice = np.random.default_rng(0)
    x, weights = (
        dice.normal(size=(300, 2048)).astype(jnp.bfloat16),
        dice.integers(-99, 99, (2, 256, 2048), np.int8),
    )
    scales = dice.random((2, 256, 1), np.float32)
    run = jax.jit(partial(matmuls.grouped_matmul, out_dtype=jnp.float32, interpret=STRICT))
    with is_invariant(True):
        whole = run(x, weights, np.int32([170, 130]), scales)
        few = run(x[165:181], weights, np.int32([5, 11]), scales)
    np.testing.assert_array_equal(few, whole[165:181])
