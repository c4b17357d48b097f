"""Refuses a download that wouldn't fit, before it begins."""

import shutil
from pathlib import Path

from podline.runner.errors import SetupError


def require_room(folder: Path, size: int, what: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(folder).free):
        raise SetupError(
            f"{what} needs {size / 2**20:,.0f} MiB in {folder}, which has {free / 2**20:,.0f} MiB free. "
            "Make room, choose another --download-dir, or serve the weights from an object store."
        )
