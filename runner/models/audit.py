"""Compares a checkpoint with its model, without reading a weight or touching a device."""

from jax.sharding import AbstractMesh

from podline.kernels.backend import Backend
from podline.runner.checkpoint import Checkpoint
from podline.runner.errors import SetupError
from podline.runner.models.config import ModelConfig
from podline.runner.models.dense import load_model
from podline.runner.sharding import DATA, MODEL
from podline.runner.weights import Weights


def tensors_of(model: ModelConfig, layers: range) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the tensors that a stage with these layers loads."""
    weights = Weights(AbstractMesh((1, 1), (DATA, MODEL)), "float32", Backend.PLAIN)
    load_model(weights, model, layers)
    return weights.requested


def audit(checkpoint: Checkpoint, model: ModelConfig) -> None:
    """A tensor that the model has no use for means that it would compute something else."""
    expected = tensors_of(model, range(model.layers))
    for name, shape in expected.items():
        checkpoint.require(name, shape)
    # Older checkpoints store the rotary frequencies, and a copy of a tied head.
    unused = {name for name in checkpoint.names - set(expected) if "rotary_emb" not in name}
    if unused := unused - {"lm_head.weight"}:
        raise SetupError(
            f"The checkpoint has {len(unused)} tensors that {model.architecture} as configured "
            f"doesn't use, such as {min(unused)}."
        )
