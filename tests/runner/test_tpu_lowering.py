"""Whole stages, lowered for the TPU by jaxlib alone.

That shows kernels, collectives and donations. Only compiling shows copies and memory.
"""

import re
from dataclasses import replace

import jax
import pytest

from benchmarks.tpu.collectives import collectives_in
from podline.kernels.backend import Backend
from podline.runner.config import Limits
from support.tpu import LLAMA_8B, LLAMA_70B, donations, kernels_in, lowered_stage_mesh
from support.tpu_stages import (
    each_family,
    eagle_programs,
    layers_program,
    one_layer_of_each_kind,
    qwen35_with_its_head,
    rehearsed_last_stage,
    sizes,
    stage_that_has_moved_pages,
    two_stages,
)


def kinds_in(stage, program):
    return [each.collective.kind for each in collectives_in(program, stage.mesh)]


def assert_pool_is_donated(stage, program):
    assert donations(program) == len(jax.tree.leaves(stage.pages))


@sizes(shallow=2, limits=Limits(slots=64, step_tokens=512, max_model_len=8192))
@pytest.mark.parametrize("tpu", ["v5e-1", "v6e-1", "tpu7x-8"])
def test_the_first_stage_of_llama_8b(tpu, layers, limits):
    stage, _ = two_stages(lowered_stage_mesh, LLAMA_8B, tpu, 1, limits, layers)
    program = layers_program(stage)
    assert "ragged_paged_attention" in kernels_in(program)
    assert_pool_is_donated(stage, program)


@sizes(shallow=2)
def test_llama_70b_on_two_slices_splits_a_prefills_tokens_and_gathers_no_weights_or_pages(layers, limits):
    limits = replace(limits, step_tokens=max(limits.step_tokens, 64))  # more than any decode step has
    for stage in two_stages(lowered_stage_mesh, LLAMA_70B, "v6e-16", 16, limits, layers, pool_bytes=16 << 30):
        program, config = layers_program(stage), stage.config
        entry = "reduce_scatter" if config.is_first else "all_to_all"
        blocks = 2 * len(config.layers) * ["all_gather", "reduce_scatter"]
        assert kinds_in(stage, program) == [entry, *blocks, "all_to_all"]
        largest = max(each.numbers for each in collectives_in(program, stage.mesh))
        assert largest == limits.step_tokens * config.model.hidden_size
        assert_pool_is_donated(stage, program)


@pytest.mark.slow
@each_family
def test_experts_latents_and_windows(tmp_path, raw, tpu, flags):
    stage = one_layer_of_each_kind(lowered_stage_mesh, tmp_path, raw, tpu, flags)
    program = layers_program(stage)
    assert stage.backend == Backend.PALLAS and {"ragged_paged_attention", "indexer_picks"} & kernels_in(
        program
    )
    assert_pool_is_donated(stage, program)
    quantization = stage.config.model.quantization
    assert ("nibble_grouped_matmul" in kernels_in(program)) == bool(quantization and quantization.nibbles)


@pytest.mark.parametrize(
    ("tpu", "quantization", "operand"), [("v6e-4", "int8", "i8"), ("tpu7x-8", "fp8", "f8E4M3FN")]
)
def test_with_quantized_activations_every_matmul_of_a_block_has_8_bit_operands(
    tmp_path, tpu, quantization, operand
):
    flags = {"quantization": quantization, "quantize_activations": True}
    program = layers_program(one_layer_of_each_kind(lowered_stage_mesh, tmp_path, LLAMA_8B, tpu, flags))
    operands = re.findall(r"dot_general.*: \(tensor<[\dx]+(\w+)>, tensor<[\dx]+(\w+)>\)", program.as_text())
    assert operands == 4 * [(operand, operand)]


def test_pages_leave_and_enter_the_pool_on_their_own_devices():
    stage = stage_that_has_moved_pages(lowered_stage_mesh)
    gather, scatter = (stage.programs.lowered[name, 16] for name in ("gather_pages", "scatter_pages"))
    assert kinds_in(stage, gather) == kinds_in(stage, scatter) == []
    assert_pool_is_donated(stage, scatter)


def test_every_program_of_the_last_stage():
    programs = rehearsed_last_stage(lowered_stage_mesh).programs.lowered
    assert {"layers", "logits", "sample", "score"} <= {name for name, _ in programs}
    assert not any("callback" in program.as_text() for program in programs.values())


@pytest.mark.slow
def test_the_eagle3_step_of_llama_8b():
    _, programs = eagle_programs(lowered_stage_mesh)
    assert all("ragged_paged_attention" in kernels_in(program) for program in programs)


def test_qwen35_397b_in_fp8_with_its_mtp_head(tmp_path):
    stage, (layers, *drafter) = qwen35_with_its_head(lowered_stage_mesh, tmp_path)
    assert {"gated_delta_rule", "ragged_paged_attention"} <= kernels_in(layers)
    assert_pool_is_donated(stage, layers)
    for program in drafter:
        assert "ragged_paged_attention" in kernels_in(program) and donations(program) == 1
