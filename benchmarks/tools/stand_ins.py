"""Replicas that compute nothing, behind the real links. They make tokens when they are told to."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from podline.cluster.config.revision import Recipe
from podline.cluster.replica.link_server import LinkServer
from podline.cluster.state.records import Record, State
from podline.cluster.state.registry import Registry
from podline.workers.config.replica_spec import Role
from podline.workers.host.background import Background
from podline.workers.protocol.replica_messages import Abort, Loss, Status, Submit, ToEngine, ToIngress
from podline.workers.protocol.work import Finish, Outputs, Remark, Start

_SLOTS = 10_000
_TIMEOUT = 600


class StandIn:
    """A request gets its first token at once, and a further one in each `step`."""

    def __init__(self, send: Callable[[int, ToIngress], None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        # By client and id, each request's number and the tokens that it has yet to get.
        self._tokens_left: dict[int, dict[str, tuple[int, int]]] = {}

    def connect(self, client: int) -> None:
        with self._lock:
            self._tokens_left[client] = {}

    def disconnect(self, client: int) -> None:
        with self._lock:
            del self._tokens_left[client]

    def receive(self, client: int, message: ToEngine) -> None:
        with self._lock:
            requests = self._tokens_left[client]
            match message:
                case Submit(request_id, work, number):
                    requests[request_id], now = (number, work.max_tokens), time.monotonic()
                    self._advance(client, [request_id], Start(now, now, 0, 0, 0, 0))
                case Abort(request_ids):
                    for request_id in request_ids:
                        requests.pop(request_id, None)

    def status(self) -> Status:
        return Status(running=sum(map(len, list(self._tokens_left.values()))))

    def step(self) -> int:
        """How many tokens it made."""
        with self._lock:
            return sum(self._advance(client, list(each)) for client, each in self._tokens_left.items())

    def _advance(self, client: int, request_ids: list[str], start: Start | None = None) -> int:
        requests, lines, remarks = self._tokens_left[client], [], {}
        for request_id in request_ids:
            number, left = requests.pop(request_id)
            if left > 1:
                requests[request_id] = number, left - 1
            if start or left == 1:
                remarks[number] = Remark(start, finish=Finish.LENGTH if left == 1 else None)
            lines.append((number, 0, 1, 3 + left % 200))
        if lines:
            self._send(client, Outputs(time.monotonic(), 0, np.array(lines, np.int32), remarks))
        return len(lines)


class StandIns(contextlib.AbstractContextManager["StandIns"]):
    def __init__(self, recipes: Sequence[Recipe], registry: Registry) -> None:
        """One for each of `recipes`, in which a model may be several times."""
        self._recipes = recipes
        self._servers = [LinkServer("127.0.0.1", _TIMEOUT, StandIn, Background()) for _ in recipes]
        self.engines = [server.engine for server in self._servers]
        self._registry = registry
        self._closed = threading.Event()
        self._beating = threading.Thread(target=self._beat)
        self._beating.start()

    def _beat(self) -> None:
        record = Record("", Role.BOTH, State.READY, slots=_SLOTS, kv_tokens=1 << 20)
        while not self._closed.wait(1):
            record = replace(record, beat=record.beat + 1)
            for number, (server, recipe) in enumerate(zip(self._servers, self._recipes, strict=True)):
                own = replace(record, id=f"stand-in-{number}", model=recipe.name, build=recipe.build)
                self._registry.publish(replace(own, endpoint=server.endpoint))

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._beating.join()
        for server in self._servers:
            server.close(Loss.DRAIN)
