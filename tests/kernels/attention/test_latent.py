from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.pallas import tpu as pltpu

from podline.kernels.attention.latent import attend_latent, describe_latent_page
from podline.kernels.attention.pallas import page_size_multiple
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


@pytest.mark.parametrize(
    ("backend", "heads", "latent_dim", "rope_dim", "dtype", "page_dtype"),
    [
        (Backend.PLAIN, 3, 24, 8, "float32", "float32"),
        (Backend.NATIVE, 3, 24, 8, "float32", "int8"),
        (Backend.PALLAS, 8, 448, 64, "float32", "float8_e4m3fn"),
        pytest.param(Backend.PALLAS, 32, 512, 64, "bfloat16", "bfloat16", marks=SLOW),
        pytest.param(Backend.PALLAS, 128, 512, 64, "bfloat16", "int8", marks=SLOW),
        pytest.param(Backend.PALLAS, 3, 24, 8, "float32", "float32", marks=SLOW),
    ],
)
def test_latent_attention_equals_dense_attention(backend, heads, latent_dim, rope_dim, dtype, page_dtype):
    case = make_case(
        MIXED,
        80,
        heads=heads,
        head_dim=latent_dim,
        rope_dim=rope_dim,
        pad_to=128 if backend == Backend.PALLAS else 1,
        page_size=128,
        dtype=jnp.dtype(dtype),
        page_dtype=page_dtype,
    )
    page = describe_latent_page(128, latent_dim, rope_dim, page_dtype, backend)
    assert page == jax.tree.map(lambda pool: jax.ShapeDtypeStruct(pool.shape[1:], pool.dtype), case.pages)
    with pltpu.force_tpu_interpret_mode(STRICT):
        outputs = jax.jit(partial(attend_latent, scale=SCALE, backend=backend))(*case.arguments)
    assert_matches(outputs, case.result, case.pages, 3e-2 if dtype == "bfloat16" else 2e-5)


@pytest.mark.parametrize("page_dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_native_gives_a_token_the_same_bits_alone_as_in_its_prompt(instruction_set, page_dtype):
    case = make_case([(60, 40)], 40, heads=20, head_dim=64, rope_dim=16, page_dtype=page_dtype)
    *vectors, _, rows = case.arguments
    attend = jax.jit(partial(attend_latent, scale=SCALE, backend=Backend.NATIVE))
    whole, pages = attend(*case.arguments)
    assert_matches((whole, pages), case.result, case.pages, 2e-5)
    for token in 0, 17, 39:
        one = rows._replace(bounds=jnp.minimum(rows.bounds, 1), lengths=rows.lengths.at[0].set(61 + token))
        alone, _ = attend(*(vector[token : token + 1] for vector in vectors), pages, one)
        assert (alone[0] == whole[token]).all()


# tokens, heads, latent width, dtype, page dtype, and the chips that `make test` compiles it for
SHAPES = [
    (256, 128, 512, "bfloat16", "bfloat16", "v6e"),
    (2048, 32, 512, "bfloat16", "float8_e4m3fn", ""),
    (256, 8, 448, "bfloat16", "bfloat16", ""),
    (2048, 8, 512, "bfloat16", "int8", ""),
    (64, 128, 512, "float32", "float32", ""),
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


def lower(mesh, tokens, heads, latent_dim, dtype, page_dtype):
    shapes = (heads, latent_dim), (heads, 64), (latent_dim,), (64,)
    vectors = [jax.ShapeDtypeStruct((tokens, *shape), dtype) for shape in shapes]
    page = describe_latent_page(page_size_multiple(page_dtype), latent_dim, 64, page_dtype, Backend.PALLAS)
    pool = abstract_pool(page, 10 << 30)
    attend = partial(attend_latent, scale=SCALE, backend=Backend.PALLAS)
    return tpu.lower_for(mesh, attend, *vectors, pool, abstract_rows(), donate_argnums=4), vectors, pool


@each_chip_and_shape
def test_latent_attention_lowers_and_takes_over_the_pool(generation, shape):
    lowered, _, pool = lower(tpu.abstract_mesh(generation), *shape)
    assert any("attention" in name for name in tpu.kernels_in(lowered))
    assert tpu.donations(lowered) == len(jax.tree.leaves(pool))


@pytest.mark.libtpu
@each_chip_and_shape
def test_latent_attention_compiles_without_copying_or_padding_the_pool(generation, shape):
    lowered, vectors, pool = lower(tpu.mesh(generation), *shape)
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes == pytest.approx(byte_count(pool), rel=1e-5)
    assert memory.temp_size_in_bytes < (16 << 20) + 3 * byte_count(vectors)
