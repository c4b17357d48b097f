"""Finds a model's files, and downloads those that this host lacks."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import SINGLE_FILE, Checkpoint, read_index, weight_files
from podline.workers.host.torch_files import as_safetensors

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_TORCH_FILE = "pytorch_model.bin"
_MODELOPT_FILE = "hf_quant_config.json"


@dataclass(frozen=True)
class ModelSource:
    """A folder, or one commit of a Hugging Face repository, so that all hosts load the same files."""

    name: str
    commit: str | None
    known_folder: Path
    download_dir: str | None = None
    with_code: bool = False

    @classmethod
    def find(
        cls, name: str, revision: str | None = None, download_dir: str | None = None, with_code: bool = False
    ) -> Self:
        if (path := Path(name).expanduser()).is_dir():
            if revision:
                raise SetupError(f"--revision has no meaning for the folder {name}.")
            return cls(name, None, path.resolve())
        if name.startswith(("/", ".", "~")):
            raise SetupError(f"There is no folder {name}.")
        download_dir = download_dir and str(Path(download_dir).expanduser().resolve())
        folder = _download_small_files(name, revision, download_dir, with_code)
        return cls(name, folder.name, folder, download_dir, with_code)

    def folder(self) -> Path:
        """Where this host has everything but the weights."""
        if self.known_folder.is_dir():
            return self.known_folder
        if self.commit is None:
            raise SetupError(f"The folder {self.known_folder} must be on every host, and isn't on this one.")
        return _download_small_files(self.name, self.commit, self.download_dir, self.with_code)

    def read_config(self) -> dict[str, Any]:
        config = self._read_json("config.json")
        if "quantization_config" not in config and (self.folder() / _MODELOPT_FILE).exists():
            stated = self._read_json(_MODELOPT_FILE)
            config["quantization_config"] = stated.get("quantization", stated) | {"quant_method": "modelopt"}
        return config

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.folder() / name
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            raise SetupError(f"{self.name} has no {name}.") from None
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(f"{path} is damaged: {error}") from None

    def missing_files(self, tensors: Iterable[str] | None = None) -> list[str]:
        folder = self.folder()
        is_converted = (folder / _TORCH_FILE).exists() and not read_index(folder)
        names = weight_files(folder, tensors) if self.commit and not is_converted else []
        return [name for name in names if not (folder / name).exists()]

    def checkpoint(self, tensors: Collection[str] | None = None) -> Checkpoint:
        """Downloads only the files that hold `tensors`, if they are given."""
        folder = self.folder()
        if not read_index(folder):
            return Checkpoint(self.folder_of(SINGLE_FILE, _TORCH_FILE))
        absent = next((name for name in self.missing_files(tensors) if not self._fetch(name)), None)
        if absent and not self._fetch(SINGLE_FILE):  # With that, the index is a leftover.
            raise SetupError(f"{self.name} has no {absent}, which its index names.")
        return Checkpoint(folder, tensors)

    def folder_of(self, name: str, torch_name: str) -> Path:
        """Where a safetensors file is. If there is only PyTorch's form of it, that is converted."""
        folder = self.folder()
        if not (folder / name).exists() and (folder / torch_name).exists() and self.commit:
            return as_safetensors(folder / torch_name, name)  # An earlier start has found no other.
        if not self._fetch(name) and self._fetch(torch_name):
            return as_safetensors(folder / torch_name, name)
        return folder

    def _fetch(self, name: str) -> bool:
        """Whether there is such a file. If so, this host now has it."""
        folder = self.folder()
        if self.commit and not (folder / name).exists():
            try:
                hf_hub_download(self.name, name, revision=self.commit, cache_dir=folder.parents[2])
            except RemoteEntryNotFoundError:
                return False
            except Exception as error:
                raise SetupError(f"Could not download {name} of {self.name}: {_reason(error)}") from None
        return (folder / name).exists()


def _download_small_files(name: str, revision: str | None, download_dir: str | None, with_code: bool) -> Path:
    patterns = _SMALL_FILES + ["*.py"] * with_code
    try:
        with disable_progress_bars():  # They would show on every start, with nothing to download.
            download = partial(snapshot_download, name, revision=revision, cache_dir=download_dir)
            folder = Path(download(allow_patterns=patterns))
            if (folder / "params.json").exists() and not (folder / "tokenizer.json").exists():
                download(allow_patterns=["tokenizer.model.v*"])  # Mistral's own
            return folder
    except Exception as error:
        raise SetupError(
            f"{name} is neither a folder nor a model that Hugging Face gives us (a private or gated one "
            f"needs HF_TOKEN): {_reason(error)}"
        ) from None


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
