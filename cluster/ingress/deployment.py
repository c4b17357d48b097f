"""The Ray Serve deployment that clients talk to."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from ray.serve._private.direct_ingress_http_util import ASGIDIReceiveProxy
from ray.serve._private.utils import is_grpc_enabled
from starlette.types import ASGIApp, Message, Receive, Scope

from podline.cluster.config.autoscaling import LOAD, CpuLoad
from podline.cluster.config.serve import ServeConfig
from podline.cluster.grpc_api import generate, health
from podline.cluster.ingress.guard import UPLOAD_ROUTE
from podline.cluster.ingress.keys import require_key
from podline.cluster.ingress.server import IngressServer
from podline.cluster.state.catalog import RolloutState
from podline.cluster.state.records import Record, State
from podline.cluster.state.registry import Registry
from podline.runner.errors import describe_error
from podline.workers.host import loopback
from podline.workers.host.address import host_and_port, is_loopback

_WATCH_SECONDS, _POLL_SECONDS = 15, 0.5
_UNREAD_CHUNKS = 32


async def exposed_addresses() -> list[str]:
    """Where Ray Serve takes requests from other machines. Its gRPC server ignores the HTTP host."""
    controller = serve.context._get_global_client()._controller
    http, grpc = await asyncio.gather(
        controller.get_http_config.remote(), controller.get_grpc_config.remote()
    )
    servers = [("HTTP", http.host, http.port)] * (http.host is not None)
    servers += [("gRPC", loopback.grpc_host, grpc.port)] * is_grpc_enabled(grpc)
    return [
        f"{host_and_port(host, port)} for {name}" for name, host, port in servers if not is_loopback(host)
    ]


@functools.cache
def _pace_uploads() -> None:
    """Serve reads a body as fast as it comes, into a queue with no bound, and would hold a whole file."""
    plain = ASGIDIReceiveProxy.__init__

    def pace(proxy: Any, scope: Scope, receive: Receive, *more: Any) -> None:
        async def receive_when_wanted() -> Message:
            while proxy.queue.qsize() > _UNREAD_CHUNKS:
                await asyncio.sleep(0.005)
            return await receive()

        plain(proxy, scope, receive_when_wanted if scope["path"].endswith(UPLOAD_ROUTE) else receive, *more)

    ASGIDIReceiveProxy.__init__ = pace


@serve.ingress()
class Ingress:
    async def __init__(self, config: ServeConfig, *deployments: object) -> None:  # type: ignore[misc]
        """The other deployments are here only to make them part of the application."""
        _pace_uploads()
        context = serve.get_replica_context()
        ingress_id, registry = f"ingress-{context.replica_id.unique_id}", Registry(context.app_name)
        try:
            require_key(config, await exposed_addresses())
            self._server = await IngressServer.start(ingress_id, config, registry)
            is_starting = self._server.models.catalog.rollout.state == RolloutState.STARTING
            await self._server.catch_up(is_starting and not await asyncio.to_thread(registry.other_versions))
        except Exception as error:
            registry.publish(Record(ingress_id, None, State.FAILED, describe_error(error), pid=os.getpid()))
            raise
        self._cpu, self._load = CpuLoad(), 0.0

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._server.app

    async def check_health(self) -> None:
        if fault := self._server.fault:
            raise RuntimeError(fault)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """An ingress that left during a pause would take its paused requests along."""
        load, models = self._cpu.measure(), self._server.models.served.values()
        self._load = (
            max(self._load, load) if any(each.replicas.desired.pause_in_force for each in models) else load
        )
        return {LOAD: self._load}

    async def __del__(self) -> None:
        if hasattr(self, "_server"):  # Serve also calls this after a start that failed.
            await self._server.close()

    # Serve's gRPC server calls the methods that have the service's names.

    async def Generate(self, request: Any, grpc_context: Any) -> Any:
        return [
            response async for response in generate(self._server.app, request, grpc_context, stream=False)
        ][-1]

    async def GenerateStream(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(
            generate(self._server.app, request, grpc_context, stream=True)
        ) as responses:
            async for response in responses:
                yield response

    async def Check(self, request: Any, grpc_context: Any) -> Any:
        return health(request, grpc_context, self._server.healthy)

    async def Watch(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        """It ends now and then, since Serve waits for it before an ingress leaves. Clients call again."""
        last, end = None, time.monotonic() + _WATCH_SECONDS
        while time.monotonic() < end:
            if (answer := await self.Check(request, grpc_context)) != last:
                yield (last := answer)
            await asyncio.sleep(_POLL_SECONDS)
