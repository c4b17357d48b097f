"""Opens the checkpoints of a stage, and refuses those with tensors that the model has no use for."""

from podline.runner.config import StageConfig
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.loading.dummy import DummyCheckpoint
from podline.runner.models.audit import audit_draft, refuse_unused, tensors_to_open
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.sources.shards import ShardReader
from podline.workers.sources.source import ModelSource


def open_target(
    source: ModelSource, config: StageConfig, shard_reader: ShardReader | None = None
) -> Checkpoint:
    checkpoint = source.checkpoint(tensors_to_open(config), shard_reader)
    refuse_unused(checkpoint, config.model)
    return checkpoint


def open_initial(spec: ReplicaSpec, config: StageConfig, shard_reader: ShardReader) -> Checkpoint:
    if spec.has_dummy_weights:
        return DummyCheckpoint(spec.source.folder())
    return open_target(spec.weights, config, shard_reader)


def open_draft(spec: ReplicaSpec, config: StageConfig, shard_reader: ShardReader) -> Checkpoint | None:
    if not (spec.draft_source and config.draft_model and config.is_last):
        return None
    if spec.options.load_format == "dummy":
        return DummyCheckpoint(spec.draft_source.folder())
    audit_draft(checkpoint := spec.draft_source.checkpoint(None, shard_reader), config.draft_model)
    return checkpoint
