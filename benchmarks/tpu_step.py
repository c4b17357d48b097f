"""The bytes that a TPU moves in a decode step, over the weights and KV that the step needs.

    python -m benchmarks.tpu_step [--chips v5e v6e 7x] [--requests 64] [--context 1024]

libtpu compiles the step's programs, and nothing runs. Two layers are compiled and stand for all, and
the output head and the sampler count once. The figures are for one device, summed over any stages.
"""

import argparse
import math
import re
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.tpu_hlo import Access, Program, array_bytes, touches_host
from benchmarks.tpu_models import CHIPS, MODELS, Model, absent_mesh
from podline.cluster.plan_roofline import step_bytes
from podline.kernels.attention_pallas_traffic import hbm_bytes
from podline.kernels.backend import Backend
from podline.runner.config import Limits, StageConfig
from podline.runner.models.families import parse_model_config
from podline.runner.plan import Admission, PlannedRows, Sampling, StepPlan
from podline.runner.stage import Stage

LAYERS, POOL_BYTES = 2, 4 << 30
STEP_PROGRAMS = "layers", "windows", "logits", "sample"
GREEDY, FILTERED = 0, 1  # the branch that each of the sampler's conditionals takes


class Figures(NamedTuple):
    needed: float
    greedy: float
    filtered: float  # with a temperature, top-k and top-p
    cost_analysis: float
    copies: int  # of a weight or of a layer's pages
    touches_host: bool


def compile_step(stage: Stage, requests: int, context: int) -> dict[str, jax.stages.Compiled]:
    tokens = np.zeros(context, np.int32)
    plan = StepPlan(
        rows=PlannedRows.of([(slot, context - 1, 1, 0, 1) for slot in range(requests)]),
        admissions=tuple(Admission(slot, tokens, context, Sampling()) for slot in range(requests)),
    )
    bucket = stage.buckets.pick(plan)
    stage.allocate(POOL_BYTES // stage.layout.bytes)
    stage.sample(plan, bucket, stage.forward(plan, bucket, stage.describe_inflow(bucket)), None)
    return {name: program for (name, _), program in stage.programs.compiled.items() if name in STEP_PROGRAMS}


def is_kernel(access: Access) -> bool:
    return "tpu_custom_call" in access.instruction.attributes


def moved(access: Access) -> int:
    """JAX's grouped matmul states its own bytes, from its block specs. Attention is added elsewhere."""
    if not is_kernel(access):
        return (access.read + access.written) * access.times
    stated = re.search(r'"bytes_accessed":"(\d+)"', access.instruction.attributes)
    return int(stated[1]) * access.times if stated else 0


def count_copies(program: jax.stages.Compiled, accesses: list[Access]) -> int:
    """Arrays that XLA writes to HBM with the size of a weight matrix, or of half a layer's pages."""
    (weights, *_), _ = program.args_info
    (weight_shardings, *_), _ = program.input_shardings
    sizes = {
        math.prod(sharding.shard_shape(weight.shape)) * weight.dtype.itemsize
        for weight, sharding in zip(weights, weight_shardings, strict=True)
        if sharding is not None and len(weight.shape) > 1 and weight.dtype == "bfloat16"
    }
    written = (
        size
        for access in accesses
        if access.written and not is_kernel(access)
        for size in array_bytes(access.instruction.result)
    )
    return sum(size in sizes or size >= POOL_BYTES // LAYERS // 2 for size in written)


def measure(chip: str, model: Model, requests: int, context: int) -> Figures:
    whole = parse_model_config(model.config)
    limits = Limits(slots=requests, step_tokens=requests, max_model_len=max(context, 8192))
    config = StageConfig(replace(whole, blocks=whole.blocks[:LAYERS]), range(LAYERS), limits, tp=model.tp)
    stage = Stage(config, absent_mesh(chip, model.tp), Backend.PALLAS, None)
    programs = compile_step(stage, requests, context)
    texts = {name: str(program.as_text()) for name, program in programs.items()}

    heads = whole.blocks[0].attention
    queries = jax.ShapeDtypeStruct((requests, heads.heads // model.tp, heads.head_dim), config.dtype)
    with jax.sharding.use_abstract_mesh(stage.mesh.abstract_mesh):
        attention = whole.layers * hbm_bytes(queries, stage.layout.entries[0], [(context - 1, 1)] * requests)

    def repeats(name: str, attributes: str = "") -> float:
        """A program fetches one weight ahead for its own next run, however many layers it has."""
        return whole.layers / LAYERS if name == "layers" and "cross_program_prefetch" not in attributes else 1

    def total(branch: int) -> float:
        return attention + sum(
            repeats(name, access.instruction.attributes) * moved(access)
            for name, text in texts.items()
            for access in Program(text).accesses(branch=branch if name == "sample" else 0)
        )

    costs: dict[str, Any] = {name: program.cost_analysis() for name, program in programs.items()}
    accessed = sum(repeats(name) * cost["bytes accessed"] for name, cost in costs.items())
    return Figures(
        needed=step_bytes(
            StageConfig(whole, range(whole.layers), limits, tp=model.tp), requests, requests, context
        ),
        greedy=total(GREEDY),
        filtered=total(FILTERED),
        cost_analysis=attention + accessed,
        copies=sum(
            count_copies(programs[name], list(Program(texts[name]).accesses()))
            for name in ("layers", "logits")
        ),
        touches_host=any(map(touches_host, texts.values())),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--requests", type=int, choices=[16, 64, 256], default=64)
    parser.add_argument("--context", type=int, default=1024)
    arguments = parser.parse_args()
    print(
        "| Chip | Model | Needed, GB | HBM, greedy | HBM, top-k and top-p | Cost analysis | Copies | Host |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for chip, model in product(arguments.chips, MODELS):
        needed, *totals, copies, host = measure(chip, model, arguments.requests, arguments.context)
        ratios = " | ".join(f"{total / needed:.2f}" for total in totals)
        print(
            f"| {chip} | {model} | {needed / 1e9:.1f} | {ratios} | {copies} | {'yes' if host else 'no'} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
