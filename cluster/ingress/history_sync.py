"""Where an ingress adds what it sees to a model's history, and learns what the others have seen."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import SILENT, LostLink, ReplicaHandle, ReplicaSet
from podline.cluster.state.history import EpochCounts, Failure, History
from podline.cluster.state.records import State
from podline.cluster.state.registry import Cell
from podline.workers.protocol.replica_messages import Loss

logger = logging.getLogger("ray.serve")

_SAVE_SECONDS = 5
_SAME_FAILURE_TIMEOUTS = 6  # failure timeouts within which even a stalled ingress has seen a failure
_THREAD = ThreadPoolExecutor(1, "history")  # A store that hangs then takes no other thread.


class HistorySync:
    def __init__(
        self, ingress_id: str, cell: Cell[History], replicas: ReplicaSet, dispatcher: Dispatcher
    ) -> None:
        self._id = ingress_id
        self.cell = cell
        self._replicas = replicas
        self._dispatcher = dispatcher

    async def keep_up(self) -> None:
        """It asks the store only if there is something to add to what was last read."""
        self._dispatcher.follow_history(known := self.cell.value)
        if self._replicas.losses or self._change([], False, None)(known) != known:
            await self.save()

    async def save(self, with_counters: bool = False, own_fault: str | None = None) -> History | None:
        """Gives the history as the store now has it, or None if the store doesn't answer.

        Counters change all the time, so they are written only when asked for, and when a replica is lost.
        """
        replicas, lost = self._replicas, list(self._replicas.losses)
        try:
            saving = _THREAD.submit(self.cell.amend, self._change(lost, with_counters, own_fault))
            history = await asyncio.wait_for(asyncio.wrap_future(saving), _SAVE_SECONDS)
        except Exception as error:  # Nothing is lost, since the next call offers it all again.
            logger.warning("Could not save the cluster's history: %r", error)
            return None
        while replicas.losses and replicas.losses[0] in lost:
            replicas.losses.popleft()
        self._dispatcher.follow_history(history)
        return history

    def _change(
        self, lost: Sequence[LostLink], with_counters: bool, own_fault: str | None
    ) -> Callable[[History], History]:
        replicas, now, failures = self._replicas, time.time(), list(self._failures(lost))
        if own_fault:
            failures.append(Failure(self._id, 0, now, own_fault, is_own_account=True))
        tallies = [_tally(each.replica, each.loss) for each in lost]
        if lost or with_counters:
            tallies += map(_tally, replicas.connected.values())
        serving = {r.id for r in replicas.records.values() if r.role and r.endpoint} - replicas.silent.keys()
        labels = replicas.revisions.lead.pools.most_replicas  # the values of vLLM's `engine` label

        def change(history: History) -> History:
            if not history.started_at:
                history = replace(history, started_at=now)
            if failures:
                history = history.with_failures(failures, _SAME_FAILURE_TIMEOUTS * replicas.timeout)
            return history.with_tallies(tallies).with_engines(serving, labels)

        return change

    def _failures(self, lost: Sequence[LostLink]) -> Iterator[Failure]:
        to_wall_clock = time.time() - time.monotonic()
        for replica, loss, reason, when in lost:
            if loss != Loss.DRAIN:
                yield Failure(replica.record.id, replica.record.epoch, when + to_wall_clock, reason)
        for record in self._replicas.records.values():
            if record.last_failure:
                yield Failure(record.id, record.epoch - 1, record.failed_at, record.last_failure, True)
            elif record.state == State.FAILED:  # An ingress that could not start says only this.
                yield Failure(record.id, 0, time.time(), record.detail, True)
            last_beat = self._replicas.silent.get(record.id)
            if last_beat is not None and record.state != State.FAILED and record.id != self._id:
                yield Failure(
                    record.id, record.epoch, record.reported_at or last_beat + to_wall_clock, SILENT
                )


def _tally(replica: ReplicaHandle, loss: Loss | None = None) -> tuple[str, EpochCounts]:
    return f"{replica.record.id}/{replica.record.epoch}", EpochCounts(replica.status.counters, loss)
