"""What an ingress is made of: vLLM's routes and ours, over a dispatcher and its replicas."""

import asyncio
import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from traceback import format_exception
from typing import TYPE_CHECKING, Any, Self

import msgspec
import ray
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import ServeConfig
from podline.cluster.ingress.admin import Admin
from podline.cluster.ingress.admin_api import mount_admin_routes
from podline.cluster.ingress.guard import Guard
from podline.cluster.ingress.history_sync import HistorySync
from podline.cluster.ingress.keys import Keys
from podline.cluster.ingress.links import ReplicaLinks
from podline.cluster.ingress.metrics import Metrics, cluster_counters, cluster_gauges, render_page
from podline.cluster.ingress.overview import describe_cluster
from podline.cluster.ingress.state_sync import POLL_SECONDS, StateSync
from podline.cluster.ingress.status_page import mount_status_page
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.records import Record, State, Totals
from podline.cluster.state.registry import Registry
from podline.workers.protocol.link import AsyncLink, Endpoint, Listener
from podline.workers.protocol.wires import PEER_END, MetricsShare

if TYPE_CHECKING:
    from podline.workers.engine.frontend.app import FrontEnd

_BEAT_SECONDS, _SCRAPE_SECONDS = 2, 5


class IngressServer:
    """`app` is the ASGI application. Use `start`, on the event loop that is to run it."""

    def __init__(
        self,
        ingress_id: str,
        config: ServeConfig,
        pools: Pools,
        registry: Registry,
        replicas: ReplicaSet,
        dispatcher: Dispatcher,
        front_end: "FrontEnd",
    ) -> None:
        self._id = ingress_id
        self._config, self._pools = config, pools
        self._registry, self._front_end = registry, front_end
        self.replicas = replicas
        self.dispatcher = dispatcher
        keys = Keys(config)
        self.app = front_end.app
        self.tasks: list[asyncio.Task[None]] = []
        self._metrics = Metrics(dispatcher)
        self._peers = Listener(
            ray.util.get_node_ip_address(), PEER_END, lambda link: link.send(self._metrics.share(ingress_id))
        )
        self._sync = StateSync(ingress_id, registry, replicas, dispatcher, front_end)
        self._history = HistorySync(ingress_id, registry, replicas, dispatcher, pools.most_replicas)
        self._publisher = ThreadPoolExecutor(1, "record")  # No beat can then land after the record's removal.
        self._admin = Admin(pools, replicas, self._sync)

        front_end.wrap_routes(lambda routes: Guard(routes, keys, dispatcher.gate, front_end.screen))
        self.app.add_api_route("/health", self._health, methods=["GET"])
        self.app.add_api_route("/cluster", self._cluster, methods=["GET"])
        self.app.add_api_route("/metrics", self._page, methods=["GET"])
        mount_status_page(self.app)
        if keys.has_admin_key:
            mount_admin_routes(self.app, self._admin, keys)

    @classmethod
    async def start(cls, ingress_id: str, config: ServeConfig, pools: Pools, registry: Registry) -> Self:
        # Not at the top, since `podline serve` imports this module and has no use for vLLM.
        from podline.workers.engine.frontend.app import build_front_end
        from podline.workers.engine.frontend.outputs import OutputQueue

        replicas, outputs = ReplicaSet(pools), OutputQueue(pools.most_replicas)
        dispatcher = Dispatcher(config, pools, replicas, outputs)
        links = ReplicaLinks(registry, replicas, dispatcher)
        name = ingress_id if config.ingress_replicas.most > 1 else ""
        front_end = await build_front_end(pools.generating, links, outputs, config.otlp_traces_endpoint, name)
        server = cls(ingress_id, config, pools, registry, replicas, dispatcher, front_end)
        await server._admin.load_modules(config.lora_modules)
        await server._history.save()
        watches = server._sync.watch, server._history.watch, server._metrics.measure_lag
        loops = links.run, server._report, front_end.run, *watches
        server.tasks += (asyncio.create_task(loop(), name=loop.__qualname__) for loop in loops)
        return server

    @property
    def fault(self) -> str | None:
        """An ingress can't do without any of its loops."""
        for task in self.tasks:
            if task.done() and not task.cancelled():
                return f"{task.get_name()} has ended with {''.join(format_exception(task.exception()))}"
        return None

    @property
    def healthy(self) -> bool:
        return self.replicas.healthy and not self.fault

    async def close(self) -> None:
        """The others would otherwise wait for this ingress until it has been silent for too long."""
        fault = self.fault
        for task in self.tasks:
            task.cancel()
        self._peers.close()
        await self._history.save(own_fault=fault)
        await asyncio.wrap_future(self._publisher.submit(self._registry.remove, self._id))
        await self._front_end.close()

    async def _health(self) -> Response:
        return Response(status_code=200 if self.healthy else 503)

    async def _cluster(self) -> Response:
        # Each open status page asks every second, and Python's own encoder would hold up the streams.
        return Response(msgspec.json.encode(self._describe()), media_type="application/json")

    def _describe(self) -> dict[str, Any]:
        totals = {record.id: record.totals for record in self.replicas.ingresses} | {self._id: self._totals()}
        clocks = time.monotonic(), time.time()
        return describe_cluster(self._config, self._pools, self.replicas, totals, self.fault, *clocks)

    def _totals(self) -> Totals:
        return replace(
            self.dispatcher.totals, time=time.monotonic(), queued=len(self.dispatcher.placer.waiting)
        )

    async def _page(self) -> Response:
        """A scrape reaches any one ingress, which has to answer for all."""
        name = self._id if self._config.ingress_replicas.most > 1 else None
        peers = [record.endpoint for record in self.replicas.ingresses if name and record.id != name]
        history, own, theirs = await asyncio.gather(
            self._history.save(with_counters=True),
            asyncio.to_thread(self._metrics.share, name),
            asyncio.gather(*map(_ask_for_share, filter(None, peers))),
        )
        series = list(cluster_gauges(self.replicas, self._describe()["condition"], theirs.count(None)))
        if history:  # A copy could be older than what another ingress has shown, which looks like a reset.
            series += cluster_counters(history)
        page = await asyncio.to_thread(render_page, [own, *filter(None, theirs)], series)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    async def _report(self) -> None:
        """So that the others can count this ingress, scrape it, and wait for it to follow a change."""
        record = Record(self._id, None, State.READY, pid=os.getpid(), endpoint=self._peers.endpoint)
        due = 0.0
        while True:
            latest = replace(record, sync_status=self._sync.status)
            if time.monotonic() > due:
                latest = replace(latest, beat=record.beat + 1, totals=self._totals(), reported_at=time.time())
                due = time.monotonic() + min(_BEAT_SECONDS, self.replicas.timeout / 3)
            if latest != record:
                await asyncio.wrap_future(self._publisher.submit(self._registry.publish, record := latest))
            await asyncio.sleep(POLL_SECONDS)


async def _ask_for_share(peer: Endpoint) -> MetricsShare | None:
    try:
        async with asyncio.timeout(_SCRAPE_SECONDS):
            with contextlib.closing(await AsyncLink.connect(peer, PEER_END)) as link:
                return await link.receive()
    except OSError:  # The others' series are still worth having.
        return None
