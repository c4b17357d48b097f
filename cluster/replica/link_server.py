"""A replica's end of its links with the ingresses. It lasts as long as one pipeline does."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from typing import Protocol

from podline.workers.protocol.link import LinkLost, Listener
from podline.workers.protocol.replica_messages import Goodbye, Status, ToIngress, ToReplica
from podline.workers.protocol.wires import REPLICA_END, LinkToIngress

STATUS_SECONDS = 0.25
_GOODBYE_SECONDS = 2

_Outbox = queue.SimpleQueue[ToIngress | Goodbye]


class Served(Protocol):
    def connect(self, client: int) -> None: ...
    def disconnect(self, client: int) -> None: ...
    def receive(self, client: int, message: ToReplica) -> None: ...
    def status(self) -> Status: ...


class LinkServer[Engine: Served]:
    """Each ingress has its own outbox and thread, so one that reads slowly holds up no other."""

    def __init__(
        self, ip: str, timeout: float, make_engine: Callable[[Callable[[int, ToIngress], None]], Engine]
    ) -> None:
        self._timeout = timeout
        self._clients = itertools.count()
        self._outboxes: dict[int, tuple[_Outbox, threading.Thread]] = {}
        self._closed = threading.Event()
        self.engine = make_engine(self._send)
        self.status = self.engine.status()
        self._listener = Listener(ip, REPLICA_END, self._serve)
        self.endpoint = self._listener.endpoint
        threading.Thread(target=self._report, name="status", daemon=True).start()

    def close(self, crashed: bool) -> None:
        """Whatever the engine has produced is sent first."""
        self._closed.set()
        self._listener.close()
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for outbox, writer in list(self._outboxes.values()):
            outbox.put(Goodbye(crashed))
            writer.join(max(deadline - time.monotonic(), 0))

    def _send(self, client: int, message: ToIngress) -> None:
        if entry := self._outboxes.get(client):
            entry[0].put(message)

    def _report(self) -> None:
        while not self._closed.wait(STATUS_SECONDS):
            self.status = self.engine.status()
            for client in list(self._outboxes):
                self._send(client, self.status)

    def _serve(self, link: LinkToIngress) -> None:
        client = next(self._clients)
        outbox: _Outbox = queue.SimpleQueue()
        link.set_timeout(self._timeout)
        writer = threading.Thread(target=_write, args=(link, outbox), name="outbox", daemon=True)
        writer.start()
        self._outboxes[client] = outbox, writer
        self.engine.connect(client)
        try:
            while not self._closed.is_set():
                self.engine.receive(client, link.receive(patient=True))
        finally:
            self.engine.disconnect(client)
            outbox.put(Goodbye(crashed=False))
            writer.join(_GOODBYE_SECONDS)
            del self._outboxes[client]


def _write(link: LinkToIngress, outbox: _Outbox) -> None:
    with contextlib.closing(link), contextlib.suppress(LinkLost):
        message = None
        while not isinstance(message, Goodbye):
            link.send(message := outbox.get())
