"""Downloads from Hugging Face. Its library puts each file in its place only once it is whole."""

import random
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from huggingface_hub import HfApi, constants, get_cached_repo_tree, hf_hub_download, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfHubHTTPError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars

from podline.runner.errors import SetupError
from podline.workers.sources.disk import require_room
from podline.workers.sources.pins import Pin

_PATIENCE_SECONDS = 330  # The Hub counts requests in windows of five minutes.
_FIRST_WAIT, _LONGEST_WAIT = 1, 30
_PASSING = (408, 429, 500, 502, 503, 504)


def download_snapshot(name: str, revision: str | None, download_dir: str | None, patterns: list[str]) -> Path:
    """The folder is named after its commit."""
    download = partial(snapshot_download, name, revision=revision, cache_dir=download_dir)
    failure = (
        f"{name} is neither a folder nor a model that Hugging Face gives us (a private or gated one "
        "needs HF_TOKEN)"
    )
    with disable_progress_bars():  # They would show on every start, with nothing to download.
        return Path(_patiently(partial(download, allow_patterns=patterns), failure))


def snapshot_of(name: str, commit: str, download_dir: str | None) -> Path:
    cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / repo_folder_name(repo_id=name, repo_type="model") / "snapshots" / commit


def list_files(name: str, snapshot: Path) -> list[Pin]:
    """With Git's hashes of their content. An offline cache that another tool has filled may list none."""
    try:
        files = get_cached_repo_tree(name, revision=snapshot.name, cache_dir=snapshot.parents[2])
    except CachedRepoTreeNotFoundError:
        return []
    return [Pin(file.path, file.size, file.blob_id) for file in files]


@cache
def tensor_names(name: str, commit: str, file: str) -> tuple[str, ...]:
    """Only the file's header is fetched."""
    read = partial(HfApi().parse_safetensors_file_metadata, name, file, revision=commit)
    return tuple(_patiently(read, f"Could not read the header of {file} of {name}").tensors)


def download_files(name: str, snapshot: Path, files: Sequence[Pin]) -> None:
    require_room(snapshot, sum(file.size for file in files), f"Downloading {name}")
    download = partial(hf_hub_download, name, revision=snapshot.name, cache_dir=snapshot.parents[2])
    for file in files:
        _patiently(partial(download, file.name), f"Could not download {file.name} of {name}")


def _patiently[Result](call: Callable[[], Result], failure: str) -> Result:
    """The library tries some of its requests again, but not the one that finds a repository's commit."""
    deadline, wait = time.monotonic() + _PATIENCE_SECONDS, _FIRST_WAIT
    while True:
        try:
            return call()
        except Exception as error:
            if not _is_passing(error) or time.monotonic() > deadline:
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                raise SetupError(f"{failure}: {reason}") from None
        time.sleep(random.uniform(wait / 2, wait))  # Hosts that start together mustn't return together.
        wait = min(2 * wait, _LONGEST_WAIT)


def _is_passing(error: BaseException | None) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in _PASSING
    return error is not None and _is_passing(error.__cause__)
