"""An ingress's one link to the controller's storage, which it opens again whenever that is replaced."""

import asyncio
import contextlib
import functools
import itertools
import types
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, get_args

import msgspec

from podline.cluster.state.calls import DATABASE_SECONDS, FindStorage, Reply, ToController
from podline.cluster.state.storage_calls import ASKING_END, Answer, Call, Question
from podline.workers.protocol.link import AsyncLink
from podline.workers.protocol.replica_messages import Refusal

_SECONDS = 3 * DATABASE_SECONDS  # in which Serve has replaced a controller
_PAUSE_SECONDS = 0.5
_AT_ONCE = 64  # calls of one tenant


class StorageLink:
    def __init__(self, ask_controller: Callable[[ToController], Awaitable[Reply]]) -> None:
        self._ask_controller = ask_controller
        self._link: AsyncLink[Question, Answer] | None = None
        self._reading: asyncio.Task[None] | None = None
        self._connecting, self._numbers = asyncio.Lock(), itertools.count()
        self._open: dict[int, asyncio.Future[Answer | None]] = {}
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_AT_ONCE))
        self._heard = 0  # answers
        self.is_failing = False  # as of the last call

    async def call[Result](self, call: Call[Result], is_patient: bool = False) -> Result:
        """It waits for a controller. A patient caller waits for the database too."""
        answer, heard = None, self._heard
        try:
            async with asyncio.timeout(_SECONDS), self._turns[call.tenant]:
                while (answer := await self._ask(call)) is None or (is_patient and answer.status == 503):
                    self.is_failing = True
                    await asyncio.sleep(_PAUSE_SECONDS)
        except TimeoutError:
            if self._heard == heard:  # Its host may have gone without a word.
                self.close()
        answer = answer or Answer(0, b"", 503, "The storage does not answer.")
        self.is_failing = answer.status == 503
        if answer.status != 200:
            raise Refusal(answer.error, answer.parameter, answer.status)
        return _decoder_for(type(call)).decode(answer.result)

    def close(self) -> None:
        if self._link:
            self._link.close()

    async def _ask(self, call: Call[Any]) -> Answer | None:
        """None, if it is worth another try."""
        if (link := self._link or await self._connect()) is None:
            return None
        self._open[number := next(self._numbers)] = answered = asyncio.get_running_loop().create_future()
        try:
            link.send(Question(number, call))
            answer = await answered
        finally:
            del self._open[number]
        if answer is None and not call.is_repeatable:
            raise Refusal(
                "The controller was lost during this call, which may yet have been made.", status=504
            )
        return answer

    async def _connect(self) -> AsyncLink[Question, Answer] | None:
        if self._connecting.locked():  # One tries for all.
            async with self._connecting:
                return self._link
        async with self._connecting:
            with contextlib.suppress(Refusal, OSError):
                if endpoint := (await self._ask_controller(FindStorage())).storage:
                    self._link = await AsyncLink.connect(endpoint, ASKING_END)
                    self._reading = asyncio.create_task(self._read(self._link))
            return self._link

    async def _read(self, link: AsyncLink[Question, Answer]) -> None:
        with contextlib.suppress(OSError), contextlib.closing(link):
            while True:
                answer = await link.receive()
                self._heard += 1
                if (answered := self._open.get(answer.number)) and not answered.done():
                    answered.set_result(answer)
        self._link = None
        for answered in self._open.values():
            if not answered.done():
                answered.set_result(None)


@functools.cache
def _decoder_for(kind: type) -> msgspec.msgpack.Decoder[Any]:
    [result] = get_args(types.get_original_bases(kind)[0])
    return msgspec.msgpack.Decoder(result)
