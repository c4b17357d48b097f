import asyncio
import contextlib
import queue
import socket
import struct
import threading
from dataclasses import replace

import numpy as np
import pytest

from podline.runner.batching.plan import Masks
from podline.workers.protocol import handshake
from podline.workers.protocol.codec import Codec
from podline.workers.protocol.handshake import GREETING_BYTES, PROOF_BYTES, Handshake, Stranger
from podline.workers.protocol.link import AsyncLink, Endpoint, Link, LinkLost, LinkSilent, Listener, Wire
from podline.workers.protocol.stage_messages import Progress
from support.damage import Trap, damaged

ECHO = Wire(Codec(Progress | Masks), Codec(Progress | Masks))


@pytest.fixture
def listener():
    def echo(link):
        callers.put(link)
        while True:
            link.send(link.receive())

    callers = queue.SimpleQueue()
    listener = Listener("127.0.0.1", ECHO, echo)
    yield listener.endpoint, callers
    listener.close()


@contextlib.contextmanager
def impostor(answer):
    """Listens where a replica once did. Yields its endpoint, and a queue of all that each caller sent."""
    heard = queue.SimpleQueue()

    def serve():
        with server.accept()[0] as connection, contextlib.suppress(OSError):
            said = connection.recv(GREETING_BYTES)
            connection.sendall(answer(said))
            connection.shutdown(socket.SHUT_WR)
            heard.put(said + connection.recv(1000))

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield Endpoint("127.0.0.1", server.getsockname()[1], "the secret"), heard


def dial(endpoint, asynchronously):
    return asyncio.run(AsyncLink.connect(endpoint, ECHO)) if asynchronously else Link.connect(endpoint, ECHO)


def test_messages_arrive_whole_and_in_order(listener):
    link, large = Link.connect(listener[0], ECHO), np.arange(100_000)
    for message in (Progress("first"), Masks(large, large), Progress("")):
        link.send(message)
    assert link.receive() == Progress("first")
    assert (link.receive().bits == large).all()
    assert link.receive() == Progress("")


def test_nothing_is_read_from_a_caller_without_the_secret(listener):
    endpoint, callers = listener
    guess = Handshake("a guess", is_caller=True)
    for reflects in (False, True):
        link = Link(socket.create_connection((endpoint.host, endpoint.port), 10), ECHO)
        link._write(guess.greeting)
        greeting, its_proof = bytes(link._read(GREETING_BYTES)), link._read(PROOF_BYTES)
        link._write(its_proof if reflects else guess.proof(greeting))
        with pytest.raises(LinkLost, match="closed"):
            link.receive()
    assert callers.empty()


@pytest.mark.parametrize("asynchronously", [False, True])
def test_a_caller_tells_an_impostor_nothing_and_reads_nothing_from_it(listener, asynchronously, tmp_path):
    trap = Trap(tmp_path)
    frame = struct.pack("!Q", len(trap.pickled)) + trap.pickled
    with impostor(lambda greeting: greeting + bytes(PROOF_BYTES)) as (endpoint, heard):
        with pytest.raises(Stranger, match="does not know the link's secret"):
            dial(endpoint, asynchronously)
        with contextlib.suppress(queue.Empty):  # A caller that aborts may reset the connection.
            assert len(said := heard.get(timeout=1)) == GREETING_BYTES and b"the secret" not in said
    for answer in [frame, *damaged(frame, seed=1, count=20)]:
        with impostor(lambda _, answer=answer: answer) as (endpoint, _), pytest.raises((Stranger, LinkLost)):
            dial(endpoint, asynchronously)
    with pytest.raises(Stranger):
        dial(replace(listener[0], secret="another replica's"), asynchronously)
    assert not trap.has_run


def test_another_version_is_named(monkeypatch):
    monkeypatch.setattr(handshake, "VERSION", 99)
    theirs = Handshake("the secret", is_caller=False)
    monkeypatch.undo()
    with (
        impostor(lambda greeting: theirs.greeting + theirs.proof(greeting)) as (endpoint, _),
        pytest.raises(Stranger, match="speaks version 99"),
    ):
        Link.connect(endpoint, ECHO)


@pytest.mark.parametrize("proven", [False, True])
def test_damaged_bytes_end_their_link_and_no_other(listener, proven, tmp_path):
    (endpoint, _), trap = listener, Trap(tmp_path)
    good, bystander = ECHO.frame(Progress("a message")), Link.connect(endpoint, ECHO)
    pickled = struct.pack("!Q", len(trap.pickled)) + trap.pickled
    for content in [pickled, b"\xff" * 100, *damaged(good, seed=2, count=100)]:
        raw = (
            Link.connect(endpoint, ECHO)._socket
            if proven
            else socket.create_connection(("127.0.0.1", endpoint.port), 10)
        )
        with raw, contextlib.suppress(ConnectionError):
            raw.sendall(content)
            with contextlib.suppress(OSError):  # It may have hung up already.
                raw.shutdown(socket.SHUT_WR)
            while raw.recv(1 << 16):  # A listener that hung would time this out.
                pass
    bystander.send(Progress("still here"))
    assert bystander.receive() == Progress("still here") and not trap.has_run


def test_a_message_that_is_too_large_is_refused_by_its_header(listener):
    endpoint, callers = listener
    link = Link.connect(endpoint, ECHO)
    callers.get(timeout=10)._write(struct.pack("!Q", 1 << 40))
    with pytest.raises(LinkLost, match="announced a message of 1099511627776 bytes"):
        link.receive()


def test_silence_is_told_apart_from_an_end(listener):
    endpoint, callers = listener
    link = Link.connect(endpoint, ECHO)
    link.set_timeout(0.05)
    with pytest.raises(LinkSilent):
        link.receive()
    callers.get(timeout=10).close()
    with pytest.raises(LinkLost, match="closed"):
        link.receive(patient=True)


def test_a_large_message_to_a_slow_reader_arrives():
    """The reader takes longer than the timeout to begin, and then to read it all."""
    ours, theirs = (
        socket.create_connection((server := socket.create_server(("127.0.0.1", 0))).getsockname()),
        server.accept()[0],
    )
    with ours, theirs, server:
        link, masks = Link(ours, ECHO), Masks(np.zeros(1, np.int32), np.ones((64, 4, 1 << 15), np.int32))
        link.set_timeout(0.05)
        (sender := threading.Thread(target=link.send, args=(masks, True))).start()
        sender.join(0.3)
        assert sender.is_alive()
        np.testing.assert_array_equal(Link(theirs, ECHO).receive()[1], masks[1])
