"""What a replica tells its clients of itself: the pages that it holds, and the figures for the metrics."""

from collections import Counter
from collections.abc import Collection, Sequence

from podline.workers.protocol.kv_tiers import Tier, page_key
from podline.workers.protocol.replica_messages import CacheNews, ToIngress
from podline.workers.protocol.work import Figures, Levels, Tally
from podline.workers.scheduler.kv.loads import Loads
from podline.workers.scheduler.kv.pool import Name
from podline.workers.scheduler.outbox import Outbox
from podline.workers.scheduler.rank import Rank
from podline.workers.scheduler.request import COMPILING, LOADING, WAITING, Request
from podline.workers.scheduler.setup import Setup

_SECONDS = 0.1
_MOST_KEYS = 1 << 15  # Of a larger tier only a sample is told, and hits are known less finely.


class Holdings:
    """The pages of one tier, over all ranks, in the first cache group. All ingresses route by these facts."""

    def __init__(self, tier: Tier, pages: int) -> None:
        self._tier = tier
        self._stride = max(-(-pages // _MOST_KEYS), 1)
        self._copies: Counter[int] = Counter()
        self._changed: set[int] = set()

    def note(self, name: Name, has_come: bool) -> None:
        group, block_hash = name
        if group == 0 and (key := page_key(block_hash)) % self._stride == 0:
            self._copies[key] += 1 if has_come else -1
            if not self._copies[key]:
                del self._copies[key]
            self._changed.add(key)

    @property
    def has_changed(self) -> bool:
        return bool(self._changed)

    def everything(self) -> CacheNews:
        return CacheNews(self._tier, self._stride, list(self._copies), [])

    def take_changes(self) -> CacheNews | None:
        if not (changed := self._changed):
            return None
        self._changed, gained = set(), self._copies.keys() & changed
        return CacheNews(self._tier, self._stride, list(gained), list(changed - gained))


class Reports:
    """They go out ten times a second, and at once when a request has ended."""

    def __init__(self, setup: Setup, outbox: Outbox) -> None:
        config, self._outbox = setup.spec.last, outbox
        self.on_devices = Holdings(Tier.DEVICE, config.dp * setup.pages)
        self.in_memory = Holdings(
            Tier.HOST, config.dp * setup.host_slots.get(config.cache_groups.reaches[0], 0)
        )
        self.clients: dict[int, None] = {}
        self.is_urgent = False
        self._due_at = 0.0
        self._levels = Levels()

    @property
    def has_news(self) -> bool:
        return self.on_devices.has_changed or self.in_memory.has_changed

    def greet(self, client: int) -> None:
        self.clients[client] = None
        self._outbox.messages += ((client, each.everything()) for each in (self.on_devices, self.in_memory))

    def forget(self, client: int) -> None:
        self.clients.pop(client, None)
        self._levels = Levels(-1)  # The next client is to hear them.

    def send(self, ranks: Sequence[Rank], requests: Collection[Request], loads: Loads) -> None:
        """Before the outputs, so that a client which has its answer finds the rest up to date."""
        outbox = self._outbox
        if not (self.is_urgent or outbox.now >= self._due_at):
            return
        self.is_urgent, self._due_at = False, outbox.now + _SECONDS
        changes = [news for each in (self.on_devices, self.in_memory) if (news := each.take_changes())]
        first: list[tuple[int, ToIngress]] = [(client, news) for client in self.clients for news in changes]
        levels = _measure(ranks, requests, loads)
        if self.clients and (levels != self._levels or outbox.tally != Tally()):
            first.append((next(iter(self.clients)), Figures(levels, outbox.tally)))
            self._levels, outbox.tally = levels, Tally()
        # A greeting tells all that is held, so it has to stay before any change.
        greetings = [each for each in outbox.messages if isinstance(each[1], CacheNews)]
        others = [each for each in outbox.messages if not isinstance(each[1], CacheNews)]
        outbox.messages = greetings + first + others


def _measure(ranks: Sequence[Rank], requests: Collection[Request], loads: Loads) -> Levels:
    running = sum(rank.running for rank in ranks)
    others = [each for each in requests if each.slot < 0] if len(requests) > running else []
    statuses = Counter(each.status for each in others)
    to_load = sum(each.status is WAITING and loads.expects(each) for each in others)
    loaded = sum(each.status is WAITING and each.table is not None for each in others)
    deferred = statuses[COMPILING] + statuses[LOADING]
    usage = sum(rank.usage for rank in ranks) / len(ranks)
    return Levels(running, statuses[WAITING], deferred, to_load, statuses[LOADING], loaded, usage)
