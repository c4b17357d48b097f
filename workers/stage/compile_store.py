"""Keeps what a stage has compiled on disk, so that a warm start needn't even trace its programs.

JAX's own cache is keyed by a program's text, and making that text is much of the work.
Ours is keyed by all that the text is made from.
"""

import contextlib
import hashlib
import hmac
import importlib.metadata
import logging
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from jax.experimental.serialize_executable import deserialize_and_load, serialize

import podline.kernels.backend
import podline.runner
from podline.runner.budget import measure_scratch
from podline.runner.stage import Stage

logger = logging.getLogger(__name__)

_PACKAGES = ("jax", "jaxlib", "libtpu", "flax", "numpy")
_SIGNATURE_BYTES, _LARGEST_FILE = 32, 8 << 30
_VARIABLES = ("JAX_", "XLA_", "LIBTPU_INIT_ARGS")


class CompileStore:
    """Without a folder it keeps nothing. Whatever goes wrong with a file, the stage simply compiles.

    A file is unpickled only if it is signed with `key`.
    """

    def __init__(self, folder: Path | None, key: str) -> None:
        self._folder = folder
        self._key = key.encode()

    def scratch(self, abstract: Stage, pages: int) -> int:
        path = self._path("scratch", abstract, pages)
        if (measured := self._read(path, int)) is None:
            measured = measure_scratch(abstract, pages)
            self._write(path, measured)
        return measured

    @contextlib.contextmanager
    def programs(self, stage: Stage, pages: int) -> Iterator[None]:
        """Gives the stage those that are stored, and stores the table if it grows within the block."""
        path, table = self._path("programs", stage, pages), stage.programs.compiled
        devices = list(stage.mesh.devices.flat)

        stored: dict[tuple[str, int], Any] = {}

        def load(found: dict[tuple[str, int], Any]) -> None:
            for key, (code, inputs, outputs) in found.items():
                table[key] = deserialize_and_load(code, inputs, outputs, execution_devices=devices)
            stored.update(found)

        def keep(key: tuple[str, int]) -> None:
            """At once, since a CPU program with a sort can't be serialized after it has run."""
            with _survived(f"serialize {key}"):
                stored[key] = serialize(table[key])

        self._read(path, load)
        known = len(stored)
        with stage.programs.observed(keep) if path else contextlib.nullcontext():
            yield
        if len(stored) > known:
            self._write(path, stored)

    def _path(self, kind: str, stage: Stage, pages: int) -> Path | None:
        devices = [
            (device, device.device_kind, device.client.platform_version) for device in stage.mesh.devices.flat
        ]
        # The config doesn't give all of these: a draft checkpoint has a say in them.
        shapes = [(array.shape, array.dtype) for array in stage.resident]
        facts = stage.config, stage.backend, pages, shapes, devices, _this_install()
        return self._folder and self._folder / f"{kind}-{self._sign('name', repr(facts).encode()).hex()}"

    def _sign(self, subject: str, content: bytes | memoryview) -> bytes:
        signature = hmac.new(self._key, f"{subject}\0".encode(), "sha256")
        signature.update(content)
        return signature.digest()

    def _read[Value](self, path: Path | None, convert: Callable[[Any], Value]) -> Value | None:
        """The signature covers the file's name, so that one stage's programs can't pass for another's."""
        with _survived(f"load {path}"):
            if path and path.is_file():
                if path.stat().st_size > _LARGEST_FILE:
                    raise ValueError("it is too large")
                stored = memoryview(path.read_bytes())
                signature, content = stored[:_SIGNATURE_BYTES], stored[_SIGNATURE_BYTES:]
                if not hmac.compare_digest(signature, self._sign(path.name, content)):
                    raise ValueError("it is damaged, or was not written with this server's key")
                return convert(pickle.loads(content))
        return None

    def _write(self, path: Path | None, value: Any) -> None:
        if path is None:
            return
        with _survived(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
                content = pickle.dumps(value)
                file.writelines([self._sign(path.name, content), content])
                file.close()
                os.replace(file.name, path)


@contextlib.contextmanager
def _survived(task: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("Could not %s: %r", task, error)


@cache
def _this_install() -> tuple[Any, ...]:
    code = hashlib.sha256()
    for module in (podline.kernels.backend, podline.runner):
        for path in sorted(Path(str(module.__file__)).parent.rglob("*.py")):
            code.update(path.read_bytes())
    versions = [found.version for name in _PACKAGES for found in importlib.metadata.distributions(name=name)]
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    instructions = ""  # A CPU program is compiled for the very ones that its machine has.
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        instructions = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return code.hexdigest(), versions, settings, instructions
