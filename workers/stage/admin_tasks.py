"""Carries out admin tasks on one host of a stage, beside its steps. A task that fails harms nothing else."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from podline.runner.errors import SetupError
from podline.runner.lora.adapter import Adapter
from podline.runner.stage import Stage
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.protocol.admin_tasks import (
    AdapterTask,
    AdminTask,
    CollectTask,
    Discard,
    Outcome,
    ProfileTask,
    SleepTask,
    StepTrace,
    SwapWeights,
    WeightsTask,
)
from podline.workers.protocol.link import LinkLost
from podline.workers.sources.adapter_files import adapter_from_arrays, fetch_adapter
from podline.workers.sources.shards import ShardReader
from podline.workers.stage.holder import Holder
from podline.workers.stage.profiler import Profiler
from podline.workers.stage.versions import Versions

_THREADS = 6  # A profile and a checkpoint may take minutes, and adapters shouldn't wait for them.

AdminOrder = AdminTask | CollectTask | SleepTask | SwapWeights | Discard


class AdminTasks:
    """`handle` runs on the launch thread, so a swap, a sleep or a discard has its place among the steps."""

    def __init__(
        self,
        spec: ReplicaSpec,
        stage: Stage,
        profiler: Profiler,
        holder: Holder,
        shard_reader: ShardReader,
        report: Callable[[Outcome], None],
    ) -> None:
        self._spec = spec
        self._stage = stage
        self._profiler = profiler
        self._holder = holder
        self._versions = Versions(spec, stage, holder, shard_reader)
        self._report = report
        self._threads = ThreadPoolExecutor(_THREADS, "admin")
        self._collector = ThreadPoolExecutor(1, "collect")  # So a task's latest try is the last to end.
        self._started: dict[int, Future[None]] = {}

    def handle(self, message: AdminOrder) -> None:
        match message:
            case SwapWeights(task_id):
                self._versions.swap(task_id)
                self._report(Outcome(task_id))
            case SleepTask():
                self._versions.follow(message.sleep)
                self._report(Outcome(message.id))
            case Discard(task_id):
                if work := self._started.pop(task_id, None):
                    work.cancel()
                    self._profiler.cancel(task_id)
                    work.add_done_callback(lambda _: self._free(task_id))
            case CollectTask():
                self._started[message.of] = self._collector.submit(self._attempt, message)
            case task:
                self._started[task.id] = self._threads.submit(self._attempt, task)

    def _attempt(self, task: AdminTask | CollectTask) -> None:
        try:
            outcome = Outcome(task.id, traces=self._carry_out(task))
        except SetupError as error:
            outcome = Outcome(task.id, str(error))
        except Exception as error:
            outcome = Outcome(task.id, f"{type(error).__name__}: {error}")
        with contextlib.suppress(LinkLost):
            self._report(outcome)

    def _carry_out(self, task: AdminTask | CollectTask) -> tuple[StepTrace, ...]:
        match task:
            case AdapterTask():
                adapter = self._read_adapter(task)
                assert self._stage.adapters is not None
                self._stage.adapters.add(task.id, adapter)
            case CollectTask():
                self._holder.collect(task)
            case WeightsTask():
                self._versions.read(task)
            case ProfileTask():
                return self._profiler.capture(task)
        return ()

    def _read_adapter(self, task: AdapterTask) -> Adapter:
        if task.arrays:
            with self._holder.open(task.id, stage=-1) as layers:
                return adapter_from_arrays(task.arrays.adapter_config, layers[0], self._spec)
        if (adapter := fetch_adapter(task.source, self._spec)).digest != task.digest:
            raise SetupError(f"The files of {task.source.name} differ from those that were loaded.")
        return adapter

    def _free(self, task_id: int) -> None:
        self._versions.drop(task_id)
        self._holder.drop(task_id)
        if self._stage.adapters:
            self._stage.adapters.drop(task_id)
