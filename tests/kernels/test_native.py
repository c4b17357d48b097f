"""The native CPU kernels against NumPy, in every instruction set that this CPU can run."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podline.kernels import attention_native, native
from podline.kernels.backend import Backend
from podline.kernels.matmul import matmul, pack, packed_shape, take_rows
from podline.kernels.rows import Rows

pytestmark = pytest.mark.skipif(not native.available(), reason="the native kernels were not built")
each_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])

SCALE = 0.3
jit_matmul = jax.jit(matmul, static_argnames=("outputs", "backend"))
jit_attend = jax.jit(functools.partial(attention_native.attend, scale=SCALE), donate_argnums=3)


@pytest.fixture(params=native.INSTRUCTION_SETS)
def instruction_set(request):
    default = native.instruction_set()
    if not native.use_instruction_set(request.param):
        pytest.skip(f"this CPU has no {request.param}")
    yield
    native.use_instruction_set(default)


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


class Sequences:
    """Random sequences on shuffled pages. Whatever a kernel must not use is NaN or out of range."""

    def __init__(self, lengths, dtype=jnp.float32, heads=6, kv_heads=2, head_dim=16, page_size=16):
        shape = (len(lengths), max(lengths))
        self.queries = normal(0, *shape, heads, head_dim)
        self.keys = normal(1, *shape, kv_heads, head_dim)
        self.values = normal(2, *shape, kv_heads, head_dim)
        self.tables = np.full((len(lengths), max(lengths) // page_size + 2), -1, np.int32)
        free = iter(np.random.default_rng(3).permutation(self.tables.size))
        for slot, length in enumerate(lengths):
            for index in range(-(-length // page_size)):
                self.tables[slot, index] = next(free)
        self.pages = jnp.full((self.tables.size, kv_heads, page_size, 2 * head_dim), jnp.nan, dtype)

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
        result, self.pages = jit_attend(*self.arguments(ranges))
        result = np.asarray(result)
        assert not result[-3:].any()
        return result[:-3]

    def expected(self, slot, first, end):
        group = self.queries.shape[2] // self.keys.shape[2]
        keys, values = (
            array[slot, :end].astype(self.pages.dtype).astype(np.float64).repeat(group, axis=1)
            for array in (self.keys, self.values)
        )
        scores = np.einsum("qhd,khd->hqk", self.queries[slot, first:end], keys, optimize=True) * SCALE
        scores = np.where(np.arange(end) <= np.arange(first, end)[:, None], scores, -np.inf)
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


def test_attention_survives_large_scores(instruction_set):
    sequences = Sequences([200])
    sequences.queries *= 1000
    np.testing.assert_allclose(sequences.attend([(0, 0, 200)]), sequences.expected(0, 0, 200), atol=5e-3)


def test_decoding_gives_the_same_bits_as_prefill(instruction_set):
    sequences = Sequences([140], jnp.bfloat16)
    prefilled = sequences.attend([(0, 0, 3), (0, 3, 140)])
    decoded = sequences.attend([(0, position, position + 1) for position in range(140)])
    np.testing.assert_array_equal(decoded, prefilled)


def test_a_row_sees_what_a_later_row_stores():
    Sequences([40]).check([(0, 32, 40), (0, 0, 32)])


def test_no_rows_store_nothing():
    sequences = Sequences([5])
    assert sequences.attend([]).size == 0
    assert np.isnan(sequences.pages).all()


@each_dtype
def test_donated_pages_are_not_copied(dtype):
    sequences = Sequences([2000], dtype)
    memory = jit_attend.lower(*sequences.arguments([(0, 0, 1)])).compile().memory_analysis()
    assert memory.alias_size_in_bytes == sequences.pages.nbytes
    assert memory.temp_size_in_bytes < sequences.pages.nbytes / 10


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
