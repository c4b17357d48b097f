"""Reads an adapter from a folder, from Hugging Face or from arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.loading.naming import WantedNames
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.sources.source import ModelSource

if TYPE_CHECKING:
    from podline.runner.lora.adapter import Adapter


def fetch_adapter(source: ModelSource, spec: ReplicaSpec) -> "Adapter":
    from podline.runner.lora.adapter import WEIGHTS_FILE, AdapterConfig, read_adapter  # Slow to import.

    rank, config = largest_rank(spec), AdapterConfig.read(source.folder())
    return read_adapter(
        config, Checkpoint(_folder_of_weights(source), files=[WEIGHTS_FILE]), spec.last.model, rank
    )


def adapter_from_arrays(config: str, arrays: Checkpoint, spec: ReplicaSpec) -> "Adapter":
    from podline.runner.lora.adapter import AdapterConfig, base_copies, read_adapter

    if base_copies(arrays, spec.last.model):
        raise SetupError("An adapter's arrays must be its LoRA weights alone.")
    return read_adapter(
        AdapterConfig.parse(config, "adapter_config"), arrays, spec.last.model, largest_rank(spec)
    )


def largest_rank(spec: ReplicaSpec) -> int:
    if (lora := spec.last.lora) is None:
        raise SetupError("The server was started without --enable-lora.")
    return lora.rank


def require_same_base(source: ModelSource, spec: ReplicaSpec, bases: Sequence[ModelSource]) -> None:
    """An adapter may come with an embedding or an output head. Those must be the ones of one of `bases`."""
    from podline.runner.lora.adapter import WEIGHTS_FILE, base_copies, differing_copy

    adapter, model = Checkpoint(_folder_of_weights(source), files=[WEIGHTS_FILE]), spec.last.model
    if not (copies := base_copies(adapter, model)) or not bases:
        return
    wanted, name = WantedNames([*copies.values(), *(model.tied_tensors or ())], model.naming), None
    for base in bases:
        if (name := differing_copy(adapter, base.checkpoint(wanted), model)) is None:
            return
    raise SetupError(
        f"Its {name} differs from the model's, and only LoRA weights can be served. "
        "Merge it into the model with PEFT's merge_and_unload()."
    )


def _folder_of_weights(source: ModelSource) -> Path:
    from podline.runner.lora.adapter import WEIGHTS_FILE

    return source.folder_of(WEIGHTS_FILE, "adapter_model.bin")
