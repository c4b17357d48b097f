"""Plans how a prompt's pages get from the devices that hold them to devices of another layout."""

import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from podline.runner.config import PAGE_CHUNKS, PageCuts
from podline.workers.messages import Holder

# The low bits of a transfer's id number its parts.
_PART_BITS = 28


class Geometry(NamedTuple):
    """What two replicas must agree on. A pull between two that don't would succeed, with wrong data."""

    model: str
    dtype: str
    kernels: str  # Each form of attention orders a page in its own way.
    page_size: int
    head_dim: int
    cuts: PageCuts


class KVTicket(NamedTuple):
    """Where a prompt's pages wait."""

    geometry: Geometry
    holders: tuple[Holder, ...]
    tokens: int


class Piece(NamedTuple):
    """The layers from `layer` up to the next cut, and one group of KV heads from `head`."""

    sender: Holder
    receiver: Holder
    layer: int
    head: int


class Order(NamedTuple):
    """Every piece travels once for each chunk of pages."""

    transfer: int
    first_page: int
    pages: int
    pieces: tuple[Piece, ...]

    def chunks(self) -> Iterator[tuple[slice, list[tuple[int, Piece]]]]:
        """Runs of the order's pages, in the sizes that are compiled, each with its pieces' transfer ids."""
        first, part = 0, self.transfer
        for size in PAGE_CHUNKS:
            while first + size <= self.pages:
                yield slice(first, first + size), list(enumerate(self.pieces, part))
                first, part = first + size, part + len(self.pieces)


def plan_order(ticket: KVTicket, receivers: Sequence[Holder], first_page: int) -> Order:
    cuts = ticket.geometry.cuts
    pieces: list[Piece] = []
    for turn, receiver in enumerate(receivers):
        for layers in cuts.within(receiver.layers):
            for head in receiver.heads[:: cuts.heads]:
                senders = [h for h in ticket.holders if layers.start in h.layers and head in h.heads]
                pieces.append(Piece(senders[turn % len(senders)], receiver, layers.start, head))
    pages = -(-ticket.tokens // ticket.geometry.page_size) - first_page
    return Order(secrets.randbits(63 - _PART_BITS) << _PART_BITS, first_page, pages, tuple(pieces))


# From a driver to its stages' hosts.


class OfferPages(NamedTuple):
    order: Order
    page_ids: list[int]


class WithdrawPages(NamedTuple):
    order: Order


class PullPages(NamedTuple):
    order: Order


class PlacePages(NamedTuple):
    """Sent once every host has its pieces, so that all of them write at the same point between steps."""

    order: Order
    rank: int
    page_ids: list[int]


class DropPages(NamedTuple):
    transfer: int


class Pulled(NamedTuple):
    """A host's answer to PullPages."""

    transfer: int
    bytes: int
    error: str | None = None
