"""The native matmuls in integer arithmetic, against the plain form with inputs that are rounded alike."""

import math
from functools import partial

import jax
import numpy as np
import pytest

from podline.kernels import native
from podline.kernels.backend import Backend
from podline.kernels.fusion import Norm, finish
from podline.kernels.matmul import grouped_matmul, layout, matmul, nibbles

each_form = pytest.mark.parametrize(
    ("form", "run", "has_zeros"),
    [
        ("int8", 0, False),
        ("int4", 32, False),
        ("int4", 96, True),
        ("int4", 24, True),
        ("mxfp4", 32, False),
        ("nvfp4", 16, False),
    ],
)
INPUTS = 288


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


class Weight:
    def __init__(self, outputs, form, run, has_zeros):
        rng, grid = np.random.default_rng(1), (outputs, INPUTS // (run or INPUTS))
        self.outputs, self.form, self.run = outputs, form, run
        self.codes = rng.integers(256 if form == "int8" else 16, size=(outputs, INPUTS), dtype=np.uint8)
        self.scales = np.float32(2 ** rng.uniform(-6, -4, grid)) / (16 if form == "int8" else 1)
        self.zeros = rng.integers(-8, 8, grid, np.int8) if has_zeros else None

    def packed(self, backend):
        if self.form == "int8":
            return layout.pack(self.codes.view(np.int8), backend), layout.pack(self.scales, backend)
        return nibbles.pack(self.codes, self.scales, self.zeros, self.form, backend), None

    def multiply(self, x, live=None, backend=Backend.NATIVE, **steps):
        (packed, scales), live = self.packed(backend), len(x) if live is None else live
        options = {"outputs": self.outputs, "backend": backend, "scales": scales, "may_round": True}
        return np.asarray(jax.jit(partial(matmul, **options, **steps))(x, packed, np.int32([live])))[:live]

    def rounded(self, x):
        if native.instruction_set() == "baseline":  # It has no integer kernels.
            return x
        length = math.gcd(self.run, 32)
        blocks = x.reshape(len(x), -1, length)
        peaks = np.abs(blocks).max(axis=2)
        if self.form == "int8":  # Sums of two, and of sixteen, must fit too.
            pairs = np.abs(blocks).reshape(len(x), -1, 4, 2, 2, 2).sum(axis=4)
            halves = sum(pairs.transpose(2, 0, 1, 3, 4)).sum(axis=3)
            peaks = np.maximum(pairs.max(axis=(2, 3, 4)), halves.max(axis=2) * (np.float32(127) / 247))
        scales = np.maximum(peaks[..., None] / np.float32(127), np.float32(1e-30))
        return (np.rint(blocks * (1 / scales)) * scales).reshape(x.shape)

    def expected(self, x):
        return self.multiply(self.rounded(x), backend=Backend.PLAIN)


@each_form
def test_a_row_has_the_plain_result_and_the_same_bits_in_any_batch(instruction_set, form, run, has_zeros):
    x, weight = normal(110, INPUTS), Weight(130, form, run, has_zeros)
    x[1], x[2, 40] = 0, 30
    whole = weight.multiply(x)
    np.testing.assert_allclose(whole, weight.expected(x), atol=2e-5, rtol=1e-6)
    for live in range(10):
        np.testing.assert_array_equal(weight.multiply(x, live), whole[:live])

    packed, scales = jax.tree.map(lambda leaf: np.stack([leaf] * 4), weight.packed(Backend.NATIVE))
    multiply = partial(grouped_matmul, outputs=130, backend=Backend.NATIVE, scales=scales, may_round=True)
    np.testing.assert_array_equal(multiply(x, packed, np.int32([1, 0, 100, 6]))[:107], whole[:107])


@each_form
def test_the_largest_products_do_not_overflow(instruction_set, form, run, has_zeros):
    x, weight = np.ones((6, INPUTS), np.float32), Weight(256, form, run, has_zeros)
    # Both inputs of a product are rounded up, or all sixteen of a sum, or one is all that there is.
    x[2], x[3] = (
        np.resize([63.55, 0, 63.45] + [0] * 29, INPUTS),
        np.resize([15.51] * 24 + [15.22] * 8, INPUTS),
    )
    x[1], x[4], x[5] = -1, -x[3], np.arange(INPUTS) % 32 == 5
    weight.codes[:] = np.arange(256)[:, None] % (256 if form == "int8" else 16)
    if has_zeros:
        weight.zeros[:] = np.arange(256)[:, None] // 16 - 8
    for rows in x, *x[:, None]:
        np.testing.assert_allclose(weight.multiply(rows), weight.expected(rows), rtol=1e-5)


@pytest.mark.parametrize("form", [("int8", 0, False), ("int4", 32, True)])
@pytest.mark.parametrize("live", [1, 9])
def test_the_steps_around_the_matmul_are_fused(instruction_set, form, live):
    x, weight, residual = np.sign(normal(9, INPUTS)) * 4, Weight(192, *form), normal(9, 96)
    norm = Norm(normal(INPUTS), 0.0)  # It is exact for these inputs, so both sides round the same numbers.
    expected = finish(weight.expected(np.asarray(norm(x))), "silu", residual)
    result = weight.multiply(x, live, norm=norm, gate="silu", residual=residual)
    np.testing.assert_allclose(result, expected[:live], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("form", [("int8", 0, False), ("int4", 32, False)])
def test_a_token_that_is_not_finite_stays_so_and_harms_no_other(instruction_set, form):
    x, weight = normal(3, INPUTS), Weight(40, *form)
    clean = weight.multiply(x)
    x[0, 7], x[1, 200] = np.nan, np.inf
    result = weight.multiply(x)
    assert not np.isfinite(result[:2]).any()
    np.testing.assert_array_equal(result[2], clean[2])
