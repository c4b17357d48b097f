"""The bytes that a device sends to others in a step, beside the least that its layout needs.

    python -m benchmarks.tpu.collectives

They are counted from the lowered programs, so this needs no libtpu, and nothing runs. One block of each kind
is lowered, and then one more of each, whose difference stands for the rest.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.tpu.models import CONFIGS
from podline.cluster.planner.collectives import Collective, Kind
from podline.cluster.tpu.compiler import abstract_mesh
from podline.cluster.tpu.slices import SliceType
from podline.kernels.backend import Backend
from podline.runner.batching.plan import Admission, PlannedRows, Sampling, StepPlan
from podline.runner.config import Limits, StageConfig
from podline.runner.models.config import BlockConfig
from podline.runner.models.families import parse_model_config
from podline.runner.sharding import AnyMesh
from podline.runner.stage import Stage

LIMITS = Limits(slots=256, step_tokens=2048, max_model_len=8192, page_size=128)


class Layout(NamedTuple):
    model: str
    tpu: str
    tp: int
    expert_parallel: bool = False

    @property
    def config(self) -> StageConfig:
        model, dp = parse_model_config(CONFIGS[self.model]), SliceType.parse(self.tpu).devices // self.tp
        return StageConfig(
            model, range(model.layers), LIMITS, tp=self.tp, dp=dp, expert_parallel=self.expert_parallel
        )

    def __str__(self) -> str:
        spread = ", experts" * self.expert_parallel
        return f"{self.model} | {self.tpu}, tp {self.tp}, dp {self.config.dp}{spread}"


LAYOUTS = [
    Layout("Llama-3.3-70B", "v6e-16", 16),
    Layout("Llama-3.3-70B", "v6e-16", 8),
    Layout("Llama-3.3-70B", "tpu7x-8", 8),
    Layout("Qwen3-32B", "v6e-4", 4),
    Layout("Qwen3-32B", "tpu7x-8", 2),
    Layout("Qwen3-235B", "v6e-32", 4, True),
    Layout("Qwen3-235B", "v6e-32", 32),
    Layout("Qwen3-235B", "tpu7x-8", 4, True),
    Layout("Qwen3-235B", "tpu7x-16", 16, True),
    Layout("DeepSeek-V3", "v6e-64", 8, True),
    Layout("DeepSeek-V3", "v6e-64", 64, True),
    Layout("DeepSeek-V3", "tpu7x-32", 1, True),
    Layout("DeepSeek-V3", "tpu7x-32", 4, True),
    Layout("Qwen3.5-397B", "tpu7x-16", 8, True),
    Layout("GLM-5", "tpu7x-32", 8, True),
    Layout("DeepSeek-V4-Flash", "tpu7x-16", 8, True),
]


class Step(NamedTuple):
    """For each rank."""

    rows: int
    tokens_in_a_row: int

    @property
    def tokens(self) -> int:
        return self.rows * self.tokens_in_a_row


# Neither fills its bucket, so padding counts against the programs.
DECODE, PREFILL = Step(rows=120, tokens_in_a_row=1), Step(rows=2, tokens_in_a_row=1000)


class Operation(NamedTuple):
    collective: Collective
    numbers: int  # in the larger of its operand and result


def collectives_in(lowered: jax.stages.Lowered, mesh: AnyMesh) -> list[Operation]:
    """In the order in which they run. Of a conditional's branches, the one that sends the most counts."""
    module: Any = lowered.compiler_ir()
    functions = {
        each.attributes["sym_name"].value: each for each in module.body if each.operation.name == "func.func"
    }

    def within(region: Any) -> list[Operation]:
        return [found for block in region for each in block for found in run(each.operation)]

    def run(operation: Any) -> Iterator[Operation]:
        name, attributes = operation.name.removeprefix("stablehlo."), operation.attributes
        if name in Kind:
            axes = re.findall(r'name = "(\w+)"', str(attributes["replica_groups"]))
            yield _describe(Kind(name), math.prod(mesh.shape[axis] for axis in axes), max, operation)
        elif _is_ragged(operation):
            # One side has a row for each that travels, over all rounds. The other is room for a crowd.
            devices = attributes["backend_config"]["replica_groups"].type.shape[1]
            (_, _, size), numbers = _describe(Kind.ALL_TO_ALL, devices, min, operation)
            # Each half of the experts has an exchange there and one back, for half of those rows.
            halves = sum(map(_is_ragged, operation.block)) // 2
            yield Operation(Collective(Kind.ALL_TO_ALL, devices, size / halves), numbers)
        elif name.startswith("collective_"):
            raise NotImplementedError(name)
        elif name == "func.call":
            yield from within(functions[attributes["callee"].value].regions[0])
        elif name == "case":
            yield from max(map(within, operation.regions), key=sent)
        elif name == "while":  # One whose turns depend on the data is the rounds of an exchange.
            limit = re.search(r"constant dense<(\d+)>", "".join(map(str, operation.regions[0].blocks[0])))
            yield from within(operation.regions[1]) * (int(limit[1]) if limit else 1)
        else:
            yield from (found for region in operation.regions for found in within(region))

    return within(functions["main"].regions[0])


