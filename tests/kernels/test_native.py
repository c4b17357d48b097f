"""The native CPU kernels against NumPy, in every instruction set that this CPU can run."""

import functools
import operator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podline.kernels import native
from podline.kernels.attention import attend
from podline.kernels.attention import native as attention_native
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.fusion import rotate
from podline.kernels.matmul import matmul
from podline.kernels.matmul.layout import pack, packed_shape, take_rows

pytestmark = pytest.mark.skipif(not native.available(), reason="the native kernels were not built")
each_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
BYTE_DTYPES = [jnp.int8, jnp.float8_e4m3fn, jnp.float8_e5m2]

SCALE = 0.3
jit_matmul = jax.jit(matmul, static_argnames=("outputs", "backend"))
jit_attend = jax.jit(
    functools.partial(attend, scale=SCALE, backend=Backend.NATIVE), donate_argnums=3, static_argnames="window"
)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def multiply(x, weight, live, backend=Backend.NATIVE):
    packed = pack(weight, backend)
    assert (packed.shape, packed.dtype) == (packed_shape(*weight.shape, backend), weight.dtype)
    return np.asarray(jit_matmul(x, packed, np.int32([live]), outputs=len(weight), backend=backend))


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 1, 1), (2, 33, 7), (16, 96, 64), (101, 70, 1537)]
)
def test_matmul_matches_numpy(instruction_set, dtype, tokens, outputs, inputs):
    x, weight = normal(0, tokens, inputs), normal(1, outputs, inputs).astype(dtype)
    expected = x.astype(np.float64) @ weight.astype(np.float64).T
    np.testing.assert_allclose(multiply(x, weight, tokens), expected, atol=5e-4)


@each_dtype
def test_matmul_gives_a_live_row_the_same_bits_in_any_batch(instruction_set, dtype):
    x, weight = normal(0, 20, 100), normal(1, 50, 100).astype(dtype)
    whole = multiply(x, weight, 20)
    for live in range(22):
        result = multiply(x, weight, live)
        np.testing.assert_array_equal(result[:live], whole[:live])
        assert not result[live:].any()


@each_dtype
def test_plain_matmul_agrees(dtype):
    x, weight = normal(0, 5, 40).astype(dtype).astype(np.float32), normal(1, 33, 40).astype(dtype)
    np.testing.assert_allclose(multiply(x, weight, 5, Backend.PLAIN), multiply(x, weight, 5), atol=1e-5)


@each_dtype
@pytest.mark.parametrize("backend", [Backend.PLAIN, Backend.NATIVE])
def test_take_rows_reads_the_table_in_place(dtype, backend):
    weight, ids = normal(0, 5001, 24).astype(dtype), np.int32([0, 31, 32, 5000, 31])
    packed = pack(weight, backend)
    program = jax.jit(functools.partial(take_rows, backend=backend)).lower(packed, ids).compile()
    np.testing.assert_array_equal(program(packed, ids), weight[ids])
    assert program.memory_analysis().temp_size_in_bytes < weight.nbytes / 10


@pytest.mark.parametrize("threads", [1, 5])
def test_concurrent_callers_get_their_own_results(threads):
    weight = normal(0, 256, 64)
    inputs = [normal(seed, 9, 64) for seed in range(4)]
    expected = [multiply(x, weight, 9) for x in inputs]

    def stays_right(x, result):
        return all(np.array_equal(multiply(x, weight, 9), result) for _ in range(200))

    native.set_threads(threads)
    try:
        with ThreadPoolExecutor(len(inputs)) as callers:
            assert all(callers.map(stays_right, inputs, expected))
    finally:
        native.set_threads(None)


def as_stored(vectors, dtype):
    """What a page of `dtype` keeps of each vector."""
    if dtype not in BYTE_DTYPES:
        return vectors.astype(dtype).astype(np.float64)
    largest = np.float32(127 if dtype == jnp.int8 else jnp.finfo(dtype).max)
    scales = np.maximum(np.abs(vectors).max(-1, keepdims=True) / largest, np.float32(1e-30))
    scaled = np.rint(vectors / scales) if dtype == jnp.int8 else vectors / scales
    return scaled.astype(dtype).astype(np.float64) * scales


