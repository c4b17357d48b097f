"""Matmuls with 4-bit weights, in every form."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.pallas import tpu as pltpu
from jax.sharding import PartitionSpec

from podline.kernels.backend import Backend
from podline.kernels.fusion import Norm
from podline.kernels.matmul import grouped_matmul, matmul, nibbles
from support import tpu
from support.attention import STRICT

each_form = pytest.mark.parametrize(
    ("form", "run", "has_zeros"),
    [("int4", 32, False), ("int4", 96, True), ("mxfp4", 8, False), ("nvfp4", 16, False)],
)
jit_matmul = jax.jit(matmul, static_argnames=("outputs", "backend", "gate"))
jit_grouped = jax.jit(grouped_matmul, static_argnames=("outputs", "backend"))


class Weights:
    """A random matrix for each group, and its exact values in `dense`, by ml_dtypes' own 4-bit types."""

    def __init__(self, groups, outputs, inputs, form, run, has_zeros):
        rng, grid = np.random.default_rng(1), (groups, outputs, inputs // run)
        self.outputs, self.form = outputs, form
        self.codes = rng.integers(16, size=(groups, outputs, inputs), dtype=np.uint8)
        signs = rng.choice([1, -1], grid) if form == "int4" else 1
        # Some are subnormal.
        self.scales = (signs * 2 ** rng.uniform(-18, -2, grid)).astype(nibbles.SCALE_DTYPES[form])
        self.zeros = rng.integers(-8, 8, grid, np.int8) if has_zeros else None
        values = self.codes.view(ml_dtypes.int4 if form == "int4" else ml_dtypes.float4_e2m1fn).astype(float)
        values -= self.zeros.repeat(run, 2) if has_zeros else 0
        self.dense = values * self.scales.astype(float).repeat(run, 2)

    def packed(self, backend, group=slice(None)):
        zeros = [None] * len(self.codes) if self.zeros is None else self.zeros
        parts = zip(self.codes, self.scales, zeros, strict=True)
        each = (nibbles.pack(*part, self.form, backend) for part in parts)
        return jax.tree.map(lambda *leaves: np.stack(leaves)[group], *each)

    def multiply(self, x, live, backend, group=0):
        y = jit_matmul(
            x, self.packed(backend, group), np.int32([live]), outputs=self.outputs, backend=backend
        )
        return np.asarray(y)[:live]

    def multiply_groups(self, x, sizes, backend):
        y = jit_grouped(x, self.packed(backend), np.int32(sizes), outputs=self.outputs, backend=backend)
        return np.asarray(y)[: sum(sizes)]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@each_form
def test_every_layout_widens_to_the_same_numbers_and_plain_multiplies_by_them(form, run, has_zeros):
    x, weights = normal(7, 96), Weights(2, 70, 96, form, run, has_zeros)
    for backend in Backend:
        widen = jax.jit(partial(nibbles.widen, outputs=70, inputs=96, backend=backend))
        np.testing.assert_array_equal(widen(weights.packed(backend, 1)), weights.dense[1])
    expected = np.concatenate([x[:2] @ weights.dense[0].T, x[2:6] @ weights.dense[1].T])
    np.testing.assert_allclose(weights.multiply_groups(x, [2, 4], Backend.PLAIN), expected, atol=2e-5)


@each_form
def test_native_gives_a_row_the_same_bits_in_any_batch_or_group(instruction_set, form, run, has_zeros):
    x, weights = normal(20, 192), Weights(3, 100, 192, form, run, has_zeros)
    whole = weights.multiply(x, 20, Backend.NATIVE, group=1)
    np.testing.assert_allclose(whole, x @ weights.dense[1].T, atol=3e-5)
    for size in range(18):
        np.testing.assert_array_equal(weights.multiply(x, size, Backend.NATIVE, group=1), whole[:size])
        grouped = weights.multiply_groups(x, [2, size, 1], Backend.NATIVE)
        np.testing.assert_array_equal(grouped[2:-1], whole[2 : 2 + size])


@pytest.mark.parametrize("live", [1, 9])
def test_native_fuses_the_steps_of_the_plain_form(instruction_set, live):
    x, weights = normal(9, 64), Weights(1, 192, 64, "int4", 32, False)
    steps = {"norm": Norm(normal(64), 0.1), "gate": "silu", "residual": normal(9, 96), "outputs": 192}
    native, plain = (
        matmul(x, weights.packed(backend, 0), np.int32([live]), backend=backend, **steps)[:live]
        for backend in (Backend.NATIVE, Backend.PLAIN)
    )
    np.testing.assert_allclose(native, plain, rtol=1e-5, atol=1e-4)


@each_form
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 672), pytest.param(1100, 96, marks=pytest.mark.slow)])
def test_pallas_equals_plain(form, run, has_zeros, outputs, inputs):
    """Two whole strides and a padded one, or several tiles of outputs."""
    x, sizes, weights = (
        normal(150, inputs),
        [0, 3, 130, 0, 1],
        Weights(5, outputs, inputs, form, run, has_zeros),
    )
    x[sum(sizes) :] = np.nan
    with pltpu.force_tpu_interpret_mode(STRICT):
        result = weights.multiply_groups(x, sizes, Backend.PALLAS)
    np.testing.assert_allclose(
        result, weights.multiply_groups(x, sizes, Backend.PLAIN), atol=1e-4, equal_nan=False
    )


