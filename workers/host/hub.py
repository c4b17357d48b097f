"""Finds a model's files, and downloads those that this host lacks."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint, weight_files

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


@dataclass(frozen=True)
class ModelSource:
    """A folder, or one commit of a Hugging Face repository, so that all hosts load the same files."""

    name: str
    commit: str | None
    known_folder: Path

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        if (path := Path(name).expanduser()).is_dir():
            if revision:
                raise SetupError(f"--revision has no meaning for the folder {name}.")
            return cls(name, None, path.resolve())
        if name.startswith(("/", ".", "~")):
            raise SetupError(f"There is no folder {name}.")
        folder = _download_small_files(name, revision)
        return cls(name, folder.name, folder)

    def folder(self) -> Path:
        """Where this host has everything but the weights."""
        if self.known_folder.is_dir():
            return self.known_folder
        if self.commit is None:
            raise SetupError(f"The folder {self.known_folder} must be on every host, and isn't on this one.")
        return _download_small_files(self.name, self.commit)

    def read_config(self) -> dict[str, Any]:
        path = self.folder() / "config.json"
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            raise SetupError(f"{self.name} has no config.json.") from None
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(f"{path} is damaged: {error}") from None

    def missing_files(self, tensors: Iterable[str] | None = None) -> list[str]:
        folder = self.folder()
        names = weight_files(folder, tensors) if self.commit else []
        return [name for name in names if not (folder / name).exists()]

    def checkpoint(self, tensors: Iterable[str] | None = None) -> Checkpoint:
        """Downloads only the files that hold `tensors`, if they are given."""
        return Checkpoint(self.folder_with(self.missing_files(tensors)), tensors)

    def folder_with(self, files: Iterable[str]) -> Path:
        """Downloads those of a repository's files that this host lacks."""
        folder = self.folder()
        for name in files:
            if self.commit and not (folder / name).exists():
                try:
                    hf_hub_download(self.name, name, revision=self.commit, cache_dir=folder.parents[2])
                except Exception as error:
                    raise SetupError(f"Could not download {name} of {self.name}: {_reason(error)}") from None
        return folder


def _download_small_files(name: str, revision: str | None) -> Path:
    try:
        with disable_progress_bars():  # They would show on every start, with nothing to download.
            return Path(snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES))
    except Exception as error:
        raise SetupError(
            f"{name} is neither a folder nor a model that Hugging Face gives us (a private or gated one "
            f"needs HF_TOKEN): {_reason(error)}"
        ) from None


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
