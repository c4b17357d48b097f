"""A whole cluster without Ray Serve: real stage actors, with all else in this process.

It starts several times faster than `podline serve`, and its replicas can be added and drained one by one.
"""

import asyncio
import contextlib
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Self, cast

import uvicorn

import podline.workers.engine.frontend.app  # noqa: F401  Imported here, before threads race to.
from podline.cluster.config.parsing import parse_config
from podline.cluster.control.controller import Controller
from podline.cluster.control.launch import Launch, pools_of
from podline.cluster.control.view import Death, Member, Standing
from podline.cluster.database.connection import url_for
from podline.cluster.database.store import Database
from podline.cluster.ingress.model import ServedModel
from podline.cluster.ingress.server import IngressServer
from podline.cluster.replica.supervisor import Supervisor
from podline.cluster.state.records import Record
from podline.cluster.state.registry import Registry
from podline.workers.config.replica_spec import Role
from podline.workers.host.address import free_port

_SECONDS = 240


class _ByHand:
    """In the place of the fleet. The controller sees these replicas, and starts and stops none."""

    def look(self, records: Mapping[str, Record], *_: object) -> tuple[list[Member], list[Death]]:
        return [
            Member(r.id, r.model, r.build, r.role, Standing.of(r)) for r in records.values() if r.role
        ], []

    def start(self, *_: object) -> None: ...
    def stop(self, *_: object) -> None: ...


class InProcessCluster:
    """`pools`, `model` and a replica that is added without a name are those of its first model."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = parse_config(settings | {"port": free_port()})
        self.url = f"http://127.0.0.1:{self.config.port}"
        self._models = pools_of(self.config)
        self.pools = self._models[0]
        self.registry = Registry(uuid.uuid4().hex)
        self.supervisors: dict[str, Supervisor] = {}
        self.ingress: IngressServer | None = None
        self.server: uvicorn.Server | None = None

    @property
    def model(self) -> ServedModel:
        assert self.ingress
        return self.ingress.models.served[self.config.each_model[0].names[0]]

    def add_replica(self, role: Role, model: str | None = None) -> str:
        """Of the revision that the model is rolling to, or has."""
        name, model = f"{role}-{len(self.supervisors)}", model or self.config.each_model[0].names[0]
        registry = Registry(self.registry.application)
        recipe = registry.recipe(model, registry.catalog.read().aim.models[model].number)
        record = Record(name, role, model=model, build=recipe.build)
        spec, seconds = recipe.resolve().pools.specs[role], recipe.config.drain_timeout
        self.supervisors[name] = Supervisor(record, spec, registry, seconds, recipe.base)
        return name

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        with contextlib.ExitStack() as running:
            folder = running.enter_context(tempfile.TemporaryDirectory())
            database = Database(
                url_for(self.config.database or "sqlite:///state.db", "local", folder), "local"
            )
            launch, fleet = Launch.of(self.config, self._models, is_commands=True), cast(Any, _ByHand())
            running.callback(Controller(launch, Registry(self.registry.application), database, fleet).close)
            running.callback(self._drain_all)
            for config, pools in zip(self.config.each_model, self._models, strict=True):
                for role, scale in pools.scales.items():
                    for _ in range(scale.least):
                        self.add_replica(role, config.names[0])
            for supervisor in self.supervisors.values():
                supervisor.first_start.result(_SECONDS)
            with self.serving("ingress"):
                yield self

    def _drain_all(self) -> None:
        for supervisor in self.supervisors.values():
            supervisor.drain(0)

    @contextlib.contextmanager
    def serving(self, ingress_id: str) -> Iterator[Self]:
        thread = threading.Thread(target=lambda: asyncio.run(self._serve(ingress_id)), daemon=True)
        thread.start()
        try:
            deadline = time.monotonic() + _SECONDS
            while not (self.server and self.server.started and self.ingress and self.ingress.healthy):
                if not thread.is_alive() or time.monotonic() > deadline:
                    raise RuntimeError("The ingress did not start.")
                time.sleep(0.05)
            yield self
        finally:
            if self.server:
                self.server.should_exit = True
                thread.join(_SECONDS)

    async def _serve(self, ingress_id: str) -> None:
        self.loop = asyncio.get_running_loop()
        self.ingress = await IngressServer.start(ingress_id, self.config, Registry(self.registry.application))
        await self.ingress.catch_up(is_first=True)
        options: Any = {"port": self.config.port, "log_level": "warning", "timeout_graceful_shutdown": 1}
        self.server = uvicorn.Server(uvicorn.Config(self.ingress.app, **options))
        await self.server.serve()
