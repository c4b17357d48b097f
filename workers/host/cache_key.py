"""The key that compiled programs are signed with. They are code, and their folder may be shared."""

import contextlib
import logging
import os
import secrets
import tempfile

from podline.workers.host.environment import cache_home

logger = logging.getLogger(__name__)

_VARIABLE = "PODLINE_CACHE_KEY"


def cache_key() -> str:
    """From the environment, or from a file that only this user can read. Failing that, it lasts one run."""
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
