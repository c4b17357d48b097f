"""Has one pipeline carry out the standing orders, and reports how each of them went."""

import logging
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from podline.cluster.state.desired import Orders
from podline.workers.driver.pipeline import Pipeline
from podline.workers.protocol.admin_tasks import (
    AdapterOrder,
    AnyOrder,
    Outcome,
    ProfileOrder,
    Stock,
    WeightsOrder,
)

logger = logging.getLogger("ray.serve")

_POLL_SECONDS = 0.25


class Steward:
    def __init__(
        self,
        replica_id: str,
        pipeline: Pipeline,
        hand_over: Callable[[Stock], None],
        report: Callable[[dict[int, Outcome]], None],
    ) -> None:
        self._replica_id = replica_id
        self._pipeline = pipeline
        self._hand_over = hand_over
        self._report = report
        self._asked: dict[int, Future[Outcome]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._stock = Stock()
        self.orders = Orders()

    def run(self, read_orders: Callable[[], Orders]) -> None:
        """Ends with the pipeline."""
        while not self._pipeline.failure.done():
            try:
                self.orders = read_orders()
            except Exception as error:  # The last ones still stand.
                logger.warning("Could not read the orders: %r", error)
            self._follow(self.orders)
            awaited: list[Future[Any]] = [self._pipeline.failure]
            awaited += (future for token, future in self._asked.items() if token not in self._outcomes)
            futures.wait(awaited, _POLL_SECONDS, futures.FIRST_COMPLETED)

    def _follow(self, orders: Orders) -> None:
        standing = orders.standing
        self._asked = {token: self._asked.get(token) or self._ask(order) for token, order in standing.items()}
        outcomes = {token: future.result() for token, future in self._asked.items() if future.done()}
        ready = {token for token, outcome in outcomes.items() if not outcome.error}
        stock = Stock(
            tokens=frozenset(standing),
            adapters=frozenset(token for token in ready if isinstance(standing[token], AdapterOrder)),
            weights=orders.weights if orders.weights and orders.weights.token in ready else None,
        )
        if stock != self._stock:
            self._stock = stock
            self._hand_over(stock)
        if outcomes != self._outcomes:
            for token in outcomes.keys() - self._outcomes.keys() - ready:
                logger.warning("Replica %s failed an order: %r", self._replica_id, outcomes[token].error)
            self._outcomes = outcomes
            self._report(outcomes)
        if orders.weights and (outcome := outcomes.get(orders.weights.token)) and outcome.error:
            # It would never get a request again. Its successor loads these weights from the start.
            self._pipeline.close(f"version {orders.weights_version} of the weights failed: {outcome.error}")

    def _ask(self, order: AnyOrder) -> Future[Outcome]:
        if isinstance(order, WeightsOrder) and order.version <= self._pipeline.blueprint.weights_version:
            started_with_them: Future[Outcome] = Future()
            started_with_them.set_result(Outcome(order.token))
            return started_with_them
        if isinstance(order, ProfileOrder):
            order = replace(order, folder=order.folder / self._replica_id)
        return self._pipeline.ask(order)
