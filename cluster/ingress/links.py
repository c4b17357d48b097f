"""The sockets and the clock around the dispatcher: finds replicas in the registry, and links to each."""

import asyncio
import logging
import time

from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaHandle, ReplicaSet
from podline.cluster.state.records import Record
from podline.cluster.state.registry import Registry
from podline.workers.protocol.codec import BadMessage
from podline.workers.protocol.handshake import Stranger
from podline.workers.protocol.link import AsyncLink, LinkLost
from podline.workers.protocol.replica_messages import Goodbye, Job, Status, ToIngress, ToReplica
from podline.workers.protocol.wires import INGRESS_END

logger = logging.getLogger("ray.serve")

_POLL_SECONDS = 0.25


class ReplicaLinks:
    def __init__(self, registry: Registry, replicas: ReplicaSet, dispatcher: Dispatcher) -> None:
        self._registry = registry
        self._replicas = replicas
        self._dispatcher = dispatcher
        self._timeout = replicas.timeout
        self._readers: dict[str, asyncio.Task[None]] = {}

    def submit(self, job: Job) -> None:
        self._dispatcher.submit(job, time.monotonic())

    def abort(self, request_ids: list[str]) -> None:
        self._dispatcher.abort(request_ids)

    async def watch(self) -> None:
        while True:
            try:
                self._take_in(await asyncio.wait_for(asyncio.to_thread(self._registry.read), self._timeout))
            except Exception as error:  # Requests go on over the links that exist.
                logger.warning("Could not read the replicas' records: %r", error)
            self._dispatcher.place_waiting(time.monotonic())
            await asyncio.sleep(_POLL_SECONDS)

    def _take_in(self, records: list[Record]) -> None:
        unlinked, gone = self._replicas.update_records(records, time.monotonic())
        for record_id in gone:
            asyncio.get_running_loop().run_in_executor(None, self._registry.remove, record_id)
        for record in unlinked:
            if record.id not in self._readers:
                self._readers[record.id] = asyncio.create_task(self._follow(record))

    async def _follow(self, record: Record) -> None:
        assert record.endpoint is not None
        try:
            link = await AsyncLink.connect(record.endpoint, INGRESS_END)
        except OSError as error:
            self._replicas.note_unreachable(
                record, str(error) if isinstance(error, Stranger) else "does not answer"
            )
            del self._readers[record.id]
            return
        replica = self._replicas.connect(record, link.send)
        crashed, reason = False, "lost its pipeline"
        try:
            crashed = (await self._read(replica, link)).crashed
        except TimeoutError:
            reason = f"was silent for {self._timeout:g} s"
        except (LinkLost, BadMessage) as error:
            crashed, reason = True, str(error)
        finally:
            link.close()
            del self._readers[record.id]
            self._dispatcher.lose(replica, reason, crashed, time.monotonic())

    async def _read(self, replica: ReplicaHandle, link: AsyncLink[ToReplica, ToIngress | Goodbye]) -> Goodbye:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(self._timeout) as silence:
            while not isinstance(message := await link.receive(), Goodbye):
                if isinstance(message, Status):
                    silence.reschedule(loop.time() + self._timeout)
                self._dispatcher.receive(replica, message, time.monotonic())
        return message
