"""The loop around a replica's scheduler: gives it events and the time, and carries out what it decides."""

import contextlib
import logging
import queue
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from podline.runner.batching.plan import Masks, StepPlan
from podline.runner.kv.spec import Reach
from podline.workers.driver.folder_tier import FolderTier
from podline.workers.driver.pipeline import Pipeline
from podline.workers.driver.prober import Prober
from podline.workers.protocol.admin_tasks import AppliedState, Discard, SleepTask, SwapWeights
from podline.workers.protocol.kv_tiers import RestorePages, StorePages
from podline.workers.protocol.kv_transfer import DropPages, Geometry, PullPages
from podline.workers.protocol.replica_messages import Lend, Prefill, Status, Submit, ToEngine, ToIngress
from podline.workers.scheduler.outbox import Order
from podline.workers.scheduler.request import PROBER, Request
from podline.workers.scheduler.scheduler import (
    Connected,
    Disconnected,
    Event,
    Heard,
    Leave,
    Scheduler,
    Stepped,
)
from podline.workers.scheduler.setup import Grammars, Setup

logger = logging.getLogger("ray.serve")


class ClosableGrammars(Grammars, Protocol):
    def close(self) -> None: ...


class Engine:
    """`run` has a thread to itself. Other threads reach the scheduler only through the inbox.

    `send(client, message)` must not block. `make_grammars` is given the way to report to the scheduler.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        make_grammars: Callable[[Callable[[Event], None]], ClosableGrammars],
        send: Callable[[int, ToIngress], None],
    ) -> None:
        self._pipeline, self._send = pipeline, send
        self._inbox: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self.grammars = make_grammars(self._inbox.put)
        wake = partial(self._inbox.put, None)
        self.scheduler = Scheduler(_setup_for(pipeline, self.grammars, wake))
        self.prober = Prober(pipeline.spec, self._inbox.put)
        self.weights_version = pipeline.spec.weights_version  # The scheduler's is ahead while hosts swap.
        self.last_turn = time.monotonic()
        # A first pipeline may be frozen with the imports, and mustn't keep its engine alive.
        pipeline.failure.add_done_callback(lambda _: wake())

    def run(self) -> None:
        """Ends by raising what the pipeline failed with."""
        while not self._pipeline.failure.done():
            events = self._take_events()
            self.last_turn = time.monotonic()
            orders, messages, warnings = self.scheduler.step(events, self.last_turn)
            for order in orders:
                self._carry_out(order)
            for client, message in messages:
                if client == PROBER:
                    self.prober.hear(message)
                else:
                    self._send(client, message)
            for warning in warnings:
                logger.warning(warning)
        raise self._pipeline.failure.result()

    def close(self) -> None:
        self.prober.close()
        self.grammars.close()
        self.scheduler.tiers.close()

    def connect(self, client: int) -> None:
        self._inbox.put(Connected(client))

    def disconnect(self, client: int) -> None:
        self._inbox.put(Disconnected(client))

    def apply(self, applied: AppliedState) -> None:
        self._inbox.put(applied)

    def leave(self) -> None:
        self._inbox.put(Leave())

    def receive(self, client: int, message: ToEngine) -> None:
        """Called on the client's own thread, which so does the hashing of its prompts."""
        if isinstance(message, Submit | Prefill | Lend):
            self._inbox.put(Request(self._pipeline.spec, client, message))
        else:
            self._inbox.put(Heard(client, message))

    def status(self) -> Status:
        status = self.scheduler.status()
        compiles = sum(heartbeat.compiles_after_warmup for heartbeat in self._pipeline.heartbeats.values())
        counters = status.counters | {"compiles_after_warmup": compiles}
        return replace(status, weights_version=self.weights_version, counters=counters)

    def _take_events(self) -> list[Event]:
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._inbox.get(timeout=self.scheduler.patience))
            events += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [event for event in events if event is not None]

    def _carry_out(self, order: Order) -> None:
        pipeline = self._pipeline
        match order:
            case StepPlan():
                pipeline.submit(order, lambda results: self._inbox.put(Stepped(results)))
            case Masks():
                pipeline.send_masks(order)
            case PullPages() | RestorePages() | StorePages():
                pipeline.copy_pages(order).add_done_callback(lambda copied: self._inbox.put(copied.result()))
            case DropPages():
                pipeline.drop_pages(order)
            case Discard(task_id):
                pipeline.discard(task_id)
            case SwapWeights():
                version = self.scheduler.weights_version
                pipeline.swap(order).add_done_callback(lambda _: setattr(self, "weights_version", version))
            case SleepTask():
                pipeline.ask(order).add_done_callback(lambda _: self._inbox.put(order.sleep))
            case _:
                pipeline.broadcast(order)


def _setup_for(pipeline: Pipeline, grammars: Grammars, wake: Callable[[], None]) -> Setup:
    spec, reports = pipeline.spec, list(pipeline.reports.values())
    config, first = spec.last, reports[0]
    # As with pages on the devices, all hosts get those of the one with the fewest.
    host_slots: dict[Reach, int] = {}
    for reach, count in (each for report in reports for each in report.host_slots):
        host_slots[reach] = min(count, host_slots.get(reach, count))
    at_hand = config.dp * (pipeline.pages + sum(host_slots.values()))
    geometry = Geometry(
        spec.model_id,
        spec.weights_version,
        config.kv_dtype or config.dtype,
        first.backend,
        first.page_layouts,
        spec.limits.page_size,
        config.layer_runs,
    )
    return Setup(
        spec,
        pipeline.pages,
        grammars,
        geometry,
        [holder for report in reports for holder in report.holders],
        host_slots,
        partial(FolderTier, pipeline, at_hand=at_hand, wake=wake) if spec.options.kv_offloading_dir else None,
        has_slow_encoder=first.devices[0].startswith("cpu"),
    )
