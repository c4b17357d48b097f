"""Runs the ingresses and the pools on a Ray that is already up, and tells the caller how they are doing."""

import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from podline.cluster.application import ACTOR_OPTIONS
from podline.cluster.cli.progress import ProgressReporter
from podline.cluster.config.placement import lasting_placement
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import Scale, ServeConfig
from podline.cluster.offline.messages import Availability, Event, Note, Ready
from podline.cluster.offline.server.actors import OfflineIngress, OfflineReplica
from podline.cluster.offline.server.group import ActorGroup
from podline.cluster.state.records import Record, State
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import Role
from podline.workers.host.caches import cache_key

_POLL_SECONDS = 0.25
_DYING_SECONDS = 1  # Ray reports a killed actor dead at once, while it may yet publish its record.


class Keeper:
    def __init__(
        self,
        config: ServeConfig,
        pools: Pools,
        folder: Path,
        report: Callable[[Event], None],
        is_for_llm: bool,
    ) -> None:
        self._is_for_llm = is_for_llm
        self._config, self._pools = config.anchored(), pools.with_cache_key(cache_key())
        self._folder, self._report = folder, report
        self._registry = Registry(f"offline-{uuid.uuid4().hex}", pools.fingerprint)
        self._records: list[Record] = []
        self._progress = ProgressReporter(lambda: self._records, lambda text: report(Note(text)))
        self._availability = Availability([], 0)
        ingresses = config.ingress_replicas.most  # They hold no chips, so there is little to save.
        scale = Scale(least=ingresses, most=ingresses)
        self._ingresses = ActorGroup("ingress-", self._start_ingress, scale, config)
        self._groups = [self._ingresses, *map(self._pool, pools.specs)]

    def run(self) -> None:
        """Ends only by an exception, and takes the actors with it."""
        try:
            self._start()
            while True:
                self._tend(starting=False)
        finally:
            self._close()

    def _start(self) -> None:
        config = self._config
        seconds = config.placement_timeout + config.startup_timeout
        while not all(group.is_complete for group in self._groups):
            if time.monotonic() > self._progress.last_shortage + seconds:
                raise SetupError(f"The model did not start within {seconds:g} s.")
            self._tend(starting=True)
        ingress, *_ = self._ingresses.ready.values()
        max_tokens = ray.get(ingress.default_max_tokens.remote(), timeout=config.startup_timeout)
        key, limits = str(config.admin_key), self._pools.generating.limits
        tokenizer = str((self._pools.generating.tokenizer or self._pools.generating.source).folder())
        self._report(Ready(key, config.recovery_timeout, limits.max_model_len, max_tokens, tokenizer))

    def _tend(self, starting: bool) -> None:
        """While the server starts, an actor that can't start ends it. Other failures are recovered from."""
        time.sleep(_POLL_SECONDS)
        self._records = self._registry.read()
        self._progress.update(starting)
        for group in self._groups:
            for name, cause, had_started in group.tend():
                if starting and not had_started:
                    raise SetupError(cause)
                self._report(Note(f"{name} is being replaced: {cause}"))
                self._registry.remove(name)
        if (availability := self._measure_availability()) != self._availability:
            self._availability = availability
            self._report(availability)

    def _close(self) -> None:
        if self._config.address:  # An embedded Ray ends with this process.
            for group in self._groups:
                group.close()
            time.sleep(_DYING_SECONDS)
            self._registry.clear()

    def _measure_availability(self) -> Availability:
        """For each slot one request runs and one waits, so that none is idle while an answer travels."""
        sockets = [f"{self._folder}/{name}" for name in self._ingresses.ready]
        role = self._pools.generating.role
        slots = sum(each.slots for each in self._records if (each.role, each.state) == (role, State.READY))
        return Availability(sockets, slots + min(slots, len(sockets) * self._config.max_queued_requests))

    def _start_ingress(self, name: str) -> Any:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        ingress = ray.remote(OfflineIngress).options(**ACTOR_OPTIONS, scheduling_strategy=here)
        return ingress.remote(name, self._config, self._pools, self._registry, self._folder, self._is_for_llm)

    def _pool(self, role: Role) -> ActorGroup:
        def start(name: str) -> Any:
            replica = ray.remote(OfflineReplica).options(**ACTOR_OPTIONS, **lasting_placement())
            return replica.remote(name, self._pools.specs[role], self._registry, self._config.drain_timeout)

        return ActorGroup("", start, self._pools.scales[role], self._config)
