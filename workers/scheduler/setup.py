"""What a scheduler is told of the replica around it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from podline.runner.kv.spec import Reach
from podline.workers.config.replica_spec import STATES_IN_FLIGHT, ReplicaSpec
from podline.workers.protocol.kv_tiers import RestorePages
from podline.workers.protocol.kv_transfer import Geometry, Transfer
from podline.workers.protocol.stage_messages import Holder

if TYPE_CHECKING:
    from podline.workers.scheduler.kv.tiers import Folder
    from podline.workers.scheduler.request import Request

Fetch = Transfer | RestorePages


class Grammars(Protocol):
    """The state of each request's grammar and thinking budget. No call waits."""

    def compile(self, request: "Request") -> None:
        """A `Compiled` event follows, unless the request is forgotten first."""

    def forget(self, request: "Request") -> None: ...
    def accept(self, request: "Request", tokens: list[int]) -> bool: ...
    def masks(self, drafts: Mapping["Request", list[int]]) -> np.ndarray:
        """[requests, window, words]: what each allows next, and after each of its drafts."""

    def masked_from(self, request: "Request") -> int:
        """For one with a thinking budget: no token before this position needs a mask."""


@dataclass(frozen=True)
class Setup:
    spec: ReplicaSpec
    pages: int  # of each rank, with the null page
    grammars: Grammars
    geometry: Geometry
    holders: Sequence[Holder] = ()
    host_slots: Mapping[Reach, int] = field(default_factory=dict)  # for each rank
    open_folder: "Callable[[int], Folder] | None" = None  # for a version of the weights
    has_slow_encoder: bool = False  # for images

    def holders_of(self, rank: int) -> tuple[Holder, ...]:
        return tuple(holder for holder in self.holders if holder.rank == rank)

    def within_window[Entry](self, size: int, queue: Iterable[tuple[Entry, Fetch]]) -> Iterator[Entry]:
        """Pages in flight are copies, so both sides keep them within a window. The first always fits."""
        reaches, taken = self.spec.last.cache_groups.reaches, 0.0
        for entry, fetch in queue:
            pages = sum(
                len(ids) * reaches.count(each) for each, ids, _ in fetch.stretches if not each.recurrent
            )
            has_state = any(each.reach.recurrent for each in fetch.stretches)
            share = max(pages, size / STATES_IN_FLIGHT * has_state)  # A state takes a fixed part.
            if taken and taken + share > size:
                return
            taken += share
            yield entry