def _is_ragged(operation: Any) -> bool:
    attributes = operation.attributes
    return "call_target_name" in attributes and attributes["call_target_name"].value == "ragged_all_to_all"


def _describe(kind: Kind, devices: int, pick: Callable[..., int], operation: Any) -> Operation:
    operand, result = operation.operands[0].type, operation.results[0].type
    numbers = pick(math.prod(operand.shape), math.prod(result.shape))
    return Operation(Collective(kind, devices, numbers * operand.element_type.width / 8), numbers)


def sent(operations: list[Operation]) -> float:
    return sum(each.collective.sent for each in operations)


def lower(layout: Layout, blocks: tuple[BlockConfig, ...]) -> Stage:
    config = layout.config
    config = replace(config, model=replace(config.model, blocks=blocks), layers=range(len(blocks)))
    mesh = abstract_mesh(SliceType.parse(layout.tpu).generation, config.dp, config.tp)
    stage = Stage(config, mesh, Backend.PALLAS, None)
    stage.allocate(1024)
    return stage


def run_step(stage: Stage, step: Step, samples: bool) -> list[Operation]:
    """Sampling is counted with a temperature, top-k and top-p, whose branches send the most."""
    tokens = np.zeros(step.tokens_in_a_row, np.int32)
    plan = StepPlan(
        rows=PlannedRows.of([(slot, 0, len(tokens), 0, 1) for slot in range(step.rows)]),
        admissions=tuple(Admission(slot, tokens, len(tokens), Sampling()) for slot in range(step.rows)),
    )
    bucket = stage.buckets.pick(plan)
    tensors, keys = stage.forward(plan, bucket, stage.describe_inflow(bucket)), [("layers", bucket.tokens)]
    if samples:
        stage.sample(plan, bucket, tensors, None)
        names = ["lone_row"] if bucket.sampled_rows == 1 else ["logits", "sample"]
        keys += [(name, bucket.sampled_rows) for name in names]
    return [each for key in keys for each in collectives_in(stage.programs.lower(key), stage.mesh)]


def count(layout: Layout) -> dict[Step, float]:
    numbers = Counter(layout.config.model.blocks)
    fewest = lower(layout, tuple(numbers))
    totals = {step: sent(run_step(fewest, step, samples=True)) for step in (DECODE, PREFILL)}
    for block, number in numbers.items():
        deeper = lower(layout, (*numbers, block))
        for step in totals:
            before, after = (sent(run_step(stage, step, samples=False)) for stage in (fewest, deeper))
            totals[step] += (number - 1) * (after - before)
    return totals


def least(config: StageConfig, step: Step) -> float:
    """As docs/predictions.md derives it. No padding, routing or sampling is granted a byte."""
    model, tp, devices = config.model, config.tp, config.tp * config.dp
    size, others = model.hidden_size, (tp - 1) / tp
    numbers = others * size  # the embedding's
    for block in model.blocks:
        latent, experts = getattr(block.attention, "latent", None), block.mlp.experts
        numbers += others * (
            size + (latent.query_rank + latent.kv_rank + latent.rope_dim if latent else size)
        )
        if indexer := getattr(block.attention, "indexer", None):
            numbers += others * (2 * indexer.picks + indexer.head_dim * bool(latent))  # A pick has 32 bits.
        mlp = 2 * others * size
        if experts and config.expert_parallel:
            to_chosen = 2 * experts.chosen * (devices - 1) / devices * size / tp + mlp * bool(
                experts.shared_size
            )
            mlp = min(to_chosen, 2 * (devices - 1) * size / tp)
        numbers += mlp
    return 2 * (step.tokens * numbers + step.rows * others * size)


def main() -> None:
    print("| Model | Layout | Decode, MB | Needed | Ratio | Prefill, MB | Needed | Ratio |")
    print("|---|---|---|---|---|---|---|---|")
    for layout in LAYOUTS:
        pairs = ((total / 1e6, least(layout.config, step) / 1e6) for step, total in count(layout).items())
        cells = (f"{size:,.0f} | {need:,.0f} | {size / need:.2f}" for size, need in pairs)
        print(f"| {layout} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
