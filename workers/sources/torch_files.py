"""Weights that were published only in PyTorch's own format, as many Eagle3 heads and older adapters are."""

import hashlib
import importlib.metadata
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from podline.runner.errors import SetupError
from podline.workers.host.caches import cache_home

_SCRIPT = sys.executable, "-P", "-m", "podline.workers.engine.convert"
_SECONDS = 1800


def as_safetensors(source: Path, name: str) -> Path:
    """A folder with a converted copy by that name. A process of its own makes it, and imports torch."""
    facts = source.resolve(), source.stat().st_ino, source.stat().st_ctime_ns  # No copy can keep these.
    folder = cache_home() / "converted" / hashlib.sha256(repr(facts).encode()).hexdigest()
    if not (any(importlib.metadata.distributions(name="torch")) or (folder / name).exists()):
        raise SetupError(
            f"{source} is in PyTorch's format, and this host has the light install, without torch. "
            "Save it as safetensors, or give the stages' hosts the full install."
        )
    try:
        with FileLock(folder / "lock", timeout=_SECONDS):  # The stages on one host need only one copy.
            if not (folder / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                command = [*_SCRIPT, str(source), str(folder / name)]
                subprocess.run(command, check=True, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2] or f"it ended with {error.returncode}"
        raise SetupError(f"{source} could not be converted to safetensors: {cause}") from None
    except (subprocess.TimeoutExpired, TimeoutError):
        raise SetupError(f"{source} could not be converted to safetensors in {_SECONDS} s.") from None
    return folder
