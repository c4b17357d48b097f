"""Sends requests to a private server's routes: enough at once to keep it full, and again if they bounce."""

import asyncio
import contextlib
import random
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent import futures
from contextvars import ContextVar
from typing import Any, NamedTuple

import aiohttp
import msgspec

from podline.cluster.offline.process import ServerProcess, allow_open_files

_TRIES = 8  # for a request that fails although the server is up
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5
_FULL_SECONDS = 3600  # for which a full queue may go without any answer
_REQUEST_SECONDS = 24 * 3600  # The server itself ends a request whose replica hangs or stays away.
_BYTES_IN_FLIGHT = 256 << 20
_OTHER_FILES = 256  # that the process may have open besides
_POLL_SECONDS, _CANCEL_SECONDS = 0.5, 10
_JITTER = random.SystemRandom()  # The caller may have seeded the shared one, and count on its draws.
# By socket. They belong to one loop, and several threads may each be running one.
_sessions: ContextVar[dict[str, aiohttp.ClientSession]] = ContextVar("sessions")


class ServerLost(RuntimeError):
    """The server has ended, or has had no replica for longer than --recovery-timeout."""


class HttpAnswer(NamedTuple):
    status: int
    body: bytes

    @property
    def complaint(self) -> str:
        """The message of an answer that is an error."""
        with contextlib.suppress(msgspec.DecodeError, KeyError, TypeError):
            return str(msgspec.json.decode(self.body)["error"]["message"])
        return self.body[:1000].decode(errors="replace")


class Client:
    def __init__(self, server: ServerProcess, most_at_once: int | None = None) -> None:
        self._news, self._ready = server.news, server.ready
        self._most_at_once = most_at_once
        self._open: Counter[str] = Counter()  # requests, by socket
        self._calls: set[object] = set()  # of `run`, from several threads
        self._answered_at = time.monotonic()

    def run[Result](self, work: Coroutine[Any, Any, Result]) -> Result:
        """On a thread and a loop of its own, since the caller's may be running. An interrupt cancels it."""
        outcome: futures.Future[Result] = futures.Future()
        interrupted = threading.Event()

        def run() -> None:
            try:
                outcome.set_result(asyncio.run(self._attend(work, interrupted)))
            except BaseException as error:
                outcome.set_exception(error)

        try:
            self._calls.add(outcome)
            threading.Thread(target=run, name="podline-client", daemon=True).start()
            while not futures.wait([outcome], _POLL_SECONDS).done:  # Some notebooks interrupt with no signal.
                pass
            return outcome.result()
        finally:
            interrupted.set()
            futures.wait([outcome], _CANCEL_SECONDS)
            self._calls.discard(outcome)

    async def for_each[Item](
        self,
        items: Iterable[Item],
        handle: Callable[[Item], Awaitable[None]],
        size_of: Callable[[Item], int] = lambda _: 0,
    ) -> None:
        """Takes the next item only when there is room for it. The first exception ends all."""
        running, held, freed = 0, 0, asyncio.Event()

        async def run(item: Item) -> None:
            nonlocal running, held
            await handle(item)
            running, held = running - 1, held - size_of(item)
            freed.set()

        try:
            async with asyncio.TaskGroup() as tasks:
                for item in items:
                    while running >= self._window() or held > _BYTES_IN_FLIGHT:
                        freed.clear()
                        with contextlib.suppress(TimeoutError):  # Another replica may have come.
                            await asyncio.wait_for(freed.wait(), _POLL_SECONDS)
                    running, held = running + 1, held + size_of(item)
                    tasks.create_task(run(item))
                    await asyncio.sleep(0)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def post(self, path: str, body: bytes) -> HttpAnswer:
        """An outage uses up no tries. It is no fault of the request's, so it ends in `ServerLost`."""
        tries, pause = 0, _FIRST_PAUSE
        while True:
            answer = await self.post_once(path, body)
            now = time.monotonic()
            if answer.status not in (429, 503):
                self._answered_at = now
                return answer
            if not self._news.availability.sockets:
                if now > self._news.changed_at + (seconds := self._ready.recovery_timeout):
                    raise ServerLost(f"No replica has been ready for {seconds:g} s (--recovery-timeout).")
            elif answer.status == 429:  # The queue is full of our own requests, so its turn will come.
                if now > self._answered_at + _FULL_SECONDS:
                    return answer
            elif (tries := tries + 1) == _TRIES:
                return answer
            await asyncio.sleep(pause * (0.5 + _JITTER.random()))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def post_once(self, path: str, body: bytes) -> HttpAnswer:
        if not (sockets := self._news.availability.sockets):
            return HttpAnswer(503, b"No replica is ready.")
        socket = min(sockets, key=self._open.__getitem__)
        self._open[socket] += 1
        try:
            async with self._session(socket).post(f"http://podline{path}", data=body) as response:
                return HttpAnswer(response.status, await response.read())
        except TimeoutError:
            return HttpAnswer(504, b"There was no answer within %d hours." % (_REQUEST_SECONDS // 3600))
        except aiohttp.ClientError as error:
            return HttpAnswer(503, f"The connection to the ingress failed: {error}".encode())
        finally:
            self._open[socket] -= 1

    def _session(self, socket: str) -> aiohttp.ClientSession:
        if socket not in (sessions := _sessions.get()):
            sessions[socket] = aiohttp.ClientSession(
                connector=aiohttp.UnixConnector(socket, limit=0),
                headers={"Authorization": f"Bearer {self._ready.key}", "Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS),
            )
        return sessions[socket]

    def _window(self) -> int:
        """Each request holds a connection."""
        wanted, calls = self._most_at_once or self._news.availability.requests, len(self._calls) or 1
        return max((allow_open_files(calls * wanted + _OTHER_FILES) - _OTHER_FILES) // calls, 1)

    async def _attend[Result](
        self, work: Coroutine[Any, Any, Result], interrupted: threading.Event
    ) -> Result:
        """A request whose connection closes is aborted by the server."""
        sessions: dict[str, aiohttp.ClientSession] = {}
        _sessions.set(sessions)
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS / 5))[0]:
                if self._news.end:
                    raise ServerLost(self._news.end)
                if interrupted.is_set():
                    raise asyncio.CancelledError
            return task.result()
        finally:
            task.cancel()
            await asyncio.wait([task], timeout=_CANCEL_SECONDS)
            for session in sessions.values():
                await session.close()
