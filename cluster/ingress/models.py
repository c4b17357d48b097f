"""An ingress's models. It follows the catalog, so it outlives every revision and no change restarts it."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from podline.cluster.config.serve import ServeConfig
from podline.cluster.config.tenants import ADMIN
from podline.cluster.ingress.keys import Keys
from podline.cluster.ingress.links import Intake, Spawn
from podline.cluster.ingress.model import ServedModel
from podline.cluster.ingress.state_sync import POLL_SECONDS
from podline.cluster.routing.limits import Limits
from podline.cluster.state.calls import (
    CALLER_END,
    CHECK_SECONDS,
    DATABASE_SECONDS,
    Apply,
    Reply,
    ToController,
    Undo,
)
from podline.cluster.state.catalog import Catalog, Listing
from podline.cluster.state.records import Record
from podline.cluster.state.registry import Cell, Registry, refresh
from podline.runner.errors import describe_error
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.link import AsyncLink
from podline.workers.protocol.replica_messages import Refusal

if TYPE_CHECKING:
    from podline.workers.engine.frontend.app import FrontEnd

logger = logging.getLogger("ray.serve")

_RETRY_SECONDS = 30  # for a front end that could not be built


class Models:
    def __init__(
        self,
        ingress_id: str,
        server: ServeConfig,
        registry: Registry,
        spawn: Spawn,
        equip: Callable[[ServedModel, "FrontEnd"], None],
    ) -> None:
        """`equip` is given each new front end before it takes a call."""
        self._id, self._server, self._registry = ingress_id, server, registry
        self._spawn, self._equip = spawn, equip
        self.catalog, self.keys, self.limits = Catalog(), Keys(server), Limits()
        self.limits.follow(self.keys.tenants, time.monotonic())
        self.served: dict[str, ServedModel] = {}
        self.errors: dict[str, dict[int, str]] = {}  # of front ends, by model and revision
        self._retries: dict[tuple[str, int], float] = {}
        self._by_name: dict[str, ServedModel] = {}
        self._turns = itertools.count()

    def named(self, name: str) -> ServedModel | None:
        """By any of its names, or by that of an adapter."""
        if not ((model := self._by_name.get(name)) and model.answering_to(name)):
            if model := next((each for each in self.served.values() if each.answering_to(name)), None):
                self._by_name[name] = model
            else:
                self._by_name.pop(name, None)
        return model

    def named_for(self, tenant: Tenant, name: str) -> ServedModel:
        """It can't tell a model that it may not use from one that doesn't exist."""
        if not self.allows(tenant, name):
            raise _no_such_model(name)
        if (model := self.named(name)) is None:
            raise self.unknown(name, with_cause=self.keys.shows_sums_to(tenant))
        return model

    def allows(self, tenant: Tenant, name: str) -> bool:
        """A model's names stand for each other, and an adapter's only for itself."""
        if tenant.may_use(name):
            return True
        names = model.replicas.revisions.lead.config.names if (model := self.named(name)) else []
        return name in names and any(map(tenant.may_use, names))

    def lone(self, is_fit: Callable[[ServedModel], bool], tenant: Tenant = ADMIN) -> ServedModel | None:
        """For a request that names none. One that a roll-out brings counts once its forerunner has closed."""
        fit = [each for each in self.served.values() if each.answering_to(None) and is_fit(each)]
        fit = [each for each in fit if self.allows(tenant, each.replicas.name)]
        fit = [each for each in fit if each.replicas.name in self.catalog.settled.models] or fit
        if len(fit) > 1:
            names = ", ".join(each.replicas.name for each in fit)
            raise Refusal(
                f"This server has several models, so 'model' must name one of them: {names}.", "model"
            )
        return fit[0] if fit else None

    def unknown(self, name: str, with_cause: bool = True) -> Refusal:
        if (listing := self.catalog.listings.get(name)) and listing.target:
            cause = next(iter(self.errors.get(name, {}).values()), "It is being added.")
            return Refusal(
                f"The model `{name}` is not available. {cause * with_cause}".strip(), "model", status=503
            )
        return _no_such_model(name)

    def for_admin(self, name: str | None, adapter: str | None = None) -> ServedModel:
        """Without a name it is the model that has the adapter, or else the only one that generates."""
        if name:
            if (model := self.named(name)) is None:
                raise self.unknown(name)
            return model
        model = (adapter and self.named(adapter)) or self.lone(generates) or self.lone(lambda _: True)
        if model is None:
            raise Refusal("No model is available.", status=503)
        return model

    def for_adapter(self, name: str | None, adapter: str) -> ServedModel:
        """To load it into."""
        model = self.for_admin(name, adapter)
        if self.named(adapter) not in (None, model) or adapter in self.catalog.listings.keys() - {
            model.replicas.name
        }:
            raise Refusal(f"Another model answers to the name {adapter!r}.", "lora_name", status=409)
        return model

    async def ask_controller(self, call: ToController) -> Reply:
        seconds = 3 * DATABASE_SECONDS + CHECK_SECONDS * isinstance(call, Apply | Undo)
        try:
            if (endpoint := (await self._ask_store(self._registry.catalog.read)).controller) is None:
                raise ConnectionError
            link = await AsyncLink.connect(endpoint, CALLER_END)
        except Exception:  # Ray's store fails in ways of its own.
            raise Refusal("The controller does not answer, so nothing has changed.", status=503) from None
        try:
            with contextlib.closing(link):
                link.send(call)
                reply = await asyncio.wait_for(link.receive(), seconds)
        except OSError:
            raise Refusal(
                "The controller was lost during this call, which may yet have been made.", status=504
            ) from None
        if reply.error:
            raise Refusal(reply.error, status=reply.status)
        return reply

    async def read_config(self) -> tuple[Catalog, list[dict[str, Any]]]:
        """The catalog as it is now, with the settings of each model that has taken."""

        def read() -> tuple[Catalog, list[dict[str, Any]]]:
            catalog = self._registry.catalog.read()
            return catalog, [
                self._registry.recipe(n, each.number).settings for n, each in catalog.settled.models.items()
            ]

        try:
            return await self._ask_store(read)
        except TimeoutError:
            raise Refusal("Ray's key-value store does not answer.", status=503) from None

    async def read(self) -> None:
        """One look at the registry, for all models."""
        models = self.served.values()
        cells: list[Cell[Any]] = [cell for each in models for cell in (each.sync.cell, each.history.cell)]
        try:
            records = await self._ask_store(lambda: self._read([self._registry.catalog, *cells]))
        except Exception as error:  # Requests go on over the links that exist.
            logger.warning("Could not read the registry: %r", error)
            return
        self.catalog = max(self.catalog, self._registry.catalog.value, key=lambda each: each.serial)
        self._follow_tenants(records)
        by_model, gone = defaultdict(list), dict[str, Record]()
        for record in records:
            by_model[record.model].append(record)
        for name, model in list(self.served.items()):
            model.sync.follow(model.sync.cell.value)
            model.follow(self.catalog.listings.get(name) or Listing())
            gone |= {record.id: record for record in model.links.update(by_model[name] + by_model[""])}
            if model.is_spent and len(self.served) > 1:
                self.served.pop(name).close()
                self._by_name.clear()
        for record in gone.values():
            with contextlib.suppress(Exception):  # The next look finds it again.
                await self._ask_store(lambda record=record: self._registry.remove(record))  # type: ignore[misc]

    def _follow_tenants(self, records: list[Record]) -> None:
        """Those of a roll-out hold from its beginning, so that no revocation waits for replicas."""
        now = time.monotonic()
        if self.catalog.aim.models and self.keys.follow(self.catalog.aim.tenants):
            self.limits.follow(self.keys.tenants, now)
        living = {record.id for each in self.served.values() for record in each.replicas.ingresses} - {
            self._id
        }
        self.limits.hear({each.id: each.spendings for each in records if each.id in living}, now)

    async def write(self) -> None:
        for model in list(self.served.values()):
            await model.history.keep_up()
            if model.sync.is_untidy:
                try:
                    await model.sync.refresh()
                except Exception as error:
                    logger.warning("Could not tidy the desired state: %r", error)

    async def tick(self) -> None:
        """It waits for nothing, so it goes on while the registry is away."""
        for model in self.served.values():
            model.dispatcher.tick(time.monotonic())
            model.sync.follow(model.replicas.desired)

    async def build(self) -> None:
        """Makes the front ends that the catalog has come to list."""
        listed = {(name, number) for name, each in self.catalog.listings.items() for number in each.revisions}
        self._retries = {key: due for key, due in self._retries.items() if key in listed}
        for name, number in self._unbuilt():
            try:
                await self._build(name, number)
                self._retries.pop((name, number), None)
            except Exception as error:  # vLLM and a user's plugins raise errors of any kind.
                logger.error("Could not make the front end of %s, revision %d", name, number, exc_info=error)
                self._retries[name, number] = time.monotonic() + _RETRY_SECONDS
                self.errors = self.errors | {
                    name: self.errors.get(name, {}) | {number: describe_error(error)}
                }
        kept = {
            name: {n: e for n, e in each.items() if (name, n) in self._retries}
            for name, each in self.errors.items()
        }
        self.errors = {name: each for name, each in kept.items() if each}

    def _unbuilt(self) -> Iterable[tuple[str, int]]:
        return [
            (name, number)
            for name, listing in self.catalog.listings.items()
            for number in listing.revisions
            if not (name in self.served and number in self.served[name].replicas.revisions.known)
            and time.monotonic() >= self._retries.get((name, number), 0)
        ]

    async def _build(self, name: str, number: int) -> None:
        # Not at the top, since `podline serve` imports this module and has no use for vLLM.
        from podline.workers.engine.frontend.app import build_front_end
        from podline.workers.engine.frontend.outputs import OutputQueue

        async with asyncio.timeout(self._server.startup_timeout):
            revision = await asyncio.to_thread(lambda: self._registry.recipe(name, number).resolve())
            outputs, pools = OutputQueue(revision.pools.most_replicas), revision.pools
            model = self.served.get(name) or ServedModel(
                self._id, self._registry, revision, outputs, self.limits, self._spawn, self.ask_controller
            )
            # With --seed, no two ingresses and no two revisions may draw the same samples.
            salt = self._id * (self._server.ingress_replicas.most > 1) + f"/{number}" * (name in self.served)
            traces, intake = self._server.otlp_traces_endpoint, Intake(model.dispatcher, number)
            front_end = await build_front_end(pools.generating, intake, outputs, traces, salt)
            await model.sync.refresh()
        self._equip(model, front_end)
        model.add(revision, front_end, self.catalog.listings.get(name) or Listing())
        self.served[name] = model

    def _read(self, cells: list[Cell[Any]]) -> list[Record]:
        refresh(cells)
        cells[next(self._turns) % len(cells)].read()
        return self._registry.read()

    async def _ask_store[Result](self, ask: Callable[[], Result]) -> Result:
        return await asyncio.wait_for(asyncio.to_thread(ask), self._server.failure_timeout)


def _no_such_model(name: str) -> Refusal:
    return Refusal(f"The model `{name[:256]}` does not exist.", "model", status=404)


def generates(model: ServedModel) -> bool:
    return model.replicas.revisions.lead.pools.generating.last.model.task == "generate"


async def repeat(turn: Callable[[], Any]) -> None:
    while True:
        await turn()
        await asyncio.sleep(POLL_SECONDS)
