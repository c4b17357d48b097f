"""Pages on their way into the pool, from another replica or from a tier, a segment at a time."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from podline.workers.driver.kv.window import Fetch, within_window
from podline.workers.driver.pipeline import Pipeline
from podline.workers.protocol.kv_tiers import Tier
from podline.workers.protocol.kv_transfer import Copied, PageTables, PlacePages, Transfer
from podline.workers.protocol.replica_messages import RequestNews, Wanted

logger = logging.getLogger("ray.serve")


@dataclass
class Load:
    rank: int
    page_ids: PageTables
    source: Tier  # Each has a window of its own, so that one that hangs holds up no other.
    fetches: list[Fetch]  # those that are still to come, the largest first
    on_end: Callable[["Load"], None]
    failure: str | None = None
    deadline: float = 0.0
    asked_at: float | None = None
    bytes: int = 0
    seconds: float = 0.0


class Loads:
    """`later(action, *arguments)` has the engine's thread run an action."""

    def __init__(
        self, pipeline: Pipeline, tell: Callable[[RequestNews], None], later: Callable[..., None]
    ) -> None:
        self._pipeline = pipeline
        self._tell = tell
        self._later = later
        self._seconds = pipeline.spec.options.kv_transfer_timeout
        self._open: dict[str, Load] = {}
        self._ended: set[str] = set()
        self._failed: set[str] = set()

    def start(self, request_id: str, load: Load, seconds: float = math.inf) -> None:
        load.deadline, self._open[request_id] = time.monotonic() + min(seconds, self._seconds), load
        self._fetch_what_fits(load.source)

    def abandon(self, request_id: str, reason: str | None) -> None:
        """Without a reason the request itself has ended. With one, it computes what the pages held."""
        if load := self._open.get(request_id):
            if load.asked_at is not None:
                self._pipeline.drop_pages(load.fetches[0])
            if reason:
                logger.warning("Computing a prompt here after all: %s", reason)
            load.failure = reason
            self._failed.add(request_id)
            self._end(request_id)

    def refuse(self, request_id: str) -> None:
        """Its pages are gone before they were asked for, and vLLM is to look again."""
        self._ended.add(request_id)
        self._failed.add(request_id)

    def expire(self, now: float) -> None:
        for request_id in [key for key, load in self._open.items() if load.deadline < now]:
            self.abandon(request_id, "its pages did not arrive in time")

    def take_news(self) -> tuple[set[str], set[str]]:
        """Since the last call: the loads that have ended, and those of them that failed."""
        news, self._ended, self._failed = (self._ended, self._failed), set(), set()
        return news

    def _note_copied(self, request_id: str, copying: Future[Copied]) -> None:
        load, (fetch_id, size, error), now = self._open.get(request_id), copying.result(), time.monotonic()
        if load is None or load.fetches[0].id != fetch_id:
            return
        if error:
            self.abandon(request_id, error)
            return
        # Stages run what they are sent in order, so any later step finds the pages in place.
        self._pipeline.broadcast(PlacePages(load.fetches.pop(0).id, load.rank, load.page_ids))
        load.bytes, load.seconds = load.bytes + size, load.seconds + now - (load.asked_at or now)
        if load.fetches:  # At once, since asking for the next is what frees the last in the sender's window.
            self._ask(request_id, load)
        else:
            self._end(request_id)

    def _end(self, request_id: str) -> None:
        load = self._open.pop(request_id)
        self._ended.add(request_id)
        load.on_end(load)
        self._fetch_what_fits(load.source)

    def _fetch_what_fits(self, source: Tier) -> None:
        spec = self._pipeline.spec
        queue = ((key, load.fetches[0]) for key, load in self._open.items() if load.source == source)
        size = spec.transfer_window if source == Tier.PEER else spec.segment_window
        for request_id in within_window(spec, size, queue):
            if (load := self._open[request_id]).asked_at is None:
                self._ask(request_id, load)

    def _ask(self, request_id: str, load: Load) -> None:
        load.asked_at = time.monotonic()
        if isinstance(fetch := load.fetches[0], Transfer):
            self._tell(Wanted(request_id, fetch))
        copying = self._pipeline.copy_pages(fetch)
        copying.add_done_callback(partial(self._later, self._note_copied, request_id))
