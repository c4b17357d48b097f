"""The Ray actor that holds one engine. Requests reach it over links, and not through Ray."""

import contextlib
import os
import threading
import time
from dataclasses import replace

import ray

from podline.cluster.config.revision import Recipe
from podline.cluster.replica.supervisor import Supervisor
from podline.cluster.state.records import Record, State
from podline.cluster.state.registry import Registry
from podline.runner.errors import describe_error
from podline.workers.config.replica_spec import Role

_LOOK_SECONDS, _LONELY_LOOKS = 30, 20


class Replica:
    def __init__(self, application: str, name: str, recipe: Recipe, role: Role, cache_key: str) -> None:
        context, self._registry = ray.get_runtime_context(), Registry(application)
        self._handle = context.current_actor
        record = Record(name, role, model=recipe.name, build=recipe.build, node_id=context.get_node_id())
        self._supervisor: Supervisor | None = None
        try:
            spec = replace(recipe.resolve().pools.specs[role], cache_key=cache_key)
        except Exception as error:
            cause = describe_error(error)
            failed = replace(record, state=State.FAILED, detail=cause, fault=cause, pid=os.getpid())
            self._registry.publish(failed)
        else:
            self._supervisor = Supervisor(
                record, spec, self._registry, recipe.config.drain_timeout, recipe.base
            )
        threading.Thread(target=self._outlive_no_server, name="orphan", daemon=True).start()

    def leave(self, seconds: float) -> None:
        """Its requests get `seconds` to finish, and then move."""
        try:
            if self._supervisor:
                self._supervisor.drain(seconds)
        finally:
            ray.kill(self._handle)

    def _outlive_no_server(self) -> None:
        """If the application is deleted while its controller is down, nothing else would free the chips."""
        beats, lonely = dict[str, int](), 0
        while lonely < _LONELY_LOOKS:
            time.sleep(_LOOK_SECONDS)
            with contextlib.suppress(ray.exceptions.RayError):  # A store that is away says nothing of them.
                last, beats = beats, {each.id: each.beat for each in self._registry.read("")}
                lonely = lonely + 1 if beats.items() <= last.items() else 0
        self.leave(0)
