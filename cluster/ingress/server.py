"""What an ingress is made of: vLLM's routes and ours, over a dispatcher and its fleet."""

import asyncio
import os
import time
from dataclasses import replace
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import JSONResponse, Response

from podline.cluster.config.pools import Topology
from podline.cluster.config.serve import ServeConfig
from podline.cluster.ingress.admin import Admin
from podline.cluster.ingress.admin_api import mount_admin_routes
from podline.cluster.ingress.admission import Door
from podline.cluster.ingress.guard import Guard
from podline.cluster.ingress.metrics import Metrics, merge_pages
from podline.cluster.ingress.state_sync import POLL_SECONDS, Desk
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import Fleet
from podline.cluster.state.records import Record, State
from podline.cluster.state.registry import Registry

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
        self._desk = Desk(front_id, registry, self.fleet, self.door, self.dispatcher)
        self.tasks: list[asyncio.Task[None]] = []

    async def open(self) -> Any:
        """The ASGI application, for the running event loop."""
        from podline.workers.engine.frontend.app import build_front_end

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
        admin = Admin(self._topology, self.fleet, self._desk)
        if self.door.has_admin_key:
            mount_admin_routes(front_end.app, admin, self.door)
        if self._config.enable_lora:
            self._desk.offer_adapters = front_end.offer_adapters
        await admin.load_modules(self._config.lora_modules)
        self.tasks += map(asyncio.create_task, (self.fleet.watch(), self._desk.watch()))
        if self._config.ingress_replicas > 1:
            self.tasks.append(asyncio.create_task(self._report_to_peers()))
        return front_end.app

    async def _health(self) -> Response:
        return Response(status_code=200 if self.fleet.healthy else 503)

    async def _cluster(self) -> Response:
        fleet = self.fleet
        return JSONResponse(
            {
                "model": self._config.model,
                "healthy": fleet.healthy,
                "weights_version": fleet.orders.weights_version,
                "replicas": fleet.describe(),
            }
        )

    async def _page(self) -> Response:
        page = self._metrics.page()
        if self._config.ingress_replicas > 1:
            pages = {record.id: record.metrics for record in self.fleet.records.values() if record.metrics}
            page = await asyncio.to_thread(merge_pages, pages or {self._id: page})
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    async def _report_to_peers(self) -> None:
        """A scrape or an administrator's call reaches any one ingress, which has to answer for all."""
        record = Record(self._id, None, State.READY, pid=os.getpid())
        due = 0.0
        while True:
            latest = replace(record, stance=self._desk.stance)
            if time.monotonic() > due:
                latest = replace(latest, beat=record.beat + 1, metrics=self._metrics.page())
                due = time.monotonic() + min(_SHARE_SECONDS, self.fleet.timeout / 3)
            if latest != record:
                await asyncio.to_thread(self._registry.publish, record := latest)
            await asyncio.sleep(POLL_SECONDS)
