"""What administrators have asked of a model. It is one value, which replicas and ingresses follow.

A change is first proposed, so that every replica can try it, and only then made.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple, Self

import msgspec

from podline.workers.protocol.admin_tasks import (
    AWAKE,
    AdapterTask,
    AdminTask,
    Sleep,
    WeightsTask,
    new_task_id,
)

# For requests that have chosen an adapter, but have not reached a dispatcher yet.
_RETIREMENT_SECONDS = 5


class PauseMode(StrEnum):
    """What becomes of running requests. New ones are refused, except with KEEP."""

    ABORT = "abort"
    WAIT = "wait"
    KEEP = "keep"


class AbortTask(NamedTuple):
    """An order to end requests, which each ingress carries out once."""

    id: int
    request_ids: tuple[str, ...] | None  # None means all.
    until: float


class Turns(NamedTuple):
    """Replicas change to new weights in two groups, so that one of them always takes new calls.

    The `first` get no new requests, and change when they have none. Then new calls get the new weights, and
    the `last` change when the calls that began with the old ones have ended.
    """

    task: WeightsTask
    first: frozenset[str]
    last: frozenset[str]
    is_open: bool = False  # New calls get the new weights.


class Tuning(NamedTuple):
    """What administrators have put on top of a model's first weights. The database keeps it."""

    weights: WeightsTask | None
    adapters: dict[str, AdapterTask]
    modules: dict[str, str]  # the --lora-modules that have been acted on: by name, which files they were


@dataclass(frozen=True)
class DesiredState:
    """Times are by the wall clock, on which the ingresses' nodes have to agree within a second or so."""

    serial: int = 0
    base: str = ""  # the first weights, to which `weights` and `adapters` belong
    other_bases: dict[str, Tuning] = field(default_factory=dict)  # while a roll-out changes them
    weights: WeightsTask | None = None
    adapters: dict[str, AdapterTask] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)
    # Unloaded adapters stay on the stages until this time, and for as long as requests use them.
    retired: dict[AdapterTask, float] = field(default_factory=dict)
    # Each lapses at this time, unless the ingress that made it renews it.
    proposals: dict[AdminTask, float] = field(default_factory=dict)
    pause_for: WeightsTask | None = None  # The cluster pauses to swap to these, while their proposal stands.
    turns: Turns | None = None  # Or its replicas take turns, for as long.
    sleep: Sleep = AWAKE
    stop_at: float | None = None  # With it, new requests are refused. Those that still run then are ended.
    pause: PauseMode | None = None  # that an administrator has asked for
    aborts: tuple[AbortTask, ...] = ()

    @property
    def weights_version(self) -> int:
        return self.weights.version if self.weights else 0

    @property
    def pause_in_force(self) -> PauseMode | None:
        """A swap of the weights is a pause too, during which new requests wait and are not refused."""
        return self.pause or (PauseMode.WAIT if self.is_updating else None)

    @property
    def is_updating(self) -> bool:
        return self.pause_for is not None and self.proposals.get(self.pause_for, 0) > time.time()

    @property
    def turns_in_force(self) -> Turns | None:
        return self.turns if self.turns and self.proposals.get(self.turns.task, 0) > time.time() else None

    @property
    def has_arrays(self) -> bool:
        """Whether something would be lost with the last replica."""
        return any(task and task.arrays for task in (self.weights, *self.adapters.values()))

    @property
    def standing(self) -> dict[int, AdminTask]:
        """All that stages are to have carried out, by id."""
        desired = [self.weights, *self.adapters.values(), *self.retired, *self.proposals]
        return {task.id: task for task in desired if task}

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.weights, self.adapters, self.modules)

    def on(self, base: str) -> Self:
        """As it holds for the replicas and requests of these first weights."""
        if base == self.base:
            return self
        others = self.other_bases | {self.base: self.tuning}
        weights, adapters, modules = others.pop(base, Tuning(None, {}, {}))
        theirs = replace(self, base=base, other_bases=others, proposals={}, retired={})
        return replace(theirs, weights=weights, adapters=adapters, modules=modules)

    def with_modules(self, adapters: Sequence[AdapterTask]) -> Self:
        """Acts on what is new in --lora-modules, so a restart undoes nothing that routes did."""
        modules, desired = {each.name: f"{each.digest} {each.source.name}" for each in adapters}, self
        for name in self.modules.keys() - modules.keys():
            desired = desired.without_adapter(name)
        for adapter in adapters:
            if self.modules.get(adapter.name) != modules[adapter.name]:
                desired = desired.with_adapter(msgspec.structs.replace(adapter, id=new_task_id()))
        return replace(desired, modules=modules)

    def with_adapter(self, adapter: AdapterTask) -> Self:
        rest = self.without_adapter(adapter.name)
        return replace(rest, adapters=rest.adapters | {adapter.name: adapter})

    def without_adapter(self, name: str) -> Self:
        adapters = dict(self.adapters)
        if (gone := adapters.pop(name, None)) is None:
            return self
        retired = self.retired | {gone: time.time() + _RETIREMENT_SECONDS}
        return replace(self, adapters=adapters, retired=retired)

    def without_proposal(self, task: AdminTask) -> Self:
        return replace(self, proposals={key: end for key, end in self.proposals.items() if key != task})

    def tidied(self, adapters_in_use: Collection[int]) -> Self:
        """Without the aborts, proposals and unloaded adapters whose time is over."""
        now = time.time()
        return replace(
            self,
            aborts=tuple(task for task in self.aborts if task.until > now),
            proposals={task: end for task, end in self.proposals.items() if end > now},
            retired={a: end for a, end in self.retired.items() if end > now or a.id in adapters_in_use},
        )
