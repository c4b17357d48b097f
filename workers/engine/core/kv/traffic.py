"""All that an engine does with pages besides computing them. It runs on the engine's thread."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from podline.workers.driver.kv.handoff import Handoff
from podline.workers.driver.pipeline import Pipeline
from podline.workers.engine.core.kv.holdings import Holdings
from podline.workers.engine.core.kv.prefix_cache import PrefixCache, longest_hit
from podline.workers.engine.core.kv.tiers import Tiers, host_slots, usable_hashes
from podline.workers.protocol.kv_tiers import Tier
from podline.workers.protocol.kv_transfer import KVTicket, PageTables, Purpose
from podline.workers.protocol.replica_messages import CacheNews, RequestNews

_NEWS_SECONDS = 0.1
_MOST_LOANS = 8  # With more, a peer would compute the prefix sooner than its turn came.


class Traffic:
    """`tell` and `later` are those of the handoff."""

    def __init__(
        self, pipeline: Pipeline, tell: Callable[[RequestNews], None], later: Callable[..., None]
    ) -> None:
        self._pipeline = pipeline
        self._config = config = pipeline.spec.last
        self._later = later
        self.page_size = config.limits.page_size
        self.handoff = Handoff(pipeline, tell, later)
        self.tiers: Tiers | None = None
        self.caches: list[PrefixCache] = []
        self._schedulers: Sequence[Scheduler] = ()
        slots = host_slots(pipeline).get(config.cache_groups.reaches[0], 0)
        self._on_devices = Holdings(Tier.DEVICE, config.dp * pipeline.pages)
        self._in_memory = Holdings(Tier.HOST, config.dp * slots)
        self._last_news = 0.0

    def start(self, schedulers: Sequence[Scheduler]) -> None:
        self._schedulers = schedulers
        for (
            scheduler
        ) in schedulers:  # vLLM fears a load into pages that a step still writes. Ours wait their turn.
            scheduler.defer_block_free = False
        self.caches = [PrefixCache(rank, each, self._config) for rank, each in enumerate(schedulers)]
        self._watch_caches(self._pipeline.spec.weights_version)

    def close(self) -> None:
        if self.tiers:
            self.tiers.close()

    def adopt_version(self, version: int) -> None:
        """The devices' prefix caches are empty, and no pages are on their way in."""
        self.close()
        self.handoff.adopt_version(version)
        self._in_memory.clear()
        self._watch_caches(version)

    def _watch_caches(self, version: int) -> None:
        if self._pipeline.spec.options.tiers:
            self.tiers = Tiers(
                self._pipeline, version, self.caches, self.handoff, self._in_memory.note, self._later
            )
        for cache in self.caches:
            cache.watchers[:] = [self._on_devices.note]
            if self.tiers:
                cache.watchers.append(partial(self.tiers.note, cache.rank))

    def holdings(self) -> list[CacheNews]:
        return [self._on_devices.everything(), self._in_memory.everything()]

    def take_news(self, is_urgent: bool) -> list[CacheNews]:
        if not is_urgent and time.monotonic() < self._last_news + _NEWS_SECONDS:
            return []
        self._last_news = time.monotonic()
        return [news for each in (self._on_devices, self._in_memory) if (news := each.take_changes())]

    def tokens_at_hand(self, rank: int, request: Request) -> int:
        """On the rank's devices, or in their hosts' memory."""
        _, tokens, _ = self._schedulers[rank].kv_cache_manager.get_computed_blocks(request)
        if self.tiers is None or request.skip_reading_external_kv:
            return tokens
        hashes = usable_hashes(request, self.page_size)
        return self.page_size * self.tiers.pages_in_memory(rank, hashes, tokens // self.page_size)

    def tokens_elsewhere(self, rank: int, request: Request, cached: int) -> int | None:
        """Beyond the cached ones, from a peer or from the tiers. None until both have answered."""
        lent = self.handoff.tokens_to_load(request.request_id, cached)
        kept = self.tiers.tokens_to_load(rank, request, cached) if self.tiers else 0
        if lent is None or kept is None:
            return None
        if kept > lent:
            self.handoff.abandon(request.request_id, reason=None)
        return max(kept, lent)

    def lend(self, request: Request) -> KVTicket | None:
        """The longest prefix that any rank has, on its devices or else in host memory."""
        leases, hashes = self.handoff.leases.open.values(), usable_hashes(request, self.page_size)
        if not self._pipeline.spec.has_peers or sum(e.purpose == Purpose.LOAN for e in leases) >= _MOST_LOANS:
            return None
        hits = [(longest_hit(self._config, hashes, 0, each.has), each.pin_prefix) for each in self.caches]
        if tiers := self.tiers:
            ranks = range(self._config.dp)
            hits += [(tiers.pages_in_memory(rank, hashes), partial(tiers.pin_prefix, rank)) for rank in ranks]
        pages, pin = max(hits, key=lambda hit: hit[0])
        return self.handoff.lease(request.request_id, pin(hashes[:pages]), Purpose.LOAN) if pages else None

    def keep(
        self, rank: int, request_id: str, page_ids: PageTables, tokens: int, purpose: Purpose
    ) -> KVTicket:
        return self.handoff.lease(request_id, self.caches[rank].pin(page_ids, tokens), purpose)

    def keep_for_move(self, rank: int, request: Request, accepted_drafts: int) -> KVTicket | None:
        """No step of the request is in flight. Its state lacks the drafts that the last one accepted."""
        tokens = request.num_computed_tokens - accepted_drafts * self._config.cache_groups.has_states
        is_scoring = request.skip_reading_external_kv and not request.num_output_tokens
        if is_scoring or not tokens or not self._pipeline.spec.has_peers:
            return None
        page_ids = self._schedulers[rank].kv_cache_manager.get_block_ids(request.request_id)
        return self.keep(rank, request.request_id, page_ids, tokens, Purpose.MOVE)
