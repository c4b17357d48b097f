"""One host of a stage: loads its share, then launches whatever the driver sends, in order."""

import contextlib
import gc
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from podline.kernels.backend import Backend
from podline.runner.batching.buckets import Bucket
from podline.runner.batching.plan import Masks, StepPlan
from podline.runner.budget import format_bytes
from podline.runner.models.audit import tensors_to_open
from podline.runner.sharding import make_mesh
from podline.runner.stage import Pending, Stage
from podline.runner.tensors import JaxIntermediateTensors
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.host.caches import cache_key
from podline.workers.host.chips import usable_cpus
from podline.workers.protocol.link import LinkLost
from podline.workers.protocol.stage_messages import (
    Failure,
    Heartbeat,
    HostId,
    HostReport,
    Phase,
    Progress,
    RingEnd,
)
from podline.workers.protocol.wires import LinkToDriver, ToStage
from podline.workers.sources.shards import ShardReader
from podline.workers.stage.admin_tasks import AdminOrder, AdminTasks
from podline.workers.stage.checkpoints import open_draft, open_initial
from podline.workers.stage.compile_store import CompileStore, StoredPrograms
from podline.workers.stage.compiler import Compiler
from podline.workers.stage.devices import choose_backend, compile_cache, free_bytes, start_jax
from podline.workers.stage.holder import Holder
from podline.workers.stage.kv.mover import KVMover
from podline.workers.stage.pool import PoolSize
from podline.workers.stage.profiler import Profiler
from podline.workers.stage.transport import Ring

HEARTBEAT_SECONDS = 0.25
_PROGRESS_SECONDS = 2
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"

_Launched = tuple[int, JaxIntermediateTensors, Pending | None]


