"""Downloads from Hugging Face. Its library puts each file in its place only once it is whole."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from podline.runner.errors import SetupError
from podline.workers.sources.room import require_room


def download_snapshot(name: str, revision: str | None, download_dir: str | None, patterns: list[str]) -> Path:
    """The folder is named after its commit."""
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


def download_files(name: str, snapshot: Path, files: Sequence[str]) -> None:
    """Passes over those that the repository lacks."""
    place: dict[str, Any] = {"revision": snapshot.name, "cache_dir": snapshot.parents[2]}
    sizes = {}
    try:
        for file in files:
            with contextlib.suppress(RemoteEntryNotFoundError):
                sizes[file] = hf_hub_download(name, file, dry_run=True, **place).file_size
        require_room(snapshot, sum(sizes.values()), f"Downloading {name}")
        for file in sizes:
            hf_hub_download(name, file, **place)
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"Could not download {file} of {name}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
