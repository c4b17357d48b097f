"""Each family's programs, for each generation, against what has failed other servers on real chips."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax import pallas as pl
from jax.pallas import tpu as pltpu

from podline.cluster.tpu.compiler import abstract_mesh
from podline.kernels.footprint import footprints
from podline.runner.compiling import compiler_options
from podline.runner.errors import SetupError
from support import tpu
from support.audit import CHIPS, collectives_in_conditionals, faults, narrow_products, rehearsed
from support.tpu_stages import FAMILIES

# The flags have no upper bounds. These are sixteen times the defaults, at each model's longest context.
LARGE = {"max_num_seqs": 4096, "max_num_batched_tokens": 32768}
QUICK = {("GlmMoeDsaForCausalLM", "v4"), ("Qwen3NextForCausalLM", "tpu7x")}
assert all(family in FAMILIES for family, _ in QUICK)


@pytest.mark.parametrize("limits", [{}, LARGE], ids=["default", "large"])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            (family, chip), id=f"{family}-{chip}", marks=[pytest.mark.slow] * ((family, chip) not in QUICK)
        )
        for family in FAMILIES
        for chip in CHIPS
    ],
)
def test_no_program_has_a_known_fault(tmp_path, case, limits):
    raw, layout, flags = FAMILIES[case[0]]
    stage = rehearsed(tmp_path, raw, layout, flags | limits, case[1])
    assert {"layers", "sample"} <= {name for name, _ in stage.programs.traced} and faults(stage) == []


def test_the_audit_finds_planted_faults():
    def planted(x):
        return lax.cond(x[0, 0] > 0, lambda: lax.psum(x, "model"), lambda: x @ x)

    jaxpr = jax.make_jaxpr(planted, axis_env=[("model", 2)])(jnp.ones((8, 8), jnp.bfloat16))
    assert len(collectives_in_conditionals(jaxpr)) == len(narrow_products(jaxpr)) == 1


def test_a_footprint_has_two_of_each_block_and_whole_tiles():
    block = pl.BlockSpec((24, 100), lambda step, _: (step, 0))
    scratch = [pltpu.VMEM((3, 256), jnp.float32), pltpu.SemaphoreType.DMA]
    grid = pltpu.PrefetchScalarGridSpec(1, (2,), [block], block, scratch)
    array = jax.ShapeDtypeStruct((48, 100), jnp.bfloat16)
    call = pl.pallas_call(lambda *_: None, array, grid_spec=grid, name="idle")
    with jax.sharding.use_abstract_mesh(tpu.abstract_mesh("v4")):
        [found] = footprints(jax.make_jaxpr(call)(jax.ShapeDtypeStruct((200,), jnp.int32), array))
    assert found == ("idle", 2 * 2 * 32 * 128 * 2 + 4 * 256 * 4, 16 << 20, 256 * 4, 1 << 20)


@pytest.mark.parametrize(
    ("family", "changes", "flags", "refusal"),
    [
        ("Qwen3NextForCausalLM", {}, {"max_num_batched_tokens": 1 << 17}, "gated_delta_rule .* scalar"),
        (
            "GlmMoeDsaForCausalLM",
            {"max_position_embeddings": 1 << 22},
            {},
            "indexer_picks .* vector .* v4",
        ),
    ],
)
def test_a_kernel_that_no_tile_makes_fit_is_refused_by_name(tmp_path, family, changes, flags, refusal):
    raw, layout, own = FAMILIES[family]
    with pytest.raises(SetupError, match=refusal):
        rehearsed(tmp_path, raw | changes, layout, own | flags, "v4")


def test_only_7x_is_told_about_its_sparse_cores():
    options = {name: compiler_options(abstract_mesh(chip, 1, 2)) for name, chip in CHIPS.items()}
    assert [name for name, own in options.items() if "sparse_core" in str(own)] == ["tpu7x"]
    assert all("xla_tpu_all_gather_collective_matmul_mode" in own for own in options.values())
