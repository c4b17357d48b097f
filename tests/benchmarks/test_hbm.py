"""The count of HBM bytes, on programs whose traffic can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.tpu.replay import Replay, Value, size_of
from podline.kernels.matmul import pallas

MIB = 1 << 20


def moved(function, numbers, *arrays):
    jaxpr, replay = jax.make_jaxpr(function)(numbers, *arrays), Replay(experts=1, window=None)
    replay.run(jaxpr, [Value(0, numbers), *(Value.in_hbm(size_of(each), True) for each in arrays)])
    return +replay.bytes


def test_a_loop_turns_as_often_as_it_would_and_small_results_cost_nothing():
    def program(turns, x):
        return lax.fori_loop(0, turns, lambda _, total: total + jnp.exp(2 * x).sum(), 0.0)

    assert moved(program, np.int32(3), jax.ShapeDtypeStruct((2 * MIB,), jnp.float32)) == {
        "reduce_sum": 24 * MIB
    }


def test_a_kernel_fetches_the_blocks_of_the_groups_that_have_rows():
    def program(sizes, x, weights, scales):
        return pallas.grouped_matmul(x, weights, sizes, scales, out_dtype=x.dtype)

    shapes = ((128, 1024), jnp.bfloat16), ((4, 1024, 1024), jnp.int8), ((4, 8, 1024), jnp.float32)
    found = moved(program, np.int32([5, 0, 9, 0]), *(jax.ShapeDtypeStruct(*each) for each in shapes))
    assert found == {"scaled_grouped_matmul": 2 * (MIB + 1024 * 8 * 4) + 2 * 128 * 1024 * 2}
