"""Streams background responses from the store, wherever they run. One call reads for all of them."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable

from starlette.responses import StreamingResponse

from podline.cluster.ingress.stored.link import StorageLink
from podline.cluster.routing.gate import STOPPING
from podline.cluster.state.events import END, error_event
from podline.cluster.state.storage_calls import News, ReadEvents
from podline.workers.protocol.replica_messages import Refusal

_POLL_SECONDS = 0.05
_AT_ONCE = 1000
_SILENT_SECONDS = 15  # after which a comment keeps proxies from closing the connection


class Streams:
    def __init__(self, storage: StorageLink, is_stopping: Callable[[], bool]) -> None:
        self._storage, self._is_stopping = storage, is_stopping
        # Only those whose clients have taken all that there was, so a slow one costs no memory.
        self._readers: dict[asyncio.Future[News | Refusal], tuple[str, int]] = {}
        self._has_readers = asyncio.Event()

    def response(self, key: str, after: int) -> StreamingResponse:
        return StreamingResponse(self._follow(key, after), media_type="text/event-stream")

    async def run(self) -> None:
        while True:
            await self._has_readers.wait()
            self._has_readers.clear()
            readers, self._readers = self._readers, {}
            for some in itertools.batched(readers, _AT_ONCE):
                for reader, outcome in zip(
                    some, await self._read([readers[each] for each in some]), strict=True
                ):
                    if not reader.done():
                        reader.set_result(outcome)
            await asyncio.sleep(_POLL_SECONDS)

    async def _read(self, cursors: list[tuple[str, int]]) -> list[News | Refusal]:
        try:
            if self._is_stopping():
                raise Refusal(f"{STOPPING} The response goes on when it is back.", status=503)
            found = await self._storage.call(ReadEvents("(streams)", cursors), is_patient=True)
        except Refusal as refusal:
            return [refusal] * len(cursors)
        return [news or Refusal("The response has been deleted.", status=404) for news in found]

    async def _follow(self, key: str, after: int) -> AsyncIterator[bytes]:
        """An error here is the stream's alone. It repeats the last number, from which a client can go on."""
        due = time.monotonic() + _SILENT_SECONDS
        while True:
            self._readers[reader := asyncio.get_running_loop().create_future()] = key, after
            self._has_readers.set()
            if isinstance(news := await reader, Refusal):
                yield error_event(after, str(news), news.status)
                return
            if news.events or time.monotonic() > due:
                yield news.events or b":" + END
                after, due = news.last, time.monotonic() + _SILENT_SECONDS
            if news.has_ended:
                return
