from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.pallas import tpu as pltpu
from jax.sharding import NamedSharding, PartitionSpec

from podline.kernels import attention_pallas, attention_plain
from podline.kernels.rows import Rows
from support import tpu

SCALE = 0.11
MAX_ROWS = 8

# Each row is (tokens already cached, new tokens).
MIXED = [(40, 1), (0, 1), (150, 1), (0, 0), (13, 70), (31, 3), (16, 1)]


class Case(NamedTuple):
    arguments: tuple  # queries, keys, values, pages, rows
    result: np.ndarray
    pages: np.ndarray


def make_case(
    spans,
    tokens,
    *,
    heads=4,
    kv_heads=2,
    head_dim=64,
    page_size=16,
    dtype=jnp.float32,
    page_dtype=None,
    shared_pages=0,
):
    """Inputs on shuffled pages with NaN wherever nothing is stored, and the dense answer in float64.

    All rows have the same first `shared_pages` pages.
    """
    rng = np.random.default_rng(0)
    page_dtype = page_dtype or dtype
    # The floor gives small cases the same shapes, so that they share a compiled program.
    pages_per_slot = max([160, *map(sum, spans)]) // page_size + 1
    pool_size = MAX_ROWS * pages_per_slot
    page_tables = rng.permutation(pool_size).reshape(MAX_ROWS, pages_per_slot)
    page_tables[:, :shared_pages] = page_tables[0, :shared_pages]
    slots = rng.permutation(MAX_ROWS)
    bounds = np.cumsum([0] + [new for _, new in spans])
    lengths = [cached + new for cached, new in spans]

    queries = rng.normal(size=(tokens, heads, head_dim)).astype(dtype)
    entries = rng.normal(size=(tokens, kv_heads, 2 * head_dim)).astype(dtype)
    queries[bounds[-1] :] = entries[bounds[-1] :] = np.nan

    def places(row, start, stop):
        positions = np.arange(start, stop)
        return page_tables[slots[row], positions // page_size], slice(None), positions % page_size

    before = np.full((pool_size, kv_heads, page_size, 2 * head_dim), np.nan, page_dtype)
    for row, (cached, _) in enumerate(spans):
        before[places(row, 0, cached)] = rng.normal(size=(cached, kv_heads, 2 * head_dim))
    for row, (cached, _) in enumerate(spans):
        before[places(row, cached, lengths[row])] = np.nan
    after = before.copy()
    for row, (cached, _) in enumerate(spans):
        after[places(row, cached, lengths[row])] = entries[bounds[row] : bounds[row + 1]]

    result = np.zeros(queries.shape)
    for row, (cached, new) in enumerate(spans):
        context = after[places(row, 0, lengths[row])].astype(np.float64).repeat(heads // kv_heads, axis=1)
        for index in range(new):
            keys, values = np.split(context[: cached + index + 1], 2, axis=-1)
            query = queries[bounds[row] + index].astype(np.float64)
            weights = np.exp(SCALE * np.einsum("hd,shd->hs", query, keys))
            result[bounds[row] + index] = np.einsum("hs,shd->hd", weights, values) / weights.sum(1)[:, None]

    empty_rows = MAX_ROWS - len(spans)
    fields = [len(spans)], np.pad(bounds, (0, empty_rows), "edge"), lengths + [0] * empty_rows, slots
    rows = Rows(*(jnp.asarray(field, jnp.int32) for field in (*fields, page_tables)))
    return Case((queries, *np.split(entries, 2, axis=-1), before, rows), result, after)


def assert_matches(outputs, result, pages, tolerance):
    actual_result, actual_pages = (np.asarray(output, np.float32) for output in outputs)
    np.testing.assert_allclose(actual_result, np.asarray(result, np.float32), atol=tolerance, equal_nan=False)
    np.testing.assert_array_equal(actual_pages, np.asarray(pages, np.float32))


def abstract_arguments(
    tokens, *, heads, kv_heads, head_dim, dtype, pool_bytes, page_size=16, table=(256, 512)
):
    array, integers = (
        partial(jax.ShapeDtypeStruct, dtype=dtype),
        partial(jax.ShapeDtypeStruct, dtype=jnp.int32),
    )
    pool_size = pool_bytes // (kv_heads * page_size * 2 * head_dim * jnp.dtype(dtype).itemsize)
    slots = table[0]
    return (
        array((tokens, heads, head_dim)),
        array((tokens, kv_heads, head_dim)),
        array((tokens, kv_heads, head_dim)),
        array((pool_size, kv_heads, page_size, 2 * head_dim)),
        Rows(integers((1,)), integers((slots + 1,)), integers((slots,)), integers((slots,)), integers(table)),
    )


@pytest.mark.parametrize(
    ("spans", "tokens", "options", "tolerance"),
    [
        pytest.param(MIXED, 128, {"heads": 6, "head_dim": 24}, 1e-5, id="mixed"),
        pytest.param(MIXED, 77, {"page_dtype": jnp.bfloat16}, 1e-5, id="bf16 pages and no padding"),
        pytest.param(MIXED, 128, {"dtype": jnp.bfloat16, "page_size": 256}, 2e-2, id="bf16"),
        pytest.param([(32, 5), (0, 40), (32, 1)], 64, {"shared_pages": 2}, 1e-5, id="shared pages"),
        pytest.param([(300, 1)], 1, {}, 1e-5, id="one token"),
        pytest.param([], 16, {}, 0, id="empty"),
    ],
)
def test_plain_equals_dense_attention(spans, tokens, options, tolerance):
    case = make_case(spans, tokens, **options)
    assert_matches(attention_plain.attend(*case.arguments, scale=SCALE), case.result, case.pages, tolerance)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_plain_memory_follows_neither_the_pool_nor_the_longest_context(dtype):
    arguments = abstract_arguments(
        64, heads=9, kv_heads=3, head_dim=64, dtype=dtype, pool_bytes=1 << 30, table=(16, 8192)
    )
    compiled = (
        jax.jit(partial(attention_plain.attend, scale=SCALE), donate_argnums=3).lower(*arguments).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 8 << 20


def interpreted(*arguments):
    interpret = pltpu.InterpretParams(detect_races=True, on_race="raise")
    return attention_pallas.attend(*arguments, scale=SCALE, interpret=interpret)


@pytest.mark.parametrize(
    ("spans", "tokens", "options", "tolerance"),
    [
        pytest.param(MIXED, 128, {"heads": 6}, 1e-5, id="mixed"),
        pytest.param(
            [(32, 5), (0, 40), (32, 1)], 128, {"heads": 6, "shared_pages": 2}, 1e-5, id="shared pages"
        ),
        pytest.param([], 128, {"heads": 6}, 0, id="empty"),
        pytest.param(MIXED, 77, {"head_dim": 128, "dtype": jnp.bfloat16}, 2e-2, id="bf16 heads of 128"),
        pytest.param([(1030, 1)], 1, {"page_size": 1024, "page_dtype": jnp.bfloat16}, 1e-5, id="large pages"),
        pytest.param(
            [(512, 1), (250, 290), (511, 1)],
            1024,
            {"heads": 7, "kv_heads": 1, "page_size": 64},
            1e-5,
            id="several blocks",
        ),
    ],
)
def test_pallas_equals_plain(spans, tokens, options, tolerance):
    arguments = make_case(spans, tokens, **options).arguments
    assert_matches(interpreted(*arguments), *attention_plain.attend(*arguments, scale=SCALE), tolerance)


def test_pallas_keeps_one_rows_overflow_from_the_others():
    case = make_case([(3, 1), (5, 1), (2, 1)], 128, heads=6)
    values = case.arguments[2]
    values[1] = np.inf
    result, _ = interpreted(*case.arguments)
    np.testing.assert_allclose(np.delete(result, 1, axis=0), np.delete(case.result, 1, axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_dim": 96}, "head sizes"),
        ({"page_size": 8}, "multiple of 16"),
        ({"page_dtype": jnp.float16}, "not float16"),
    ],
)
def test_pallas_refuses_what_it_cannot_compile(options, message):
    with pytest.raises(ValueError, match=message):
        interpreted(*make_case([], 16, **options).arguments)


@pytest.mark.parametrize("generation", tpu.TOPOLOGIES)
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "head_dim", "dtype"),
    [(256, 32, 8, 128, jnp.bfloat16), (1, 9, 3, 64, jnp.float32)],
)
def test_pallas_compiles_without_copying_the_pool(generation, tokens, heads, kv_heads, head_dim, dtype):
    arguments = abstract_arguments(
        tokens, heads=heads, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype, pool_bytes=3 << 30
    )
    attend = partial(attention_pallas.attend, scale=SCALE)
    memory = tpu.compile_for(tpu.mesh(generation), attend, *arguments, donate_argnums=3).memory_analysis()
    assert memory.alias_size_in_bytes == 3 << 30
    assert memory.temp_size_in_bytes < 64 << 20


@pytest.mark.parametrize("form", [attention_plain, attention_pallas], ids=["plain", "pallas"])
def test_compiles_on_a_shard_of_the_heads(form):
    mesh, by_head = tpu.mesh("v6e", model=8), PartitionSpec(None, "model")
    *arrays, rows = abstract_arguments(
        16, heads=32, kv_heads=8, head_dim=128, dtype=jnp.bfloat16, pool_bytes=8 << 30
    )
    arrays = [array.update(sharding=NamedSharding(mesh, by_head)) for array in arrays]
    attend = jax.shard_map(
        partial(form.attend, scale=SCALE),
        mesh=mesh,
        in_specs=(*[by_head] * 4, PartitionSpec()),
        out_specs=by_head,
    )
    memory = tpu.compile_for(mesh, attend, *arrays, rows, donate_argnums=3).memory_analysis()
    assert memory.temp_size_in_bytes < 64 << 20


def test_smallest_page_size():
    assert attention_pallas.smallest_page_size(16, 100) == 16
    assert attention_pallas.smallest_page_size(256, 8192) == 16
    assert attention_pallas.smallest_page_size(256, 16384) == 32
    assert attention_pallas.smallest_page_size(256, 131072) == 256


@pytest.mark.parametrize("generation", tpu.TOPOLOGIES)
def test_the_largest_page_tables_allowed_fit_in_scalar_memory(generation):
    slots, pages_per_slot = 256, 960
    assert attention_pallas.smallest_page_size(slots, 16 * pages_per_slot) == 16
    assert attention_pallas.smallest_page_size(slots, 16 * pages_per_slot + 1) == 32
    arguments = abstract_arguments(
        8192,
        heads=1,
        kv_heads=1,
        head_dim=64,
        dtype=jnp.bfloat16,
        pool_bytes=1 << 30,
        table=(slots, pages_per_slot),
    )
    tpu.compile_for(tpu.mesh(generation), partial(attention_pallas.attend, scale=SCALE), *arguments)
