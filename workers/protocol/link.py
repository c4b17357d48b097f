"""An ordered, two-way message channel over TCP, for what is sent on every step.

A Ray call costs about a millisecond, and this a few dozen microseconds. No message is read before both ends
have proved that they know the link's secret, which is handed out only through Ray.
"""

import asyncio
import contextlib
import math
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from podline.workers.host.address import listen
from podline.workers.protocol.codec import BadMessage, Codec
from podline.workers.protocol.handshake import GREETING_BYTES, PROOF_BYTES, Handshake

_HEADER, _TIMEVAL = struct.Struct("!Q"), struct.Struct("ll")
_HANDSHAKE_SECONDS, _RETRY_SECONDS = 10, 0.1
_CONNECT_SECONDS = 120  # A listener's process may be importing vLLM, on a busy machine.
_MOST_UNPROVEN = 256  # callers at once, each of which holds a thread
MAX_MESSAGE_BYTES = 4 << 30  # The largest are requests with images.


class LinkLost(ConnectionError):
    """The other end has gone."""


class LinkSilent(LinkLost):
    """The other end has stopped answering."""


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    secret: str = field(repr=False)


class Wire[Sent, Received](NamedTuple):
    """What one end of a link sends and receives."""

    sent: Codec[Sent]
    received: Codec[Received]

    def other_end(self) -> "Wire[Received, Sent]":
        return Wire(self.received, self.sent)

    def frame(self, message: Sent) -> bytes:
        payload = self.sent.encode(message)
        return _HEADER.pack(len(payload)) + payload

    def read(self, payload: bytes | bytearray) -> Received:
        try:
            return self.received.decode(payload)
        except BadMessage as error:
            raise LinkLost(f"sent a damaged message ({error})") from None


def _size_in(header: bytes | bytearray) -> int:
    if (size := _HEADER.unpack(header)[0]) > MAX_MESSAGE_BYTES:
        raise LinkLost(f"announced a message of {size} bytes")
    return size


class Link[Sent, Received]:
    """Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket, wire: Wire[Sent, Received]) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self.own_address: str = connection.getsockname()[0]
        self._wire = wire
        self._sending = threading.Lock()
        self._received = bytearray()
        self.set_timeout(connection.gettimeout() or _HANDSHAKE_SECONDS)

    @classmethod
    def connect(cls, endpoint: Endpoint, wire: Wire[Sent, Received]) -> Self:
        link = cls(socket.create_connection((endpoint.host, endpoint.port), _CONNECT_SECONDS), wire)
        handshake = Handshake(endpoint.secret, is_caller=True)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(link.close)
            link._write(handshake.greeting)
            handshake.verify(theirs := bytes(link._read(GREETING_BYTES)), bytes(link._read(PROOF_BYTES)))
            link._write(handshake.proof(theirs))
            on_failure.pop_all()
        return link

    def accept(self, secret: str) -> None:
        """The listener's half of `connect`."""
        handshake = Handshake(secret, is_caller=False)
        self.set_timeout(_HANDSHAKE_SECONDS)
        theirs = bytes(self._read(GREETING_BYTES))
        self._write(handshake.greeting + handshake.proof(theirs))
        handshake.verify(theirs, bytes(self._read(PROOF_BYTES)))

    def set_timeout(self, seconds: float) -> None:
        """The kernel keeps the time. With Python's own timeout, a `poll` would come before every call."""
        self._seconds = seconds
        self._socket.setblocking(True)
        interval = _TIMEVAL.pack(*divmod(math.ceil(seconds * 1e6), 10**6))
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            self._socket.setsockopt(socket.SOL_SOCKET, option, interval)

    def send(self, message: Sent, patient: bool = False) -> None:
        """A patient caller waits for the other end to read, until the link is closed."""
        self._write(self._wire.frame(message), patient)

    def receive(self, patient: bool = False) -> Received:
        """A patient caller takes silence between messages for idleness."""
        return self._wire.read(self._read(_size_in(self._read(_HEADER.size, patient))))

    def send_bytes(self, data: memoryview) -> None:
        """With no frame and no copy, after a message that says how many they are."""
        self._write(data)

    def receive_into(self, buffer: memoryview) -> None:
        early = self._read(min(len(self._received), len(buffer)))
        buffer[: len(early)], left = early, buffer[len(early) :]
        while left:
            try:
                count = self._socket.recv_into(left)
            except OSError as error:
                raise self._lost(error) from None
            if not count:
                raise LinkLost("closed its connection")
            left = left[count:]

    def _write(self, data: bytes | memoryview, patient: bool = False) -> None:
        """Not `sendall`, whose timeout is for the whole message, however steadily that moves."""
        left = memoryview(data)
        with self._sending:
            while left:
                try:
                    left = left[self._socket.send(left) :]
                except OSError as error:
                    if not (patient and isinstance(error, BlockingIOError)):
                        raise self._lost(error) from None

    def _read(self, size: int, patient: bool = False) -> bytearray:
        while len(self._received) < size:
            try:
                chunk = self._socket.recv(1 << 16)
            except OSError as error:
                if patient and isinstance(error, BlockingIOError):
                    continue
                raise self._lost(error) from None
            if not chunk:
                raise LinkLost("closed its connection")
            self._received += chunk
        data = self._received[:size]
        del self._received[:size]
        return data

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Wakes the thread that is receiving.
        self._socket.close()

    def _lost(self, error: OSError) -> LinkLost:
        if isinstance(error, BlockingIOError | TimeoutError):
            return LinkSilent(f"was silent for {self._seconds:g} s")
        return LinkLost("closed its connection")


