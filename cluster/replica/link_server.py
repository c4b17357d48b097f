"""A replica's end of its links with the ingresses. It lasts as long as one pipeline does."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from podline.workers.host.background import Background
from podline.workers.protocol.link import LinkLost, Listener
from podline.workers.protocol.replica_messages import (
    ClaimSeat,
    Demand,
    FreeSeat,
    Goodbye,
    Loss,
    SeatGranted,
    Status,
    ToEngine,
    ToIngress,
)
from podline.workers.protocol.wires import REPLICA_END, LinkToIngress

STATUS_SECONDS = 0.25
_GOODBYE_SECONDS = 2
# Failure timeouts for which an ingress may stall. By then it has been replaced.
INGRESS_PATIENCE = 6

_Outbox = queue.SimpleQueue[ToIngress | Goodbye]


class Served(Protocol):
    def connect(self, client: int) -> None: ...
    def disconnect(self, client: int) -> None: ...
    def receive(self, client: int, message: ToEngine) -> None: ...
    def status(self) -> Status: ...


class LinkServer[Engine: Served]:
    """Each ingress has its own outbox and thread, so one that reads slowly holds up no other."""

    def __init__(
        self,
        ip: str,
        timeout: float,
        make_engine: Callable[[Callable[[int, ToIngress], None]], Engine],
        background: Background,
    ) -> None:
        self._timeout = timeout
        self._background = background
        self._clients = itertools.count()
        self._demands: dict[int, Demand] = {}
        self._seat, self._seating = Seat(self._send), threading.Lock()
        self._outboxes: dict[int, tuple[_Outbox, threading.Thread]] = {}
        self._closed, self._loss = threading.Event(), Loss.SILENCE
        self.engine = make_engine(self._send)
        self.status, self._reporting = self.engine.status(), threading.Lock()
        self._listener = Listener(ip, REPLICA_END, self._serve)
        self.endpoint = self._listener.endpoint
        background.start("status", self._report)

    @property
    def load(self) -> Status:
        """With its share of the requests that wait in the ingresses."""
        status, demands = self.status, list(self._demands.values())
        return replace(
            status,
            waiting=status.waiting + sum(demand.requests for demand in demands),
            waiting_tokens=status.waiting_tokens + sum(demand.tokens for demand in demands),
        )

    def close(self, loss: Loss) -> None:
        """Whatever the engine has produced is sent first."""
        self._loss = loss
        self._closed.set()
        self._listener.close()
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for outbox, writer in list(self._outboxes.values()):
            outbox.put(Goodbye(loss))
            writer.join(max(deadline - time.monotonic(), 0))

    def _send(self, client: int, message: ToIngress) -> None:
        if entry := self._outboxes.get(client):
            entry[0].put(message)

    def _report(self) -> None:
        while not self._closed.wait(STATUS_SECONDS):
            self.send_status()

    def send_status(self) -> None:
        with self._reporting:  # Or an older one could overtake a newer.
            self.status = replace(self.engine.status(), seat_claims=len(self._seat.claims))
            for client in list(self._outboxes):
                self._send(client, self.status)

    def _serve(self, link: LinkToIngress) -> None:
        client = next(self._clients)
        outbox: _Outbox = queue.SimpleQueue()
        link.set_timeout(INGRESS_PATIENCE * self._timeout)
        writer = self._background.start("outbox", _write, link, outbox)
        self._outboxes[client] = outbox, writer
        self.engine.connect(client)
        try:
            while not self._closed.is_set():
                match message := link.receive():
                    case Demand():
                        self._demands[client] = message
                    case ClaimSeat() | FreeSeat():
                        with self._seating:
                            (self._seat.claim if isinstance(message, ClaimSeat) else self._seat.free)(client)
                    case _:
                        self.engine.receive(client, message)
        finally:
            self.engine.disconnect(client)
            self._demands.pop(client, None)
            with self._seating:
                self._seat.free(client)
            outbox.put(Goodbye(self._loss))
            writer.join(_GOODBYE_SECONDS)
            del self._outboxes[client]


def _write(link: LinkToIngress, outbox: _Outbox) -> None:
    with contextlib.closing(link), contextlib.suppress(LinkLost):
        message = None
        while not isinstance(message, Goodbye):
            link.send(message := outbox.get())


class Seat:
    """The one trial seat, for a request that is suspected of crashing replicas. Ingresses take turns."""

    def __init__(self, send: Callable[[int, SeatGranted], None]) -> None:
        self._send = send
        self.claims: list[int] = []  # The first of these clients has it.

    def claim(self, client: int) -> None:
        self.claims.append(client)
        if len(self.claims) == 1:
            self._send(client, SeatGranted())

    def free(self, client: int) -> None:
        """Also withdraws a claim that still waits."""
        if client in self.claims:
            had_it = self.claims[0] == client
            self.claims.remove(client)
            if had_it and self.claims:
                self._send(self.claims[0], SeatGranted())