def test_pallas_multiplies_by_one_matrix_in_bfloat16():
    x, weights = normal(20, 256).astype(jnp.bfloat16), Weights(1, 128, 256, "int4", 128, True)
    with pltpu.force_tpu_interpret_mode(STRICT):
        result = weights.multiply(x, 3, Backend.PALLAS).astype(np.float32)
    np.testing.assert_allclose(
        result, weights.multiply(x, 3, Backend.PLAIN).astype(np.float32), rtol=2**-7, atol=1e-4
    )


def test_a_weight_for_another_backend_is_refused():
    packed = Weights(1, 8, 64, "int4", 32, False).packed(Backend.PLAIN, 0)
    with pytest.raises(ValueError, match="no part of"):
        matmul(normal(1, 64), packed, np.int32([1]), outputs=8, backend=Backend.PALLAS)


# groups, outputs, inputs, form, run, zeros: gpt-oss-120b whole and at tp=8, Kimi K2.5, Qwen3 in NVFP4 and AWQ
each_chip_and_weight = pytest.mark.parametrize(
    ("generation", "weight"),
    [
        pytest.param(generation, weight, marks=[pytest.mark.slow] * (generation != quick))
        for *weight, quick in [
            (16, 5760, 2880, "mxfp4", 32, False, "v6e"),
            (128, 2880, 360, "mxfp4", 8, False, ""),
            (12, 4096, 7168, "int4", 32, False, "7x"),
            (16, 4096, 1536, "nvfp4", 16, False, ""),
            (1, 4096, 12288, "int4", 128, True, "v5e"),
        ]
        for generation in tpu.TOPOLOGIES
    ],
    ids=str,
)


def lower(mesh, groups, outputs, inputs, *form):
    packed = nibbles.describe(outputs, inputs, *form, Backend.PALLAS)
    multiply = partial(grouped_matmul, outputs=outputs, backend=Backend.PALLAS)
    return tpu.lower_for(
        mesh,
        jax.shard_map(
            multiply, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False
        ),
        jax.ShapeDtypeStruct((256, inputs), jnp.bfloat16),
        jax.tree.map(lambda leaf: leaf.update(shape=(groups, *leaf.shape)), packed),
        jax.ShapeDtypeStruct((groups,), jnp.int32),
    )


@each_chip_and_weight
def test_lowers_to_a_kernel(generation, weight):
    assert tpu.kernels_in(lower(tpu.abstract_mesh(generation, model=1), *weight)) == {"nibble_grouped_matmul"}


@pytest.mark.libtpu
@each_chip_and_weight
def test_compiles_with_no_copy_of_the_weights(generation, weight):
    compiled = lower(tpu.mesh(generation, model=1), *weight).compile()
    entry = compiled.as_text().partition("\nENTRY")[2]
    assert not re.search(rf"\[{weight[0]},\d+,\d+\]\S* (copy|transpose)\(", entry)
    assert compiled.memory_analysis().temp_size_in_bytes < 16 << 20
