"""The HBM bytes that a device moves in a step of three large models, against those that it needs.

    python -m benchmarks.tpu.hbm

It traces the layers' programs for a TPU, and compiles nothing. replay.py has the method.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from benchmarks.tpu.collectives import LAYOUTS
from benchmarks.tpu.models import CONFIGS
from benchmarks.tpu.replay import Replay, Value, size_of
from podline.cluster.planner.counts import Mix, StageCounts
from podline.cluster.tpu.compiler import abstract_mesh
from podline.cluster.tpu.slices import SliceType
from podline.kernels.backend import Backend
from podline.runner.batching.batch import Padding, Slots
from podline.runner.batching.plan import Admission, PlannedRows, Sampling, StepPlan
from podline.runner.config import StageConfig
from podline.runner.models.families import parse_model_config
from podline.runner.stage import Stage

_FP8: dict[str, Any] = {
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
}
STORED = {"Qwen3.5-397B": _FP8, "GLM-5": _FP8, "DeepSeek-V4-Flash": _FP8 | {"expert_dtype": "fp4"}}
STEPS = {
    "decode": Mix(rows=120, context=4096),
    "short prompts": Mix(prompt_tokens=2000, prompt_length=1000),
    "a long prompt": Mix(prompt_tokens=2000, prompt_length=8000),
}


def plan_of(mix: Mix) -> StepPlan:
    """Of a long prompt it has the middle."""
    rows = int(mix.rows + mix.prompts)
    new = int(mix.tokens) // rows
    length = int(mix.context or (mix.prompt_length + new) / 2)
    tokens = np.zeros(length, np.int32)
    return StepPlan(
        rows=PlannedRows.of([(slot, length - new, new, 0, 1) for slot in range(rows)]),
        admissions=tuple(Admission(slot, tokens, length, Sampling()) for slot in range(rows)),
    )


def moved(config: StageConfig, tpu: str, blocks: tuple[Any, ...], mix: Mix) -> Counter[str]:
    config = replace(config, model=replace(config.model, blocks=blocks), layers=range(len(blocks)))
    stage = Stage(
        config, abstract_mesh(SliceType.parse(tpu).generation, config.dp, config.tp), Backend.PALLAS, None
    )
    stage.allocate(4096)
    plan, slots = plan_of(mix), Slots(config)
    bucket = stage.buckets.pick(plan)
    stage.forward(plan, bucket, stage.describe_inflow(bucket))
    slots.update(plan)
    batch = Padding(plan.rows, slots, config).batch(bucket.tokens)
    traced = stage.programs.traced["layers", bucket.tokens]
    (weights, pages, *_), _ = traced.args_info
    [mapped] = (each for each in traced.jaxpr.eqns if each.primitive.name == "shard_map")
    on_device = dict(zip(mapped.invars, mapped.params["jaxpr"].invars, strict=True))
    shapes = [on_device.get(each, each).aval for each in traced.jaxpr.invars]
    stored = len(jax.tree.leaves((weights, pages)))
    arguments = [Value.in_hbm(size_of(each), is_argument=True) for each in shapes[:stored]]
    arguments += (Value(0, part[: len(part) // config.dp]) for part in (batch.table, batch.tokens))
    arguments += (Value(0, np.ones(each.shape, each.dtype)) for each in shapes[len(arguments) :])
    replay = Replay(
        max(block.mlp.experts.count for block in blocks if block.mlp.experts),
        config.model.attentions[0].window,
    )
    replay.run(traced.jaxpr, arguments)
    return replay.bytes


def count(config: StageConfig, tpu: str, mix: Mix) -> Counter[str]:
    numbers = Counter(config.model.blocks)
    fewest = moved(config, tpu, tuple(numbers), mix)
    total = fewest.copy()
    for block, number in numbers.items():
        more = moved(config, tpu, (*numbers, block), mix) if number > 1 else fewest
        total.update({name: (number - 1) * (more[name] - fewest[name]) for name in more})
    return total


def needed(config: StageConfig, mix: Mix) -> float:
    """As a plan counts them: weights, the past, and the rows of experts. Other activations get nothing."""
    counts = StageCounts(config).of(mix)
    return counts.total.bytes - counts.head.bytes


def main() -> None:
    print("| Model | Layout | Step | GB | Needed | Ratio | Most go to |\n|---|---|---|---|---|---|---|")
    for layout in (each for each in LAYOUTS if each.model in STORED):
        model = parse_model_config(CONFIGS[layout.model] | STORED[layout.model])
        config = replace(layout.config, model=model)
        for name, mix in STEPS.items():
            parts, least = count(config, layout.tpu, mix), needed(config, mix)
            most = ", ".join(f"{part} {size / 1e9:.1f}" for part, size in parts.most_common(2))
            figures = f"{parts.total() / 1e9:.1f} | {least / 1e9:.1f} | {parts.total() / least:.2f}"
            print(f"| {layout} | {name} | {figures} | {most} |", flush=True)


if __name__ == "__main__":
    main()
