"""The sockets and the clock around the dispatcher: the links to a model's replicas."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.records import Record
from podline.workers.protocol.codec import BadMessage
from podline.workers.protocol.handshake import Stranger
from podline.workers.protocol.link import AsyncLink, LinkLost
from podline.workers.protocol.replica_messages import Goodbye, Job, Loss
from podline.workers.protocol.wires import INGRESS_END

Spawn = Callable[
    [Coroutine[Any, Any, None]], asyncio.Task[None]
]  # If such a task raises, the ingress has failed.


class Intake(NamedTuple):
    """Where a revision's front end hands its sequences in."""

    dispatcher: Dispatcher
    revision: int

    def submit(self, job: Job) -> None:
        self.dispatcher.submit(job._replace(revision=self.revision), time.monotonic())

    def abort(self, request_ids: list[str]) -> list[str]:
        return self.dispatcher.abort(request_ids, time.monotonic())


class ReplicaLinks:
    def __init__(self, replicas: ReplicaSet, dispatcher: Dispatcher, spawn: Spawn) -> None:
        self._replicas = replicas
        self._dispatcher = dispatcher
        self._spawn = spawn
        self._followed: dict[str, asyncio.Task[None]] = {}

    def update(self, records: list[Record]) -> list[Record]:
        """Links to the replicas that are newly ready. Gives the processes that are long gone."""
        unlinked, gone = self._replicas.update_records(records, time.monotonic())
        for record in unlinked:
            if record.id not in self._followed:
                self._followed[record.id] = self._spawn(self._follow(record))
        return gone

    def close(self) -> None:
        for task in self._followed.values():
            task.cancel()

    async def _follow(self, record: Record) -> None:
        assert record.endpoint is not None
        try:
            link = await AsyncLink.connect(record.endpoint, INGRESS_END)
        except OSError as error:
            reason = str(error) if isinstance(error, Stranger) else "does not answer"
            self._replicas.note_unreachable(record, reason)
            del self._followed[record.id]
            return
        replica = self._replicas.connect(record, link.send, link.close, time.monotonic())
        try:
            while not isinstance(message := await link.receive(), Goodbye):
                self._dispatcher.receive(replica, message, time.monotonic())
            self._dispatcher.lose(replica, message.loss, "lost its pipeline", time.monotonic())
        except (LinkLost, BadMessage) as error:
            self._dispatcher.lose(replica, Loss.CRASH, str(error), time.monotonic())
        finally:
            link.close()
            del self._followed[record.id]
