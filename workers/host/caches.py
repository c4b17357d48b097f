"""What the caches on disk share: their folder, the key that signs them and the code that they are for."""

import contextlib
import hashlib
import logging
import os
import secrets
import tempfile
from functools import cache
from pathlib import Path

logger = logging.getLogger(__name__)

_VARIABLE = "PODLINE_CACHE_KEY"
_ROOT = Path(__file__).parents[2]


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podline"


def cache_key() -> str:
    """The key that compiled programs are signed with. They are code, and their folder may be shared.

    It is from the environment, or from a file that only this user can read. Failing that, it lasts one run.
    """
    if key := os.environ.get(_VARIABLE):
        return key
    path, fresh = cache_home() / "key", secrets.token_hex(32)
    with contextlib.suppress(OSError, ValueError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                tempfile.NamedTemporaryFile("w", dir=path.parent) as file,
                contextlib.suppress(FileExistsError),
            ):
                print(fresh, end="", file=file, flush=True)
                os.link(file.name, path)  # Of several processes, the first one's stays.
        with path.open() as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.getuid() and not status.st_mode & 0o077:
                return file.read(256) or fresh
    logger.warning(
        "%s can't be written, or is not private. Until it is, or %s is set, every start compiles anew.",
        path,
        _VARIABLE,
    )
    return fresh


@cache
def code_digest(*other_folders: str) -> str:
    """Tells one version of the code that computes from another, so that no cache outlives it."""
    code = hashlib.sha256()
    for folder in "kernels", "runner", *other_folders:
        for path in sorted((_ROOT / folder).rglob("*")):
            if path.suffix in (".py", ".h", ".cc"):
                code.update(path.read_bytes())
    return code.hexdigest()
