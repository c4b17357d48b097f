"""Stands in for what copies pages beside the steps: to other replicas, to host memory and to the folder."""

from collections import defaultdict
from dataclasses import dataclass, field

from podline.workers.protocol.kv_tiers import Filed, RestorePages, StorePages, Tier
from podline.workers.protocol.kv_transfer import (
    Copied,
    DropPages,
    OfferPages,
    PlacePages,
    PullPages,
    WithdrawPages,
)

_SECONDS = {Tier.HOST: 0.01, Tier.PEER: 0.03, Tier.DIR: 0.1}  # the most that a copy takes


class Network:
    """What replicas share. Transfers are known by their ids."""

    def __init__(self):
        self.offers, self.pulls = {}, {}
        self.files = {}
        self.error_rate = 0.0  # of all copies


class Copies:
    """Devices are read and written when an order comes. Memory and files are, when its turn in a lane has."""

    def __init__(self, engine, host_slots):
        self._engine, self._world, self._network = engine, engine.world, engine.network
        self._pages, self._host_slots = engine.stages.pages, host_slots
        self._groups = defaultdict(list)
        for group, reach in enumerate(engine.spec.last.cache_groups.reaches):
            self._groups[reach].append(group)
        self.memory = {}
        self._lanes = defaultdict(float)  # when each is free
        self.fetched = {}  # None while the pages are on their way

    def handle(self, order):
        match order:
            case StorePages(store_id, reach, ranks):
                pages = [
                    (rank, location, self._gather(rank, reach, tables, index))
                    for rank, (tables, locations) in enumerate(ranks)
                    for index, location in enumerate(locations)
                ]
                tier = Tier.DIR if isinstance(pages[0][1], Filed) else Tier.HOST
                self._queue(tier, "out", self._store, store_id, reach, pages)
            case RestorePages():
                self.fetched[order.id] = None
                self._queue(order.tier, "in", self._restore, order)
            case OfferPages(from_host_memory=False):
                self._offer(order)
            case OfferPages():
                self._queue(Tier.HOST, "out", self._offer, order)
            case WithdrawPages(transfer):
                self._queue(Tier.HOST, "out", self._withdraw, transfer.id)
            case PullPages(transfer):
                self.fetched[transfer.id], self._network.pulls[transfer.id] = None, self
                self._meet(transfer.id)
            case PlacePages(transfer_id, rank, tables):
                for place, by_group in self.fetched.pop(transfer_id):
                    for group, page in by_group.items():
                        assert page, "a copy was made of a page that held nothing"
                        self._pages[rank][group][tables[group][place]] = page.copy()
            case DropPages(transfer_id):
                del self.fetched[transfer_id]
                self._network.pulls.pop(transfer_id, None)

    def arrive(self, copy_id, pages):
        if copy_id in self.fetched and self._report(copy_id, has_failed=pages is None):
            self.fetched[copy_id] = pages

    def _queue(self, tier, direction, job, *arguments):
        now, lane = self._world.now, (tier, direction)
        start = max(self._lanes[lane], now, self._engine.busy_until * (direction == "out"))
        self._lanes[lane] = start + self._world.dice.uniform(0.01, 1) * _SECONDS[tier]
        self._engine.later(self._lanes[lane] - now, job, *arguments)

    def _report(self, copy_id, has_failed=False):
        has_failed = has_failed or self._world.dice.random() < self._network.error_rate
        self._engine.put(Copied(copy_id, 0, "the copy has failed") if has_failed else Copied(copy_id, 1))
        return not has_failed

    def _gather(self, rank, reach, tables, place):
        pages = {group: self._pages[rank][group].get(tables[group][place]) for group in self._groups[reach]}
        return {group: page and page.copy() for group, page in pages.items()}

    def _shelf(self, rank, reach, location):
        if isinstance(location, Filed):
            return self._network.files, (reach, location.name)
        assert 0 <= location < self._host_slots[reach], "a slot lies outside host memory"
        return self.memory, (rank, reach, location)

    def _store(self, store_id, reach, pages):
        """One that fails may have written a part of a slot. A file is whole, or isn't there."""
        has_worked = self._report(store_id)
        for rank, location, page in pages:
            shelf, key = self._shelf(rank, reach, location)
            if has_worked or shelf is self.memory:
                shelf[key] = page if has_worked else dict.fromkeys(page)

    def _restore(self, order):
        pages = [
            (place, dict.get(*self._shelf(order.rank, reach, location)))
            for reach, places, locations in order.stretches
            for place, location in zip(places, locations, strict=True)
        ]
        self.arrive(order.id, pages if all(page for _, page in pages) else None)

    def _offer(self, order):
        transfer, tables, from_host_memory = order
        rank = transfer.stretches[0].pieces[0].sender.rank

        def read(reach, place):
            if from_host_memory:
                return self.memory[rank, reach, tables[self._groups[reach][0]][place]]
            return self._gather(rank, reach, tables, place)

        senders = {piece.sender.address for stretch in transfer.stretches for piece in stretch.pieces}
        assert senders == {self._engine.address}, "pages were asked of a replica that gave no ticket for them"
        pages = [(place, read(reach, place)) for reach, places, _ in transfer.stretches for place in places]
        self._network.offers[transfer.id] = self._engine, pages
        self._meet(transfer.id)

    def _withdraw(self, transfer_id):
        self._network.offers.pop(transfer_id, None)
        if receiver := self._network.pulls.pop(transfer_id, None):
            receiver._queue(Tier.PEER, "in", receiver.arrive, transfer_id, None)

    def _meet(self, transfer_id):
        """A pull waits for its offer, if need be for ever."""
        offers, pulls = self._network.offers, self._network.pulls
        if transfer_id in offers and transfer_id in pulls:
            (sender, pages), receiver = offers.pop(transfer_id), pulls.pop(transfer_id)
            receiver._queue(Tier.PEER, "in", receiver.arrive, transfer_id, None if sender.is_dead else pages)


@dataclass
class Search:
    is_over: bool = False
    found: dict = field(default_factory=dict)


class Folder:
    """The scheduler's `Folder`, for one version of the weights."""

    def __init__(self, engine, version):
        self._engine, self._files, self._version = engine, engine.network.files, version
        self._written = set()

    def search(self, hashes):
        seconds = self._engine.world.dice.uniform(0, _SECONDS[Tier.DIR])
        self._engine.later(seconds, self._run, search := Search(), hashes)
        return search

    def _run(self, search, hashes):
        for reach in self._engine.spec.last.cache_groups.reaches:
            held = (each for each in hashes if (reach, self._name(each)) in self._files)
            search.found |= {(reach, each): (Filed(self._name(each)), 0.0) for each in held}
        search.is_over = True
        self._engine.put(None)

    def _name(self, block_hash):
        return f"{self._engine.stages.weights}/{self._version}/{block_hash.hex()}"

    def learn(self, search):
        self._written |= search.found.keys()

    def forget(self, pages):
        self._written.difference_update(pages)

    def room_for(self, reach):
        return 1 << 30

    def lacks(self, rank, reach, block_hash):
        return (reach, block_hash) not in self._written

    def reserve(self, rank, reach, hashes):
        self._written.update((reach, each) for each in hashes)
        return {each: Filed(self._name(each)) for each in hashes}

    def settle(self, reach, hashes, copied):
        if copied.error:
            self.forget((reach, each) for of_rank in hashes for each in of_rank)

    def close(self):
        pass
