"""The time of one stage's step with no cluster around it, from the plan to the sampled tokens."""

import argparse
import time
from collections.abc import Iterator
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

    def decodes(self, rows: int, steps: int) -> Iterator[StepPlan]:
        """Their contexts are CONTEXT long on average."""
        first = CONTEXT - steps // 2
        for slot in range(rows):
            self.run(self.prefill(slot, first))
        for position in range(first, first + steps):
            yield StepPlan(rows=PlannedRows.of([(slot, position, 1, 0, 1) for slot in range(rows)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", default="auto")
    driver = Driver(**vars(parser.parse_args()))
    workloads = {
        "1 decode row": driver.decodes(1, 100),
        f"{ROWS} decode rows": driver.decodes(ROWS, 50),
        f"{PROMPT}-token prefill": (driver.prefill(0, PROMPT) for _ in range(6)),
    }
    print(f"{'milliseconds':20}{'median':>9}{'best':>9}{'CPU':>9}{'compiling':>11}")
    for name, plans in workloads.items():
        times = []
        for plan in plans:
            start = np.array([time.perf_counter(), time.process_time()])
            driver.run(plan)
            times.append(1000 * ([time.perf_counter(), time.process_time()] - start))
        (first, _), (wall, cpu), (best, _) = times[0], np.median(times[1:], axis=0), np.min(times, axis=0)
        print(f"{name:20}{wall:9.1f}{best:9.1f}{cpu:9.1f}{first - wall:11.0f}", flush=True)


if __name__ == "__main__":
    main()
