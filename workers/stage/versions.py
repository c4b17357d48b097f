"""Which version of the weights one host's devices have, the one that is to follow it, and their sleep."""

import contextlib
from collections.abc import Iterator

from podline.runner.errors import SetupError
from podline.runner.loading.arrays import Layered
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.loading.dummy import DummyCheckpoint
from podline.runner.loading.weights import Update
from podline.runner.models.audit import refuse_unused
from podline.runner.stage import Stage
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.protocol.admin_tasks import KV_CACHE, WEIGHTS, Sleep, WeightsTask
from podline.workers.sources.shards import ShardReader
from podline.workers.stage.checkpoints import open_target
from podline.workers.stage.holder import Holder

_LOST = "No replica holds the earlier arrays any more, so send the same tensors as the last time, or all."


class Versions:
    """`read` may run beside steps. The other methods are for the thread that launches those."""

    def __init__(self, spec: ReplicaSpec, stage: Stage, holder: Holder, shard_reader: ShardReader) -> None:
        self._spec, self._stage, self._holder, self._shard_reader = spec, stage, holder, shard_reader
        self._current = WeightsTask(spec.weights, spec.weights_version)
        self._read: dict[int, tuple[WeightsTask, Update]] = {}

    def read(self, task: WeightsTask) -> None:
        """Into the host's memory. Of arrays, only what differs from the devices' version is read."""
        is_alone = bool(task.arrays) and self._holder.lacks_earlier(task.id)
        try:
            with self._open(task, is_alone) as (checkpoint, layers):
                version, changes = self._current.version, None
                if task.arrays and task.files_version <= version and not is_alone:
                    changes = [layer for brought_by, layer in layers.items() if brought_by > version]
                self._read[task.id] = task, self._stage.read_update(checkpoint, changes)
        except SetupError as error:
            raise SetupError(f"{_LOST} {error}") if is_alone else error from None

    def swap(self, task_id: int) -> None:
        self._current, update = self._read.pop(task_id)
        self._stage.apply_update(update)

    def drop(self, task_id: int) -> None:
        self._read.pop(task_id, None)

    def follow(self, sleep: Sleep) -> None:
        """Weights that were let go are read again only when needed, since an update may come first."""
        stage, keeps_copy = self._stage, sleep.level < 2
        if KV_CACHE in sleep.parts:
            stage.free_pages()
        if WEIGHTS in sleep.parts:
            stage.park_weights(keeps_copy)
        elif keeps_copy or not sleep.parts:
            if stage.lacks_weights:
                with self._open(self._current) as (checkpoint, _):
                    stage.apply_update(stage.read_lacking(checkpoint))
            stage.unpark_weights()
        if KV_CACHE not in sleep.parts:
            stage.restore_pages()

    @contextlib.contextmanager
    def _open(
        self, task: WeightsTask, is_alone: bool = False
    ) -> Iterator[tuple[Checkpoint, dict[int, Checkpoint]]]:
        """The version, and its arrays by the version that brought them."""
        spec, config = self._spec, self._stage.config
        if is_alone:
            files = Checkpoint(spec.source.folder(), files=[])
        elif spec.options.load_format == "dummy" and not task.files_version:
            files = DummyCheckpoint(spec.source.folder())
        else:
            files = open_target(task.source, config, self._shard_reader)
        if not task.arrays:
            yield files, {}
            return
        formats = config.model.quantization.formats if config.model.quantization else ()
        with self._holder.open(task.id, spec.stages.index(config)) as layers:
            if newest := layers.get(task.version):
                refuse_unused(newest, config.model)
            yield (
                Layered([*layers.values(), files], {part for each in formats for part in each.parts}),
                {**layers},
            )
