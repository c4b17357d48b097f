from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from podline.kernels.attention import describe_page, pallas, plain
from podline.kernels.attention.pages import SCALED_DTYPES, encode
from podline.kernels.attention.pallas_blocks import Blocks, Step
from podline.kernels.backend import Backend
from support import tpu
from support.attention import (
    MIXED,
    SCALE,
    STRICT,
    abstract_pool,
    abstract_rows,
    assert_matches,
    byte_count,
    make_case,
)

SLOW = pytest.mark.slow

# Rows that start before, at and far beyond the end of a window of 100.
SLIDING = [(520, 1), (99, 1), (100, 1), (227, 3), (5, 2), (200, 280)]


def abstract_arguments(
    tokens, *, heads, kv_heads, head_dim, dtype, pool_bytes, page_dtype=None, table=(256, 512)
):
    page_dtype = page_dtype or dtype
    page_size = pallas.page_size_multiple(page_dtype)
    page = describe_page(kv_heads, page_size, head_dim, page_dtype, Backend.PALLAS)
    vectors = [
        jax.ShapeDtypeStruct((tokens, count, head_dim), dtype) for count in (heads, kv_heads, kv_heads)
    ]
    return *vectors, abstract_pool(page, pool_bytes), abstract_rows(*table)


@pytest.mark.parametrize(
    ("spans", "tokens", "options", "tolerance"),
    [
        pytest.param(MIXED, 128, {"heads": 6, "head_dim": 24}, 1e-5, id="mixed"),
        pytest.param(MIXED, 77, {"page_dtype": jnp.bfloat16}, 1e-5, id="bf16 pages and no padding"),
        pytest.param(MIXED, 128, {"dtype": jnp.bfloat16, "page_size": 256}, 2e-2, id="bf16"),
        pytest.param([(32, 5), (0, 40), (32, 1)], 64, {"shared_pages": 2}, 1e-5, id="shared pages"),
        pytest.param([(300, 1)], 1, {}, 1e-5, id="one token"),
        pytest.param([], 16, {}, 0, id="empty"),
        pytest.param(SLIDING, 300, {"window": 100, "page_dtype": jnp.int8}, 1e-5, id="window and int8"),
        pytest.param(
            MIXED, 77, {"window": 1, "page_dtype": jnp.float8_e4m3fn}, 1e-5, id="window of 1 and fp8"
        ),
    ],
)
def test_plain_equals_dense_attention(spans, tokens, options, tolerance):
    case = make_case(spans, tokens, **options)
    outputs = plain.attend(*case.arguments, scale=SCALE, window=options.get("window"))
    assert_matches(outputs, case.result, case.pages, tolerance)


@pytest.mark.parametrize(
    ("dtype", "error"), [("int8", 1 / 254), ("float8_e4m3fn", 1 / 28), ("float8_e5m2", 1 / 14)]
)
def test_8_bit_pages_follow_each_parts_size(dtype, error):
    parts = (
        np.random.default_rng(0).normal(size=(2, 3, 64)) * np.array([[1e-9, 1, 0], [1e9, 3, 1]])[..., None]
    )
    entries, scales = jax.jit(partial(encode, dtype=dtype))(*parts)
    decoded = (
        np.asarray(entries.view(dtype), np.float64).reshape(3, 2, 64) * np.asarray(scales)[..., None]
    ).swapaxes(0, 1)
    assert (np.abs(decoded - parts) <= 1.001 * error * np.abs(parts).max(axis=-1, keepdims=True)).all()
    page = partial(describe_page, 3, 128, 64, backend=Backend.PALLAS)
    assert byte_count(page("bfloat16")) >= 1.8 * byte_count(page(dtype))


@pytest.mark.parametrize("page_dtype", ["float32", "bfloat16", "int8", "float8_e4m3fn"])
def test_plain_memory_follows_neither_the_pool_nor_the_longest_context(page_dtype):
    arguments = abstract_arguments(
        64,
        heads=9,
        kv_heads=3,
        head_dim=64,
        dtype=jnp.float32,
        page_dtype=page_dtype,
        pool_bytes=1 << 30,
        table=(16, 8192),
    )
    compiled = jax.jit(partial(plain.attend, scale=SCALE), donate_argnums=3).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 << 20


def interpreted(*arguments, window=None):
    return pallas.attend(*arguments, scale=SCALE, window=window, interpret=STRICT)


