"""Runs a background response, from its start or from where another ingress has left it.

To go on, vLLM's handler is given the stored pieces again. It then makes the stored events again, which are
checked and dropped, and a replica continues after the stored tokens.
"""

import asyncio
import contextlib
from typing import Any

import msgspec

from podline.cluster.ingress.guard import Inside
from podline.cluster.ingress.stored.inside import post
from podline.cluster.ingress.stored.job import PASSING, Job, Workplace, pauses
from podline.cluster.ingress.stored.responses import Task
from podline.cluster.offline.client import HttpAnswer
from podline.cluster.state.events import END, data_of
from podline.cluster.state.items import fields_of
from podline.cluster.state.storage_calls import Advance, ResponseJob
from podline.workers.protocol.keeping import ABORTED, Keeping, Piece
from podline.workers.protocol.replica_messages import Refusal

_OPENING = 2  # events: `response.created`, which was stored with the job, and `response.in_progress`
_CANT_GO_ON = "The response was interrupted, and can't go on, since {} meanwhile."


class _Call(msgspec.Struct):
    call_id: str | None = None


class _Event(msgspec.Struct):
    type: str
    delta: Any = None
    item: _Call | None = None


class BackgroundResponse(Job):
    def __init__(self, job: ResponseJob, place: Workplace) -> None:
        super().__init__(job.ticket, job.tenant, place)
        self._weights = job.weights
        self._failure: tuple[str, int] | None = None
        try:
            self._task = msgspec.json.decode(job.task, type=Task)
            self._pieces = msgspec.json.decode(job.pieces, type=list[Piece])
        except msgspec.DecodeError:
            self._pieces, self._failure = [], (_CANT_GO_ON.format("its record has been damaged"), 500)
        self._earlier = job.events.split(END)[:-1]
        self._pieces_stored, self._made = len(self._pieces), 0
        self._call_ids: dict[bytes, bytes] = {}  # Parsers draw them anew, and the client has the first ones.
        self._unread, self._events = bytearray(), list[bytes]()
        self._document: bytes | None = None
        self._ending: bytes | None = None  # the final document, until its event has come
        self._error: tuple[str, int] | None = None

    async def run(self) -> None:
        for pause in () if self._failure else pauses():
            await self._try()
            if self._error is None:
                return
            if self._error[1] not in PASSING or self._error[0] == ABORTED:
                self._failure = self._error
                return
            await asyncio.sleep(pause)
            if self._made:  # Whoever claims it next begins with what is stored.
                return

    def take_progress(self) -> Advance | None:
        if not (self._events or self._failure):
            return None
        pieces = msgspec.json.encode(self._pieces[self._pieces_stored :])
        news = b"".join(self._events), pieces, self._document, self._failure
        self._pieces_stored, self._events, self._document, self._failure = len(self._pieces), [], None, None
        return Advance(self.ticket, self._weights, self._made - 1, *news)

    async def _try(self) -> None:
        self._error, inside = None, Inside(await self._find_tenant(), self._note_start)
        keeping = Keeping(self.ticket.job, self._task.stamps, self._keep, pieces=self._pieces)
        body, self._giving_up = bytes(self._task.body), asyncio.timeout(None)
        with contextlib.suppress(TimeoutError):
            async with self._giving_up:
                await post(self._place.app, "/v1/responses", body, inside, self._take, keeping=keeping)

    def _note_start(self, inside: Inside) -> None:
        if self._pieces and inside.weights != self._weights:
            raise Refusal(_CANT_GO_ON.format("its model's weights have changed"), status=500)
        self._weights = inside.weights

    async def _keep(self, document: bytes) -> None:
        self._ending = document

    def _take(self, status: int, content: bytes) -> None:
        if status != 200:
            self._error = HttpAnswer(status, content).complaint, status
            return
        self._unread += content
        if self._unread.endswith(END) and not self._error:
            event, self._unread = bytes(self._unread), bytearray()
            if event.startswith(b"event: error\n"):
                error = msgspec.json.decode(data_of(event))["error"]
                self._error = error["message"], error["code"]
            elif self._made < len(self._earlier):
                self._compare(event)
            else:
                self._add(event)

    def _compare(self, event: bytes) -> None:
        new, old = (
            msgspec.json.decode(data_of(each), type=_Event) for each in (event, self._earlier[self._made])
        )
        if (new.type, new.delta) != (old.type, old.delta) or self._ending:
            self._error = _CANT_GO_ON.format("its model's parsers have changed"), 500
            self._giving_up.reschedule(0)
        if new.item and old.item and new.item.call_id and old.item.call_id:
            self._call_ids[msgspec.json.encode(new.item.call_id)] = msgspec.json.encode(old.item.call_id)
        self._earlier[self._made] = b""
        self._made += 1

    def _add(self, event: bytes) -> None:
        for new, old in self._call_ids.items():
            event = event.replace(new, old)
        self._made += 1
        if self._ending or self._made == _OPENING:
            self._document = bytes(fields_of(data_of(event))["response"])
        if not self._events:
            self._place.note_progress(self)
        self._events.append(event)
