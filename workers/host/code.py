"""Tells one version of the code that computes from another, so that no cache outlives it."""

import hashlib
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]


@cache
def code_digest(*other_folders: str) -> str:
    code = hashlib.sha256()
    for folder in "kernels", "runner", *other_folders:
        for path in sorted((_ROOT / folder).rglob("*")):
            if path.suffix in (".py", ".h", ".cc"):
                code.update(path.read_bytes())
    return code.hexdigest()
