"""What an ingress is made of: vLLM's routes and ours, over a dispatcher and its fleet."""

import asyncio
import itertools
import os
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import JSONResponse, Response

from podline.cluster.admission import Door
from podline.cluster.config import ServeConfig
from podline.cluster.dispatcher import Dispatcher
from podline.cluster.fleet import Fleet
from podline.cluster.guard import Guard
from podline.cluster.metrics import Metrics, merge_pages
from podline.cluster.records import Record, State
from podline.cluster.registry import Registry
from podline.cluster.topology import Topology

_SHARE_SECONDS = 2


class Front:
    def __init__(self, front_id: str, config: ServeConfig, topology: Topology, registry: Registry) -> None:
        self._id = front_id
        self._config = config
        self._topology = topology
        self._registry = registry
        self.fleet = Fleet(registry, topology)
        self._metrics = Metrics(self.fleet)
        self.dispatcher = Dispatcher(config, topology, self.fleet, self._metrics)
        self.door = Door(config, topology.generating.role, self.fleet, self._metrics)
        self.tasks: list[asyncio.Task[None]] = []

    async def open(self) -> Any:
        """The ASGI application, for the running event loop."""
        from podline.workers.engine.frontend import build_front_end

        front_end = await build_front_end(
            self._topology.generating, self.dispatcher, self._topology.most_replicas
        )
        self.dispatcher.sink = front_end.sink
        front_end.add_inner_middleware(Guard, door=self.door, screen=front_end.screen)
        for path, answer in {
            "/health": self._health,
            "/cluster": self._cluster,
            "/metrics": self._page,
        }.items():
            front_end.app.add_api_route(path, answer, methods=["GET"])
        self.tasks.append(asyncio.create_task(self.fleet.watch()))
        if self._config.ingress_replicas > 1:
            self.tasks.append(asyncio.create_task(self._share_metrics()))
        return front_end.app

    async def _health(self) -> Response:
        return Response(status_code=200 if self.fleet.healthy else 503)

    async def _cluster(self) -> Response:
        fleet = self.fleet
        return JSONResponse(
            {"model": self._config.model, "healthy": fleet.healthy, "replicas": fleet.describe()}
        )

    async def _page(self) -> Response:
        page = self._metrics.page()
        if self._config.ingress_replicas > 1:
            pages = {record.id: record.metrics for record in self.fleet.records.values() if record.metrics}
            page = await asyncio.to_thread(merge_pages, pages or {self._id: page})
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    async def _share_metrics(self) -> None:
        """A scrape reaches any one ingress, so each has to be able to answer for all."""
        for beat in itertools.count():
            record = Record(
                self._id, None, State.READY, beat=beat, pid=os.getpid(), metrics=self._metrics.page()
            )
            await asyncio.to_thread(self._registry.publish, record)
            await asyncio.sleep(_SHARE_SECONDS)