@pytest.mark.parametrize(
    ("spans", "tokens", "options", "tolerance"),
    [
        pytest.param(MIXED, 128, {"heads": 6}, 1e-5, id="mixed"),
        pytest.param(
            [(32, 5), (0, 40), (32, 1)], 128, {"heads": 6, "shared_pages": 2}, 1e-5, id="shared pages"
        ),
        pytest.param([], 128, {"heads": 6}, 0, id="empty"),
        pytest.param(MIXED, 77, {"head_dim": 128, "dtype": jnp.bfloat16}, 2e-2, id="bf16 heads of 128"),
        pytest.param(
            MIXED,
            77,
            {"head_dim": 256, "page_size": 128, "page_dtype": jnp.int8, "window": 20},
            1e-5,
            id="int8 heads of 256",
        ),
        pytest.param(
            MIXED, 77, {"heads": 20, "kv_heads": 1, "head_dim": 512}, 2e-5, id="heads of 512", marks=SLOW
        ),
        *(
            pytest.param(
                SLIDING,
                300,
                {"page_size": 128, "dtype": jnp.bfloat16, "page_dtype": dtype},
                2e-2,
                id=dtype,
                marks=SLOW,
            )
            for dtype in SCALED_DTYPES
        ),
        pytest.param(
            [(4096, 1), (250, 550), (511, 1)],
            1024,
            {"heads": 7, "kv_heads": 1, "page_size": 256},
            1e-5,
            id="several blocks",
            marks=SLOW,
        ),
    ],
)
def test_pallas_equals_plain(spans, tokens, options, tolerance):
    arguments, window = make_case(spans, tokens, **options).arguments, options.get("window")
    expected = plain.attend(*arguments, scale=SCALE, window=window)
    assert_matches(interpreted(*arguments, window=window), *expected, tolerance)


@pytest.mark.parametrize(
    ("page_size", "page_dtype", "window"),
    [
        (32, "bfloat16", 100),
        pytest.param(512, "float8_e4m3fn", 300, marks=SLOW),
        pytest.param(128, "int8", 1, marks=SLOW),
        pytest.param(48, "float32", 257, marks=SLOW),
        pytest.param(512, "bfloat16", None, marks=SLOW),
    ],
)
def test_pallas_reads_across_the_edges_of_its_blocks(page_size, page_dtype, window):
    case = make_case(SLIDING, 300, heads=6, page_size=page_size, page_dtype=page_dtype, window=window)
    queries, *_, rows = case.arguments
    blocks = Blocks(tokens=256, context=256, prefill=Step(1, 256, 128), decode=Step(2, 16, 256))
    result = pallas.read(
        queries, case.pages, rows, scale=SCALE, window=window, blocks=blocks, interpret=STRICT
    )
    np.testing.assert_allclose(result, case.result, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"kv_heads": 1, "heads": 3}, {}),
        (
            {"kv_heads": 2, "heads": 4, "page_dtype": jnp.int8, "page_size": 128},
            {"window": 128, "chunked": True},
        ),
        ({"kv_heads": 1, "heads": 2}, {"window": 150, "sinks": np.float32([2, -1])}),
    ],
    ids=["whole", "int8 in chunks", "window and sinks"],
)
def test_pallas_takes_decode_rows_abreast(shape, options):
    spans = [*((length, 1) for length in (300, 0, 127, 128, 400)), (3, 9), (20, 1)]
    case = make_case(spans, 32, window=options.get("window"), **shape)
    arguments = case.arguments[0], case.pages, case.arguments[-1]
    blocks = Blocks(tokens=32, context=256, prefill=Step(1, 32, 128), decode=Step(1, 16, 256), abreast=3)
    result = pallas.read(*arguments, scale=SCALE, blocks=blocks, interpret=STRICT, **options)
    np.testing.assert_allclose(
        result, plain.read(*arguments, scale=SCALE, **options), atol=1e-5, equal_nan=False
    )


@pytest.mark.parametrize("form", [partial(plain.attend, scale=SCALE), interpreted], ids=["plain", "pallas"])
def test_a_layer_without_keys_reads_what_another_stored(form):
    case = make_case(MIXED, 128, heads=6)
    queries, *_, rows = case.arguments
    assert_matches(form(queries, None, None, case.pages, rows), case.result, case.pages, 1e-5)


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
        ({"page_dtype": jnp.int8}, "int8 pages of a multiple of 128"),
        ({"page_dtype": jnp.float16}, "not float16"),
    ],
)
def test_pallas_refuses_what_it_cannot_compile(options, message):
    with pytest.raises(ValueError, match=message):
        interpreted(*make_case([], 16, **options).arguments)


