"""Keeps what a stage has compiled on disk, so that a warm start needn't even trace its programs.

JAX's own cache is keyed by a program's text, and making that text is much of the work.
Ours is keyed by all that the text is made from.
"""

import contextlib
import hmac
import importlib.metadata
import logging
import os
import pickle
import re
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled

from podline.runner.budget import measure_scratch
from podline.runner.programs import Key
from podline.runner.stage import Stage
from podline.workers.host.caches import code_digest
from podline.workers.sources.disk import written_whole

logger = logging.getLogger(__name__)

_PACKAGES = ("jax", "jaxlib", "libtpu", "flax", "numpy")
_SIGNATURE_BYTES, _LARGEST_FILE = 32, 8 << 30
_VARIABLES = ("JAX_", "XLA_", "LIBTPU_INIT_ARGS")
_OURS = re.compile(r"(scratch|programs)-[0-9a-f]{64}(-(?P<name>\w+)-(?P<size>\d+))?(?P<leftover>\.\w+)?")
_LEFTOVER_SECONDS = 24 * 3600  # after which a lock or a half-written file is no longer anyone's


class CompileStore:
    """Without a folder it keeps nothing. Whatever goes wrong with a file, the stage simply compiles.

    A file is unpickled only if it is signed with `key`.
    """

    def __init__(self, folder: Path | None, key: str) -> None:
        self._folder = folder
        self._key = key.encode()

    def scratch(self, abstract: Stage, pages: int) -> int:
        path = self.path("scratch", abstract, pages)
        if (measured := self.read(path, int)) is None:
            measured = measure_scratch(abstract, pages)
            self.write(path, lambda: measured)
        return measured

    def prune(self, limit: int) -> None:
        """To this many bytes, from the least recently used on. Files of other names aren't ours to delete."""
        if not (self._folder and self._folder.is_dir()):
            return
        with _survived(f"prune {self._folder}"):
            found = []
            for path in self._folder.iterdir():
                if match := _OURS.fullmatch(path.name):
                    with contextlib.suppress(FileNotFoundError):  # Other hosts prune too.
                        found.append((path.stat(), path, match["leftover"]))
            for status, path, is_leftover in sorted(found, key=lambda each: -each[0].st_mtime):
                limit -= 0 if is_leftover else status.st_size
                if status.st_mtime < time.time() - _LEFTOVER_SECONDS if is_leftover else limit < 0:
                    path.unlink(missing_ok=True)

    def path(self, kind: str, stage: Stage, pages: int) -> Path | None:
        # Not which host has which device, so that the hosts of all slices agree.
        devices = [(d.id, d.device_kind, d.client.platform_version) for d in stage.mesh.devices.flat]
        # The config doesn't give all of these: a draft checkpoint has a say in them.
        shapes = [(array.shape, array.dtype) for array in stage.resident]
        facts = stage.config, stage.backend, pages, shapes, devices, _this_install()
        return self._folder and self._folder / f"{kind}-{self._sign('name', repr(facts).encode()).hex()}"

    def _sign(self, subject: str, content: bytes | memoryview) -> bytes:
        signature = hmac.new(self._key, f"{subject}\0".encode(), "sha256")
        signature.update(content)
        return signature.digest()

    def read[Value](self, path: Path | None, convert: Callable[[Any], Value]) -> Value | None:
        """The signature covers the file's name, so that one stage's programs can't pass for another's."""
        with _survived(f"load {path}"):
            if path and path.is_file():
                if path.stat().st_size > _LARGEST_FILE:
                    raise ValueError("it is too large")
                stored = memoryview(path.read_bytes())
                signature, content = stored[:_SIGNATURE_BYTES], stored[_SIGNATURE_BYTES:]
                if not hmac.compare_digest(signature, self._sign(path.name, content)):
                    raise ValueError("it is damaged, or was not written with this server's key")
                with contextlib.suppress(OSError):  # The folder may be read-only.
                    os.utime(path)
                return convert(pickle.loads(content))
        return None

    def write(self, path: Path | None, make: Callable[[], Any]) -> None:
        if path is None:
            return
        with _survived(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with written_whole(path, prefix=f"{path.name}.") as file:
                content = pickle.dumps(make())
                file.writelines([self._sign(path.name, content), content])


class StoredPrograms:
    """One stage's, each in a file of its own."""

    def __init__(self, store: CompileStore, stage: Stage, pages: int) -> None:
        self._store = store
        self._stem = store.path("programs", stage, pages)
        self._devices = list(stage.mesh.devices.flat)

    def present(self) -> list[Key]:
        names = (path.name for path in self._stem.parent.glob(f"{self._stem.name}-*")) if self._stem else ()
        matches = filter(None, map(_OURS.fullmatch, names))
        return [(match["name"], int(match["size"])) for match in matches if not match["leftover"]]

    def path(self, key: Key) -> Path | None:
        return self._stem and self._stem.with_name(f"{self._stem.name}-{key[0]}-{key[1]}")

    def load(self, key: Key) -> Compiled | None:
        def restore(parts: tuple[bytes, Any, Any]) -> Compiled:
            return deserialize_and_load(*parts, execution_devices=self._devices)

        return self._store.read(self.path(key), restore)

    def keep(self, key: Key, program: Compiled) -> None:
        """Before it first runs, since a CPU program with a sort can't be serialized afterwards."""
        self._store.write(self.path(key), lambda: serialize(program))


@contextlib.contextmanager
def _survived(task: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("Could not %s: %r", task, error)


@cache
def _this_install() -> tuple[Any, ...]:
    versions = [found.version for name in _PACKAGES for found in importlib.metadata.distributions(name=name)]
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    instructions = ""  # A CPU program is compiled for the very ones that its machine has.
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        instructions = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return code_digest(), versions, settings, instructions
