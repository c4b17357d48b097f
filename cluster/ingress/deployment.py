"""The Ray Serve deployment that clients talk to."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from ray.serve.schema import ApplicationStatus

from podline.cluster.config.pools import Topology
from podline.cluster.config.serve import ServeConfig
from podline.cluster.grpc_api import generate
from podline.cluster.ingress.server import Front
from podline.cluster.state.records import Record, State
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError
from podline.workers.host.heap import lasting_objects


@serve.ingress()
class Ingress:
    def __init__(self, config: ServeConfig, topology: Topology, *pools: Any) -> None:
        """The pools' handles are here only to make them part of the application."""
        context = serve.get_replica_context()
        self._id = f"ingress-{context.replica_id.unique_id}"
        self._application = context.app_name
        self._registry = Registry(context.app_name, topology.fingerprint)
        self._front = Front(self._id, config, topology, self._registry)

    async def __serve_build_asgi_app__(self) -> Any:
        try:
            with lasting_objects():
                self._app = await self._front.open()
        except Exception as error:
            cause = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
            self._registry.publish(Record(self._id, None, State.FAILED, cause, pid=os.getpid()))
            raise
        return self._app

    async def check_health(self) -> None:
        for task in self._front.tasks:
            if task.done():
                task.result()

    async def __del__(self) -> None:
        """The orders outlast an update, but a later application of this name must not inherit them."""
        application = (await asyncio.to_thread(serve.status)).applications.get(self._application)
        if application is None or application.status == ApplicationStatus.DELETING:
            await asyncio.to_thread(self._registry.clear_orders)

    # Serve's gRPC proxy calls the methods that have the service's names.

    async def Generate(self, request: Any, grpc_context: Any) -> Any:
        return [response async for response in generate(self._app, request, grpc_context, stream=False)][-1]

    async def GenerateStream(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(generate(self._app, request, grpc_context, stream=True)) as responses:
            async for response in responses:
                yield response
