"""Writing to this host's disk."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from podline.runner.errors import SetupError


def require_room(folder: Path, size: int, what: str) -> None:
    """Refuses a download that wouldn't fit, before it begins."""
    folder.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(folder).free):
        raise SetupError(
            f"{what} needs {size / 2**20:,.0f} MiB in {folder}, which has {free / 2**20:,.0f} MiB free. "
            "Make room, choose another --download-dir, or serve the weights from an object store."
        )


@contextlib.contextmanager
def written_whole(path: Path, prefix: str | None = None) -> Iterator[IO[bytes]]:
    """The file gets its name only if the block ends without an error. Until then it begins with `prefix`."""
    with tempfile.NamedTemporaryFile(prefix=prefix, dir=path.parent, delete_on_close=False) as partial:
        yield partial.file
        partial.close()
        os.replace(partial.name, path)
