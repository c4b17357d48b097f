"""Tells one version of the code that computes from another, so that no cache outlives it."""

import hashlib
from functools import cache
from pathlib import Path

import podline.kernels.backend
import podline.runner


@cache
def code_digest() -> str:
    code = hashlib.sha256()
    for module in (podline.kernels.backend, podline.runner):
        for path in sorted(Path(str(module.__file__)).parent.rglob("*.py")):
            code.update(path.read_bytes())
    return code.hexdigest()
