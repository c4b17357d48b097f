"""An ingress as a plain Ray actor, which Ray starts again whenever it ends."""

import asyncio
import os
import secrets
import socket
from pathlib import Path
from typing import NamedTuple

import uvicorn

from podline.cluster.config.serve import ServeConfig
from podline.cluster.ingress.server import IngressServer
from podline.cluster.offline.process import allow_open_files
from podline.cluster.state.registry import Registry
from podline.workers.host.heap import lasting_objects

_CONNECTIONS = 1 << 16
_KEEP_ALIVE_SECONDS = 3600  # The client closes first, so that it never sends on a closing connection.


class Health(NamedTuple):
    socket: str | None  # if it can answer now
    default_max_tokens: int | None


class OfflineIngress:
    """Listens on a Unix socket with its own name, in a folder that only this user can enter."""

    def __init__(self, config: ServeConfig, application: str, folder: Path, is_for_llm: bool) -> None:
        self._config, self._registry, self._is_for_llm = config, Registry(application), is_for_llm
        self._path = folder / f"ingress-{secrets.token_hex(4)}"
        self._running: tuple[IngressServer, asyncio.Task[None]] | None = None

    async def check(self) -> Health:
        """It raises if only a new process can help."""
        from podline.workers.engine.frontend.offline import default_max_tokens

        server, http = self._running = self._running or await self._start()
        if server.fault or http.done():
            raise RuntimeError(server.fault or f"its HTTP server has ended: {http.exception()}")
        first, *_ = server.models.served.values()
        return Health(os.fspath(self._path) if server.healthy else None, default_max_tokens(first.lead.app))

    async def _start(self) -> tuple[IngressServer, asyncio.Task[None]]:
        from podline.workers.engine.frontend.offline import answer_as_llm

        allow_open_files(_CONNECTIONS)
        with lasting_objects():
            adapt = answer_as_llm if self._is_for_llm else None
            server = await IngressServer.start(
                self._path.name, self._config, self._registry, adapt, stores=False
            )
        await server.catch_up(is_first=True)
        listening = socket.create_server(os.fspath(self._path), family=socket.AF_UNIX, backlog=_CONNECTIONS)
        options = uvicorn.Config(
            server.app,
            log_config=None,
            access_log=False,
            backlog=_CONNECTIONS,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        return server, asyncio.create_task(uvicorn.Server(options).serve([listening]))
