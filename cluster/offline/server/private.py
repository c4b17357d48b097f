"""Runs a controller and ingresses on a Ray that is already up, and tells the caller how they are doing."""

import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from podline.cluster.cli.progress import ProgressReporter
from podline.cluster.config.placement import ACTOR_OPTIONS
from podline.cluster.control.controller import Controller
from podline.cluster.control.fleet import Fleet
from podline.cluster.control.launch import Launch
from podline.cluster.database.connection import url_for
from podline.cluster.database.store import Database
from podline.cluster.offline.messages import Availability, Event, Note, Ready
from podline.cluster.offline.server.ingress import Health, OfflineIngress
from podline.cluster.state.records import State
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec, Role

_POLL_SECONDS = 0.25
_MISSED_CHECKS = 3
_DYING_SECONDS = 1  # Ray reports a killed actor dead at once, while it may yet publish its record.


class _WatchedIngress:
    def __init__(self, actor: Any, start_seconds: float, silent_seconds: float) -> None:
        self.actor, self._start_seconds, self._silent_seconds = actor, start_seconds, silent_seconds
        self._ask(Health(None, None), start_seconds)

    def hear(self) -> str | None:
        """Never waits. Gives why the ingress is being started again, if it is."""
        try:
            self._ask(ray.get(self._answer, timeout=0), self._silent_seconds)
            return None
        except ray.exceptions.GetTimeoutError:
            if time.monotonic() < self._due:
                return None
            cause = "it has stopped answering"
        except ray.exceptions.RayTaskError as error:
            cause = str(error.cause)
        except ray.exceptions.RayError as error:  # Ray is starting it again.
            was_up = self.health.socket
            self._ask(Health(None, None), self._start_seconds)
            return str(error).strip().splitlines()[-1] if was_up else None
        ray.kill(self.actor, no_restart=False)
        self._ask(Health(None, None), self._start_seconds)
        return cause

    def _ask(self, health: Health, seconds: float) -> None:
        self.health, self._answer, self._due = health, self.actor.check.remote(), time.monotonic() + seconds


class PrivateServer:
    def __init__(
        self, launch: Launch, folder: Path, report: Callable[[Event], None], is_for_llm: bool
    ) -> None:
        self._config, self._report = (config := launch.config), report
        self._registry = registry = Registry(f"offline-{uuid.uuid4().hex}")
        self._progress = ProgressReporter(lambda text: report(Note(text)))
        self._availability = Availability([], 0)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        ingress = ray.remote(OfflineIngress).options(
            **ACTOR_OPTIONS, scheduling_strategy=here, max_restarts=-1
        )
        patience = config.startup_timeout, _MISSED_CHECKS * config.failure_timeout
        self._ingresses = [  # They hold no chips, so there is little to save by scaling them.
            _WatchedIngress(ingress.remote(config, registry.application, folder, is_for_llm), *patience)
            for _ in range(config.ingress_replicas.most)
        ]
        database = Database(url_for("sqlite:///state.db", "offline", str(folder)), "offline")
        self._fleet = Fleet(registry, launch.cache_key, is_detached=False)
        self._controller = Controller(launch, registry, database, self._fleet)

    def run(self, spec: ReplicaSpec) -> None:
        """`spec` is the first model's. Ends only by an exception, and takes the actors with it."""
        config, tokenizer = self._config, str((spec.tokenizer or spec.source).folder())
        try:
            while not (
                self._progress.has_started and len(self._availability.sockets) == len(self._ingresses)
            ):
                self._look(starting=True)
            max_tokens = self._ingresses[0].health.default_max_tokens
            limits = config.recovery_timeout, spec.limits.max_model_len, max_tokens
            self._report(Ready(str(config.admin_key), *limits, tokenizer))
            while True:
                self._look(starting=False)
        finally:
            self._close()

    def _look(self, starting: bool) -> None:
        """While the server starts, a process that can't start ends it. Other failures are recovered from."""
        time.sleep(_POLL_SECONDS)
        self._progress.update(self._registry.catalog.read(), records := self._registry.read(), starting)
        for cause in filter(None, [each.hear() for each in self._ingresses]):
            if starting:
                raise SetupError(cause)
            self._report(Note(f"An ingress is being replaced: {cause}"))
        if fault := self._controller.fault:
            raise SetupError(f"The controller has failed: {fault}")
        # For each slot one request runs and one waits, so that none is idle while an answer travels.
        sockets = [each.health.socket for each in self._ingresses if each.health.socket]
        slots = sum(each.slots for each in records if each.role != Role.PREFILL and each.state == State.READY)
        queue = min(each.max_queued_requests for each in self._config.each_model) * len(sockets)
        if (availability := Availability(sockets, slots + min(slots, queue))) != self._availability:
            self._availability = availability
            self._report(availability)

    def _close(self) -> None:
        self._controller.close()  # or it would look at a Ray that has gone
        if self._config.address:  # An embedded Ray ends with this process.
            self._fleet.kill_all()
            for ingress in self._ingresses:
                ray.kill(ingress.actor)
            time.sleep(_DYING_SECONDS)
            self._registry.clear()
