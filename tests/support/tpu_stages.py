"""Stages for absent TPUs. `mesh_for(tpu, tp)` decides whether their programs are compiled or only lowered."""

import dataclasses

import pytest

from podline.kernels.backend import Backend
from podline.runner.batching.plan import StepPlan
from podline.runner.budget import shallow
from podline.runner.config import Limits, StageConfig, cut_into_layer_runs, split_layers
from podline.runner.kv.page_port import PagePort
from podline.runner.models.families import parse_model_config
from podline.runner.spec.config import parse_eagle_config
from podline.runner.stage import Stage
from podline.workers.stage.devices import choose_backend
from support.families import BLOCK_FP8, FP4_EXPERTS, FULL_SIZE, INT4_EXPERTS, MXFP4, QWEN35_FP8, V4_FP4
from support.tpu import LLAMA_8B, pools_of, save_config

SMALL_STEPS = Limits(slots=4, step_tokens=16, max_model_len=1024)
SERVING = Limits(slots=256, step_tokens=2048, max_model_len=8192)

each_family = pytest.mark.parametrize(
    ("raw", "tpu", "flags"),
    [
        (FULL_SIZE["qwen3-30b-a3b"], "v6e-4", {"enable_expert_parallel": True}),
        (FULL_SIZE["gemma-3-27b"], "v6e-4", {"kv_cache_dtype": "fp8", "quantization": "int8"}),
        (
            FULL_SIZE["qwen3-30b-a3b"],
            "v6e-16",
            {"enable_expert_parallel": True, "quantization": "int8", "quantize_activations": True},
        ),
        (FULL_SIZE["deepseek-v3"] | BLOCK_FP8, "tpu7x-16", {"quantize_activations": True}),
        (FULL_SIZE["gemma-4-e2b"], "v6e-1", {"enable_lora": True}),
        (FULL_SIZE["deepseek-v3"] | BLOCK_FP8, "v6e-32", {"enable_expert_parallel": True}),
        (FULL_SIZE["gemma-4-26b"], "v6e-4", {"quantization": "int4"}),
        (FULL_SIZE["gemma-4-31b"], "v6e-16", {"kv_cache_dtype": "fp8"}),
        (FULL_SIZE["glm-4.7"], "v6e-32", {"enable_expert_parallel": True}),
        (FULL_SIZE["minimax-m2"] | BLOCK_FP8, "v6e-16", {"enable_expert_parallel": True}),
        (FULL_SIZE["qwen3-vl-30b-a3b"], "v6e-4", {}),
        (FULL_SIZE["qwen3-next-80b"], "v6e-8", {"enable_lora": True}),
        (FULL_SIZE["qwen3.5-9b"], "v6e-1", {"quantization": "int4"}),
        (FULL_SIZE["deepseek-v3.2"] | BLOCK_FP8, "v6e-32", {"enable_expert_parallel": True}),
        (FULL_SIZE["glm-5"] | BLOCK_FP8, "tpu7x-16", {"kv_cache_dtype": "fp8"}),
        *((FULL_SIZE["glm-5.2"] | BLOCK_FP8, tpu, {}) for tpu in ("v6e-32", "tpu7x-16")),
        *((FULL_SIZE["llama-4-scout"], tpu, {"max_model_len": 32768}) for tpu in ("v6e-8", "tpu7x-8")),
        *(
            (FULL_SIZE[name] | stored, tpu, flags | {"tensor_parallel_size": 8, "data_parallel_size": ranks})
            for name, stored, flags in [
                ("deepseek-v4-flash", V4_FP4, {"kv_cache_dtype": "fp8"}),
                ("deepseek-v4-pro", V4_FP4, {"enable_expert_parallel": True}),
                ("kimi-linear", {}, {}),
                ("kimi-k3", FP4_EXPERTS, {"enable_expert_parallel": True}),
                ("nemotron-3-nano", {}, {"enable_lora": True}),
                ("nemotron-3-super", {}, {"quantization": "fp8"}),
                ("minimax-m3", {}, {"kv_cache_dtype": "fp8", "block_size": 256}),
                ("mimo-v2-flash", BLOCK_FP8, {}),
                ("muse-glimmer", {}, {}),
            ]
            for tpu, ranks in (("v6e-32", 4), ("tpu7x-16", 2))
        ),
        (FULL_SIZE["qwen3.5-397b"] | QWEN35_FP8, "tpu7x-8", {"enable_expert_parallel": True}),
        (FULL_SIZE["gemma-2-2b"], "v6e-1", {}),
        (FULL_SIZE["gpt2"] | {"n_positions": 8192}, "v6e-1", {}),
        (FULL_SIZE["command-r"], "tpu7x-8", {"quantization": "int8"}),
        (FULL_SIZE["lfm2"], "v6e-4", {}),
        *((FULL_SIZE["gpt-oss-120b"] | MXFP4, tpu, {}) for tpu in ("v6e-8", "tpu7x-8")),
        *(
            (FULL_SIZE["kimi-k2.5"] | INT4_EXPERTS, tpu, {"enable_expert_parallel": True})
            for tpu in ("v6e-32", "tpu7x-16")
        ),
    ],
    ids=lambda value: value["architectures"][0] if "architectures" in value else str(value),
)


