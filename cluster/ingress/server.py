"""What an ingress is made of: its models, the switch before them, and the routes that speak of them all."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from traceback import format_exception
from typing import TYPE_CHECKING, Any, Self

import msgspec
import ray
from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from podline.cluster.config.revision import this_release
from podline.cluster.config.serve import ServeConfig
from podline.cluster.ingress import metrics
from podline.cluster.ingress.admin_api import mount_admin_routes
from podline.cluster.ingress.condition import Described
from podline.cluster.ingress.guard import Guard
from podline.cluster.ingress.ledger import Ledger
from podline.cluster.ingress.model import ServedModel
from podline.cluster.ingress.models import Models, repeat
from podline.cluster.ingress.models_api import mount_model_routes, own_cluster
from podline.cluster.ingress.overview import (
    describe_cluster,
    describe_model,
    describe_unserved,
)
from podline.cluster.ingress.state_sync import POLL_SECONDS, wait_for_none
from podline.cluster.ingress.status_page import mount_status_page
from podline.cluster.ingress.stored.stores import Stores
from podline.cluster.ingress.switch import Switch
from podline.cluster.ingress.usage_api import mount_usage_routes
from podline.cluster.routing.shares import Shares
from podline.cluster.state.catalog import RolloutState
from podline.cluster.state.records import Record, State, Totals
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError
from podline.workers.protocol.link import AsyncLink, Endpoint, Listener
from podline.workers.protocol.replica_messages import Refusal
from podline.workers.protocol.wires import PEER_END, MetricsShare

if TYPE_CHECKING:
    from podline.workers.engine.frontend.app import FrontEnd

_BEAT_SECONDS, _SCRAPE_SECONDS, _LAST_SAVE_SECONDS = 2, 5, 3


class IngressServer:
    """`app` is the ASGI application. Use `start`, on the event loop that is to run it."""

    def __init__(
        self,
        ingress_id: str,
        config: ServeConfig,
        registry: Registry,
        adapt: Callable[[FastAPI], None] | None,
        stores: bool,
    ) -> None:
        self._id, self._config, self._registry, self._adapt = ingress_id, config, registry, adapt
        self.models = Models(ingress_id, config, registry, self._spawn, self._equip)
        self._keys = self.models.keys
        self._ledger = Ledger(ingress_id, self._shares, self.models.ask_controller)
        self.app = Switch(self.models, self._keys)
        keeps = config.response_retention > 0
        self._stores = Stores(ingress_id, self.app, self.models, keeps, self._is_stopping) if stores else None
        self.tasks: set[asyncio.Task[None]] = set()
        self.fault: str | None = None  # An ingress can't do without any of its loops.
        self._lag = metrics.LoopLag()
        self._peers = Listener(
            ray.util.get_node_ip_address(), PEER_END, lambda link: link.send(self._share(ingress_id))
        )
        self._record = Record(
            ingress_id, None, pid=os.getpid(), endpoint=self._peers.endpoint, release=this_release()
        )
        self._publisher = ThreadPoolExecutor(1, "record")  # No beat can then land after the record's removal.

    @classmethod
    async def start(
        cls,
        ingress_id: str,
        config: ServeConfig,
        registry: Registry,
        adapt: Callable[[FastAPI], None] | None = None,
        stores: bool = True,
    ) -> Self:
        """It returns with the front ends of all models. `adapt` may change each of them."""
        server = cls(ingress_id, config, registry, adapt, stores)
        models, deadline = server.models, time.monotonic() + config.startup_timeout
        for turn in models.read, models.write, models.tick:
            server._spawn(repeat(turn))
        try:
            while not models.catalog.listings:
                if time.monotonic() > deadline:
                    raise SetupError(f"The controller did not start within {config.startup_timeout:g} s.")
                await asyncio.sleep(POLL_SECONDS / 5)
            await models.build()
            if not models.served:
                raise SetupError(next(error for each in models.errors.values() for error in each.values()))
        except BaseException:
            await server.close()
            raise
        for loop in repeat(models.build), repeat(server._save_usage), server._report(), server._lag.measure():
            server._spawn(loop)
        return server

    async def catch_up(self, is_first: bool) -> None:
        """Serve stops an old ingress when its successor has started, which must then be able to serve.

        The first ingress of a server has no forerunner, and shows the status page while the models start.
        """
        models = self.models

        def behind() -> list[str]:
            if models.catalog.rollout.state == RolloutState.STARTING:
                return [name for name, each in models.served.items() if not each.replicas.healthy]
            return [
                record.id
                for each in models.served.values()
                for record in each.replicas.records.values()
                if record.role and record.state == State.READY and not each.replicas.is_linked(record.id)
            ]

        if not is_first:
            await models.read()
            await models.write()  # With that it follows the models' histories.
            await asyncio.to_thread(self._require_what_others_serve)
            is_starting = models.catalog.rollout.state == RolloutState.STARTING
            seconds = self._config.placement_timeout + self._config.startup_timeout
            late = await wait_for_none(behind, seconds if is_starting else self._config.failure_timeout)
            if is_starting and (late or models.catalog.rollout.cause):
                raise SetupError(
                    models.catalog.rollout.cause or f"{late[0]} did not start within {seconds:g} s."
                )
        self._record = replace(self._record, state=State.READY)
        if self._stores:
            self._spawn(self._stores.run())

    def _require_what_others_serve(self) -> None:
        for record in self._registry.read(""):
            for name, errors in self.models.errors.items():
                for number in errors.keys() & (
                    record.reports[name].revisions if name in record.reports else ()
                ):
                    raise SetupError(f"Other ingresses serve {name}, and this one can't: {errors[number]}")

    @property
    def healthy(self) -> bool:
        """Once the server has started, one model that fails must not take the others off a load balancer."""
        is_starting = self.models.catalog.rollout.state == RolloutState.STARTING
        verdicts = [each.replicas.healthy for each in self.models.served.values()]
        return (all if is_starting else any)(verdicts) and not self.fault

    async def close(self) -> None:
        """The others would otherwise wait for this ingress until it has been silent for too long."""
        for task in self.tasks:
            task.cancel()
        self._peers.close()
        models = list(self.models.served.values())
        await asyncio.gather(*(each.history.save(own_fault=self.fault) for each in models))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ledger.save(), _LAST_SAVE_SECONDS)
        await asyncio.wrap_future(self._publisher.submit(self._registry.remove, self._record))
        for model in models[:1]:
            await model.lead.flush()

    def _shares(self) -> dict[Shares, str]:
        return {
            shares: name
            for name, each in self.models.served.items()
            for shares in (each.dispatcher.shares, each.dispatcher.batch_shares)
        }

    def _is_stopping(self) -> bool:
        return any(each.replicas.desired.stop_at for each in self.models.served.values())

    async def _save_usage(self) -> None:
        await self._ledger.keep_up(is_urgent=self._is_stopping())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def note_end(task: asyncio.Task[None]) -> None:
            self.tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                self.fault = (
                    self.fault or f"One of its loops has ended with {''.join(format_exception(error))}"
                )

        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(note_end)
        return task

    def _equip(self, model: ServedModel, front_end: "FrontEnd") -> None:
        app, keys = front_end.app, self._keys
        gate, responses = model.dispatcher.gate, self._stores.responses if self._stores else None
        front_end.wrap_routes(lambda routes: Guard(routes, keys, gate, front_end.screen, responses))
        app.get("/health")(self._health)
        app.get("/cluster")(self._cluster)
        app.get("/metrics")(self._page)
        mount_model_routes(app, self.models)
        mount_status_page(app)
        mount_usage_routes(app, self._ledger, keys)
        if keys.has_admin_key:
            mount_admin_routes(app, self.models, keys)
        if self._stores:
            app.router.routes += self._stores.routes
        if self._adapt:
            self._adapt(app)

    async def _health(self, model: str | None = None) -> Response:
        """It needs no key, so it names no cause."""
        healthy = self.healthy
        if model is not None:
            found = self.models.named(model)
            if not (found or model in self.models.catalog.listings):
                return Response(status_code=404)
            healthy = bool(found and found.replicas.healthy and not self.fault)
        return Response(status_code=200 if healthy else 503)

    def _named(self, name: str) -> ServedModel:
        if (model := self.models.served.get(name) or self.models.named(name)) is None:
            raise self.models.unknown(name)
        return model

    async def _cluster(self, request: Request, model: str | None = None) -> Response:
        if not self._keys.shows_sums_to(tenant := request.state.tenant):
            return JSONResponse(await own_cluster(self.models, tenant, model))
        names = self.models.catalog.listings
        only = model if model is None or model in names else self._named(model).replicas.name
        described = [self._describe(name) for name in {**names, **dict.fromkeys(filter(None, [only]))}]
        cluster = describe_cluster(described, self.models.catalog, self.healthy, only)
        # Each open status page asks every second, and Python's own encoder would hold up the streams.
        return Response(msgspec.json.encode(cluster), media_type="application/json")

    def _describe(self, name: str) -> Described:
        if (model := self.models.served.get(name)) is None:
            return describe_unserved(name, next(iter(self.models.errors.get(name, {}).values()), None))
        totals = {each.id: each.reports[name].totals for each in model.replicas.ingresses}
        facts = totals | {self._id: model.totals()}, self._config.ingress_replicas.least, self.fault
        return describe_model(model.replicas, *facts, time.monotonic(), time.time())

    def _label_of(self, name: str) -> str | None:
        """A server with one model has no need to name it."""
        return name if len(self.models.served) > 1 else None

    def _share(self, ingress: str | None) -> MetricsShare:
        """On a page of several ingresses, a label tells their series apart. It runs on another thread."""
        families = [*REGISTRY.collect(), *self._lag.histogram.collect()]
        for name, model in list(self.models.served.items()):
            families += metrics.labelled(model.metrics.collect(), model_name=self._label_of(name))
            for revision, front_end in list(model.front_ends.items()):
                theirs = (family for collector in front_end.collectors for family in collector.collect())
                number = str(revision.number) if revision.number > 1 else None
                families += metrics.labelled(theirs, model_name=self._label_of(name), revision=number)
        return metrics.as_share(metrics.labelled(families, ingress=ingress))

    async def _page(self, request: Request) -> Response:
        """A scrape reaches any one ingress, which has to answer for all."""
        if not self._keys.shows_sums_to(tenant := request.state.tenant):
            message = "With `tenants`, this route needs the admin key, or that of a tenant that monitors."
            raise Refusal(message, status=403 if tenant else 401)
        models = dict(self.models.served)
        ingresses = {each.id: each.endpoint for model in models.values() for each in model.replicas.ingresses}
        name = self._id if self._config.ingress_replicas.most > 1 else None
        peers = [endpoint for other, endpoint in ingresses.items() if name and other != name and endpoint]
        histories, own, theirs = await asyncio.gather(
            asyncio.gather(*(each.history.save(with_counters=True) for each in models.values())),
            asyncio.to_thread(self._share, name),
            asyncio.gather(*map(_ask_for_share, peers)),
        )
        series = [
            metrics.left_out_gauge(theirs.count(None)),
            metrics.database_gauge(self.models.catalog.database_fault),
        ]
        for (name, model), history in zip(models.items(), histories, strict=True):
            families = list(metrics.cluster_gauges(model.replicas, self._describe(name)["condition"]))
            if (
                history
            ):  # A copy could be older than what another ingress has shown, which looks like a reset.
                families += metrics.cluster_counters(history)
            series += metrics.labelled(families, model_name=self._label_of(name))
        for name in self.models.catalog.listings.keys() - models.keys():  # It has no front end.
            gauge = metrics.condition_gauge(self._describe(name)["condition"])
            series += metrics.labelled([gauge], model_name=name)
        shares, with_tenants = [own, *filter(None, theirs)], self._keys.shows_tenants_to(tenant)
        page = await asyncio.to_thread(metrics.render_page, shares, series, with_tenants)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    async def _report(self) -> None:
        """So that the others can count this ingress, scrape it, and wait for it to follow a change."""
        published, due, totals = None, 0.0, dict[str, Totals]()
        while True:
            models, record = self.models, self._record
            if time.monotonic() > due:
                totals = {name: each.totals() for name, each in models.served.items()}
                record = replace(record, beat=record.beat + 1, reported_at=time.time())
                due = time.monotonic() + min(_BEAT_SECONDS, self._config.failure_timeout / 3)
            reports = {
                name: each.report(totals.get(name) or each.totals()) for name, each in models.served.items()
            }
            spendings, owes = (
                models.limits.report(time.monotonic()),
                self._is_stopping() and self._ledger.owes_rows(),
            )
            record = replace(record, spendings=spendings, owes_usage=owes)
            self._record = record = replace(
                record, reports=reports, errors=models.errors, catalog=models.catalog.serial
            )
            if record != published:
                await asyncio.wrap_future(self._publisher.submit(self._registry.publish, published := record))
            await asyncio.sleep(POLL_SECONDS)


async def _ask_for_share(peer: Endpoint) -> MetricsShare | None:
    try:
        async with asyncio.timeout(_SCRAPE_SECONDS):
            with contextlib.closing(await AsyncLink.connect(peer, PEER_END)) as link:
                return await link.receive()
    except OSError:  # The others' series are still worth having.
        return None
