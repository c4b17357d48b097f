"""A client that holds thousands of chat streams on one event loop, and only counts their events."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

_OPENING_AT_ONCE = 32
_SECONDS = 120


class Stream(asyncio.Protocol):
    def __init__(self) -> None:
        self.events = 0
        self.tail = b""
        self.started, self.ended = asyncio.Event(), asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b"data: ")
        self.tail = data
        self.started.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()


class Streams:
    def __init__(self, port: int, models: Sequence[str | None] = (None,), prefix: str = "") -> None:
        """Requests take turns among `models`. `prefix` is the application's route."""
        self._port, self._models, self._prefix = port, models, prefix
        self._opening = asyncio.Semaphore(_OPENING_AT_ONCE)
        self._held: list[tuple[asyncio.Transport, Stream]] = []

    @property
    def events(self) -> int:
        if broken := next((stream for _, stream in self._held if stream.ended.is_set()), None):
            raise SystemExit(f"A stream has ended early: {broken.tail[-300:]!r}")
        return sum(stream.events for _, stream in self._held)

    async def hold(self, count: int, tokens: int) -> None:
        """Returns when each has its first token."""
        self._held += await asyncio.gather(*(self._ask(number, tokens) for number in range(count)))

    async def ask_for_one_token(self, count: int) -> None:
        for _, stream in await asyncio.gather(*(self._ask(number, 1) for number in range(count))):
            if b"[DONE]" not in stream.tail and not stream.tail.endswith(b"0\r\n\r\n"):
                raise SystemExit(f"A request failed: {stream.tail[-300:]!r}")

    def close(self) -> None:
        for transport, _ in self._held:
            transport.abort()

    async def _ask(self, number: int, tokens: int) -> tuple[asyncio.Transport, Stream]:
        request: dict[str, Any] = {
            "model": self._models[number % len(self._models)],
            "messages": [{"role": "user", "content": f"Tell story w{number % 200} w{number // 200}."}],
            "max_tokens": tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body = json.dumps(request)
        head = "Host: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
        message = f"POST {self._prefix}/v1/chat/completions HTTP/1.1\r\n{head}"
        message += f"Content-Length: {len(body)}\r\n\r\n{body}"
        async with self._opening, asyncio.timeout(_SECONDS):
            loop = asyncio.get_running_loop()
            transport, stream = await loop.create_connection(Stream, "127.0.0.1", self._port)
            transport.write(message.encode())
            await (stream.ended if tokens == 1 else stream.started).wait()
        return transport, stream
