"""Holds one host's pieces of the arrays that a trainer has sent, for its own stage and for other replicas.

They stay as they came, so a replica of any layout can be made from them.
"""

import contextlib
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from podline.runner.errors import SetupError
from podline.runner.loading.arrays import ArraysCheckpoint
from podline.runner.loading.checkpoint import DTYPES
from podline.runner.models.audit import tensors_to_open
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.host.transfer import start_server
from podline.workers.protocol.admin_tasks import CollectTask
from podline.workers.protocol.arrays import (
    CALLER_END,
    Box,
    Keeps,
    LinkToHolder,
    List,
    Offer,
    Piece,
    Put,
    Read,
    Reply,
    ToHolder,
    bytes_of,
    connected,
    reply_on,
    shape_of,
    within,
)
from podline.workers.protocol.link import Endpoint, Link, Listener
from podline.workers.protocol.stage_messages import HostId
from podline.workers.stage.array_memory import ArrayMemory
from podline.workers.stage.proof import have_arrived

_TRANSPORTS = 2

_Pieces = dict[Piece, np.ndarray]
_Places = dict[Piece, LinkToHolder | None]  # None is this host.


class _Holding(NamedTuple):
    pieces: _Pieces
    hosts: Sequence[Sequence[Endpoint]]  # of this replica, by stage
    lacks_earlier: bool = False  # It builds on arrays that have been lost.