class StageWorker:
    """Making one loads the stage's weights. `neighbours` is how many hosts share this machine."""

    def __init__(
        self,
        spec: ReplicaSpec,
        host: HostId,
        ip: str,
        driver: LinkToDriver,
        coordinator: str,
        neighbours: int,
        shard_reader: ShardReader,
    ) -> None:
        self._spec = spec
        self._config = config = spec.stages[host.stage]
        self._ip = ip
        self._driver = driver
        self._compiles = 0
        self._compile_seconds = 0.0
        self._steps_finished = 0
        self._profiler = Profiler(host, ip)
        self._launched: queue.SimpleQueue[_Launched] = queue.SimpleQueue()
        self._spawn(self._heartbeat)

        devices = start_jax(spec, host.worker, coordinator)
        mesh = make_mesh(devices, config.dp, config.tp)
        backend, self._kernels = choose_backend(spec, devices[0].platform)
        self._store = CompileStore(compile_cache(spec), spec.cache_key or cache_key())
        pool = self._size_pool(mesh, backend, neighbours)
        self._stage = self._load(mesh, backend, shard_reader)
        self._pages = pool.beside(self._stage).pages
        self._ring = Ring(config, mesh, host, ip)
        self._holder = Holder(spec, host, ip, mesh.local_devices[0])
        self._admin_tasks = AdminTasks(
            spec, self._stage, self._profiler, self._holder, shard_reader, driver.send
        )
        self._mover = (
            KVMover(self._stage, spec, host, ip, driver.send, neighbours) if config.layer_runs else None
        )

    def _size_pool(self, mesh: Mesh, backend: Backend, neighbours: int) -> PoolSize:
        self._driver.send(Progress("measuring memory", Phase.MEASURING))
        free = free_bytes(mesh.local_devices, neighbours)
        sizes = self._spec, Stage(self._config, mesh, backend, None), free
        with self._compiling():
            pool = PoolSize.if_roomy(*sizes) or PoolSize.measure(*sizes, self._store.scratch)
        pool.budget.require(pool.least)
        return pool

    def _load(self, mesh: Mesh, backend: Backend, shard_reader: ShardReader) -> Stage:
        spec, config = self._spec, self._config
        if not spec.has_dummy_weights and (missing := spec.weights.missing_files(tensors_to_open(config))):
            self._driver.send(Progress(f"downloading {', '.join(missing)}", Phase.DOWNLOADING))
        checkpoints = open_initial(spec, config, shard_reader), open_draft(spec, config, shard_reader)
        doing = Progress(f"loading layers {config.layers.start} to {config.layers.stop - 1}", Phase.LOADING)
        self._driver.send(doing)
        with ThreadPoolExecutor(1, "load") as thread:
            loading = thread.submit(Stage, config, mesh, backend, *checkpoints)
            while not futures.wait([loading], _PROGRESS_SECONDS).done:
                if fetched := shard_reader.fetcher.fetched_bytes:
                    self._driver.send(doing._replace(figures=f"{format_bytes(fetched)} fetched"))
        return loading.result()

    def report(self, node_id: str) -> HostReport:
        return HostReport(
            node=self._ip,
            node_id=node_id,
            pid=os.getpid(),
            devices=tuple(f"{device.platform}:{device.id}" for device in self._stage.mesh.local_devices),
            backend=self._stage.backend,
            kernels=self._kernels,
            pages=self._pages,
            ring_end=self._ring.end,
            holders=self._mover.holders if self._mover else (),
            page_layouts=self._mover.page_layouts if self._mover else "",
            host_slots=tuple(self._mover.store.slots.items()) if self._mover else (),
            kv_folder=self._mover.store.folder_id if self._mover else "",
            holder=self._holder.endpoint,
        )

    def connect(self, upstream: Sequence[RingEnd], downstream: Sequence[RingEnd]) -> None:
        self._ring.connect(upstream, downstream)
        self._ring.prove(self._spec.options.kv_transfer_timeout)

    def warm_up(self, pages: int) -> float:
        """The seconds that this host has spent on getting its programs, from a cache or not."""
        options, programs = self._spec.options, self._stage.programs
        compiler = Compiler(programs, StoredPrograms(self._store, self._stage, pages), usable_cpus())
        with self._compiling():
            compiler.load_stored()
            if not options.enforce_eager:
                compiler.compile_all(partial(self._rehearse, pages), self._report_compiling)
        if options.enforce_eager:
            self._stage.allocate(pages)
        else:
            self._rehearse(pages)
            programs.freeze()
        self._store.prune(int(options.compile_cache_size * 2**30))
        jax.monitoring.register_event_duration_secs_listener(self._count_compile)
        gc.collect()
        gc.freeze()  # A full collection would otherwise stall a step for as long as it takes to walk JAX.
        self._spawn(self._launch)
        self._spawn(self._finish)
        if self._mover:
            self._spawn(self._mover.watch)
        return self._compile_seconds

    def _count_compile(self, event: str, duration_secs: float, **details: Any) -> None:
        """Counts what XLA compiles or loads from its cache in this process, whoever asks for it."""
        self._compiles += event == _COMPILE_EVENT

    def _report_compiling(self, figures: str, done: float) -> None:
        self._driver.send(Progress("compiling", Phase.COMPILING, figures, done))

    def _rehearse(self, pages: int) -> None:
        self._stage.allocate(pages)
        for bucket in self._stage.buckets.all():
            self._stage.rehearse(bucket)
        if self._mover:
            self._mover.rehearse()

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
                case _ if isinstance(message, AdminOrder):
                    self._admin_tasks.handle(message)
                case _ if self._mover:
                    self._mover.handle(message)

    def _read_ahead(self) -> Callable[[], ToStage]:
        """Pixels overflow a socket's buffer, so a launch that is held up would look like a lost host."""
        inbox: queue.SimpleQueue[ToStage] = queue.SimpleQueue()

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

    def _heartbeat(self) -> None:
        while True:
            self._driver.send(Heartbeat(self._compiles, self._steps_finished))
            time.sleep(HEARTBEAT_SECONDS)

    def _spawn(self, loop: Callable[[], Any]) -> None:
        def guarded() -> None:
            try:
                loop()
            except Exception as error:
                with contextlib.suppress(LinkLost):  # Ray ends this process when its driver is gone.
                    self._driver.send(Failure("".join(traceback.format_exception(error, limit=-3)).strip()))

        threading.Thread(target=guarded, name=loop.__name__, daemon=True).start()
