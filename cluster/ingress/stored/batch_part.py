"""Runs a part of a batch: sends its lines, each when the one before it has got in, and keeps their rows."""

import asyncio
import io
from collections.abc import Iterator

from podline.cluster.batch.lines import BatchRequest, Line, Parser, read_lines
from podline.cluster.batch.rows import Row, answer_row
from podline.cluster.ingress.guard import Inside
from podline.cluster.ingress.stored.inside import post
from podline.cluster.ingress.stored.job import PASSING, Job, Workplace, pauses
from podline.cluster.offline.client import HttpAnswer
from podline.cluster.state.storage_calls import PartJob, ReadRange, Results
from podline.workers.protocol.replica_messages import Refusal

_TRIES = 8  # for a line that gets in and then fails, as when its model has no replica for a long time
_UNREADABLE_SECONDS = 10


class BatchPart(Job):
    def __init__(self, job: PartJob, place: Workplace) -> None:
        super().__init__(job.ticket, job.tenant, place)
        self._span, self._done, self.batch = job.span, set(job.done), job.batch
        self._rows: list[Row] = []
        self._is_final = False
        self.has_unsent, self.size = True, job.span.end - job.span.start

    async def run(self) -> None:
        span = self._span
        try:
            content = await self._place.storage.call(ReadRange("", span.file, span.start, span.end))
        except Refusal:
            await asyncio.sleep(_UNREADABLE_SECONDS)
            return
        async with asyncio.TaskGroup() as tasks:
            for line, request in self._lines_in(content):
                tasks.create_task(self._answer(line, request, is_in := asyncio.Event()))
                await is_in.wait()
            self.has_unsent = False
            self._place.note_room()
        self._is_final = True

    def take_progress(self) -> Results | None:
        results = Results(self.ticket, [(*row,) for row in self._rows], self._is_final)
        self._rows, self._is_final = [], False
        return results if results.rows or results.is_final else None

    def _lines_in(self, content: bytes) -> Iterator[tuple[Line, BatchRequest]]:
        """Those that are wrong got their rows before the batch began."""
        for line in read_lines(io.BytesIO(content)):
            line = line._replace(
                number=line.number + self._span.number, position=line.position + self._span.position
            )
            if line.position not in self._done:
                request = Parser().parse(line)
                assert isinstance(request, BatchRequest)
                yield line, request

    async def _answer(self, line: Line, request: BatchRequest, is_in: asyncio.Event) -> None:
        tries = 0

        def note_start(inside: Inside) -> None:
            nonlocal tries
            tries += 1
            is_in.set()

        for pause in pauses():
            answer = await self._post(request, Inside((await self._find_tenant()).in_a_batch(), note_start))
            if answer.status not in PASSING or tries == _TRIES:
                break
            await asyncio.sleep(pause)
        is_in.set()
        self._rows.append(answer_row(line, request, answer, made_with=None))
        self._place.note_progress(self)

    async def _post(self, request: BatchRequest, inside: Inside) -> HttpAnswer:
        parts: list[tuple[int, bytes]] = []
        await post(self._place.app, request.route, request.body, inside, lambda *part: parts.append(part))
        return HttpAnswer(parts[0][0], b"".join(content for _, content in parts))
