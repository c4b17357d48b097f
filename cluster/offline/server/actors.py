"""An ingress and a replica as plain Ray actors. `check` raises if only a new process can help."""

import asyncio
import socket
from pathlib import Path
from typing import NamedTuple

import uvicorn

from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import ServeConfig
from podline.cluster.ingress.server import IngressServer
from podline.cluster.offline.process import allow_open_files
from podline.cluster.replica.supervisor import Supervisor
from podline.cluster.state.registry import Registry
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.host.heap import lasting_objects

_CONNECTIONS = 1 << 16
_KEEP_ALIVE_SECONDS = 3600  # The client closes first, so that it never sends on a closing connection.


class Health(NamedTuple):
    ready: bool
    load: float = 0.0


class OfflineReplica:
    def __init__(self, name: str, spec: ReplicaSpec, registry: Registry, drain_seconds: float) -> None:
        self._drain_seconds = drain_seconds
        self._supervisor = Supervisor(name, spec, registry, drain_seconds)

    def check(self) -> Health:
        if not self._supervisor.first_start.done():
            return Health(False)
        self._supervisor.first_start.result()
        if fault := self._supervisor.fault:
            raise RuntimeError(fault)
        return Health(self._supervisor.is_serving, self._supervisor.measure_load())

    def drain(self) -> None:
        self._supervisor.drain(self._drain_seconds)


class OfflineIngress:
    """Listens on a Unix socket with its own name, in a folder that only this user can enter."""

    def __init__(
        self, name: str, config: ServeConfig, pools: Pools, registry: Registry, folder: Path, is_for_llm: bool
    ) -> None:
        self._is_for_llm = is_for_llm
        self._name, self._config, self._pools = name, config, pools
        self._registry = registry
        self._path = str(folder / name)
        self._running: tuple[IngressServer, asyncio.Task[None]] | None = None

    async def check(self) -> Health:
        server, http = self._running = self._running or await self._start()
        if server.fault or http.done():
            raise RuntimeError(server.fault or f"its HTTP server has ended: {http.exception()}")
        return Health(server.healthy)

    async def default_max_tokens(self) -> int | None:
        from podline.workers.engine.frontend.offline import default_max_tokens

        return default_max_tokens(self._running[0].app) if self._running else None

    async def _start(self) -> tuple[IngressServer, asyncio.Task[None]]:
        allow_open_files(_CONNECTIONS)
        with lasting_objects():
            server = await IngressServer.start(self._name, self._config, self._pools, self._registry)
        if self._is_for_llm:
            from podline.workers.engine.frontend.offline import answer_as_llm

            answer_as_llm(server.app)
        listening = socket.create_server(self._path, family=socket.AF_UNIX, backlog=_CONNECTIONS)
        options = uvicorn.Config(
            server.app,
            log_config=None,
            access_log=False,
            backlog=_CONNECTIONS,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        return server, asyncio.create_task(uvicorn.Server(options).serve([listening]))
