"""The Ray Serve deployment that clients talk to."""

import asyncio
import os
from typing import Any

from prometheus_client import REGISTRY
from ray import serve
from starlette.responses import JSONResponse, Response

from podline.cluster.admission import Door
from podline.cluster.config import ServeConfig
from podline.cluster.dispatcher import Dispatcher
from podline.cluster.fleet import Fleet
from podline.cluster.guard import Guard
from podline.cluster.metrics import Metrics
from podline.cluster.registry import Record, Registry, State
from podline.cluster.topology import Topology
from podline.runner.errors import SetupError


@serve.ingress()
class Ingress:
    def __init__(self, config: ServeConfig, topology: Topology, *pools: Any) -> None:
        """The pools' handles are here only to make them part of the application."""
        context = serve.get_replica_context()
        self._id = f"ingress-{context.replica_id.unique_id}"
        self._config = config
        self._topology = topology
        self._registry = Registry(context.app_name, topology.fingerprint)

    async def __serve_build_asgi_app__(self) -> Any:
        try:
            return await self._build()
        except Exception as error:
            cause = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
            self._registry.publish(Record(self._id, None, State.FAILED, cause, pid=os.getpid()))
            raise

    async def _build(self) -> Any:
        from podline.workers.engine.frontend import build_front_end

        config, topology = self._config, self._topology
        self._fleet = fleet = Fleet(self._registry, topology)
        metrics = Metrics(fleet)
        REGISTRY.register(metrics)
        dispatcher = Dispatcher(config, topology, fleet, metrics)
        front_end = await build_front_end(topology.generating, dispatcher, topology.most_replicas)
        dispatcher.sink = front_end.sink
        app = front_end.app
        app.add_api_route("/health", self._health, methods=["GET"])
        app.add_api_route("/cluster", self._cluster, methods=["GET"])
        door = Door(config, topology.generating.role, fleet, metrics)
        front_end.add_inner_middleware(Guard, door=door, screen=front_end.screen)
        self._watching = asyncio.create_task(fleet.watch())
        return app

    async def _health(self) -> Response:
        return Response(status_code=200 if self._fleet.healthy else 503)

    async def _cluster(self) -> Response:
        fleet = self._fleet
        return JSONResponse(
            {"model": self._config.model, "healthy": fleet.healthy, "replicas": fleet.describe()}
        )

    async def check_health(self) -> None:
        if self._watching.done():
            raise RuntimeError("the ingress no longer watches the replicas")
