"""Has one pipeline reach the desired state, and reports how each of its tasks went."""

import logging
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from podline.cluster.replica.collector import Collector
from podline.cluster.replica.link_server import LinkServer
from podline.cluster.state.desired import DesiredState
from podline.workers.driver.engine import Engine
from podline.workers.driver.pipeline import Pipeline
from podline.workers.protocol.admin_tasks import (
    AWAKE,
    AdapterTask,
    AdminTask,
    AppliedState,
    Outcome,
    ProfileTask,
    WeightsTask,
)

logger = logging.getLogger("ray.serve")

_POLL_SECONDS, _BUSY_POLL_SECONDS = 0.25, 0.03
_LOST = "No replica holds its arrays any more. Send them again."


class Reconciler:
    def __init__(
        self,
        replica_id: str,
        pipeline: Pipeline,
        link_server: LinkServer[Engine],
        collector: Collector,
        publish: Callable[..., None],
    ) -> None:
        self._replica_id = replica_id
        self._pipeline = pipeline
        self._link_server, self._engine = link_server, link_server.engine
        self._collector = collector
        self._publish = publish
        self._asked: dict[int, Future[Outcome]] = {}
        self._held: set[int] = set()
        self._news: dict[str, Any] = {"outcomes": {}, "holds": frozenset()}
        self._applied = AppliedState()
        # A pipeline starts from files, and can't stand in for a peer until it has that one's arrays too.
        self.caught_up: Future[None] = Future()
        self.may_sleep = False  # A replica that has yet to be probed would never get ready.

    def run(self, read_desired: Callable[[], DesiredState]) -> None:
        """Ends with the pipeline."""
        desired = None
        while not self._pipeline.failure.done():
            try:
                desired = read_desired()
            except Exception as error:  # The last ones still stand.
                logger.warning("Could not read the desired state: %r", error)
            if desired:
                self._follow(desired)
            awaited: list[Future[Any]] = [self._pipeline.failure, *self._collector.attempts]
            awaited += (
                future for task_id, future in self._asked.items() if task_id not in self._news["outcomes"]
            )
            is_busy = desired and (desired.proposals or not self.caught_up.done())
            futures.wait(awaited, _BUSY_POLL_SECONDS if is_busy else _POLL_SECONDS, futures.FIRST_COMPLETED)

    def _follow(self, desired: DesiredState) -> None:
        standing, weights = desired.standing, desired.weights
        self._held &= standing.keys()
        asked = {task_id: self._asked.get(task_id) or self._ask(task) for task_id, task in standing.items()}
        self._asked = {task_id: future for task_id, future in asked.items() if future}
        self._collector.keep_only(standing.keys() - self._asked.keys())
        outcomes = {task_id: future.result() for task_id, future in self._asked.items() if future.done()}
        ready = {task_id for task_id, outcome in outcomes.items() if not outcome.error}
        outcomes |= {
            each.id: Outcome(each.id, _LOST)
            for each in desired.adapters.values()
            if self._collector.is_lost(each.id)
        }
        must_wait = (turns := desired.turns_in_force) and self._replica_id in turns.last
        applied = AppliedState(
            task_ids=frozenset(standing),
            adapters=frozenset(task_id for task_id in ready if isinstance(standing[task_id], AdapterTask)),
            weights=weights if weights and weights.id in ready and not must_wait else None,
            sleep=desired.sleep if self.may_sleep else AWAKE,
        )
        if applied != self._applied:
            self._applied = applied
            self._engine.apply(applied)
        if self._link_server.status.weights_version != self._engine.weights_version:
            self._link_server.send_status()  # An update waits for it.
        if (news := {"outcomes": outcomes, "holds": frozenset(self._held)}) != self._news:
            for task_id in outcomes.keys() - self._news["outcomes"].keys() - ready:
                logger.warning("Replica %s failed a task: %r", self._replica_id, outcomes[task_id].error)
            self._news = news
            self._publish(**news)
        if weights and (outcome := outcomes.get(weights.id)) and outcome.error:
            # It would never get a request again. Its successor loads these weights from the start.
            self._pipeline.close(f"version {weights.version} of the weights failed: {outcome.error}")
        is_behind = weights and weights.arrays and self._engine.weights_version < weights.version
        if not (self.caught_up.done() or (weights and is_behind and not self._collector.is_lost(weights.id))):
            self.caught_up.set_result(None)

    def _ask(self, task: AdminTask) -> Future[Outcome] | None:
        """None while its arrays are not here."""
        if isinstance(task, ProfileTask):
            return self._pipeline.ask(replace(task, folder=task.folder / self._replica_id))
        if isinstance(task, WeightsTask) and task.version <= self._pipeline.spec.weights_version:
            return _done(Outcome(task.id))
        if task.arrays:
            if (collected := self._collector.collect(task)) is None or collected.error:
                return collected and _done(collected)
            self._held.add(task.id)
        return self._pipeline.ask(task)


def _done(outcome: Outcome) -> Future[Outcome]:
    future: Future[Outcome] = Future()
    future.set_result(outcome)
    return future
