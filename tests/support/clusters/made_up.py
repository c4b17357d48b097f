"""The real status page in front of a made-up cluster, which can be large, and which a test can change."""

import asyncio
import contextlib
import inspect
import json
import queue
import random
import threading
import time
from dataclasses import replace

import uvicorn
from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.config.revision import Revision
from podline.cluster.ingress.overview import describe_cluster, describe_model, describe_rollout
from podline.cluster.ingress.status_page import mount_status_page
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.catalog import Catalog, Config, Listing, Rollout, RolloutState
from podline.cluster.state.records import Record, State, Totals
from podline.workers.config.replica_spec import Role
from podline.workers.host.address import free_port
from podline.workers.protocol.link import Endpoint
from podline.workers.protocol.replica_messages import Loss, Status
from support.clusters.client import eventually


def made_up_replica(number, role):
    draw = random.Random(number)
    devices = [f"tpu:{device}" for device in range(4)]

    def host(index):
        return {
            "state": "ready",
            "node": f"10.0.{number}.{index}",
            "pid": 900 + index,
            "devices": devices,
            "compile_seconds": 41,
        }

    return {
        "id": f"replica-{number}",
        "model": "made/up",
        "revision": 1,
        "role": role,
        "state": "ready",
        "detail": "Pallas",
        "epoch": 0,
        "last_failure": None,
        "pid": 4000 + number,
        "engine": number,
        "running": draw.randrange(64),
        "waiting": draw.randrange(4),
        "kv_usage": draw.random(),
        "weights_version": 0,
        "adapters": [],
        "adapter_errors": {},
        "last_stages": [],
        "probes": 1,
        "largest_probe_gap": 0.0,
        "stages": [
            {"layers": [40 * i, 40 * i + 40], "hosts": [host(2 * i), host(2 * i + 1)]} for i in (0, 1)
        ],
    }


def made_up_status(**pools):
    """What /cluster says of healthy pools of these sizes, by role."""
    roles = [role for role, size in pools.items() for _ in range(size)]
    layout = {"tpu": "v6e-8", "pp": 2, "tp": 8, "dp": 1}
    return {
        "model": "made/up",
        "served_model_name": "made/up",
        "revision": 1,
        "started_at": 1.0,
        "healthy": True,
        "condition": "healthy",
        "reasons": [],
        "weights_version": 0,
        "paused": None,
        "task": "generate",
        "pools": [{"role": role, "least": 1, "most": size} | layout for role, size in pools.items()],
        "old_pools": [],
        "replicas": [made_up_replica(number, role) for number, role in enumerate(roles)],
        "ingresses": [],
        "failures": [],
        "rollout": describe_rollout(Catalog()),
    }


class View:
    """An ingress's real books, with made-up records and statuses. It is the dispatcher's sink."""

    def __init__(self, settings):
        self.config = parse_config(settings)
        self.pools = Pools.of(self.config)
        self.replicas = ReplicaSet(Revision(self.config, self.pools))
        self.dispatcher = Dispatcher(self.replicas, self)
        self.records, self.now, self.fault = {}, time.monotonic(), None

    def publish(self, name, role=Role.BOTH, **changes):
        self.records[name] = replace(self.records.get(name, Record(name, role)), **changes)
        self.read()

    def read(self):
        self.replicas.update_records(list(self.records.values()), self.now)

    def serve(self, name, role=Role.BOTH, **status):
        """The replica is ready, and has said this over its link."""
        self.publish(name, role, state=State.READY, endpoint=Endpoint("127.0.0.1", 1, "secret"), slots=4)
        if name not in self.replicas.connected:
            self.replicas.connect(self.records[name], lambda message: None, lambda: None, self.now)
        self.dispatcher.receive(self.replicas.connected[name], Status(**status), self.now)

    def lose(self, name, loss=Loss.CRASH):
        self.dispatcher.lose(self.replicas.connected[name], loss, "closed its link", self.now)

    def describe(self):
        facts = self.replicas, {"ingress": Totals()}, self.config.ingress_replicas.least, self.fault
        return describe_model(*facts, self.now, time.time())

    def retire(self, engine_index): ...


def status_of(models, only=None, **catalog):
    """What /cluster says of these described models, of a server that has started unless `catalog` differs."""
    listings = {each["served_model_name"]: Listing(target=1) for each in models}
    settled = {"settled": Config(1), "rollout": Rollout(Config(1), RolloutState.DONE), "listings": listings}
    healthy = any(each["healthy"] for each in models)
    return describe_cluster(models, Catalog(**settled | catalog), healthy, only)


class MadeUpCluster:
    """`answers` has a POST's answer by its path: a response, JSON, or a queue of a stream's pieces.

    `status` is the answer to /cluster, or a function that gives it for a request.
    """

    def __init__(self):
        self.status, self.answers, self.posted = made_up_status(both=2), {}, []
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.app = FastAPI()
        mount_status_page(self.app)
        self.app.add_api_route("/cluster", self._get)
        self.app.add_api_route("/{path:path}", self._post, methods=["POST"])

    async def _get(self, request: Request):
        return _as_response(self.status(request) if inspect.isfunction(self.status) else self.status)

    async def _post(self, request: Request):
        self.posted.append(await request.json())
        return _as_response(self.answers[request.url.path])

    @contextlib.contextmanager
    def running(self):
        options = {"port": self.port, "log_level": "critical", "timeout_graceful_shutdown": 1}
        server = uvicorn.Server(uvicorn.Config(self.app, loop="asyncio", **options))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started, 30)
            yield self
        finally:
            server.should_exit = True
            thread.join(30)


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def _as_response(answer):
    if isinstance(answer, queue.Queue):
        return StreamingResponse(_pieces(answer), media_type="text/event-stream")
    return answer if isinstance(answer, Response) else JSONResponse(answer)


async def _pieces(pieces):
    """Until a None."""
    while True:
        if pieces.empty():
            await asyncio.sleep(0.01)
        elif piece := pieces.get():
            yield piece
        else:
            return
