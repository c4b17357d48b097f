"""The controller as a Ray Serve deployment, and the one that shows Serve how a roll-out has ended."""

import asyncio
import os
import time

import ray
from ray import serve
from ray.serve.schema import ApplicationStatus

from podline.cluster.control.launch import Launch
from podline.cluster.state.records import Record, State
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError, describe_error
from podline.workers.host import loopback
from podline.workers.host.address import host_and_port

_POLL_SECONDS = 0.5


class ControllerDeployment:
    def __init__(self, launch: Launch) -> None:
        # Not at the top, since the command and the ingresses have no use for SQLAlchemy.
        from podline.cluster.control.controller import Controller
        from podline.cluster.control.fleet import Fleet
        from podline.cluster.database.connection import url_for
        from podline.cluster.database.store import Database

        context, self._launch = serve.get_replica_context(), launch
        self._registry = registry = Registry(context.app_name)
        try:
            name, config = _server_name(context.app_name, launch), launch.config.with_keys_from(os.environ)
            database = Database(url_for(config.database, name, launch.folder), name)
            self._controller = Controller(launch, registry, database, Fleet(registry, launch.cache_key))
        except Exception as error:
            name = f"controller-{context.replica_id.unique_id}"
            registry.publish(Record(name, None, State.FAILED, describe_error(error), pid=os.getpid()))
            raise

    def check_health(self) -> None:
        if fault := self._controller.fault:
            raise RuntimeError(f"The controller has to be replaced: {fault}")

    def __del__(self) -> None:
        """Serve calls this on an update too, which the replicas outlast, and after a start that failed."""
        if not hasattr(self, "_controller"):
            return
        application = serve.status().applications.get(self._registry.application)
        if application is None or application.status == ApplicationStatus.DELETING:
            self._controller.end(self._launch.config.drain_timeout, is_orderly=not self._launch.is_commands)
        else:
            self._controller.close()


def _server_name(application: str, launch: Launch) -> str:
    """Two servers on one machine can't listen at the same address."""
    if launch.is_commands:
        return f"{application}@{host_and_port(launch.config.host, launch.config.port)}"
    http = ray.get(serve.context._get_global_client()._controller.get_http_config.remote())
    return f"{application}@{host_and_port(http.host or loopback.LOOPBACK, http.port)}"


class Verdict:
    """It starts when the application's `args` have been rolled out, and fails with the cause if they haven't.

    So `serve status`, `serve.run` and KubeRay see what they expect, and the controller stays up either way.
    """

    async def __init__(self, token: str, seconds: float) -> None:  # type: ignore[misc]
        """The controller has deadlines of its own, once it has taken the launch up within `seconds`."""
        registry, deadline = Registry(serve.get_replica_context().app_name), time.monotonic() + seconds
        while (catalog := await asyncio.to_thread(registry.catalog.read)).token != token:
            if time.monotonic() > deadline:
                raise SetupError(f"The controller did not take the config up within {seconds:g} s.")
            await asyncio.sleep(_POLL_SECONDS)
        if catalog.refusal:
            raise SetupError(f"The config was refused, and the server stays as it was. {catalog.refusal}")
        while (rollout := catalog.rollout).launch and rollout.is_under_way:
            await asyncio.sleep(_POLL_SECONDS)
            catalog = await asyncio.to_thread(registry.catalog.read)
        if rollout.launch and rollout.launch == catalog.launch and rollout.cause:
            raise SetupError(f"Config {rollout.goal.number} did not take. {rollout.cause}")
