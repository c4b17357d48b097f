"""Has one pipeline reach the desired state, and reports how each of its tasks went."""

import logging
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from podline.cluster.state.desired import DesiredState
from podline.workers.driver.pipeline import Pipeline
from podline.workers.protocol.admin_tasks import (
    AdapterTask,
    AdminTask,
    AppliedState,
    Outcome,
    ProfileTask,
    WeightsTask,
)

logger = logging.getLogger("ray.serve")

_POLL_SECONDS = 0.25


class Reconciler:
    def __init__(
        self,
        replica_id: str,
        pipeline: Pipeline,
        hand_over: Callable[[AppliedState], None],
        report: Callable[[dict[int, Outcome]], None],
    ) -> None:
        self._replica_id = replica_id
        self._pipeline = pipeline
        self._hand_over = hand_over
        self._report = report
        self._asked: dict[int, Future[Outcome]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._applied = AppliedState()

    def run(self, read_desired: Callable[[], DesiredState]) -> None:
        """Ends with the pipeline."""
        desired = DesiredState()
        while not self._pipeline.failure.done():
            try:
                desired = read_desired()
            except Exception as error:  # The last ones still stand.
                logger.warning("Could not read the desired state: %r", error)
            self._follow(desired)
            awaited: list[Future[Any]] = [self._pipeline.failure]
            awaited += (future for task_id, future in self._asked.items() if task_id not in self._outcomes)
            futures.wait(awaited, _POLL_SECONDS, futures.FIRST_COMPLETED)

    def _follow(self, desired: DesiredState) -> None:
        standing = desired.standing
        self._asked = {
            task_id: self._asked.get(task_id) or self._ask(task) for task_id, task in standing.items()
        }
        outcomes = {task_id: future.result() for task_id, future in self._asked.items() if future.done()}
        ready = {task_id for task_id, outcome in outcomes.items() if not outcome.error}
        applied = AppliedState(
            task_ids=frozenset(standing),
            adapters=frozenset(task_id for task_id in ready if isinstance(standing[task_id], AdapterTask)),
            weights=desired.weights if desired.weights and desired.weights.id in ready else None,
        )
        if applied != self._applied:
            self._applied = applied
            self._hand_over(applied)
        if outcomes != self._outcomes:
            for task_id in outcomes.keys() - self._outcomes.keys() - ready:
                logger.warning("Replica %s failed a task: %r", self._replica_id, outcomes[task_id].error)
            self._outcomes = outcomes
            self._report(outcomes)
        if desired.weights and (outcome := outcomes.get(desired.weights.id)) and outcome.error:
            # It would never get a request again. Its successor loads these weights from the start.
            self._pipeline.close(f"version {desired.weights_version} of the weights failed: {outcome.error}")

    def _ask(self, task: AdminTask) -> Future[Outcome]:
        if isinstance(task, WeightsTask) and task.version <= self._pipeline.spec.weights_version:
            started_with_them: Future[Outcome] = Future()
            started_with_them.set_result(Outcome(task.id))
            return started_with_them
        if isinstance(task, ProfileTask):
            task = replace(task, folder=task.folder / self._replica_id)
        return self._pipeline.ask(task)
