"""A whole cluster without Ray Serve: real stage actors, with the engines and the ingress in this process.

It starts several times faster than `podline serve`, since vLLM is imported only once.
"""

import asyncio
import contextlib
import os
import signal
import threading
import time
import uuid

import uvicorn

import podline.workers.engine.frontend.app  # noqa: F401  Imported here, before threads race to.
from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.ingress.server import IngressServer
from podline.cluster.replica.supervisor import Supervisor
from podline.cluster.state.registry import Registry
from podline.workers.host.address import free_port
from support.clusters.client import PATIENCE, Client, eventually


class LocalCluster(Client):
    def __init__(self, settings):
        self.config = parse_config(settings | {"port": free_port()})
        super().__init__(f"http://127.0.0.1:{self.config.port}", next(iter(self.config.api_key), None))
        self.pools = Pools.of(self.config)
        self.registry = Registry(uuid.uuid4().hex, self.pools.fingerprint)
        self.ingress = None
        self.admin = Client(self.url, self.config.admin_key)
        self.supervisors = {}
        self.server = None

    def add_replica(self, role):
        name = f"{role}-{len(self.supervisors)}"
        self.supervisors[name] = Supervisor(
            name, self.pools.specs[role], self.registry, self.config.drain_timeout
        )
        return name

    def await_statuses(self):
        since = time.monotonic() + 0.05  # A status that arrives before that may be an older one.
        handles = self.ingress.replicas.connected
        eventually(lambda: all(handle.last_status > since for handle in list(handles.values())))

    async def serve(self):
        self.ingress = await IngressServer.start("ingress", self.config, self.pools, self.registry)
        options = {"port": self.config.port, "log_level": "warning", "timeout_graceful_shutdown": 1}
        self.server = uvicorn.Server(uvicorn.Config(self.ingress.app, **options))
        await self.server.serve()


@contextlib.contextmanager
def local_cluster(settings):
    cluster = LocalCluster(settings)
    ingress = threading.Thread(target=lambda: asyncio.run(cluster.serve()), daemon=True)
    try:
        for role, scale in cluster.pools.scales.items():
            for _ in range(scale.least):
                cluster.add_replica(role)
        for supervisor in cluster.supervisors.values():
            supervisor.first_start.result(2 * PATIENCE)
        ingress.start()
        eventually(lambda: not ingress.is_alive() or (cluster.server and cluster.server.started))
        eventually(lambda: cluster.get("/health").ok)
        yield cluster
    finally:
        if cluster.server:
            cluster.server.should_exit = True
            ingress.join(PATIENCE)
        for supervisor in cluster.supervisors.values():
            supervisor.drain(0)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
