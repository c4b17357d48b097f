"""One host of a stage: loads its share, then launches whatever the driver sends, in order."""

import contextlib
import gc
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax

from podline.runner.batching.buckets import Bucket
from podline.runner.batching.plan import Masks, StepPlan
from podline.runner.models.audit import tensors_of
from podline.runner.sampling.sampler import PendingResult
from podline.runner.sharding import make_mesh
from podline.runner.stage import Stage
from podline.runner.tensors import JaxIntermediateTensors
from podline.workers.config.replica_spec import Blueprint, Role
from podline.workers.protocol.admin_tasks import (
    AdapterOrder,
    Discard,
    ProfileOrder,
    SwapWeights,
    WeightsOrder,
)
from podline.workers.protocol.link import Link, LinkLost
from podline.workers.protocol.stage_messages import Failure, HostId, HostReport, Outlets, Progress, Pulse
from podline.workers.stage.admin_tasks import Chores
from podline.workers.stage.compile_store import CompileStore
from podline.workers.stage.devices import CompileCounter, choose_backend, compile_cache, free_bytes, start_jax
from podline.workers.stage.kv_mover import KVMover
from podline.workers.stage.pool import PoolSize
from podline.workers.stage.profiler import Profiler
from podline.workers.stage.transport import Ring

PULSE_SECONDS = 0.25


class StageWorker:
    def __init__(self, blueprint: Blueprint, host: HostId, ip: str, driver: Link) -> None:
        self._blueprint = blueprint
        self._config = blueprint.stages[host.stage]
        self._host = host
        self._ip = ip
        self._driver = driver
        self._compiles = CompileCounter()
        self._compile_seconds = 0.0
        self._steps_finished = 0
        self._mover: KVMover | None = None
        self._profiler = Profiler(host, ip)
        self._launched: queue.SimpleQueue[tuple[int, JaxIntermediateTensors, PendingResult | None]] = (
            queue.SimpleQueue()
        )
        self._spawn(self._pulse)

    def load(self, node_id: str, coordinator: str, neighbours: int) -> HostReport:
        config, source = self._config, self._blueprint.weights
        devices = start_jax(self._blueprint, self._host.worker, coordinator)
        mesh = make_mesh(devices, config.dp, config.tp)
        backend, kernels = choose_backend(self._blueprint, devices[0].platform)
        self._driver.send(Progress("measuring memory"))
        free = free_bytes(mesh.local_devices, neighbours)
        self._store, abstract = (
            CompileStore(compile_cache(self._blueprint)),
            Stage(config, mesh, backend, None),
        )
        with self._compiling():
            sizes = self._blueprint, abstract, free
            pool = PoolSize.if_roomy(*sizes) or PoolSize.measure(*sizes, self._store.scratch)
        pool.budget.require(pool.least)

        tensors = tensors_of(config)
        if missing := source.missing_files(tensors):
            self._driver.send(Progress(f"downloading {', '.join(missing)}"))
        checkpoint = source.checkpoint(tensors)
        self._driver.send(Progress(f"loading layers {config.layers.start} to {config.layers.stop - 1}"))
        draft = self._blueprint.draft_source if config.is_last else None
        self._stage = Stage(config, mesh, backend, checkpoint, draft.checkpoint() if draft else None)
        self._ring = Ring(self._stage, self._ip)
        self._chores = Chores(self._blueprint, self._stage, self._profiler, self._driver.send)
        names = tuple(f"{device.platform}:{device.id}" for device in mesh.local_devices)
        if config.strands:
            self._mover = KVMover(self._stage, self._host, self._ip, self._driver.send)
        holders = self._mover.holders if self._mover else ()
        return HostReport(
            self._ip, node_id, os.getpid(), names, backend, kernels, pool.pages, self._ring.outlets, holders
        )

    def warm_up(self, pages: int, upstream: Outlets) -> float:
        """The seconds that this host has spent on getting its programs, from a cache or not."""
        self._ring.connect(upstream)
        self._stage.allocate(pages)
        with self._compiling(), self._store.programs(self._stage, pages):
            if not self._blueprint.options.enforce_eager:
                self._rehearse()
                self._stage.programs.frozen = True
        jax.monitoring.register_event_duration_secs_listener(self._compiles)
        gc.collect()
        gc.freeze()  # A full collection would otherwise stall a step for as long as it takes to walk JAX.
        self._spawn(self._launch)
        self._spawn(self._finish)
        if self._mover:
            self._spawn(self._mover.watch)
        return self._compile_seconds

    def _rehearse(self) -> None:
        buckets = self._stage.buckets.all()
        for number, bucket in enumerate(buckets, 1):
            self._driver.send(Progress(f"compiling {number} of {len(buckets)}"))
            self._stage.rehearse(bucket)
        if self._mover:
            self._mover.rehearse(sends=self._blueprint.role == Role.PREFILL)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._compile_seconds += time.monotonic() - start

    def _launch(self) -> None:
        """Nothing here waits for a device, so several steps can be in flight."""
        receive = self._read_ahead() if self._config.vision else partial(self._driver.receive, patient=True)
        while True:
            match message := receive():
                case StepPlan():
                    plan, bucket = message, self._stage.buckets.pick(message)
                    with self._profiler.launching(plan, bucket):
                        tensors = self._stage.forward(plan, bucket, self._ring.take(plan, bucket))
                        if not self._config.is_last:
                            self._ring.offer(plan, tensors)
                            self._launched.put((plan.step, tensors, None))
                        elif not plan.masked:
                            self._sample(plan, bucket, tensors, None)
                case Masks():
                    self._sample(plan, bucket, tensors, message)
                case AdapterOrder() | WeightsOrder() | ProfileOrder() | SwapWeights() | Discard():
                    self._chores.handle(message)
                case _ if self._mover:
                    self._mover.handle(message)

    def _read_ahead(self) -> Callable[[], Any]:
        """Pixels overflow a socket's buffer, so a launch that is held up would look like a lost host."""
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def read() -> None:
            while True:
                inbox.put(self._driver.receive(patient=True))

        self._spawn(read)
        return inbox.get

    def _sample(
        self, plan: StepPlan, bucket: Bucket, tensors: JaxIntermediateTensors, masks: Masks | None
    ) -> None:
        frontier, result = self._stage.sample(plan, bucket, tensors, masks)
        if plan.samples:
            self._ring.offer(plan, frontier)
        self._launched.put((plan.step, tensors, result))

    def _finish(self) -> None:
        while True:
            step, tensors, result = self._launched.get()
            if result is None or result.outcome is None:
                tensors.hidden.block_until_ready()
            if result is not None:
                self._driver.send(result.wait())
            self._steps_finished += 1
            self._profiler.finished(step)

    def _pulse(self) -> None:
        while True:
            self._driver.send(Pulse(self._compiles.count, self._steps_finished))
            time.sleep(PULSE_SECONDS)

    def _spawn(self, loop: Callable[[], Any]) -> None:
        def guarded() -> None:
            try:
                loop()
            except Exception as error:
                with contextlib.suppress(LinkLost):  # Ray ends this process when its driver is gone.
                    self._driver.send(Failure("".join(traceback.format_exception(error, limit=-3)).strip()))

        threading.Thread(target=guarded, name=loop.__name__, daemon=True).start()
