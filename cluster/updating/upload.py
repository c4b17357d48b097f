"""Sends a trainer's arrays to the hosts of one replica, a piece at a time."""

import contextlib
import datetime
import functools
import hashlib
import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from podline.cluster.updating.tensors import Tensor, to_numpy, type_name
from podline.runner.loading.checkpoint import DTYPES
from podline.workers.protocol.arrays import (
    PIECE_BYTES,
    Box,
    Keeps,
    LinkToHolder,
    Offer,
    Piece,
    Put,
    bytes_of,
    connected,
    reply_on,
)
from podline.workers.protocol.link import Endpoint

_KINDS = {np.dtype(dtype).name: kind for kind, dtype in DTYPES.items()}
_TRANSPORTS = 2
_WITHDRAWN = datetime.timedelta(seconds=10)

_Parts = dict[Box, Any]  # of one piece, each on one device


class Upload(contextlib.ExitStack):
    """The hosts drop what it has sent when it closes, unless the update has been made by then."""

    def __init__(self, upload_id: int, holders: Sequence[Sequence[Endpoint]], seconds: float) -> None:
        super().__init__()
        self._id, self._holders, self._seconds = upload_id, holders, seconds

    def send(self, tensors: Iterable[Tensor], sends_local: bool = True) -> str:
        """Gives a digest of their names. Of several processes, only one sends what each has whole."""
        stages = [
            [self.enter_context(connected(host, self._seconds)) for host in stage] for stage in self._holders
        ]
        names = []
        for tensor in tensors:
            if type_name(tensor.array) not in _KINDS:
                raise ValueError(
                    f"{tensor.name} is in {type_name(tensor.array)}, and not one of {', '.join(_KINDS)}."
                )
            names.append(tensor.name)
            if sends_local or is_spread(tensor.array):
                self._send_one(tensor, stages)
            del tensor  # A generator's next array would otherwise be made beside this one.
        return hashlib.sha256(repr(sorted(names)).encode()).hexdigest()

    def _send_one(self, tensor: Tensor, stages: list[list[LinkToHolder]]) -> None:
        """It returns when the hosts have all of it, so its owner may then change it."""
        for first, *_ in stages:
            first.send(Keeps(tensor.name))
        keepers = [
            (hosts, reply.device)
            for hosts in stages
            if (reply := reply_on(hosts[0])).keeps or len(stages) == 1
        ]
        kind, whole = _KINDS[type_name(tensor.array)], tuple(tensor.array.shape)
        busy: dict[LinkToHolder, tuple[Offer | None, _Parts]] = {}  # Each host takes one piece at a time.
        try:
            for hosts, device in keepers:
                is_pulled = _device_kind(tensor.array) == device
                for box, parts in _pieces_of(tensor.array, may_join=is_pulled and len(hosts) == 1):
                    piece = Piece(tensor.name, kind, whole, box)
                    piece = piece.transposed() if tensor.is_transposed else piece
                    if (link := hosts[piece.host_among(len(hosts))]) in busy:
                        reply_on(link)
                    busy[link] = (offer := _offer(parts, link) if is_pulled else None), parts
                    link.send(Put(self._id, piece, tensor.is_transposed, offer))
                    if offer is None:
                        link.send_bytes(bytes_of(to_numpy(parts[box])))
            for link in busy:
                reply_on(link)
        except BaseException:
            for link, (offer, parts) in busy.items():
                if offer:
                    _withdraw(offer, parts, link)
            raise


def is_spread(array: Any) -> bool:
    """Over several processes."""
    return not getattr(array, "is_fully_addressable", True)


def _device_kind(array: Any) -> str | None:
    """Of a JAX array."""
    return next(iter(array.devices())).device_kind if hasattr(array, "addressable_shards") else None


def _pieces_of(array: Any, may_join: bool) -> Iterator[tuple[Box, _Parts]]:
    """A small array's shards make one piece, if they would all go to one host anyway."""
    if may_join and not is_spread(array) and array.nbytes <= PIECE_BYTES:
        return iter([(tuple((0, size) for size in array.shape), dict(_parts_of(array)))])
    return ((box, {box: part}) for box, part in _parts_of(array))


def _parts_of(array: Any) -> Iterator[tuple[Box, Any]]:
    """A sharded array's are taken from the devices where they are, and once each."""
    if hasattr(array, "addressable_shards"):
        shards = [(each.index, each.data) for each in array.addressable_shards if each.replica_id == 0]
    else:
        shards = [((slice(None),) * len(array.shape), array)]
    for index, shard in shards:
        box = tuple(part.indices(size)[:2] for part, size in zip(index, array.shape, strict=True))
        if (size := math.prod(shard.shape) * shard.dtype.itemsize) <= PIECE_BYTES:
            yield box, shard
            continue
        (first, end), lines = box[0], max(PIECE_BYTES * len(shard) // size, 1)
        for start in range(0, end - first, lines):
            yield ((first + start, min(first + start + lines, end)), *box[1:]), shard[start : start + lines]


def _offer(parts: _Parts, link: LinkToHolder) -> Offer:
    server = _server_for(parts, link)
    offer = Offer(server.address(), secrets.randbits(63), tuple(parts))
    server.await_pull(offer.id, list(parts.values()))
    return offer


def _withdraw(offer: Offer, parts: _Parts, link: LinkToHolder) -> None:
    """An offer that nobody pulls would hold its memory for good."""
    import jax
    from jax.experimental.transfer import make_error_array

    errors = [
        make_error_array(jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=each.sharding), "withdrawn")
        for each in parts.values()
    ]
    _server_for(parts, link).await_pull(offer.id, errors, datetime.datetime.now() + _WITHDRAWN)


def _server_for(parts: _Parts, link: LinkToHolder) -> Any:
    return _server(link.own_address, next(iter(parts.values())).device.client)


@functools.cache
def _server(ip: str, client: Any) -> Any:
    from podline.workers.host.transfer import start_server

    return start_server(ip, _TRANSPORTS, client)