class Holder:
    def __init__(self, spec: ReplicaSpec, host: HostId, ip: str, device: jax.Device) -> None:
        self._spec, self._host, self._ip, self._device = spec, host, ip, device
        self._uploads: dict[int, _Pieces] = {}
        self._holdings: dict[int, _Holding] = {}  # by task
        self._memory, self._starting = ArrayMemory(), threading.Lock()
        self.endpoint = Listener(ip, CALLER_END.other_end(), self._serve).endpoint

    def collect(self, task: CollectTask) -> None:
        if task.peers:
            self._holdings[task.of] = _Holding(self._copy(task), task.hosts)
            return
        update, earlier = (task.version, task.of), self._holdings.get(task.builds_on)
        new = {
            piece._replace(update=update): array for piece, array in self._uploads.pop(task.of, {}).items()
        }
        names = {piece.name for piece in new}
        old = (
            {piece: array for piece, array in earlier.pieces.items() if piece.name not in names}
            if earlier
            else {}
        )
        self._holdings[task.of] = _Holding(old | new, task.hosts, bool(task.builds_on and not earlier))

    def drop(self, task_id: int) -> None:
        self._holdings.pop(task_id, None)
        if not self._holdings:
            self._memory.release()

    def lacks_earlier(self, task_id: int) -> bool:
        return self._holding(task_id).lacks_earlier

    @contextlib.contextmanager
    def open(self, task_id: int, stage: int) -> Iterator[dict[int, ArraysCheckpoint]]:
        """What a stage of this replica holds, by the version that brought it, and the newest first."""
        holding = self._holding(task_id)
        with contextlib.ExitStack() as links:
            places = self._survey(task_id, holding.hosts[stage], links)
            by_name = defaultdict[str, list[Piece]](list)
            for piece in places:
                by_name[piece.name].append(piece)
            by_version = defaultdict[int, dict[str, Any]](dict)
            for name, (first, *others) in by_name.items():
                if sum(math.prod(each.shape) for each in (first, *others)) != math.prod(first.whole):
                    raise SetupError(f"The parts of {name} that were sent don't make up one tensor.")
                by_version[first.update[0]][name] = first.whole, first.kind

            def read_part(piece: Piece, box: Box) -> np.ndarray:
                link = places[piece]
                return (
                    self._fetch(link, Read(task_id, piece, box))
                    if link
                    else holding.pieces[piece][within(box, piece.box)]
                )

            def read(name: str, index: tuple[slice, ...]) -> np.ndarray:
                wanted, pieces = tuple((part.start, part.stop) for part in index), by_name[name]
                overlaps = [
                    (piece, box) for piece in pieces if (box := _overlap(wanted, piece.box)) is not None
                ]
                if len(overlaps) == 1:
                    return read_part(*overlaps[0])
                whole = np.empty(shape_of(wanted), DTYPES[pieces[0].kind])
                for piece, box in overlaps:
                    whole[within(box, wanted)] = read_part(piece, box)
                return whole

            yield {
                version: ArraysCheckpoint(by_version[version], read)
                for version in sorted(by_version, reverse=True)
            }

    def _holding(self, task_id: int) -> _Holding:
        if (holding := self._holdings.get(task_id)) is None:
            raise SetupError(f"The host {self._ip} no longer holds these arrays.")
        return holding

    def _keeps(self, name: str) -> bool:
        """The last stage keeps what no stage reads, since another layout may, and so all of an adapter."""
        own, everyones = self._wanted
        return name in own or (self._spec.stages[self._host.stage].is_last and name not in everyones)

    @cached_property
    def _wanted(self) -> tuple[Any, Any]:
        config = self._spec.stages[self._host.stage]
        whole = replace(config, layers=range(config.model.layers))
        return tensors_to_open(config), config.is_last and tensors_to_open(whole)

    def _survey(self, task_id: int, hosts: Iterable[Endpoint], links: contextlib.ExitStack) -> _Places:
        """Where each piece is, without those that a later update has replaced."""
        places: _Places = {}
        for host in hosts:
            if host == self.endpoint:
                places |= dict.fromkeys(self._holding(task_id).pieces)
            else:
                link = links.enter_context(connected(host, self._spec.options.kv_transfer_timeout))
                link.send(List(task_id))
                places |= dict.fromkeys(reply_on(link).pieces, link)
        newest = {piece.name: piece.update for piece in sorted(places, key=lambda piece: piece.update)}
        return {piece: link for piece, link in places.items() if piece.update == newest[piece.name]}

    def _copy(self, task: CollectTask) -> _Pieces:
        """Pieces that an earlier version has brought are shared with it."""
        known = {
            piece: array for each in list(self._holdings.values()) for piece, array in each.pieces.items()
        }
        with contextlib.ExitStack() as links:
            return {
                piece: known[piece] if piece in known else self._fetch(link, Read(task.of, piece, piece.box))
                for piece, link in self._survey(task.of, task.peers, links).items()
                if link
                and piece.host_among(self._spec.hosts_per_stage) == self._host.worker
                and self._keeps(piece.name)
            }

    def _fetch(self, link: LinkToHolder, wanted: Read) -> np.ndarray:
        array = self._memory.empty(shape_of(wanted.box), wanted.piece.kind)
        link.send(wanted)
        reply_on(link)
        link.receive_into(bytes_of(array))
        return array

    def _serve(self, link: Link[Reply, ToHolder]) -> None:
        link.set_timeout(self._spec.options.startup_timeout)  # A trainer may be computing its next tensor.
        uploads, connections = set[int](), dict[str, Any]()
        try:
            while True:
                match message := link.receive():
                    case Keeps(name):
                        link.send(Reply(keeps=self._keeps(name), device=self._device.device_kind))
                    case Put(upload, piece):
                        uploads.add(upload)
                        self._uploads.setdefault(upload, {})[piece] = self._take(link, message, connections)
                        link.send(Reply())
                    case List(task_id):
                        link.send(Reply(pieces=tuple(self._holding(task_id).pieces)))
                    case Read(task_id, piece, box):
                        part = np.asarray(self._holding(task_id).pieces[piece][within(box, piece.box)])
                        link.send(Reply())
                        link.send_bytes(bytes_of(part))
        except (SetupError, jax.errors.JaxRuntimeError) as error:
            link.send(Reply(str(error)))
        finally:
            for upload in uploads:
                self._uploads.pop(upload, None)

    def _take(self, link: Link[Reply, ToHolder], put: Put, connections: dict[str, Any]) -> np.ndarray:
        sent = put.piece.transposed() if put.is_transposed else put.piece
        array = self._memory.empty(sent.shape, sent.kind)
        if put.offer is None:
            link.receive_into(bytes_of(array))
        else:
            for box, part in zip(
                put.offer.boxes, self._pull(put.offer, array.dtype, connections), strict=True
            ):
                array[within(box, sent.box)] = part
        return array.T if put.is_transposed else array

    def _pull(self, offer: Offer, dtype: np.dtype, connections: dict[str, Any]) -> list[jax.Array]:
        address, seconds = offer.address, self._spec.options.kv_transfer_timeout
        if address not in connections:
            with self._starting:
                connections[address] = self._server.connect(address)
        here = make_single_device_sharding(self._device)
        described = [jax.ShapeDtypeStruct(shape_of(box), dtype, sharding=here) for box in offer.boxes]
        if not have_arrived(
            pulled := connections[address].pull(offer.id, described), time.monotonic() + seconds
        ):
            raise SetupError(
                f"The host {self._ip} got nothing from the trainer at {address} in {seconds:g} s."
            )
        return pulled

    @cached_property
    def _server(self) -> Any:
        return start_server(self._ip, _TRANSPORTS)


def _overlap(one: Box, other: Box) -> Box | None:
    box = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(one, other, strict=True))
    return box if all(start < end for start, end in box) else None