def _name(raw, flags):
    width = raw.get("text_config", raw).get("hidden_size")
    return "-".join(map(str, filter(None, [raw["architectures"][0], width, flags.get("quantization")])))


# The first of those for each size of model and form of weights, with the default page.
FAMILIES = {
    _name(raw, flags): (raw, tpu, {name: value for name, value in flags.items() if name != "block_size"})
    for raw, tpu, flags in reversed(each_family.args[1])
}


def sizes(shallow, *, limits=SERVING):
    full = pytest.param(None, limits, id="full", marks=pytest.mark.slow)
    return pytest.mark.parametrize("layers, limits", [pytest.param(shallow, SMALL_STEPS, id="shallow"), full])


def two_stages(mesh_for, raw, tpu, tp, limits, layers=None, pool_bytes=4 << 30):
    model = parse_model_config(raw | {"num_hidden_layers": layers or raw["num_hidden_layers"]})
    halves = [range(layers // 2), range(layers // 2, layers)] if layers else split_layers(model, 2)
    mesh = mesh_for(tpu, tp)
    stages = [Stage(StageConfig(model, half, limits, tp=tp), mesh, Backend.PALLAS, None) for half in halves]
    for stage in stages:
        stage.allocate(pool_bytes // stage.layout.bytes)
    return stages


def layers_program(stage):
    bucket = stage.buckets.all()[0]
    stage.forward(StepPlan(), bucket, stage.describe_inflow(bucket))
    return (stage.programs.compiled | stage.programs.lowered)["layers", bucket.tokens]


def one_layer_of_each_kind(mesh_for, folder, raw, tpu, flags):
    settings = {"tpu": tpu, "max_model_len": 8192, "max_num_batched_tokens": 256} | flags
    spec = pools_of(save_config(folder, raw), **settings).generating
    stage = Stage(shallow(spec.last), mesh_for(tpu, spec.last.tp), choose_backend(spec, "tpu")[0], None)
    stage.allocate((8 << 30) // stage.layout.bytes)
    return stage


def qwen35_with_its_head(mesh_for, folder):
    """The stage, and the programs of its layers and of its drafter."""
    flags = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    stage = one_layer_of_each_kind(mesh_for, folder, FULL_SIZE["qwen3.5-397b"] | QWEN35_FP8, "tpu7x-8", flags)
    bucket = stage.buckets.all()[0]._replace(sampled_rows=64, rehearsal=True)
    stage.rehearse(bucket)
    programs = stage.programs.compiled | stage.programs.lowered
    return stage, [
        programs[key] for key in (("layers", bucket.tokens), ("extend", bucket.tokens), ("draft", 64))
    ]


def stage_that_has_moved_pages(mesh_for):
    stage, _ = two_stages(mesh_for, LLAMA_8B, "v6e-4", 4, SMALL_STEPS, layers=4)
    other = dataclasses.replace(stage.config, layers=range(1), tp=8)
    runs = cut_into_layer_runs([stage.config, other])[:2]
    port, ids = PagePort(stage.config, stage.layout, runs, stage.programs), [list(range(16))]
    port.scatter(stage.pages, 0, ids, port.gather(stage.pages, ids))
    return stage


def rehearsed_last_stage(mesh_for):
    limits = Limits(slots=16, step_tokens=64, max_model_len=8192)
    _, stage = two_stages(mesh_for, LLAMA_8B, "v6e-1", 1, limits, layers=2)
    stage.rehearse(stage.buckets.all()[0])
    return stage


def eagle_programs(mesh_for):
    """The stage, and its drafter's two programs."""
    model, limits = parse_model_config(LLAMA_8B), Limits(slots=64, step_tokens=512, max_model_len=8192)
    eagle = parse_eagle_config(LLAMA_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32000}, model)
    config = StageConfig(model, range(model.layers), limits, drafts=3, drafter=eagle)
    stage = Stage(config, mesh_for("v6e-1", 1), Backend.PALLAS, None)
    stage.allocate((8 << 30) // stage.layout.bytes)
    bucket = stage.buckets.all()[-1]._replace(sampled_rows=1)
    stage.rehearse(bucket)
    programs = stage.programs.compiled | stage.programs.lowered
    return stage, (programs["extend", bucket.tokens], programs["draft", 1])