class Sequences:
    """Random sequences on shuffled pages. Whatever a kernel must not use is NaN or out of range."""

    def __init__(
        self, lengths, dtype=jnp.float32, heads=6, kv_heads=2, head_dim=16, page_size=16, window=None
    ):
        self.dtype, self.window, self.page_size = dtype, window, page_size
        shape = (len(lengths), max(lengths))
        self.queries = normal(0, *shape, heads, head_dim)
        self.keys = normal(1, *shape, kv_heads, head_dim)
        self.values = normal(2, *shape, kv_heads, head_dim)
        self.tables = np.full((len(lengths), max(lengths) // page_size + 2), -1, np.int32)
        free = iter(np.random.default_rng(3).permutation(self.tables.size))
        for slot, length in enumerate(lengths):
            for index in range(-(-length // page_size)):
                self.tables[slot, index] = next(free)
        self.pages = jax.tree.map(
            lambda page: np.full(
                (self.tables.size, *page.shape), 99 if page.dtype == jnp.int8 else np.nan, page.dtype
            ),
            attention_native.describe_page(kv_heads, page_size, head_dim, dtype),
        )

    def arguments(self, ranges):
        """A padded call for rows given as (slot, first position, end position)."""

        def tokens(array):
            padding = np.full((3, *array.shape[2:]), np.nan, np.float32)
            return np.concatenate([*(array[slot, first:end] for slot, first, end in ranges), padding])

        rows = Rows(
            count=np.int32([len(ranges)]),
            bounds=np.cumsum([0, *(end - first for _, first, end in ranges), 0], dtype=np.int32),
            lengths=np.int32([*(end for _, _, end in ranges), -1]),
            slots=np.int32([*(slot for slot, _, _ in ranges), -1]),
            page_tables=self.tables,
        )
        return tokens(self.queries), tokens(self.keys), tokens(self.values), self.pages, rows

    def attend(self, ranges):
        result, self.pages = jit_attend(*self.arguments(ranges), window=self.window)
        result = np.asarray(result)
        assert not result[-3:].any()
        return result[:-3]

    def expected(self, slot, first, end):
        group = self.queries.shape[2] // self.keys.shape[2]
        keys, values = (
            as_stored(array[slot, :end], self.dtype).repeat(group, axis=1)
            for array in (self.keys, self.values)
        )
        scores = np.einsum("qhd,khd->hqk", self.queries[slot, first:end], keys, optimize=True) * SCALE
        distances = np.arange(first, end)[:, None] - np.arange(end)
        scores = np.where((distances >= 0) & (distances < (self.window or end)), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values, optimize=True)

    def check(self, ranges):
        expected = np.concatenate([self.expected(*row) for row in ranges])
        np.testing.assert_allclose(self.attend(ranges), expected, atol=2e-5)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size"),
    [(9, 3, 64, 16), (2, 2, 16, 16), (7, 1, 24, 48), (4, 2, 128, 32), (50, 1, 8, 16)],
)
def test_attention_matches_numpy(instruction_set, dtype, heads, kv_heads, head_dim, page_size):
    sequences = Sequences([270, 129, 17, 1], dtype, heads, kv_heads, head_dim, page_size)
    sequences.check([(1, 0, 128), (0, 0, 119), (2, 0, 14)])
    sequences.check([(1, 128, 129), (3, 0, 1), (2, 14, 17), (0, 119, 270)])


@pytest.mark.parametrize("dtype", BYTE_DTYPES)
@pytest.mark.parametrize(("head_dim", "page_size"), [(24, 48), (512, 16)])
def test_byte_pages_round_to_nearest(instruction_set, dtype, head_dim, page_size):
    sequences = Sequences([140, 20], dtype, 3, 1, head_dim, page_size)
    sequences.queries *= 4 / head_dim**0.5
    sequences.keys[0, 5] = sequences.values[0, 6] = 0
    sequences.check([(1, 0, 19), (0, 0, 61)])
    sequences.check([(0, 61, 140), (1, 19, 20)])


@pytest.mark.parametrize("dtype", BYTE_DTYPES)
def test_byte_pages_keep_small_elements_beside_large_ones(instruction_set, dtype):
    sequences = Sequences([200], dtype, window=1)  # Each token's result is its own value.
    sequences.values *= np.exp2(-2.5 * np.arange(16, dtype=np.float32))
    np.testing.assert_allclose(sequences.attend([(0, 0, 200)]), sequences.expected(0, 0, 200), rtol=1e-6)


@pytest.mark.parametrize("dtype", BYTE_DTYPES)
def test_byte_pages_do_not_hide_nan(dtype):
    sequences = Sequences([200], dtype, window=1)
    sequences.values[0, 199, :, 3] = np.nan
    assert np.isnan(sequences.attend([(0, 0, 200)])[199]).all()


@pytest.mark.parametrize("dtype", BYTE_DTYPES)
def test_byte_pages_hold_nearly_twice_the_tokens(dtype):
    def page_bytes(dtype):
        leaves = jax.tree.leaves(attention_native.describe_page(3, 16, 64, dtype))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)

    assert page_bytes(jnp.bfloat16) / page_bytes(dtype) > 1.88


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize("window", [5, 32, 150])
def test_a_window_reads_nothing_before_it(instruction_set, dtype, window):
    sequences = Sequences([400, 40], dtype, window=window)
    sequences.check([(0, 0, 300), (1, 0, 39)])
    expected = np.concatenate([sequences.expected(0, 300, 400), sequences.expected(1, 39, 40)])

    sequences.values[0, : 301 - window] = sequences.keys[0, : 301 - window] = np.nan
    sequences.attend([(0, 0, 300), (1, 0, 39)])
    sequences.tables[0, : (301 - window) // sequences.page_size] = 1 << 30
    np.testing.assert_allclose(sequences.attend([(0, 300, 400), (1, 39, 40)]), expected, atol=2e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
def test_without_keys_the_pages_are_only_read(dtype):
    sequences = Sequences([2000], dtype)
    stored = sequences.attend([(0, 0, 30)])
    queries, _, _, pages, rows = sequences.arguments([(0, 0, 30)])

    def read(queries, pages, rows):
        result, same_pages = attend(queries, None, None, pages, rows, scale=SCALE, backend=Backend.NATIVE)
        assert jax.tree.all(jax.tree.map(operator.is_, same_pages, pages))
        return result

    program = jax.jit(read).lower(queries, pages, rows).compile()
    np.testing.assert_array_equal(program(queries, pages, rows)[:30], stored)
    assert program.memory_analysis().temp_size_in_bytes < 1000


def test_attention_survives_large_scores(instruction_set):
    sequences = Sequences([200])
    sequences.queries *= 1000
    np.testing.assert_allclose(sequences.attend([(0, 0, 200)]), sequences.expected(0, 0, 200), atol=5e-3)


@pytest.mark.parametrize(("dtype", "window"), [(jnp.bfloat16, None), (jnp.int8, 9)])
def test_decoding_gives_the_same_bits_as_prefill(instruction_set, dtype, window):
    sequences = Sequences([140], dtype, window=window)
    prefilled = sequences.attend([(0, 0, 3), (0, 3, 140)])
    decoded = sequences.attend([(0, position, position + 1) for position in range(140)])
    np.testing.assert_array_equal(decoded, prefilled)


@pytest.mark.parametrize("head_dim", [24, 64])
def test_queries_and_keys_are_rotated_in_passing(instruction_set, head_dim):
    sequences = Sequences([40], head_dim=head_dim)
    queries, keys, values, pages, rows = sequences.arguments([(0, 0, 40)])
    angles = normal(4, len(queries), 1, head_dim // 2)
    rotation = np.cos(angles), np.sin(angles)
    fused = jax.jit(functools.partial(attention_native.rotate_and_attend, heads=6, scale=SCALE))
    result, stored = fused(np.concatenate([queries, keys, values], axis=1), rotation, pages, rows)

    expected = jit_attend(rotate(queries, *rotation), rotate(keys, *rotation), values, pages, rows)
    np.testing.assert_allclose(result, expected[0], atol=2e-6)
    np.testing.assert_allclose(stored, expected[1], atol=1e-6)
    np.testing.assert_array_equal(fused(queries, rotation, stored, rows)[0], result)


def test_a_row_sees_what_a_later_row_stores():
    Sequences([40]).check([(0, 32, 40), (0, 0, 32)])


def test_no_rows_store_nothing():
    sequences = Sequences([5])
    assert sequences.attend([]).size == 0
    assert np.isnan(sequences.pages).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, *BYTE_DTYPES])
def test_donated_pages_are_not_copied(dtype):
    sequences = Sequences([2000], dtype)
    memory = jit_attend.lower(*sequences.arguments([(0, 0, 1)])).compile().memory_analysis()
    pool_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(sequences.pages))
    assert memory.alias_size_in_bytes == pool_bytes
    assert memory.temp_size_in_bytes < pool_bytes / 10


@pytest.mark.parametrize(
    "fault",
    [
        {"count": [3]},
        {"count": [-1]},
        {"bounds": [0, 24, 24]},
        {"bounds": [0, -1, -1]},
        {"lengths": [19, 0]},
        {"lengths": [49, 0]},
        {"slots": [1, 0]},
        {"slots": [-1, 0]},
        {"page_tables": [[0, 3, 0]]},
        {"page_tables": [[-1, 0, 0]]},
    ],
    ids=str,
)
def test_rows_out_of_range_are_an_error(fault):
    *arrays, rows = Sequences([20]).arguments([(0, 0, 20)])
    rows = rows._replace(**{name: np.int32(value) for name, value in fault.items()})
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of range"):
        jax.block_until_ready(jit_attend(*arrays, rows))


@pytest.mark.parametrize(("name", "value"), [("head_dim", 12), ("page_size", 8)])
def test_unsupported_sizes_are_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a multiple"):
        Sequences([4], **{name: value}).attend([(0, 0, 4)])
