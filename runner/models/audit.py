"""Compares a checkpoint with its model, without reading a weight or touching a device."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import groupby
from typing import Any

from jax.sharding import AbstractMesh

from podline.kernels.backend import Backend
from podline.runner.config import LoraConfig, StageConfig
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.loading.naming import StoredNames, WantedNames
from podline.runner.loading.weights import Weights
from podline.runner.models.config import ModelConfig
from podline.runner.models.decoder import Head, lend_embedding, load_embedding, load_model
from podline.runner.models.mtp import Mtp
from podline.runner.sharding import DATA, MODEL
from podline.runner.spec.config import DraftModelConfig
from podline.runner.spec.drafters import load_draft_model
from podline.runner.vision.store import load_encoder

# RoPE's tables are computed here, and modules.json says which of the modules in folders count.
_ALWAYS_SPARE = (r".*rotary_(pos_)?emb\w*\.\w*(inv_freq|_cached)", r".*/.*")


def _recorder(
    checkpoint: Checkpoint | None = None, model: ModelConfig | None = None, lora: LoraConfig | None = None
) -> Weights:
    mesh = AbstractMesh((1, 1), (DATA, MODEL))
    return Weights(mesh, "float32", Backend.PLAIN, checkpoint, model, lora=lora)


def load_with_mtp(weights: Weights, config: StageConfig) -> list[Any]:
    """A stage's layers and heads."""
    trunk, head = load_model(weights, config.model, config.layers)
    if not (isinstance(head, Head) and config.mtp):
        return [trunk, head]
    embedding = lend_embedding(weights, config.model, trunk, head)
    return [trunk, head, Mtp(weights, config.model, config.mtp, embedding, head)]


@cache
def tensors_of(config: StageConfig) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the target's tensors that a stage may load."""
    weights = _recorder(model=config.model)
    load_with_mtp(weights, config)
    if config.vision:
        load_encoder(weights, config.vision, config.model.hidden_size)
    if config.draft_model and config.is_last:
        load_embedding(weights, config.model)
    return weights.requested


@cache
def adaptable_modules(model: ModelConfig) -> dict[str, tuple[int, int]]:
    """The modules that a LoRA adapter may change, with their outputs and inputs."""
    weights = _recorder(model=model, lora=LoraConfig(max_loras=1, rank=1))
    load_model(weights, model, range(model.layers))
    return {
        name: (axis.size, bank.inputs.size) for bank in weights.banks for name, axis in bank.outputs.items()
    }


def tensors_to_open(config: StageConfig) -> WantedNames:
    """Those that a stage may load, with any that may stand in for them."""
    model, names = config.model, set(tensors_of(config))
    if names & (tied := set(model.tied_tensors or ())):
        names |= tied
    formats = model.quantization.formats if model.quantization else ()
    parts = {part for each in formats for part in each.parts}
    modules = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
    return WantedNames([*names, *(f"{module}.{part}" for module in modules for part in parts)], model.naming)


def audit(checkpoint: Checkpoint, model: ModelConfig) -> None:
    _request_all(_recorder(checkpoint, model), model)
    refuse_unused(checkpoint, model)


def refuse_unused(checkpoint: Checkpoint, model: ModelConfig) -> None:
    """For a stage, which has only some of the files: the index names what is in the others."""
    _refuse_others(checkpoint, _all_names(model), model)


@cache
def _all_names(model: ModelConfig) -> tuple[str, ...]:
    return *_request_all(_recorder(model=model), model), *(model.tied_tensors or ())


def audit_mtp(checkpoint: Checkpoint, last: StageConfig) -> None:
    load_with_mtp(_recorder(checkpoint, last.model), last)


def audit_draft(checkpoint: Checkpoint, draft: DraftModelConfig) -> None:
    weights, borrow = _recorder(checkpoint, draft.model), partial(load_embedding, _recorder(), draft.model)
    load_draft_model(weights, draft, borrow, borrow)
    _refuse_others(checkpoint, weights.requested, draft.model, "t2d", "d2t")


def _request_all(weights: Weights, model: ModelConfig) -> Iterable[str]:
    load_model(weights, model, range(model.layers))
    if model.vision:
        load_encoder(weights, model.vision, model.hidden_size)
    return weights.requested


def _in_use(wanted: Iterable[str], stored: StoredNames, model: ModelConfig) -> Iterator[str]:
    """The stored names. A matrix that is wanted plain may be stored quantized, and the other way round."""
    for module, parts in groupby(sorted(wanted), lambda name: name.rpartition(".")[0]):
        own = model.quantization and model.quantization.stored_format(module, stored.__contains__)
        names = {*parts, f"{module}.weight"}
        if own:
            names = names - {f"{module}.weight"} | {f"{module}.{part}" for part in own.parts}
        yield from (spelling.stored for spelling in map(stored.find, names) if spelling)


def _refuse_others(checkpoint: Checkpoint, wanted: Iterable[str], model: ModelConfig, *spare: str) -> None:
    """A tensor that the model has no use for means that it would compute something else."""
    is_spare = re.compile("|".join([*_ALWAYS_SPARE, *model.spare_tensors, *spare])).fullmatch
    homes = checkpoint.homes
    used = set(_in_use(wanted, StoredNames(checkpoint.names | homes.keys(), model.naming), model))
    # Some stage opens these files, and sees what they really hold.
    opened = {file for name, file in homes.items() if name in used}
    stored = checkpoint.names | {name for name, file in homes.items() if file not in opened}
    if unused := {name for name in stored if name not in used and not is_spare(name)}:
        raise SetupError(
            f"The checkpoint in {checkpoint.reader.place} has {len(unused)} tensors that its config.json "
            f"doesn't account for, such as {min(unused)}."
        )