# tokens, heads, KV heads, head size, dtype, page dtype, window, and the chips to try in `make test`
SHAPES = [
    (256, 32, 8, 128, "bfloat16", "bfloat16", None, ""),
    (1, 9, 3, 64, "float32", "float32", None, ""),
    (256, 9, 3, 64, "bfloat16", "int8", None, ""),
    (256, 32, 16, 128, "bfloat16", "float8_e4m3fn", 1024, "v6e"),
    (2048, 8, 1, 512, "bfloat16", "float8_e5m2", None, ""),
    (2048, 16, 8, 256, "bfloat16", "bfloat16", 1024, ""),
    (2048, 32, 16, 512, "float32", "float32", None, ""),
    (16, 7, 1, 128, "float32", "int8", None, ""),
]


each_chip_and_shape = pytest.mark.parametrize(
    ("generation", "shape"),
    [
        pytest.param(generation, shape, marks=[] if generation in quick else SLOW)
        for *shape, quick in SHAPES
        for generation in tpu.TOPOLOGIES
    ],
    ids=str,
)


def call_of(tokens, heads, kv_heads, head_dim, dtype, page_dtype, window):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "pool_bytes": 10 << 30}
    arguments = abstract_arguments(tokens, dtype=dtype, page_dtype=page_dtype, **sizes)
    return partial(pallas.attend, scale=SCALE, window=window), arguments


@each_chip_and_shape
def test_pallas_lowers_and_takes_over_the_pool(generation, shape):
    attend, arguments = call_of(*shape)
    lowered = tpu.lower_for(tpu.abstract_mesh(generation), attend, *arguments, donate_argnums=3)
    assert "ragged_paged_attention" in tpu.kernels_in(lowered)
    assert shape[2] > 1 or "decode_paged_attention" in tpu.kernels_in(lowered)
    assert tpu.donations(lowered) == len(jax.tree.leaves(arguments[3]))


@pytest.mark.libtpu
@each_chip_and_shape
def test_pallas_compiles_without_copying_or_padding_the_pool(generation, shape):
    attend, arguments = call_of(*shape)
    memory = tpu.compile_for(tpu.mesh(generation), attend, *arguments, donate_argnums=3).memory_analysis()
    assert memory.alias_size_in_bytes == pytest.approx(byte_count(arguments[3]), rel=1e-5)
    assert memory.temp_size_in_bytes < (16 << 20) + 2 * byte_count(arguments[:3])


def lower_on_shards_of_the_heads(form, mesh):
    by_head = PartitionSpec(None, "model")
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
    return tpu.lower_for(mesh, attend, *arrays, rows, donate_argnums=3)


@pytest.mark.parametrize("form", [plain, pallas], ids=["plain", "pallas"])
def test_lowers_on_a_shard_of_the_heads_with_no_collective(form):
    lowered = lower_on_shards_of_the_heads(form, tpu.abstract_mesh("v6e", model=8))
    assert bool(tpu.kernels_in(lowered)) == (form is pallas)
    assert tpu.donations(lowered) == 1 and "stablehlo.all_" not in lowered.as_text()


@pytest.mark.libtpu
@pytest.mark.parametrize("form", [plain, pallas], ids=["plain", "pallas"])
def test_compiles_on_a_shard_of_the_heads(form):
    memory = lower_on_shards_of_the_heads(form, tpu.mesh("v6e", model=8)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 64 << 20


def test_smallest_page_size():
    assert pallas.smallest_page_size(16, 100) == 16
    assert pallas.smallest_page_size(256, 8192) == 16
    assert pallas.smallest_page_size(256, 16384) == 32
    assert pallas.smallest_page_size(256, 131072) == 256
    assert pallas.smallest_page_size(256, 8192, "int8") == 128


@SLOW
@pytest.mark.libtpu
@pytest.mark.parametrize("generation", tpu.TOPOLOGIES)
def test_the_largest_page_tables_allowed_fit_in_scalar_memory(generation):
    slots, pages_per_slot = 256, 960
    assert pallas.smallest_page_size(slots, 16 * pages_per_slot) == 16
    assert pallas.smallest_page_size(slots, 16 * pages_per_slot + 1) == 32
    arguments = abstract_arguments(
        8192,
        heads=1,
        kv_heads=1,
        head_dim=64,
        dtype=jnp.bfloat16,
        pool_bytes=1 << 30,
        table=(slots, pages_per_slot),
    )
    tpu.compile_for(tpu.mesh(generation), partial(pallas.attend, scale=SCALE), *arguments)
