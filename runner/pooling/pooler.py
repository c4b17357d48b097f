"""What a pooling model's last stage has in the place of a sampler."""

from typing import NamedTuple

import jax
import numpy as np

from podline.runner.batching.batch import Padding
from podline.runner.batching.buckets import Bucket
from podline.runner.batching.plan import Pooled, StepPlan, StepResult
from podline.runner.config import StageConfig
from podline.runner.pooling.head import PoolingHead
from podline.runner.programs import Flat, Programs
from podline.runner.sharding import fetch
from podline.runner.tensors import Frontier, JaxIntermediateTensors, describe_frontier


class PendingVectors(NamedTuple):
    padding: Padding
    outcome: jax.Array | None  # [rows, width]

    def wait(self) -> StepResult:
        by_rank: dict[int, np.ndarray] = {} if self.outcome is None else fetch(self.outcome)
        slots, rows = self.padding.sampled_slots, self.padding.sampled_rows
        return StepResult(
            pooled=tuple(Pooled(slots[rank], lines[rows(rank)]) for rank, lines in by_rank.items())
        )


class Pooler:
    def __init__(self, config: StageConfig, programs: Programs, head: Flat[PoolingHead]) -> None:
        # No row ever goes on.
        self.frontier: Frontier = programs.zeros(describe_frontier(config, programs.mesh))
        self._head = head
        self._run_pool = programs.define(lambda arrays, *step: head.rebuild(arrays)(*step), name="pool")

    def run(
        self, plan: StepPlan, padding: Padding, bucket: Bucket, tensors: JaxIntermediateTensors
    ) -> PendingVectors:
        if not (plan.samples or bucket.rehearsal):
            return PendingVectors(padding, None)
        vectors = self._run_pool(bucket.tokens, self._head.arrays, tensors, padding.unpooled())
        return PendingVectors(padding, vectors)
