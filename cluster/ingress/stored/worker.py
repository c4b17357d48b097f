"""Claims background responses and parts of batches, runs them, and stores what they gain."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from starlette.types import ASGIApp

from podline.cluster.ingress.stored.background import BackgroundResponse
from podline.cluster.ingress.stored.batch_part import BatchPart
from podline.cluster.ingress.stored.job import Job, Workplace
from podline.cluster.ingress.stored.link import StorageLink
from podline.cluster.state.storage_calls import Advance, Claim, Record, Results, Ticket
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.replica_messages import Refusal

logger = logging.getLogger("ray.serve")

_CLAIM_SECONDS, _PAUSE_SECONDS = 1, 0.05
_RESPONSES_AT_ONCE = 32  # so that the jobs of a lost ingress are spread over the others
_MOST_RESPONSES = 20_000
_MOST_PARTS, _MOST_PART_BYTES = 1024, 256 << 20
_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 1000, 8 << 20
_STATEMENTS_BYTES = 80 << 10  # A job that needs statements of its own counts as this much.


class Worker:
    def __init__(
        self,
        ingress_id: str,
        app: ASGIApp,
        storage: StorageLink,
        find_tenant: Callable[[str], Tenant | None],
        is_stopping: Callable[[], bool],
    ) -> None:
        self._id, self._storage, self._is_stopping = ingress_id, storage, is_stopping
        self._wants_work, self._has_news = asyncio.Event(), asyncio.Event()
        self._place = Workplace(app, storage, find_tenant, self._note_progress, self.look_for_work)
        self._held: dict[Ticket, tuple[Job, asyncio.Task[None]]] = {}
        self._unrecorded: dict[Job, None] = {}

    def look_for_work(self) -> None:
        self._wants_work.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self._keep_claiming())
                loops.create_task(self._keep_recording())
        finally:
            self._drop(list(self._held))

    async def _keep_claiming(self) -> None:
        while True:
            self._wants_work.clear()
            if self._is_stopping():  # What they have gained is still stored, and the next start goes on.
                for _, task in self._held.values():
                    task.cancel()
            with contextlib.suppress(Refusal):
                await self._claim()
            await asyncio.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wants_work.wait(), _CLAIM_SECONDS)

    async def _claim(self) -> None:
        parts = [job for job, _ in self._held.values() if isinstance(job, BatchPart)]
        call = Claim(
            "", self._id, list(self._held), busy=tuple(each.batch for each in parts if each.has_unsent)
        )
        if not self._is_stopping():
            call.most_responses = min(_RESPONSES_AT_ONCE, _MOST_RESPONSES - len(self._held) + len(parts))
            has_room = len(parts) < _MOST_PARTS and sum(each.size for each in parts) < _MOST_PART_BYTES
            call.most_parts = 8 * has_room
        claimed = await self._storage.call(call)
        self._drop(claimed.lost)
        for response in claimed.responses:
            self._start(BackgroundResponse(response, self._place))
        for part in claimed.parts:
            self._start(BatchPart(part, self._place))
        if claimed.responses or claimed.parts:
            self.look_for_work()

    def _start(self, job: Job) -> None:
        async def run() -> None:
            try:
                await job.run()
            except Exception:  # It is given back, and no job may end the ingress.
                logger.exception("A job has failed")
                await asyncio.sleep(10 * _CLAIM_SECONDS)

        self._held[job.ticket] = job, (task := asyncio.create_task(run()))
        task.add_done_callback(lambda _: self._note_progress(job))

    def _drop(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            if held := self._held.pop(ticket, None):
                held[1].cancel()

    def _note_progress(self, job: Job) -> None:
        self._unrecorded[job] = None
        self._has_news.set()

    async def _keep_recording(self) -> None:
        """One write at a time. The slower the database is, the more each one takes along."""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            while self._unrecorded:
                is_full = await self._record_some()
                await asyncio.sleep(0 if is_full else _PAUSE_SECONDS)

    async def _record_some(self) -> bool:
        """Says whether the write had room for no more."""
        record, ended, size = Record("", [], []), [], 0
        for job in list(self._unrecorded)[:_RECORDS_AT_ONCE]:
            del self._unrecorded[job]
            if job.ticket not in self._held:
                continue
            ended += [job.ticket] * self._held[job.ticket][1].done()
            if isinstance(progress := job.take_progress(), Advance):
                record.advances.append(progress)
                size += len(progress.events) + _STATEMENTS_BYTES * bool(progress.document or progress.failure)
            elif isinstance(progress, Results):
                record.results.append(progress)
                size += sum(len(text) for _, text, _ in progress.rows) + _STATEMENTS_BYTES
            if size > _BYTES_AT_ONCE:
                break
        while record.advances or record.results:
            try:
                ended += await self._storage.call(record, is_patient=True)
                break
            except Refusal as refusal:
                if refusal.status != 503:  # Nothing may follow a gap, so they start again from the store.
                    ended += [each.ticket for each in record.advances] + [
                        each.ticket for each in record.results
                    ]
                    break
        self._drop(ended)
        return size > _BYTES_AT_ONCE or len(record.advances) == _RECORDS_AT_ONCE
