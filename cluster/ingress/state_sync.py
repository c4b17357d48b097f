"""Where an ingress follows the standing orders, and changes them."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from podline.cluster.ingress.admission import Door
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import Fleet
from podline.cluster.state.desired import Orders
from podline.cluster.state.records import Stance
from podline.cluster.state.registry import Registry
from podline.workers.protocol.admin_tasks import AdapterOrder
from podline.workers.protocol.replica_messages import Refusal

logger = logging.getLogger("ray.serve")

POLL_SECONDS = 0.25


class Desk:
    def __init__(
        self, ingress_id: str, registry: Registry, fleet: Fleet, door: Door, dispatcher: Dispatcher
    ) -> None:
        self._id = ingress_id
        self._registry = registry
        self._fleet = fleet
        self._door = door
        self._dispatcher = dispatcher
        self.offer_adapters: Callable[[Iterable[AdapterOrder]], None] = lambda adapters: None

    @property
    def stance(self) -> Stance:
        in_use = frozenset(filter(None, (flight.job.adapter for flight in self._dispatcher.flights.values())))
        return Stance(self._fleet.orders.revision, self._door.quiet, in_use)

    @property
    def stances(self) -> dict[str, Stance]:
        """Of every ingress that is alive."""
        return self._fleet.stances() | {self._id: self.stance}

    async def amend(self, change: Callable[[Orders], Orders]) -> Orders:
        """`change` runs on another thread, perhaps more than once."""
        try:
            async with asyncio.timeout(self._fleet.timeout):
                orders = await asyncio.to_thread(self._registry.amend, change)
        except TimeoutError:
            raise Refusal("Ray's key-value store does not answer.", status=503) from None
        if orders.revision > self._fleet.orders.revision:
            self._fleet.orders = orders
            self.offer_adapters(orders.adapters.values())
        self._door.hold(self._fleet.orders.hold)
        return orders

    async def refresh(self) -> Orders:
        """Also clears away the orders whose time is over."""
        in_use = {token for stance in self.stances.values() for token in stance.adapters_in_use}
        return await self.amend(lambda orders: orders.tidied(in_use))

    async def watch(self) -> None:
        while True:
            try:
                await self.refresh()
            except Exception as error:
                logger.warning("Could not read the orders: %r", error)
                self._door.hold(self._fleet.orders.hold)  # A hold lapses all the same.
            await asyncio.sleep(POLL_SECONDS)
