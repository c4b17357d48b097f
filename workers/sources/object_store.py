"""A model's files in gs://, s3:// or az://. obstore finds most credentials, and retries what fails."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, timedelta
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from obstore.exceptions import BaseError, PreconditionError
from obstore.store import from_url

from podline.runner.errors import SetupError
from podline.workers.sources.disk import require_room, written_whole
from podline.workers.sources.pins import Pin, changed

SCHEMES = ("gs", "s3", "az", "abfs", "abfss")
SCHEME_LIST = ", ".join(f"{scheme}://" for scheme in SCHEMES)  # for messages
# One connection gives about a tenth of a gigabyte a second, and a TPU host's network takes many.
_PART_BYTES, _CONNECTIONS = 8 << 20, 32
RETRY_SECONDS = 120

_connections = ThreadPoolExecutor(_CONNECTIONS, "object-store")
_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_OBSTORE_VARIABLES = (
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "SERVICE_ACCOUNT",
)
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class StoredFile(NamedTuple):
    url: str  # of its folder
    name: str
    size: int
    etag: str | None

    @classmethod
    def of(cls, url: str, pin: Pin) -> Self:
        return cls(url, pin.name, pin.size, pin.digest or None)

    def __str__(self) -> str:
        return f"{self.url}/{self.name}"

    def read(self, start: int, count: int) -> np.ndarray:
        """Only from the version that was listed, so that no host mixes two."""
        content = np.empty(count, np.uint8)

        def read_part(first: int) -> None:
            part = content[first : first + _PART_BYTES]
            options = {"range": (start + first, start + first + len(part)), "if_match": self.etag}
            with _explained("read", self):
                part[:] = np.frombuffer(_store(self.url).get(self.name, options=options).bytes(), np.uint8)

        list(_connections.map(read_part, range(0, count, _PART_BYTES)))
        return content


def open_store(url: str, retry_seconds: float = RETRY_SECONDS) -> Any:
    """Only time ends its retries. obstore's ten would be over in three seconds."""
    retries: Any = {"max_retries": 1 << 16, "retry_timeout": timedelta(seconds=retry_seconds)}
    return from_url(url, retry_config=retries, credential_provider=credential_provider(url))


def list_files(url: str, subfolders: Sequence[str]) -> list[Pin]:
    """With those of the subfolders that match. An entity tag changes whenever the content does."""
    if url.partition("://")[0] not in SCHEMES:
        raise SetupError(f"{url} is not in an object store that can be read. These can: {SCHEME_LIST}.")
    with _explained("list", url):
        top = _store(url).list_with_delimiter()
        found = list(top["objects"])
        for folder in top["common_prefixes"]:
            if any(fnmatch(folder, pattern) for pattern in subfolders):
                found += _store(url).list_with_delimiter(folder)["objects"]
    return [Pin(each["path"], each["size"], each["e_tag"] or "") for each in found]


def download_files(url: str, folder: Path, pins: Sequence[Pin]) -> None:
    files = [StoredFile.of(url, pin) for pin in pins]
    require_room(folder, sum(file.size for file in files), f"Downloading {', '.join(map(str, files))}")
    step = _PART_BYTES * _CONNECTIONS
    for file in files:
        (folder / file.name).parent.mkdir(exist_ok=True)
        with written_whole(folder / file.name) as copy:
            for start in range(0, file.size, step):
                copy.write(file.read(start, min(step, file.size - start)).data)


_store = lru_cache(maxsize=16)(open_store)


@contextlib.contextmanager
def _explained(verb: str, subject: object) -> Iterator[None]:
    try:
        yield
    except PreconditionError:
        raise changed(subject) from None
    except (BaseError, OSError, ValueError) as error:
        raise SetupError(f"Could not {verb} {subject}: {str(error).partition('\n')[0]}") from None


def credential_provider(url: str) -> Callable[[], Any] | None:
    """For obstore's `from_url`. obstore refuses Google's federated and impersonated credentials.

    So Google's own library reads any file of default credentials, unless obstore has been given others.
    """
    if not url.startswith("gs://") or any(map(os.environ.get, _OBSTORE_VARIABLES)):
        return None
    if named := os.environ.get(_FILE_VARIABLE):
        return _tokens_from(Path(named).expanduser())
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config/gcloud")
    path = gcloud / "application_default_credentials.json"
    return _tokens_from(path) if os.path.exists(path) else None


def _tokens_from(path: Path) -> Callable[[], Any]:
    import google.auth  # Only gs:// pays for the import.
    from google.auth.credentials import with_scopes_if_required
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport.requests import Request

    try:
        # Given scopes here, the library would also look the project up, which takes a further permission.
        credentials, _ = google.auth.load_credentials_from_dict(json.loads(path.read_bytes()))
        credentials = with_scopes_if_required(credentials, _SCOPES)
    except (OSError, ValueError, GoogleAuthError) as error:
        raise SetupError(f"Could not read Google's credentials from {path}: {error}") from None

    def fetch_token() -> dict[str, Any]:
        """obstore calls this again shortly before the token expires."""
        try:
            credentials.refresh(Request())
        except GoogleAuthError as error:
            raise OSError(f"The credentials in {path} gave no token: {error}") from None
        expiry = credentials.expiry
        return {"token": credentials.token, "expires_at": expiry and expiry.replace(tzinfo=UTC)}

    return fetch_token
