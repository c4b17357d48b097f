"""Quantized and grouped matmuls, in every form."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.pallas import tpu as pltpu
from jax.sharding import PartitionSpec

from podline.kernels import native
from podline.kernels.backend import Backend
from podline.kernels.eight_bits import quantize
from podline.kernels.fusion import Norm
from podline.kernels.matmul import grouped_matmul, matmul, pallas
from podline.kernels.matmul.layout import pack, packed_shape, unpack
from support import tpu

FP8 = jnp.float8_e4m3fn
needs_native = pytest.mark.skipif(not native.available(), reason="the native kernels were not built")
each_host_backend = pytest.mark.parametrize(
    "backend", [Backend.PLAIN, pytest.param(Backend.NATIVE, marks=needs_native)]
)
each_format = pytest.mark.parametrize(("dtype", "blocks"), [(jnp.float32, 0), (jnp.int8, 1), (FP8, 3)])

jit_matmul = jax.jit(matmul, static_argnames=("outputs", "backend"))
jit_grouped = jax.jit(grouped_matmul, static_argnames=("outputs", "backend"))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


class Weights:
    """A random matrix for each group, and its exact values in `dense`. No blocks means no scales."""

    def __init__(self, groups, outputs, inputs, dtype, blocks):
        rng = np.random.default_rng(1)
        self.outputs, self.blocks = outputs, blocks
        self.elements = (rng.normal(size=(groups, outputs, inputs)) * (25 if blocks else 1)).astype(dtype)
        self.scales = (
            rng.uniform(0.01, 0.05, (groups, outputs, blocks)).astype(np.float32) if blocks else None
        )
        self.dense = self.elements.astype(np.float64) * (
            self.scales.repeat(inputs // blocks, 2) if blocks else 1
        )

    def packed(self, backend, group=slice(None)):
        def stack(matrices):
            return np.stack([pack(matrix, backend, self.blocks) for matrix in matrices])[group]

        return jax.tree.map(stack, (self.elements, self.scales))

    def multiply(self, x, live, backend=Backend.NATIVE, group=0):
        packed, scales = self.packed(backend, group)
        return np.asarray(
            jit_matmul(x, packed, np.int32([live]), outputs=self.outputs, backend=backend, scales=scales)
        )

    def multiply_groups(self, x, sizes, backend=Backend.NATIVE):
        packed, scales = self.packed(backend)
        result = jit_grouped(x, packed, np.int32(sizes), outputs=self.outputs, backend=backend, scales=scales)
        return np.asarray(result)[: sum(sizes)]

    def expected(self, x, sizes):
        runs = np.split(x.astype(np.float64), np.cumsum(sizes))
        return np.concatenate([run @ matrix.T for run, matrix in zip(runs, self.dense, strict=False)])


@each_host_backend
@each_format
def test_matmul_and_unpack_apply_the_scales(backend, dtype, blocks):
    x, weights = normal(7, 24), Weights(1, 70, 24, dtype, blocks)
    np.testing.assert_allclose(weights.multiply(x, 7, backend), weights.expected(x, [7]), atol=1e-5)
    packed, scales = weights.packed(backend, 0)
    dense = jax.jit(partial(unpack, outputs=70, backend=backend, dtype=jnp.float32))(packed, scales=scales)
    np.testing.assert_allclose(dense, weights.dense[0], rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.int8, FP8])
def test_native_widens_every_byte_exactly(instruction_set, dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype)
    weights = Weights(1, 256, 1, dtype, 1)
    weights.elements[0, :, 0], weights.scales[:] = values, 1
    finite = np.isfinite(values)
    np.testing.assert_array_equal(
        weights.multiply(np.float32([[1]]), 1)[0, finite], values[finite].astype(np.float32)
    )


@each_format
def test_native_gives_a_row_the_same_bits_in_any_batch_or_group(instruction_set, dtype, blocks):
    x, weights = normal(20, 48), Weights(3, 100, 48, dtype, blocks)
    whole = weights.multiply(x, 20, group=1)
    np.testing.assert_allclose(whole, weights.expected(x, [0, 20]), atol=3e-5)
    for size in range(18):
        np.testing.assert_array_equal(weights.multiply(x, size, group=1)[:size], whole[:size])
        np.testing.assert_array_equal(weights.multiply_groups(x, [2, size, 1])[2:-1], whole[2 : 2 + size])


@pytest.mark.parametrize(
    ("gate", "outputs", "dtype", "blocks"),
    [
        (None, 101, jnp.float32, 0),
        ("silu", 192, jnp.float32, 0),
        ("gelu_pytorch_tanh", 128, jnp.int8, 1),
        ("silu", 80, jnp.float32, 0),
    ],
)
def test_native_fuses_the_steps_of_the_plain_form(instruction_set, gate, outputs, dtype, blocks):
    x, weights = normal(200, 99), Weights(1, outputs, 99, dtype, blocks)
    norm, residual = Norm(normal(99), 0.1), normal(200, outputs // 2 if gate else outputs)

    @partial(jax.jit, static_argnums=0)
    def fused(backend, x, live, packed, scales):
        steps = {"norm": norm, "gate": gate, "residual": residual}
        return matmul(x, packed, live, outputs=outputs, backend=backend, scales=scales, **steps)

    def multiply(backend, live):
        return np.asarray(fused(backend, x, np.int32([live]), *weights.packed(backend, 0)))[:live]

    whole = multiply(Backend.NATIVE, 200)
    np.testing.assert_allclose(whole, multiply(Backend.PLAIN, 200), rtol=1e-5, atol=3e-4)
    for live in 0, 1, 7:
        np.testing.assert_array_equal(multiply(Backend.NATIVE, live), whole[:live])


@each_host_backend
@each_format
def test_each_group_multiplies_only_its_own_rows(backend, dtype, blocks):
    weights = Weights(6, 70, 1536, dtype, blocks)
    (weights.scales if blocks else weights.elements)[[0, 3]] = np.nan
    for sizes in [0, 1, 101, 0, 2, 17], [0, 120, 0, 0, 7, 1], [0] * 6:
        x = normal(128, 1536)
        x[sum(sizes) :] = np.nan
        np.testing.assert_allclose(
            weights.multiply_groups(x, sizes, backend), weights.expected(x, sizes), atol=1e-3
        )


@needs_native
@pytest.mark.parametrize("sizes", [[3, 2], [-1, 2]])
def test_native_sizes_out_of_range_are_an_error(sizes):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of range"):
        Weights(2, 8, 8, jnp.float32, 0).multiply_groups(normal(4, 8), sizes)


@pytest.mark.parametrize(
    ("dtype", "scales", "message"),
    [
        (jnp.int8, None, "needs scales"),
        (jnp.bfloat16, np.ones((4, 1), np.float32), "takes no scales"),
        (FP8, np.ones((4, 3), np.float32), "do not divide"),
        (FP8, np.ones(4, np.float32), "do not divide"),
        (FP8, np.ones((4, 2), np.float16), "must be float32"),
    ],
)
def test_scales_that_do_not_suit_the_weight_are_refused(dtype, scales, message):
    with pytest.raises(ValueError, match=message):
        matmul(
            normal(1, 8),
            np.ones((4, 8), dtype),
            np.int32([1]),
            outputs=4,
            backend=Backend.PLAIN,
            scales=scales,
        )


INTERPRET = pltpu.InterpretParams(detect_races=True, on_race="raise")
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("sizes", "rows", "outputs", "inputs", "dtype", "blocks"),
    [
        ([0, 3, 150, 0, 1, 0, 0, 20], 300, 128, 768, FP8, 6),
        ([1, 0, 1], 2, 1152, 96, jnp.int8, 3),
        ([9], 16, 200, 800, FP8, 25),
        ([0, 3, 150, 0, 1], 300, 128, 96, jnp.bfloat16, 0),
        slow([5, 0, 9], 16, 1100, 2176, jnp.float32, 0),
        slow([5, 0, 9], 16, 1100, 1024, jnp.int8, 1),
        slow([5, 0, 9], 16, 70, 24, FP8, 3),
        slow([0, 0], 16, 128, 128, FP8, 1),
        slow([0, 0], 16, 128, 128, jnp.bfloat16, 0),
    ],
)
def test_pallas_groups_equal_plain(sizes, rows, outputs, inputs, dtype, blocks):
    x, weights = normal(rows, inputs), Weights(len(sizes), outputs, inputs, dtype, blocks)
    x[sum(sizes) :] = (weights.scales if blocks else weights.elements)[np.equal(sizes, 0)] = np.nan
    packed, scales = weights.packed(Backend.PALLAS)
    result = pallas.grouped_matmul(
        x, packed, np.int32(sizes), scales, out_dtype=jnp.float32, interpret=INTERPRET
    )[:, :outputs]
    expected = weights.multiply_groups(x, sizes, Backend.PLAIN)
    np.testing.assert_allclose(np.asarray(result)[: sum(sizes)], expected, atol=5e-4, equal_nan=False)


@pytest.mark.parametrize(("dtype", "blocks"), [(jnp.int8, 1), (FP8, 2)])
def test_every_form_multiplies_8_bit_activations_exactly(dtype, blocks):
    x, weights, sizes = normal(40, 256), Weights(2, 128, 256, dtype, blocks), [33, 5]
    x[1], x[2] = 0, x[2] * 1e4
    narrow, scales = quantize(x, dtype)
    meant = np.float32(narrow) * scales
    assert narrow.dtype == dtype and (np.abs(meant - x) <= np.abs(x).max(axis=1, keepdims=True) / 16).all()
    for backend in Backend if native.available() else (Backend.PLAIN, Backend.PALLAS):
        packed, weight_scales = map(jnp.asarray, weights.packed(backend))
        with pltpu.force_tpu_interpret_mode(INTERPRET):
            sums = grouped_matmul(
                narrow,
                packed,
                jnp.int32(sizes),
                outputs=128,
                backend=backend,
                scales=weight_scales,
                out_dtype=jnp.float32,
            )
        np.testing.assert_allclose(
            sums[:38], weights.expected(np.float32(narrow), sizes), rtol=1e-5, atol=0.02
        )


def test_pallas_matmul_with_blocks_gives_zeros_for_padding():
    x, weights = normal(20, 256).astype(jnp.bfloat16), Weights(1, 128, 256, FP8, 2)
    with pltpu.force_tpu_interpret_mode(INTERPRET):
        result = weights.multiply(x, 3, Backend.PALLAS).astype(np.float32)
    weights.dense = weights.dense.astype(jnp.bfloat16).astype(np.float64)  # as the plain form rounds them
    np.testing.assert_allclose(result[:3], weights.expected(x, [3]), rtol=2**-8, atol=1e-4)
    assert not result[3:].any()


def lower(mesh, function, rows, shape, dtype, blocks):
    """As the runner calls it."""
    *groups, outputs, inputs = shape

    def multiply(x, packed, sizes, scales):
        return function(x, packed, sizes, outputs=outputs, backend=Backend.PALLAS, scales=scales)

    return tpu.lower_for(
        mesh,
        jax.shard_map(
            multiply, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False
        ),
        jax.ShapeDtypeStruct((rows, inputs), jnp.float32 if dtype == jnp.float32 else jnp.bfloat16),
        jax.ShapeDtypeStruct((*groups, *packed_shape(outputs, inputs, Backend.PALLAS, blocks)), dtype),
        jax.ShapeDtypeStruct(groups or [1], jnp.int32),
        jax.ShapeDtypeStruct((*groups, *packed_shape(outputs, blocks, Backend.PALLAS, blocks)), jnp.float32)
        if blocks
        else None,
    )


def temporary_bytes(generation, function, rows, shape, dtype, blocks):
    """What `function` needs in HBM beside its arguments and result."""
    compiled = lower(tpu.mesh(generation, model=1), function, rows, shape, dtype, blocks).compile()
    # A small copy could hide in VMEM, where it takes time all the same.
    entry = compiled.as_text().partition("\nENTRY")[2]
    assert not re.search(rf"\[{shape[0]},\d+,\d+\]\S* (copy|transpose)\(", entry)
    return compiled.memory_analysis().temp_size_in_bytes


each_chip_and_group = pytest.mark.parametrize(
    ("generation", "rows", "shape", "dtype", "blocks"),
    [
        ("v5e", 8, (128, 2048, 96), jnp.bfloat16, 0),
        ("v6e", 2, (128, 2048, 768), FP8, 6),
        ("7x", 64, (256, 512, 7168), FP8, 56),
        *(
            slow(generation, rows, *weight)
            for generation in tpu.TOPOLOGIES
            for rows in (2, 16384)
            for weight in [
                ((128, 1536, 2048), jnp.bfloat16, 0),  # Qwen3-30B-A3B
                ((128, 192, 2048), jnp.bfloat16, 0),
                ((128, 2048, 192), jnp.int8, 1),
                ((128, 2048, 96), FP8, 3),
                ((8, 28672, 4096), jnp.float32, 0),  # Mixtral 8x7B
                ((8, 4096, 14336), jnp.bfloat16, 0),
                ((8, 4096, 14336), jnp.int8, 1),
                ((32, 4096, 7168), FP8, 56),  # DeepSeek-V3
                ((256, 7168, 256), FP8, 2),
            ]
        ),
    ],
    ids=str,
)


@each_chip_and_group
def test_groups_lower_to_a_kernel(generation, rows, shape, dtype, blocks):
    mesh = tpu.abstract_mesh(generation, model=1)
    assert tpu.kernels_in(lower(mesh, grouped_matmul, rows, shape, dtype, blocks))


@pytest.mark.libtpu
@each_chip_and_group
def test_groups_compile_with_no_copy_of_the_weights(generation, rows, shape, dtype, blocks):
    assert temporary_bytes(generation, grouped_matmul, rows, shape, dtype, blocks) < 16 << 20


@pytest.mark.parametrize("generation", tpu.TOPOLOGIES)
@pytest.mark.parametrize(("dtype", "blocks"), [(jnp.int8, 1), (FP8, 144), (FP8, 1)])
def test_quantized_matmul_lowers_to_a_kernel_only_with_blocks(generation, dtype, blocks):
    lowered = lower(tpu.abstract_mesh(generation, model=1), matmul, 16, (7168, 18432), dtype, blocks)
    assert bool(tpu.kernels_in(lowered)) == (blocks > 1)


@pytest.mark.libtpu
@pytest.mark.parametrize("generation", ["v6e", slow("v5e"), slow("7x")])
@pytest.mark.parametrize("rows", [16, slow(1), slow(256)])
@pytest.mark.parametrize(("dtype", "blocks"), [(jnp.int8, 1), (FP8, 144), slow(FP8, 1)])
def test_quantized_matmul_compiles_with_no_widened_weight(generation, rows, dtype, blocks):
    assert temporary_bytes(generation, matmul, rows, (7168, 18432), dtype, blocks) < 32 << 20
