"""Plans how a prompt's pages get from the devices that hold them to devices of another layout."""

import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from podline.runner.config import LayerRun
from podline.runner.kv.spec import Reach, heads_on
from podline.workers.protocol.stage_messages import Holder

# The low bits of a transfer's id number its parts.
_PART_BITS = 28

PageTables = Sequence[list[int]]  # a request's page ids, for each cache group


class Geometry(NamedTuple):
    """What two replicas must agree on. A pull between two that don't would succeed, with wrong data."""

    model: str
    weights_version: int
    dtype: str
    kernels: str  # Each form of attention orders a page in its own way.
    device_layouts: str  # So may each generation of TPU.
    page_size: int
    layer_runs: tuple[LayerRun, ...]


class KVTicket(NamedTuple):
    """Where a prompt's pages wait."""

    geometry: Geometry
    holders: tuple[Holder, ...]
    tokens: int  # all of the prompt's but the last, which gives the answer's first token where it is run
    cached_tokens: int = 0  # that the prefill replica found in its prefix cache


class Piece(NamedTuple):
    """Some KV heads of one layer run. Each side has its own key for the part that they make."""

    sender: Holder
    receiver: Holder
    sender_key: tuple[int, int]
    receiver_key: tuple[int, int]


class Stretch(NamedTuple):
    """The pages, by their place in the prompt, that the layers of one reach need."""

    reach: Reach
    pages: range
    pieces: tuple[Piece, ...]


class Chunk(NamedTuple):
    reach: Reach
    pages: range
    pieces: list[tuple[int, Piece]]  # with their transfer ids

    def ids(self, tables: PageTables) -> list[list[int]]:
        return [table[self.pages.start : self.pages.stop] for table in tables]


class Transfer(NamedTuple):
    id: int
    stretches: tuple[Stretch, ...]
    with_proof: bool = False  # as the first between two replicas is

    def pages(self, reaches: Sequence[Reach]) -> int:
        """Over all cache groups of one side, whose reaches these are. A state is not among them."""
        return sum(
            len(pages) * reaches.count(reach) for reach, pages, _ in self.stretches if not reach.recurrent
        )

    def proofs(self) -> Iterator[Chunk]:
        """One page of a known pattern, along the way of every piece."""
        part = self.id + (1 << _PART_BITS - 1)
        for reach, _, pieces in self.stretches if self.with_proof else ():
            yield Chunk(reach, range(1), list(enumerate(pieces, part)))
            part += len(pieces)

    def chunks(self) -> Iterator[Chunk]:
        """In the sizes that are compiled. Every piece travels once for each."""
        part = self.id
        for reach, pages, pieces in self.stretches:
            for size in reach.chunks:
                while len(pages) >= size:
                    yield Chunk(reach, pages[:size], list(enumerate(pieces, part)))
                    pages, part = pages[size:], part + len(pieces)


def arrange_transfer(ticket: KVTicket, receivers: Sequence[Holder], cached: int) -> Transfer:
    """The receivers have the first `cached` tokens."""
    size, layer_runs, stretches = ticket.geometry.page_size, ticket.geometry.layer_runs, []
    for reach in dict.fromkeys(run.reach for run in layer_runs):
        first = max(cached, reach.first_read(ticket.tokens))
        alike = (run for run in layer_runs if run.reach == reach)
        pieces = tuple(piece for run in alike for piece in _pieces(run, ticket.holders, receivers))
        stretches.append(Stretch(reach, range(first // size, -(-ticket.tokens // size)), pieces))
    return Transfer(secrets.randbits(63 - _PART_BITS) << _PART_BITS, tuple(stretches))


def _pieces(run: LayerRun, senders: Sequence[Holder], receivers: Sequence[Holder]) -> Iterator[Piece]:
    layer = run.layers[0]

    def heads(holder: Holder) -> range:
        return heads_on(holder.shard, holder.shards, run.all_heads) if layer in holder.layers else range(0)

    for turn, receiver in enumerate(receivers):
        for head in heads(receiver)[:: run.heads]:
            able = [sender for sender in senders if head in heads(sender)]
            sender = able[turn % len(able)]
            yield Piece(sender, receiver, *((layer, head - heads(side).start) for side in (sender, receiver)))


# From a driver to its stages' hosts.


class OfferPages(NamedTuple):
    transfer: Transfer
    page_ids: PageTables


class WithdrawPages(NamedTuple):
    transfer: Transfer


class PullPages(NamedTuple):
    transfer: Transfer


class PlacePages(NamedTuple):
    """Sent once every host has its pieces, so that all of them write at the same point between steps."""

    transfer: Transfer
    rank: int
    page_ids: PageTables


class DropPages(NamedTuple):
    transfer_id: int


PageCommand = OfferPages | WithdrawPages | PullPages | PlacePages | DropPages


class Pulled(NamedTuple):
    """A host's answer to PullPages."""

    transfer_id: int
    bytes: int
    error: str | None = None
