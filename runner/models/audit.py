"""Compares a checkpoint with its model, without reading a weight or touching a device."""

from jax.sharding import AbstractMesh

from podline.kernels.backend import Backend
from podline.runner.checkpoint import Checkpoint
from podline.runner.config import StageConfig
from podline.runner.errors import SetupError
from podline.runner.models.config import ModelConfig
from podline.runner.models.dense import load_embedding, load_model
from podline.runner.models.eagle3 import OWN_EMBEDDING, Eagle3
from podline.runner.sharding import DATA, MODEL
from podline.runner.spec.config import EagleConfig
from podline.runner.weights import Weights


def _recorder(checkpoint: Checkpoint | None = None) -> Weights:
    return Weights(AbstractMesh((1, 1), (DATA, MODEL)), "float32", Backend.PLAIN, checkpoint)


def tensors_of(config: StageConfig) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the target's tensors that a stage may load."""
    weights = _recorder()
    load_model(weights, config.model, config.layers)
    if config.eagle and config.is_last:
        load_embedding(weights, config.model)
    return weights.requested


def audit(checkpoint: Checkpoint, model: ModelConfig) -> None:
    weights = _recorder(checkpoint)
    load_model(weights, model, range(model.layers))
    _refuse_unused(checkpoint, weights, spare={"lm_head.weight"})  # A tied head is often stored as well.


def audit_draft(checkpoint: Checkpoint, eagle: EagleConfig) -> None:
    weights = _recorder(checkpoint)
    has_own = weights.has(f"{OWN_EMBEDDING}.weight")
    Eagle3(weights, eagle, None if has_own else load_embedding(_recorder(), eagle.model))
    _refuse_unused(checkpoint, weights, spare={"t2d", "d2t"})


def _refuse_unused(checkpoint: Checkpoint, weights: Weights, spare: set[str]) -> None:
    """A tensor that the model has no use for means that it would compute something else."""
    unused = checkpoint.names - set(weights.requested) - spare
    if unused := {name for name in unused if "rotary_emb" not in name}:
        raise SetupError(
            f"The checkpoint in {checkpoint.folder} has {len(unused)} tensors that its config.json "
            f"doesn't account for, such as {min(unused)}."
        )
