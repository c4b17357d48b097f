"""How arrays that are in no file travel: from a trainer to one replica's hosts, and on to their peers.

A tensor travels in *pieces*. Each goes to one host of every stage that keeps the tensor, and is held there.
The numbers follow their message as plain bytes, or come by `jax.experimental.transfer`.
"""

import contextlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from podline.runner.errors import SetupError
from podline.workers.protocol.codec import Codec
from podline.workers.protocol.link import Endpoint, Link, Wire

PIECE_BYTES = 64 << 20  # A stage's device has to have room for one.

Box = tuple[tuple[int, int], ...]  # the start and the end along each axis


class Piece(NamedTuple):
    name: str
    kind: str  # as safetensors names types
    whole: tuple[int, ...]
    box: Box
    update: tuple[int, int] = (0, 0)  # the version that brought it, and the id of that task

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.box)

    def host_among(self, hosts: int) -> int:
        return zlib.crc32(repr((self.name, self.box)).encode()) % hosts

    def transposed(self) -> "Piece":
        return self._replace(whole=self.whole[::-1], box=self.box[::-1])


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(end - start for start, end in box)


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """Indexes an array that holds `outer`."""
    return tuple(
        slice(start - first, end - first) for (start, end), (first, _) in zip(inner, outer, strict=True)
    )


class Offer(NamedTuple):
    address: str
    id: int
    boxes: tuple[Box, ...]  # of the arrays that are offered, which make up a piece


class Keeps(NamedTuple):
    """Asks whether this host's stage keeps a tensor."""

    name: str


class Put(NamedTuple):
    """What a link has put is dropped when it closes, unless a task has taken it by then."""

    upload: int
    piece: Piece
    is_transposed: bool = False  # The numbers come with their axes reversed.
    offer: Offer | None = None


class List(NamedTuple):
    task_id: int


class Read(NamedTuple):
    task_id: int
    piece: Piece
    box: Box


class Reply(NamedTuple):
    error: str = ""
    keeps: bool = False
    device: str = ""  # A transfer copies memory as it lies, so it needs this kind at both ends.
    pieces: tuple[Piece, ...] = ()


ToHolder = Keeps | Put | List | Read
CALLER_END = Wire[ToHolder, Reply](Codec(ToHolder), Codec(Reply))
LinkToHolder = Link[ToHolder, Reply]


@contextlib.contextmanager
def connected(holder: Endpoint, seconds: float) -> Iterator[LinkToHolder]:
    with contextlib.closing(Link.connect(holder, CALLER_END)) as link:
        link.set_timeout(seconds)
        yield link


def reply_on(link: LinkToHolder) -> Reply:
    if (reply := link.receive()).error:
        raise SetupError(reply.error)
    return reply


def bytes_of(array: np.ndarray) -> memoryview:
    """A view, if the array is contiguous."""
    return array.ravel().view(np.uint8).data
