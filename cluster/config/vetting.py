"""Looks at an adapter or a checkpoint before any replica is asked to load it. All of this is slow."""

from podline.cluster.config.serve import LoraModule
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec, read_model
from podline.workers.protocol.admin_tasks import AdapterTask, WeightsTask
from podline.workers.sources.adapter_files import fetch_adapter, require_same_base
from podline.workers.sources.source import ModelSource


def vet_adapter(
    module: LoraModule,
    spec: ReplicaSpec,
    updated: WeightsTask | None = None,
    source: ModelSource | None = None,
    revision: str | None = None,
) -> AdapterTask:
    names = spec.options.served_model_name or [spec.options.model]
    try:
        vet_name(module.name, spec)
        if module.base_model_name not in (None, *names):
            raise SetupError(f"Its base_model_name is not one of the model's names: {', '.join(names)}.")
        source = source or spec.options.find(module.path, revision)
        digest = fetch_adapter(source, spec).digest
        initial = [] if spec.has_dummy_weights else [spec.source]
        require_same_base(source, spec, [updated.source, *initial] if updated else initial)
    except (SetupError, OSError) as error:
        raise SetupError(f"The adapter {module.name!r} can't be loaded. {error}") from None
    return AdapterTask(module.name, source, digest, module.base_model_name)


def vet_name(adapter: str, spec: ReplicaSpec) -> None:
    if adapter in (spec.options.served_model_name or [spec.options.model]):
        raise SetupError("The model itself has that name.")


def vet_weights(spec: ReplicaSpec) -> None:
    """Every tensor of the model and of its drafter is there, in its shape."""
    from podline.runner.models.audit import audit, audit_draft, audit_mtp

    audit(spec.source.checkpoint(), spec.last.model)
    if spec.last.mtp:
        audit_mtp(spec.source.checkpoint(), spec.last)
    if spec.draft_source and spec.last.draft_model:
        audit_draft(spec.draft_source.checkpoint(), spec.last.draft_model)


def vet_checkpoint(path: str, revision: str | None, spec: ReplicaSpec) -> ModelSource:
    """Files on Hugging Face are left to the stages, each of which downloads only its own."""
    from podline.runner.models.audit import audit  # It imports JAX, which an ingress otherwise does without.

    try:
        source = spec.options.find(path, revision)
        if (source.folder() / "config.json").exists():
            theirs, ours = (vars(read_model(spec.options, each)) for each in (source, spec.source))
            compared = [name for name in ours if name != "quantized"]  # The audit judges that by the tensors.
            if differences := [name for name in compared if theirs[name] != ours[name]]:
                raise SetupError(f"Its config.json differs from the model's in {', '.join(differences)}.")
        checkpoint = None if source.is_on_hub else source.checkpoint()
    except OSError as error:
        raise SetupError(f"Could not read {path}: {error.strerror}.") from None
    try:
        if checkpoint:
            audit(checkpoint, spec.last.model)
    except SetupError as error:
        raise SetupError(f"An update needs every tensor of the served model, in its shape. {error}") from None
    return source
