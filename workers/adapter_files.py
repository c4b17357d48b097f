"""Reads an adapter from a folder or from Hugging Face."""

from typing import TYPE_CHECKING

from huggingface_hub import hf_hub_download

from podline.runner.errors import SetupError
from podline.workers.blueprint import Blueprint
from podline.workers.hub import ModelSource

if TYPE_CHECKING:
    from podline.runner.lora.adapter import Adapter


def fetch_adapter(source: ModelSource, blueprint: Blueprint) -> "Adapter":
    from podline.runner.lora.adapter import WEIGHTS_FILE, read_adapter  # Slow to import.

    if (lora := blueprint.last.lora) is None:
        raise SetupError("The server was started without --enable-lora.")
    folder = source.folder()
    if source.commit and not (folder / WEIGHTS_FILE).exists():
        try:
            hf_hub_download(source.name, WEIGHTS_FILE, revision=source.commit, cache_dir=folder.parents[2])
        except Exception as error:
            cause = type(error).__name__
            raise SetupError(f"Could not download {WEIGHTS_FILE} of {source.name}: {cause}.") from None
    return read_adapter(folder, blueprint.last.model, lora.rank)
