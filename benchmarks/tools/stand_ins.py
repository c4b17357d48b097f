"""Replicas that compute nothing, behind the real links. They make tokens when they are told to."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.metrics.stats import SchedulerStats

from podline.cluster.replica.link_server import LinkServer
from podline.cluster.state.records import Record, State
from podline.cluster.state.registry import Registry
from podline.workers.config.replica_spec import Role
from podline.workers.engine.packing import Packer
from podline.workers.host.background import Background
from podline.workers.protocol.replica_messages import (
    Abort,
    Loss,
    Outputs,
    Status,
    Submit,
    ToEngine,
    ToIngress,
)

_SLOTS = 10_000
_TIMEOUT = 600


class StandIn:
    """A request gets its first token at once, and a further one in each `step`."""

    def __init__(self, send: Callable[[int, ToIngress], None]) -> None:
        self._send = send
        self._packer = Packer()
        self._lock = threading.Lock()
        self._tokens_left: dict[int, dict[str, int]] = {}  # by client and request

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
                case Submit(request_id, request):
                    requests[request_id] = self._packer.unpack_request(request).sampling_params.max_tokens
                    self._advance(client, [request_id])
                case Abort(request_ids):
                    for request_id in request_ids:
                        requests.pop(request_id, None)

    def status(self) -> Status:
        return Status(running=sum(map(len, list(self._tokens_left.values()))))

    def step(self) -> int:
        """How many tokens it made."""
        with self._lock:
            return sum(self._advance(client, list(each)) for client, each in self._tokens_left.items())

    def _advance(self, client: int, request_ids: list[str]) -> int:
        requests, outputs = self._tokens_left[client], []
        for request_id in request_ids:
            if left := requests.pop(request_id) - 1:
                requests[request_id] = left
            reason = None if left else FinishReason.LENGTH
            outputs.append(EngineCoreOutput(request_id, [3 + left % 200], finish_reason=reason))
        if outputs:
            stats = SchedulerStats(num_running_reqs=len(requests))
            batch = EngineCoreOutputs(outputs=outputs, scheduler_stats=stats)
            self._send(client, Outputs(self._packer.pack_outputs(batch)))
        return len(outputs)


class StandIns(contextlib.AbstractContextManager["StandIns"]):
    def __init__(self, count: int, registry: Registry) -> None:
        self._servers = [LinkServer("127.0.0.1", _TIMEOUT, StandIn, Background()) for _ in range(count)]
        self.engines = [server.engine for server in self._servers]
        self._registry = registry
        self._closed = threading.Event()
        self._beating = threading.Thread(target=self._beat)
        self._beating.start()

    def _beat(self) -> None:
        record = Record("", Role.BOTH, State.READY, slots=_SLOTS, kv_tokens=1 << 20)
        while not self._closed.wait(1):
            record = replace(record, beat=record.beat + 1)
            for number, server in enumerate(self._servers):
                self._registry.publish(replace(record, id=f"stand-in-{number}", endpoint=server.endpoint))

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._beating.join()
        for server in self._servers:
            server.close(Loss.DRAIN)
