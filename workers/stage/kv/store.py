"""Keeps this host's share of pages in its memory and in the folder. The driver says where each goes."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import psutil

from podline.runner.budget import format_bytes
from podline.runner.errors import SetupError
from podline.runner.kv.page_port import PagePort, Parts
from podline.runner.kv.spec import Reach
from podline.runner.stage import Stage
from podline.workers.config.options import EngineOptions
from podline.workers.protocol.kv_tiers import Filed, Location, RestorePages, StorePages, Tier, Tile
from podline.workers.protocol.kv_transfer import Copied, ids_in
from podline.workers.sources.kv_folder import file_name, open_folder, read_tile, write_tile
from podline.workers.stage.kv.shares import Arrived, Share, part_on, shares_of

_FILES_AT_ONCE = 16


class _Lane:
    """Runs jobs in order. Each tier has one for either direction, so that none waits for a slow folder."""

    def __init__(self, name: str, most: int, files: int = 0) -> None:
        self.thread = ThreadPoolExecutor(1, name)
        self._room = threading.Semaphore(most)
        self.map: Callable[..., Any] = ThreadPoolExecutor(files, name).map if files else map

    def submit[Result](self, job: Callable[[], Result]) -> Future[Result]:
        if self._room.acquire(blocking=False):
            running = self.thread.submit(job)
            running.add_done_callback(lambda _: self._room.release())
            return running
        refused: Future[Result] = Future()
        refused.set_exception(OSError("earlier copies have not ended"))
        return refused


class KVStore:
    """Its methods run on the thread that launches steps, and wait for nothing."""

    def __init__(
        self,
        stage: Stage,
        ports: dict[Reach, PagePort],
        options: EngineOptions,
        neighbours: int,
        most_jobs: int,
        report: Callable[[Copied], None],
    ) -> None:
        self._stage = stage
        self._ports = ports
        self._report = report
        self._shares = list(shares_of(stage, ports))
        # Devices that hold the same heads share one copy.
        self._distinct = {(share.rank, share.tile): share for share in self._shares}
        self.slots = self._count_slots(options.kv_offloading_size or 0, neighbours)
        self._memory = {
            key: np.empty((self.slots[share.reach], *share.shape), np.uint8)
            for key, share in self._distinct.items()
        }
        self._folder = open_folder(options.kv_offloading_dir) if options.kv_offloading_dir else None
        self.folder_id = self._folder.identify() if self._folder else ""
        files = {Tier.HOST: 0, Tier.DIR: _FILES_AT_ONCE}
        self._in = {tier: _Lane(f"from-{tier}", most_jobs, count) for tier, count in files.items()}
        self._out = {tier: _Lane(f"to-{tier}", most_jobs, count) for tier, count in files.items()}
        self._alike = cache(stage.config.cache_groups.alike)

    def _count_slots(self, gib: float, neighbours: int) -> dict[Reach, int]:
        """Equally many for each kind of page. States get half of the memory, as they do on the devices."""
        if (size := int(gib * 2**30)) > (free := psutil.virtual_memory().available // neighbours):
            raise SetupError(
                f"--kv-offloading-size is {gib:g} GiB, and a host has {format_bytes(free)} free."
            )
        needs: Counter[bool] = Counter()
        for share in self._distinct.values():
            needs[share.reach.recurrent] += math.prod(share.shape)
        if 0 < size < (least := len(needs) * max(needs.values(), default=0)):
            raise SetupError(f"--kv-offloading-size is less than one page takes: {format_bytes(least)}.")
        return {reach: size // len(needs) // needs[reach.recurrent] for reach in self._ports}

    def store(self, message: StorePages) -> None:
        _, reach, ranks = message
        chunks, most = [], max((rank.locations for rank in ranks), key=len)
        for pages in reach.cut(range(len(most))) if reach in self._ports else ():
            ids = [ids_in(rank.page_ids, pages) for rank in ranks]
            chunks.append((pages, self._ports[reach].gather_by_rank(self._stage.pages, ids)))
        tier = Tier.DIR if isinstance(most[0], Filed) else Tier.HOST
        writing = self._out[tier].submit(partial(self._write_all, message, chunks, tier))
        writing.add_done_callback(partial(self._answer, message.id, int))

    def restore(self, message: RestorePages) -> Future[list[Arrived]]:
        reading = self._in[message.tier].submit(partial(self._read_all, message))
        reading.add_done_callback(partial(self._answer, message.id, lambda _: 0))
        return reading

    def part_at(self, device: int, key: tuple[int, int], slots: Sequence[int]) -> Any:
        """Only for a job of `after_stores`, before which no slot is written anew."""
        share = next(share for share in self._shares if (share.device, share.key) == (device, key))
        return share.to_part([self._read(share, slot) for slot in slots])

    def after_stores(self, job: Callable[[], None]) -> None:
        """It is never refused, since it may be what frees an offer. Leases bound their number."""
        self._out[Tier.HOST].thread.submit(job).add_done_callback(Future.result)  # That logs an error.

    def _answer(self, job_id: int, size_of: Callable[[Any], int], job: Future[Any]) -> None:
        if job.cancelled():
            return
        error = job.exception()
        self._report(Copied(job_id, 0, repr(error)) if error else Copied(job_id, size_of(job.result())))

    def _write_all(self, message: StorePages, chunks: list[tuple[range, Parts]], tier: Tier) -> int:
        shares = self._distinct.values() if tier == Tier.HOST else [s for s in self._shares if s.is_first]
        written = 0
        while chunks:  # Each chunk leaves the devices' memory as soon as it can.
            pages, parts = chunks.pop(0)
            jobs = [
                (share, location, page)
                for share in shares
                if share.reach == message.reach
                and (locations := message.ranks[share.rank].locations[pages.start : pages.stop])
                for location, page in zip(
                    locations, share.to_pages(part_on(parts[share.key], share.device)), strict=False
                )
            ]
            written += sum(self._out[tier].map(lambda job: self._write(*job), jobs))
        return written

    def _write(self, share: Share, location: Location, page: np.ndarray) -> int:
        if isinstance(location, Filed):
            assert self._folder
            write_tile(self._folder, file_name(location.name, share.tile), np.ascontiguousarray(page).data)
        else:
            self._memory[share.rank, share.tile][location] = page
        return page.nbytes

    def _read_all(self, message: RestorePages) -> list[Arrived]:
        arrived, lane = [], self._in[message.tier]
        for reach, span, locations in (each for each in message.stretches if each.reach in self._ports):
            shares = [share for share in self._shares if (share.reach, share.rank) == (reach, message.rank)]
            for pages in reach.cut(span):
                chunk, read = Arrived(reach, pages, {}), {}
                for share in shares:
                    if share.tile not in read:
                        wanted = locations[pages.start - span.start : pages.stop - span.start]
                        read[share.tile] = list(lane.map(partial(self._read, share), wanted))
                    chunk.parts.setdefault(share.key, {})[share.device] = share.to_part(read[share.tile])
                arrived.append(chunk)
        return arrived

    def _read(self, share: Share, location: Location) -> np.ndarray:
        if not isinstance(location, Filed):
            return self._memory[share.rank, share.tile][location]
        page = np.empty(share.shape, np.uint8)
        for tile in location.tiles:
            self._read_overlap(location.name, tile, share.tile, page)
        return page

    def _read_overlap(self, name: str, theirs: Tile, ours: Tile, page: np.ndarray) -> None:
        """The tile may have been written by another layout."""
        assert self._folder
        stored_layers, own_layers = self._alike(theirs.layers), self._alike(ours.layers)
        _, stored_rows, own_rows = np.intersect1d(stored_layers, own_layers, return_indices=True)
        _, stored_heads, own_heads = np.intersect1d(theirs.heads, ours.heads, return_indices=True)
        if len(own_rows) and len(own_heads):
            shape = len(stored_layers), len(theirs.heads), page.shape[-1]
            content = read_tile(self._folder, file_name(name, theirs), math.prod(shape))
            stored = np.frombuffer(content, np.uint8).reshape(shape)
            page[np.ix_(own_rows, own_heads)] = stored[np.ix_(stored_rows, stored_heads)]
