"""What the two kinds of job have in common."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from starlette.types import ASGIApp

from podline.cluster.ingress.stored.link import StorageLink
from podline.cluster.state.storage_calls import Advance, Results, Ticket
from podline.workers.config.tenant import Tenant

PASSING = 429, 503  # statuses after which a later try may succeed
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5


class Workplace(NamedTuple):
    app: ASGIApp
    storage: StorageLink
    find_tenant: Callable[[str], Tenant | None]
    note_progress: Callable[["Job"], None]
    note_room: Callable[[], None]  # for another job


class Job(ABC):
    def __init__(self, ticket: Ticket, tenant: str, place: Workplace) -> None:
        self.ticket, self._tenant, self._place = ticket, tenant, place

    @abstractmethod
    async def run(self) -> None:
        """If it returns before its end, the job is given back, for any ingress to go on with."""

    @abstractmethod
    def take_progress(self) -> Advance | Results | None:
        """What it has gained since the last call."""

    async def _find_tenant(self) -> Tenant:
        """The work of one that has been removed or suspended waits, in case that was a mistake."""
        while (tenant := self._place.find_tenant(self._tenant)) is None:
            await asyncio.sleep(_LONGEST_PAUSE)
        return tenant


def pauses() -> Iterator[float]:
    seconds = _FIRST_PAUSE
    while True:
        yield seconds * (0.5 + random.random())
        seconds = min(2 * seconds, _LONGEST_PAUSE)
