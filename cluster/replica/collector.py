"""Gets a task's arrays onto a replica's hosts: from the trainer's upload, or from a peer that holds them.

Each replica that holds them passes them on to two more at a time, so fifty have them after four rounds.
"""

import logging
import random
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from podline.cluster.state.records import Record, State
from podline.workers.driver.pipeline import Pipeline
from podline.workers.protocol.admin_tasks import AdapterTask, CollectTask, Outcome, WeightsTask

logger = logging.getLogger("ray.serve")

_AT_ONCE = 2
_PATIENCE = 3  # failure timeouts for which it waits for its turn, and for which it tries again
_RETRY_SECONDS = 0.5
_LOOK_SECONDS = 0.02  # for each peer, since every replica reads every record


@dataclass
class _Effort:
    since: float = field(default_factory=time.monotonic)
    attempt: Future[Outcome] | None = None
    is_upload: bool = False
    failing_since: float | None = None
    next_look: float = 0.0
    is_lost: bool = False


class Collector:
    def __init__(self, own: Record, pipeline: Pipeline, peers: Callable[[], list[Record] | None]) -> None:
        self._own, self._pipeline, self._peers = own, pipeline, peers
        self._patience = _PATIENCE * pipeline.spec.options.failure_timeout
        self._efforts: dict[int, _Effort] = {}

    @property
    def attempts(self) -> list[Future[Outcome]]:
        return [each.attempt for each in self._efforts.values() if each.attempt and not each.attempt.done()]

    def is_lost(self, task_id: int) -> bool:
        """Whether no replica held them at the last look."""
        return task_id in self._efforts and self._efforts[task_id].is_lost

    def keep_only(self, task_ids: Collection[int]) -> None:
        self._efforts = {task_id: each for task_id, each in self._efforts.items() if task_id in task_ids}

    def collect(self, task: AdapterTask | WeightsTask) -> Outcome | None:
        """To be called until it gives an outcome."""
        effort, now = self._efforts.setdefault(task.id, _Effort()), time.monotonic()
        if effort.attempt is None:
            if now >= effort.next_look:
                self._begin(task, effort, now)
            return None
        if not effort.attempt.done():
            return None
        error, effort.failing_since = effort.attempt.result().error, effort.failing_since or now
        if not error or effort.is_upload or now > effort.failing_since + self._patience:
            return Outcome(task.id, error)
        logger.warning("Replica %s could not copy arrays from a peer: %s", self._own.id, error)
        effort.attempt, effort.next_look = None, now + _RETRY_SECONDS
        return None

    def _begin(self, task: AdapterTask | WeightsTask, effort: _Effort, now: float) -> None:
        assert task.arrays
        effort.is_upload, source = task.arrays.receiver == self._own.pipeline_name, None
        if not effort.is_upload:
            if (peers := self._peers()) is None:
                return
            holders = [each for each in peers if task.id in each.holds]
            effort.is_lost, effort.next_look = not holders, now + _LOOK_SECONDS * len(peers)
            if effort.is_lost:
                effort.since, effort.failing_since = now, None
            if effort.is_lost or (source := self._choose(task.id, holders, peers, effort, now)) is None:
                return
        theirs = tuple(host for stage in source.holders for host in stage) if source else ()
        version = task.version if isinstance(task, WeightsTask) else 0
        effort.attempt = self._pipeline.ask(
            CollectTask(task.id, version, task.arrays.builds_on, self._pipeline.holders, theirs)
        )

    def _choose(
        self, task_id: int, holders: Sequence[Record], peers: Sequence[Record], effort: _Effort, now: float
    ) -> Record | None:
        place = sum(
            each.id < self._own.id
            for each in peers
            if each.state == State.READY and task_id not in each.holds
        )
        if effort.failing_since or now > effort.since + self._patience:
            return random.choice(holders)
        return holders[place % len(holders)] if place < _AT_ONCE * len(holders) else None
