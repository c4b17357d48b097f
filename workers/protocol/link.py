"""An ordered, two-way message channel over TCP, for what is sent on every step.

A Ray call costs about a millisecond, and this a few dozen microseconds. Messages are pickles, so a
listener reads none until the caller has shown its secret, which is handed out only through Ray.
"""

import asyncio
import contextlib
import hmac
import pickle
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from podline.workers.host.address import listen

_HEADER = struct.Struct("!Q")
_HANDSHAKE_SECONDS = 10


class LinkLost(ConnectionError):
    """The other end has gone."""


class LinkSilent(LinkLost):
    """The other end has stopped answering."""


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    secret: str = field(repr=False)


def _frame(message: Any) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _HEADER.pack(len(payload)) + payload


class Link:
    """Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._sending = threading.Lock()
        self._received = bytearray()

    @classmethod
    def connect(cls, endpoint: Endpoint) -> Self:
        connection = socket.create_connection((endpoint.host, endpoint.port), _HANDSHAKE_SECONDS)
        connection.sendall(endpoint.secret.encode())
        return cls(connection)

    def set_timeout(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def send(self, message: Any) -> None:
        frame = _frame(message)
        try:
            with self._sending:
                self._socket.sendall(frame)
        except OSError as error:
            raise self._lost(error) from None

    def receive(self, patient: bool = False) -> Any:
        """A patient caller takes silence between messages for idleness."""
        (size,) = _HEADER.unpack(self.read(_HEADER.size, patient))
        return pickle.loads(self.read(size))

    def read(self, size: int, patient: bool = False) -> bytearray:
        while len(self._received) < size:
            try:
                chunk = self._socket.recv(1 << 16)
            except OSError as error:
                if patient and isinstance(error, TimeoutError):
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
        if isinstance(error, TimeoutError):
            return LinkSilent(f"was silent for {self._socket.gettimeout():g} s")
        return LinkLost("closed its connection")


class Listener:
    """Calls `serve`, on a thread of its own, for each caller that knows the secret."""

    def __init__(self, host: str, serve: Callable[[Link], None]) -> None:
        self._socket = listen(host)
        self._serve = serve
        self.endpoint = Endpoint(host, self._socket.getsockname()[1], secrets.token_hex(16))
        threading.Thread(target=self._accept, name="listener", daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._socket.accept()
                threading.Thread(target=self._greet, args=(connection,), name="link", daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        secret = self.endpoint.secret.encode()
        with contextlib.closing(Link(connection)) as link, contextlib.suppress(LinkLost):
            link.set_timeout(_HANDSHAKE_SECONDS)
            if hmac.compare_digest(link.read(len(secret)), secret):
                self._serve(link)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class AsyncLink:
    """The calling end of a link, for an event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def connect(cls, endpoint: Endpoint) -> Self:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        writer.write(endpoint.secret.encode())
        return cls(reader, writer)

    def send(self, message: Any) -> None:
        """Never waits. A link that is lost shows in `receive`."""
        if not self._writer.is_closing():
            self._writer.write(_frame(message))

    async def receive(self) -> Any:
        try:
            (size,) = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (OSError, asyncio.IncompleteReadError):
            raise LinkLost("closed its connection") from None

    def close(self) -> None:
        self._writer.transport.abort()
