"""An ingress's one link to the controller's storage, which it opens again whenever that is replaced."""

import asyncio
import contextlib
import functools
import itertools
import time
import types
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, get_args

import msgspec

from podline.cluster.state.calls import DATABASE_SECONDS, FindStorage, Reply, ToController
from podline.cluster.state.storage_calls import ASKING_END, Answer, Call, Question
from podline.workers.protocol.link import AsyncLink
from podline.workers.protocol.replica_messages import Refusal

_SECONDS = 20  # in which Serve has replaced a controller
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
        answer, heard, deadline = None, self._heard, time.monotonic() + _SECONDS
        while True:
            answer = await self._ask(call, deadline) or answer
            self.is_failing = answer is None or answer.status == 503
            if time.monotonic() > deadline or not (answer is None or (is_patient and self.is_failing)):
                break
            await asyncio.sleep(_PAUSE_SECONDS)
        if self._heard == heard:  # Its host may have gone without a word.
            self.close()
        answer = answer or Answer(0, b"", 503, "The storage does not answer.")
        if answer.status != 200:
            raise Refusal(answer.error, answer.parameter, answer.status)
        return _decoder_for(type(call)).decode(answer.result)

    def close(self) -> None:
        if self._link:
            self._link.close()

    async def _ask(self, call: Call[Any], deadline: float) -> Answer | None:
        """None, if there is no answer, and it can be sent again."""
        turn, answered = self._turns[call.tenant], None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic() + DATABASE_SECONDS):
                if self._link or await self._connect():
                    await turn.acquire()
                    # It counts for as long as the controller has it, even if its caller leaves.
                    (answered := asyncio.get_running_loop().create_future()).add_done_callback(
                        lambda _: turn.release()
                    )
                    self._send(Question(next(self._numbers), call, deadline - time.monotonic()), answered)
                    if answer := await asyncio.shield(answered):
                        return answer
        if answered and not call.is_repeatable:
            raise Refusal(
                "The controller was lost during this call, which may yet have been made.", status=504
            )
        return None

    def _send(self, question: Question, answered: asyncio.Future[Answer | None]) -> None:
        if self._link:
            self._open[question.number] = answered
            self._link.send(question)
        else:
            answered.set_result(None)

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
                self._open.pop(answer.number).set_result(answer)
        self._link = None
        while self._open:
            self._open.popitem()[1].set_result(None)


@functools.cache
def _decoder_for(kind: type) -> msgspec.msgpack.Decoder[Any]:
    [result] = get_args(types.get_original_bases(kind)[0])
    return msgspec.msgpack.Decoder(result)
