import queue
from dataclasses import replace

import numpy as np
import pytest

from podline.workers.protocol.link import Link, LinkLost, LinkSilent, Listener


@pytest.fixture
def listener():
    def echo(link):
        callers.put(link)
        while True:
            link.send(link.receive())

    callers = queue.SimpleQueue()
    listener = Listener("127.0.0.1", echo)
    yield listener.endpoint, callers
    listener.close()


def test_messages_arrive_whole_and_in_order(listener):
    link, large = Link.connect(listener[0]), np.arange(100_000)
    for message in ("first", large, None):
        link.send(message)
    assert link.receive() == "first"
    assert (link.receive() == large).all()
    assert link.receive() is None


def test_nothing_is_read_from_a_caller_without_the_secret(listener):
    endpoint, callers = listener
    link = Link.connect(replace(endpoint, secret="0" * len(endpoint.secret)))
    with pytest.raises(LinkLost, match="closed"):
        link.receive()
    assert callers.empty()


def test_silence_is_told_apart_from_an_end(listener):
    endpoint, callers = listener
    link = Link.connect(endpoint)
    link.set_timeout(0.05)
    with pytest.raises(LinkSilent):
        link.receive()
    callers.get(timeout=10).close()
    with pytest.raises(LinkLost, match="closed"):
        link.receive(patient=True)
