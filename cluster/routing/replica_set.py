"""An ingress's view of the replicas: finds them in the registry, and keeps a link to each."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from podline.cluster.config.pools import Topology
from podline.cluster.routing.router import PrefixIndex
from podline.cluster.state.desired import Orders
from podline.cluster.state.records import Record, Stance, State
from podline.cluster.state.registry import Registry
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.link import AsyncLink, LinkLost
from podline.workers.protocol.replica_messages import Farewell, Status

logger = logging.getLogger("ray.serve")

_POLL_SECONDS = 0.25
_FORGET_AFTER = 3  # failure timeouts without a beat


@dataclass(eq=False)
class Member:
    """One epoch of one replica, for as long as our link to it lasts."""

    record: Record
    link: AsyncLink
    engine_index: int
    prefixes: PrefixIndex
    status: Status = field(default_factory=Status)
    last_status: float = 0.0  # 0 until it has first been heard
    turn: int = 0
    # Our requests there, each with the prompt tokens that it still has to compute.
    backlog: dict[str, int] = field(default_factory=dict)
    # What other ingresses have there, which we know only as of the last status.
    others_requests: int = 0
    others_tokens: int = 0

    def hear(self, status: Status) -> None:
        if status.weights_version != self.status.weights_version:
            self.prefixes.clear()
        self.status, self.last_status = status, time.monotonic()
        self.others_requests = max(status.running + status.waiting - len(self.backlog), 0)
        self.others_tokens = max(status.waiting_tokens - sum(self.backlog.values()), 0)

    @property
    def requests(self) -> int:
        return len(self.backlog) + self.others_requests

    @property
    def slots(self) -> int:
        return self.record.slots

    @property
    def waiting_tokens(self) -> int:
        return sum(self.backlog.values()) + self.others_tokens

    @property
    def kv_usage(self) -> float:
        return self.status.kv_usage


class Fleet:
    def __init__(self, registry: Registry, topology: Topology) -> None:
        self._registry = registry
        self._topology = topology
        self.timeout = topology.generating.options.failure_timeout
        self.orders = Orders()
        self.records: dict[str, Record] = {}
        self.members: dict[str, Member] = {}
        self.on_message: Callable[[Member, Any], None] = lambda member, message: None
        self.on_lost: Callable[[Member, bool], None] = lambda member, crashed: None
        self.on_poll: Callable[[], None] = lambda: None
        self._last_beats: dict[str, float] = {}
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._lost: dict[str, str] = {}
        self._opened = False  # Every initial replica has been ready, here or for an earlier ingress.

    def ready(self, role: Role) -> list[Member]:
        return [
            member
            for member in self.members.values()
            if member.record.role == role and member.record.state == State.READY and member.last_status
        ]

    def stances(self) -> dict[str, Stance]:
        """Of the ingresses that still report."""
        since = time.monotonic() - self.timeout
        return {r.id: r.stance for r in self.records.values() if r.stance and self._last_beats[r.id] > since}

    def _note_opening(self) -> None:
        self._opened = (
            self._opened
            or all(len(self.ready(role)) >= scale.least for role, scale in self._topology.scales.items())
            or any(member.status.has_served for member in self.members.values())
        )

    @property
    def healthy(self) -> bool:
        """A decode replica can do without the prefill pool."""
        return self._opened and bool(self.ready(self._topology.generating.role))

    def describe(self) -> list[dict[str, Any]]:
        return [self._describe(record) for record in self.records.values() if record.role]

    def _describe(self, record: Record) -> dict[str, Any]:
        member = self.members.get(record.id)
        status, state, detail = member.status if member else Status(), record.state, record.detail
        if not (member and member.last_status):
            if time.monotonic() - self._last_beats[record.id] > self.timeout:
                state, detail = State.FAILED, self._lost.get(record.id, "stopped reporting")
            elif state == State.READY:
                state, detail = (
                    (State.FAILED, self._lost[record.id])
                    if record.id in self._lost
                    else (State.STARTING, detail)
                )
        adapters = sorted((name, adapter.token) for name, adapter in self.orders.adapters.items())
        errors = {token: outcome.error for token, outcome in record.outcomes.items() if outcome.error}
        return {
            "id": record.id,
            "role": record.role,
            "state": state,
            "detail": detail,
            "epoch": record.epoch,
            "pid": record.pid,
            "engine": member.engine_index if member else None,
            "running": status.running,
            "waiting": status.waiting,
            "kv_usage": status.kv_usage,
            "weights_version": status.weights_version if member and member.last_status else None,
            "adapters": [name for name, token in adapters if token in status.adapters],
            "adapter_errors": {name: errors[token] for name, token in adapters if token in errors},
            "stages": record.stages,
        }

    async def watch(self) -> None:
        while True:
            try:
                self._take_in(await asyncio.wait_for(asyncio.to_thread(self._registry.read), self.timeout))
            except Exception as error:  # Requests go on over the links that exist.
                logger.warning("Could not read the replicas' records: %r", error)
            self.on_poll()
            await asyncio.sleep(_POLL_SECONDS)

    def _take_in(self, records: list[Record]) -> None:
        now, known = time.monotonic(), self.records
        self.records = {record.id: record for record in records}
        self._last_beats = {
            r.id: self._last_beats[r.id] if r.id in known and known[r.id].beat == r.beat else now
            for r in records
        }
        self._lost = {
            key: reason
            for key, reason in self._lost.items()
            if key in self.records and self.records[key].endpoint
        }
        for record in records:
            member = self.members.get(record.id)
            if member and member.record.endpoint == record.endpoint:
                member.record = record
            elif now - self._last_beats[record.id] > _FORGET_AFTER * self.timeout:
                asyncio.get_running_loop().run_in_executor(None, self._registry.remove, record.id)
            elif record.state == State.READY and record.endpoint and record.id not in self._readers:
                self._readers[record.id] = asyncio.create_task(self._follow(record))

    async def _follow(self, record: Record) -> None:
        assert record.endpoint is not None
        try:
            link = await AsyncLink.connect(record.endpoint)
        except OSError:
            self._lost.setdefault(record.id, "does not answer")
            del self._readers[record.id]
            return
        taken = {member.engine_index for member in self.members.values()}
        index = next(index for index in itertools.count() if index not in taken)
        pages = record.kv_tokens // self._topology.generating.limits.page_size
        member = self.members[record.id] = Member(record, link, index, PrefixIndex(pages))
        crashed = False
        try:
            crashed = await self._read(member)
            self._lost[record.id] = "lost its pipeline"
        except TimeoutError:
            self._lost[record.id] = f"was silent for {self.timeout:g} s"
        except LinkLost as error:
            crashed, self._lost[record.id] = True, str(error)
        finally:
            link.close()
            del self.members[record.id], self._readers[record.id]
            self.on_lost(member, crashed)

    async def _read(self, member: Member) -> bool:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(self.timeout) as silence:
            while not isinstance(message := await member.link.receive(), Farewell):
                self.on_message(member, message)
                if isinstance(message, Status):
                    silence.reschedule(loop.time() + self.timeout)
                    member.hear(message)
                    self._note_opening()
                    self._lost.pop(member.record.id, None)
                    self.on_poll()
        return message.crashed
