"""Reads an adapter from a folder or from Hugging Face."""

from typing import TYPE_CHECKING

from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.host.hub import ModelSource

if TYPE_CHECKING:
    from podline.runner.lora.adapter import Adapter


def fetch_adapter(source: ModelSource, spec: ReplicaSpec) -> "Adapter":
    from podline.runner.lora.adapter import WEIGHTS_FILE, read_adapter  # Slow to import.

    if (lora := spec.last.lora) is None:
        raise SetupError("The server was started without --enable-lora.")
    return read_adapter(source.folder_with([WEIGHTS_FILE]), spec.last.model, lora.rank)
