"""The time of one stage's step with no cluster around it, from the plan to the sampled tokens."""

import argparse
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.tools.server import MODEL
from podline.runner.batching.plan import Admission, NewPages, PlannedRows, Sampling, StepPlan
from podline.runner.sharding import make_mesh, zeros
from podline.runner.stage import Stage
from podline.workers.config.options import EngineOptions
from podline.workers.config.replica_spec import resolve_spec
from podline.workers.sources.source import ModelSource
from podline.workers.stage.devices import choose_backend

CONTEXT = 160
PROMPT = 512
ROWS = 16
_STEPS = 100
_PAGES_PER_ROW = 32


class Driver:
    def __init__(self, model: str, **options: Any) -> None:
        source, device = ModelSource.find(model), jax.devices()[0]
        spec = resolve_spec(EngineOptions(model=source.name, **options), source)
        backend, _ = choose_backend(spec, device.platform)
        self.stage = Stage(spec.last, make_mesh([device], 1, 1), backend, source.checkpoint())
        self._groups = len(self.stage.config.cache_groups.reaches)
        self.stage.allocate(1 + ROWS * self._groups * _PAGES_PER_ROW)
        self._frontier = zeros(self.stage.describe_inflow(self.stage.buckets.all()[0]))

    def run(self, plan: StepPlan) -> None:
        bucket = self.stage.buckets.pick(plan)
        tensors = self.stage.forward(plan, bucket, self._frontier)
        self._frontier, result = self.stage.sample(plan, bucket, tensors, None)
        result.wait()

    def prefill(self, slot: int, length: int) -> StepPlan:
        prompt = np.random.default_rng(slot).integers(1000, size=length, dtype=np.int32)
        tables = 1 + np.arange(ROWS * self._groups * _PAGES_PER_ROW).reshape(ROWS, self._groups, -1)
        return StepPlan(
            rows=PlannedRows.of([(slot, 0, length, 0, 1)]),
            admissions=(Admission(slot, prompt, length, Sampling()),),
            new_pages=tuple(NewPages(slot, group, 0, ids) for group, ids in enumerate(tables[slot].tolist())),
        )

    def prompts(self, count: int) -> Iterator[StepPlan]:
        return (self.prefill(0, PROMPT) for _ in range(count))

    def decodes(self, rows: int, steps: int) -> Iterator[StepPlan]:
        """Their contexts are CONTEXT long on average."""
        first = CONTEXT - steps // 2
        for slot in range(rows):
            self.run(self.prefill(slot, first))
        for position in range(first, first + steps):
            yield StepPlan(rows=PlannedRows.of([(slot, position, 1, 0, 1) for slot in range(rows)]))


def _milliseconds(work: Callable[[], object]) -> np.ndarray:
    """By the clock, and of CPU."""
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return 1000 * ([time.perf_counter(), time.process_time()] - start)


def time_steps(driver: Driver, plans: Iterable[StepPlan]) -> np.ndarray:
    """The median, of all but the first, which may compile."""
    return np.median([_milliseconds(partial(driver.run, plan)) for plan in plans][1:], axis=0)


def compare_with_ctranslate2(driver: Driver, model: str, packages: str, rounds: int = 5) -> None:
    sys.path.append(packages)
    peer = importlib.import_module("ctranslate2")
    with tempfile.TemporaryDirectory() as folder:
        peer.converters.TransformersConverter(model).convert(folder, quantization="int8", force=True)
        generator = peer.Generator(folder, compute_type="int8", intra_threads=len(os.sched_getaffinity(0)))

    def generate(prompt: int, tokens: int) -> float:
        options = {"min_length": tokens, "max_length": tokens, "include_prompt_in_result": False}
        return _milliseconds(partial(generator.generate_batch, [["the"] * prompt], **options))[1]

    first, steps, times = CONTEXT - _STEPS // 2, _STEPS, []
    for _ in range(rounds):
        ours = time_steps(driver, driver.decodes(1, steps))[1], time_steps(driver, driver.prompts(2))[1]
        times.append([ours, ((generate(first, 1 + steps) - generate(first, 1)) / steps, generate(PROMPT, 1))])
    for name, (own, other) in zip(
        ("a decoded token", f"a prompt of {PROMPT}"), np.transpose(times), strict=True
    ):
        figures = f"{np.median(own):.1f} ms of CPU, and CTranslate2 {np.median(other):.1f}"
        print(f"The model alone, {name}: {figures}; ratio {np.median(other / own):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--ctranslate2", metavar="FOLDER", help="It is installed there, and takes turns.")
    arguments = parser.parse_args()
    driver = Driver(arguments.model, quantization=arguments.quantization)
    if arguments.ctranslate2:
        compare_with_ctranslate2(driver, arguments.model, arguments.ctranslate2)
        return
    workloads = {
        "1 decode row": driver.decodes(1, _STEPS),
        f"{ROWS} decode rows": driver.decodes(ROWS, _STEPS // 2),
        f"{PROMPT}-token prefill": driver.prompts(6),
    }
    print(f"{'milliseconds':20}{'median':>9}{'CPU':>9}")
    for name, plans in workloads.items():
        wall, cpu = time_steps(driver, plans)
        print(f"{name:20}{wall:9.2f}{cpu:9.2f}", flush=True)


if __name__ == "__main__":
    main()
