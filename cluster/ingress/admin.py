"""Changes a running cluster: proposes an order, waits for every replica to have tried it, and commits."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from podline.cluster.config.pools import Topology
from podline.cluster.config.serve import LoraModule
from podline.cluster.ingress.state_sync import Desk
from podline.cluster.ingress.vetting import vet_adapter, vet_checkpoint
from podline.cluster.routing.replica_set import Fleet, Member
from podline.cluster.state.desired import Orders
from podline.runner.errors import SetupError
from podline.workers.protocol.admin_tasks import AdapterOrder, AnyOrder, Outcome, ProfileOrder, WeightsOrder
from podline.workers.protocol.replica_messages import Refusal

logger = logging.getLogger("ray.serve")

_ADAPTER_SECONDS = 300
_EXPORT_SECONDS = 120  # for writing a profile's last traces
_LEASE_TIMEOUTS = 3  # failure timeouts for which a proposal outlives its ingress
_POLL_SECONDS = 0.05


class Admin:
    def __init__(self, topology: Topology, fleet: Fleet, desk: Desk) -> None:
        self._topology = topology
        self._blueprint = topology.generating
        self._fleet = fleet
        self._desk = desk

    async def load_modules(self, modules: Sequence[LoraModule]) -> None:
        """Acts on what is new in --lora-modules, so a restarted ingress undoes nothing that routes did."""
        known = (await self._desk.refresh()).modules
        new = [await asyncio.to_thread(vet_adapter, m, self._blueprint) for m in modules if m not in known]

        def change(orders: Orders) -> Orders:
            if orders.modules == tuple(modules):
                return orders
            for module in set(orders.modules) - set(modules):
                orders = orders.without_adapter(module.name)
            for adapter in new:
                orders = orders.with_adapter(adapter)
            return replace(orders, modules=tuple(modules))

        await self._desk.amend(change)

    async def load_adapter(self, module: LoraModule, in_place: bool) -> None:
        adapter = await _vetted(_ADAPTER_SECONDS, lambda: vet_adapter(module, self._blueprint))
        async with self._proposed(adapter) as orders:
            if module.name in orders.adapters and not in_place:
                raise Refusal(f"The adapter {module.name!r} is loaded already. load_inplace replaces it.")
            await self._tried_everywhere(adapter, _ADAPTER_SECONDS)
            orders = await self._commit(adapter, lambda orders: orders.with_adapter(adapter))
        await self._known_to_ingresses(orders)
        logger.info("Loaded the adapter %r", module.name)

    async def unload_adapter(self, name: str) -> None:
        def change(orders: Orders) -> Orders:
            if name not in orders.adapters:
                raise Refusal(f"No adapter is named {name[:256]!r}.", "lora_name", status=404)
            return orders.without_adapter(name)

        await self._known_to_ingresses(await self._desk.amend(change))
        logger.info("Unloaded the adapter %r", name)

    async def update_weights(
        self, path: str, revision: str | None, read_seconds: float, hold_seconds: float
    ) -> tuple[int, list[str]]:
        """The new version, and the replicas that get no requests because they have yet to swap."""
        source = await _vetted(read_seconds, lambda: vet_checkpoint(path, revision, self._blueprint))
        weights = WeightsOrder(source, (await self._desk.refresh()).weights_version + 1)
        async with self._proposed(weights) as orders:
            if orders.weights_version >= weights.version:
                raise Refusal("Another update of the weights came first.", status=409)
            await self._tried_everywhere(weights, read_seconds)
            hold = await self._commit(weights, lambda orders: replace(orders, hold_for=weights))

            def busy() -> list[str]:
                stances = self._desk.stances.items()
                return [name for name, s in stances if s.revision < hold.revision or not s.quiet]

            def behind() -> list[str]:
                return [m.record.id for m in self._ready() if m.status.weights_version < weights.version]

            if await _wait_for_none(busy, hold_seconds):
                message = f"Requests were still running after {hold_seconds:g} s, so nothing has changed."
                raise Refusal(message, "hold_timeout", status=504)
            await self._commit(weights, lambda orders: replace(orders, weights=weights))
            logger.info("Version %d of the weights is %r", weights.version, source.name)
            return weights.version, await _wait_for_none(behind, self._fleet.timeout)

    async def profile(self, order: ProfileOrder) -> dict[str, Outcome]:
        """By replica. One that fails or is lost doesn't spoil the others' traces."""
        if not (replicas := [member.record.id for member in self._ready()]):
            raise Refusal("No replica is ready.", status=503)
        outcomes: dict[str, Outcome] = {}

        def tracing() -> list[str]:
            records = [member.record for member in self._ready()]
            outcomes.update({r.id: r.outcomes[order.token] for r in records if order.token in r.outcomes})
            return [r.id for r in records if r.id in replicas and r.id not in outcomes]

        async with self._proposed(order):
            await _wait_for_none(tracing, order.seconds + _EXPORT_SECONDS)
        return dict.fromkeys(replicas, Outcome(order.token, "It did not report its traces.")) | outcomes

    def _ready(self) -> list[Member]:
        return [member for role in self._topology.blueprints for member in self._fleet.ready(role)]

    @contextlib.asynccontextmanager
    async def _proposed(self, order: AnyOrder) -> AsyncIterator[Orders]:
        """A proposal is also the lock on its subject."""

        def extend(orders: Orders) -> Orders:
            end = time.time() + _LEASE_TIMEOUTS * self._fleet.timeout
            return replace(orders, proposals=orders.proposals | {order: end})

        def propose(orders: Orders) -> Orders:
            if _subject(order) in map(_subject, orders.proposals):
                raise Refusal(f"Another call is busy with {_subject(order)}.", status=409)
            return extend(orders)

        async def renew() -> None:
            while True:
                await asyncio.sleep(self._fleet.timeout / 2)
                with contextlib.suppress(Refusal):
                    await self._commit(order, extend)

        orders = await self._desk.amend(propose)
        renewal = asyncio.create_task(renew())
        try:
            yield orders
        finally:
            renewal.cancel()
            await self._desk.amend(lambda orders: orders.without_proposal(order))

    async def _commit(self, order: AnyOrder, change: Callable[[Orders], Orders]) -> Orders:
        def checked(orders: Orders) -> Orders:
            if orders.proposals.get(order, 0) < time.time():
                raise Refusal(f"This ingress stalled, and lost its lock on {_subject(order)}.", status=503)
            return change(orders)

        return await self._desk.amend(checked)

    async def _tried_everywhere(self, order: AnyOrder, seconds: float) -> None:
        def trying() -> list[str]:
            if not self._fleet.ready(self._blueprint.role):
                raise Refusal("No replica is ready, so nothing has changed.", status=503)
            records = [member.record for member in self._ready()]
            for record in records:
                if (outcome := record.outcomes.get(order.token)) and outcome.error:
                    raise Refusal(f"Replica {record.id} can't load {_subject(order)}: {outcome.error}")
            return [record.id for record in records if order.token not in record.outcomes]

        if slow := await _wait_for_none(trying, seconds):
            message = f"{', '.join(slow)} did not read {_subject(order)} within {seconds:g} s"
            raise Refusal(f"{message}, so nothing has changed.", status=504)

    async def _known_to_ingresses(self, orders: Orders) -> None:
        """The caller's next request may reach any of them."""

        def unaware() -> list[str]:
            return [name for name, stance in self._desk.stances.items() if stance.revision < orders.revision]

        await _wait_for_none(unaware, self._fleet.timeout)


def _subject(order: AnyOrder) -> str:
    if isinstance(order, AdapterOrder):
        return f"the adapter {order.name!r}"
    return "the weights" if isinstance(order, WeightsOrder) else "the profiler"


async def _vetted[T](seconds: float, vet: Callable[[], T]) -> T:
    try:
        return await asyncio.wait_for(asyncio.to_thread(vet), seconds)
    except SetupError as error:
        raise Refusal(str(error)) from None
    except TimeoutError:
        raise Refusal(f"The files could not be read within {seconds:g} s.", status=504) from None


async def _wait_for_none(laggards: Callable[[], list[str]], seconds: float) -> list[str]:
    """Those that are left when the time is up."""
    deadline = time.monotonic() + seconds
    while (left := laggards()) and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    return left
