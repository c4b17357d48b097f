"""Whole stages, compiled by libtpu. The tests read the compiled programs, and run none."""

import dataclasses
import math
import re

import jax
import pytest

from podline.cluster.planner.sizing import abstract_stages
from podline.cluster.tpu.compiler import absent_devices
from podline.cluster.tpu.slices import Footprint, SliceType
from podline.kernels.backend import Backend
from podline.runner.batching.plan import StepPlan
from podline.runner.budget import shallow
from podline.runner.config import Limits, StageConfig, cut_into_layer_runs, split_layers
from podline.runner.kv.page_port import PagePort
from podline.runner.models.families import parse_model_config
from podline.runner.sharding import make_mesh
from podline.runner.spec.config import parse_eagle_config
from podline.runner.stage import Stage
from support.families import BLOCK_FP8, FULL_SIZE
from support.tpu import LLAMA_8B, LLAMA_70B, pools_of, save_config

SMALL_STEPS = Limits(slots=4, step_tokens=16, max_model_len=1024)
SERVING = Limits(slots=256, step_tokens=2048, max_model_len=8192)
COLLECTIVE = re.compile(
    r"= \(?\w+\[([\d,]*)\].* "
    r"(all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute)(?:-start)?\("
)


def two_stages(raw, tpu, tp, limits, layers=None, pool_bytes=4 << 30):
    model = parse_model_config(raw | {"num_hidden_layers": layers or raw["num_hidden_layers"]})
    halves = [range(layers // 2), range(layers // 2, layers)] if layers else split_layers(model, 2)
    mesh = make_mesh(absent_devices(Footprint.of(SliceType.parse(tpu), tp))[:tp], 1, tp)
    stages = [Stage(StageConfig(model, half, limits, tp=tp), mesh, Backend.PALLAS, None) for half in halves]
    for stage in stages:
        stage.allocate(pool_bytes // stage.layout.bytes)
    return stages


def compile_layers(stage):
    bucket = stage.buckets.all()[0]
    stage.forward(StepPlan(), bucket, stage.describe_inflow(bucket))
    return stage.programs.compiled["layers", bucket.tokens]


def new_bytes(program):
    memory = program.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def assert_pool_stays_in_place(stage, program):
    """A copy of even one layer's pages would show."""
    pool_bytes = (
        sum(pages.size * pages.dtype.itemsize for pages in jax.tree.leaves(stage.pages)) // stage.mesh.size
    )
    assert program.memory_analysis().alias_size_in_bytes >= pool_bytes
    assert new_bytes(program) < pool_bytes / len(stage.pages) / 2


def sizes(shallow, *, limits=SERVING):
    full = pytest.param(None, limits, id="full", marks=pytest.mark.slow)
    return pytest.mark.parametrize("layers, limits", [pytest.param(shallow, SMALL_STEPS, id="shallow"), full])


@sizes(shallow=2, limits=Limits(slots=64, step_tokens=512, max_model_len=8192))
@pytest.mark.parametrize("tpu", ["v5e-1", "v6e-1", "tpu7x-8"])
def test_the_first_stage_of_llama_8b_does_not_copy_its_cache(tpu, layers, limits):
    stage, _ = two_stages(LLAMA_8B, tpu, 1, limits, layers)
    program = compile_layers(stage)
    assert "ragged_paged_attention" in program.as_text()
    assert_pool_stays_in_place(stage, program)


@sizes(shallow=2)
def test_llama_70b_on_two_slices_has_two_all_reduces_a_layer_and_gathers_no_weights_or_pages(layers, limits):
    for stage in two_stages(LLAMA_70B, "v6e-16", 16, limits, layers, pool_bytes=16 << 30):
        program, config = compile_layers(stage), stage.config
        found = COLLECTIVE.findall(program.as_text())
        sums = [shape for shape, kind in found if kind in ("all-reduce", "reduce-scatter")]
        # Besides, the first stage sums the embedding, and the second joins the hidden states that it gets.
        assert len(sums) == 2 * len(config.layers) + config.is_first
        assert (len(found) == len(sums)) == config.is_first
        for shape, _ in found:
            assert math.prod(map(int, shape.split(","))) <= limits.step_tokens * config.model.hidden_size
        assert_pool_stays_in_place(stage, program)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("raw", "tpu", "flags"),
    [
        (FULL_SIZE["qwen3-30b-a3b"], "v6e-4", {"enable_expert_parallel": True}),
        (FULL_SIZE["gemma-3-27b"], "v6e-4", {"kv_cache_dtype": "fp8", "quantization": "int8"}),
        (FULL_SIZE["gemma-4-e2b"], "v6e-1", {"enable_lora": True}),
        (FULL_SIZE["deepseek-v3"] | BLOCK_FP8, "v6e-32", {"enable_expert_parallel": True}),
    ],
    ids=["qwen3-30b-a3b", "gemma-3-27b", "gemma-4-e2b", "deepseek-v3"],
)
def test_experts_latents_and_windows_copy_neither_cache_nor_weights(tmp_path, raw, tpu, flags):
    settings = {"tpu": tpu, "max_model_len": 8192, "max_num_batched_tokens": 256} | flags
    spec = pools_of(save_config(tmp_path, raw), **settings).generating
    (whole,) = abstract_stages(spec)
    stage = Stage(shallow(whole.config), whole.mesh, whole.backend, None)
    stage.allocate((8 << 30) // stage.layout.bytes)
    program = compile_layers(stage)
    assert stage.backend == Backend.PALLAS and "attention" in program.as_text()
    assert_pool_stays_in_place(stage, program)
    assert new_bytes(program) < 128 << 20


def test_pages_leave_and_enter_the_pool_without_a_copy_of_it():
    stage, _ = two_stages(LLAMA_8B, "v6e-4", 4, SMALL_STEPS, layers=4)
    other = dataclasses.replace(stage.config, layers=range(1), tp=8)
    port = PagePort(
        stage.config, stage.layout, cut_into_layer_runs([stage.config, other])[:2], stage.programs
    )
    ids = [list(range(16))]
    port.scatter(stage.pages, 0, ids, port.gather(stage.pages, ids))
    assert new_bytes(stage.programs.compiled["gather_pages", 16]) < 8 * 16 * stage.layout.bytes
    assert_pool_stays_in_place(stage, stage.programs.compiled["scatter_pages", 16])


@pytest.mark.slow
def test_no_program_of_the_last_stage_copies_the_output_head():
    _, stage = two_stages(
        LLAMA_8B, "v6e-1", 1, Limits(slots=16, step_tokens=64, max_model_len=8192), layers=2
    )
    stage.rehearse(stage.buckets.all()[0])
    assert {"layers", "logits", "sample", "score"} <= {name for name, _ in stage.programs.compiled}
    head_bytes = 2 * stage.config.model.head_parameters
    assert max(map(new_bytes, stage.programs.compiled.values())) < head_bytes / 8


@pytest.mark.slow
def test_the_eagle3_step_of_llama_8b():
    model, limits = parse_model_config(LLAMA_8B), Limits(slots=64, step_tokens=512, max_model_len=8192)
    eagle = parse_eagle_config(LLAMA_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32000}, model)
    mesh = make_mesh(absent_devices(Footprint.of(SliceType.parse("v6e-1"), 1))[:1], 1, 1)
    config = StageConfig(model, range(model.layers), limits, drafts=3, drafter=eagle)
    stage = Stage(config, mesh, Backend.PALLAS, None)
    stage.allocate((8 << 30) // stage.layout.bytes)
    bucket = stage.buckets.all()[-1]._replace(sampled_rows=1)
    stage.rehearse(bucket)
    for program in (stage.programs.compiled["extend", bucket.tokens], stage.programs.compiled["draft", 1]):
        assert "ragged_paged_attention" in program.as_text()
        assert new_bytes(program) < (8 << 30) / len(stage.pages) / 2
