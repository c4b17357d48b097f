"""Opens the checkpoints of a stage, and refuses those with tensors that the model has no use for."""

from podline.runner.config import StageConfig
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.loading.dummy import DummyCheckpoint
from podline.runner.models.audit import audit_draft, refuse_unused, tensors_to_open
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.host.hub import ModelSource


def open_target(source: ModelSource, config: StageConfig) -> Checkpoint:
    checkpoint = source.checkpoint(tensors_to_open(config))
    refuse_unused(checkpoint, config.model)
    return checkpoint


def open_initial(spec: ReplicaSpec, config: StageConfig) -> Checkpoint:
    return (
        DummyCheckpoint(spec.source.folder()) if spec.has_dummy_weights else open_target(spec.weights, config)
    )


def open_draft(spec: ReplicaSpec, config: StageConfig) -> Checkpoint | None:
    if not (spec.draft_source and config.eagle and config.is_last):
        return None
    if spec.options.load_format == "dummy":
        return DummyCheckpoint(spec.draft_source.folder())
    audit_draft(checkpoint := spec.draft_source.checkpoint(), config.eagle)
    return checkpoint