class Listener[Sent, Received]:
    """Calls `serve`, on a thread of its own, for each caller that knows the secret."""

    def __init__(
        self, host: str, wire: Wire[Sent, Received], serve: Callable[[Link[Sent, Received]], None]
    ) -> None:
        self._socket = listen(host)
        self._wire = wire
        self._serve = serve
        self._closed = threading.Event()
        self._unproven = threading.Semaphore(_MOST_UNPROVEN)
        self.endpoint = Endpoint(host, self._socket.getsockname()[1], secrets.token_hex(16))
        threading.Thread(target=self._accept, name="listener", daemon=True).start()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._socket.accept()
            except OSError:  # For one, the process may have run out of files for a while.
                self._closed.wait(_RETRY_SECONDS)
                continue
            if self._unproven.acquire(timeout=_HANDSHAKE_SECONDS):
                threading.Thread(target=self._greet, args=(connection,), name="link", daemon=True).start()
            else:
                connection.close()

    def _greet(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            try:
                (link := Link(connection, self._wire)).accept(self.endpoint.secret)
            finally:
                self._unproven.release()
            with contextlib.closing(link):
                self._serve(link)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class AsyncLink[Sent, Received]:
    """The calling end of a link, for an event loop."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, wire: Wire[Sent, Received]
    ) -> None:
        self._reader, self._writer, self._wire = reader, writer, wire

    @classmethod
    async def connect(cls, endpoint: Endpoint, wire: Wire[Sent, Received]) -> Self:
        handshake = Handshake(endpoint.secret, is_caller=True)
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            link = cls(*await asyncio.open_connection(endpoint.host, endpoint.port), wire)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(link.close)
                link._writer.write(handshake.greeting)
                handshake.verify(theirs := await link._read(GREETING_BYTES), await link._read(PROOF_BYTES))
                link._writer.write(handshake.proof(theirs))
                on_failure.pop_all()
        return link

    def send(self, message: Sent) -> None:
        """Never waits. A link that is lost shows in `receive`."""
        if not self._writer.is_closing():
            self._writer.write(self._wire.frame(message))

    async def receive(self) -> Received:
        return self._wire.read(await self._read(_size_in(await self._read(_HEADER.size))))

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except (OSError, asyncio.IncompleteReadError):
            raise LinkLost("closed its connection") from None

    def close(self) -> None:
        self._writer.transport.abort()
