"""Carries out orders on one host of a stage, beside its steps. An order that fails harms nothing else."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from podline.runner.errors import SetupError
from podline.runner.loading.weights import Update
from podline.runner.models.audit import tensors_of
from podline.runner.stage import Stage
from podline.workers.config.replica_spec import Blueprint
from podline.workers.host.adapter_files import fetch_adapter
from podline.workers.protocol.admin_tasks import (
    AdapterOrder,
    AnyOrder,
    Discard,
    Outcome,
    ProfileOrder,
    SwapWeights,
    Trace,
    WeightsOrder,
)
from podline.workers.protocol.link import LinkLost
from podline.workers.stage.profiler import Profiler

_THREADS = 6  # A profile and a checkpoint may take minutes, and adapters shouldn't wait for them.


class Chores:
    """`handle` runs on the launch thread, so a swap or a discard has its place among the steps."""

    def __init__(
        self, blueprint: Blueprint, stage: Stage, profiler: Profiler, report: Callable[[Outcome], None]
    ) -> None:
        self._blueprint = blueprint
        self._stage = stage
        self._profiler = profiler
        self._report = report
        self._threads = ThreadPoolExecutor(_THREADS, "chore")
        self._started: dict[int, tuple[AnyOrder, Future[None]]] = {}
        self._updates: dict[int, Update] = {}

    def handle(self, message: AnyOrder | SwapWeights | Discard) -> None:
        match message:
            case SwapWeights(token):
                self._stage.apply_update(self._updates.pop(token))
            case Discard(token):
                if token in self._started:
                    order, work = self._started.pop(token)
                    work.cancel()
                    self._profiler.cancel(token)
                    work.add_done_callback(lambda _: self._free(order))
            case order:
                self._started[order.token] = order, self._threads.submit(self._attempt, order)

    def _attempt(self, order: AnyOrder) -> None:
        try:
            outcome = Outcome(order.token, traces=self._carry_out(order))
        except SetupError as error:
            outcome = Outcome(order.token, str(error))
        except Exception as error:
            outcome = Outcome(order.token, f"{type(error).__name__}: {error}")
        with contextlib.suppress(LinkLost):
            self._report(outcome)

    def _carry_out(self, order: AnyOrder) -> tuple[Trace, ...]:
        match order:
            case AdapterOrder():
                adapter = fetch_adapter(order.source, self._blueprint)
                if adapter.digest != order.digest:
                    raise SetupError(f"The files of {order.source.name} differ from those that were loaded.")
                assert self._stage.adapters is not None
                self._stage.adapters.stock(order.token, adapter)
            case WeightsOrder():
                checkpoint = order.source.checkpoint(tensors_of(self._stage.config))
                self._updates[order.token] = self._stage.read_update(checkpoint)
            case ProfileOrder():
                return self._profiler.capture(order)
        return ()

    def _free(self, order: AnyOrder) -> None:
        self._updates.pop(order.token, None)
        if isinstance(order, AdapterOrder) and self._stage.adapters:
            self._stage.adapters.drop(order.token)
