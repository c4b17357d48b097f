"""vLLM's KV connector: asks for a request's pages from another replica, or else from the tiers."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.request import Request, RequestStatus

from podline.workers.engine.core.kv.traffic import Traffic
from podline.workers.engine.hooks import hook
from podline.workers.protocol.kv_transfer import KVTicket, Purpose

# In a request's kv_transfer_params, which only the engine sets: keep its pages when it has ended.
KEEP_PAGES = "podline_keep_pages"
_TICKET = "podline_ticket"


def ticket_in(output: EngineCoreOutput) -> KVTicket | None:
    """Of a prompt that has run for another replica."""
    ticket: KVTicket | None = (output.kv_transfer_params or {}).get(_TICKET)
    if ticket and output.prefill_stats:
        return ticket._replace(cached_tokens=output.prefill_stats.num_cached_tokens)
    return ticket


@dataclass
class TransferredPrefillStats(PrefillStats):
    """vLLM takes pages that have travelled for cached, although they were computed for this very request."""

    cached_by_prefiller: int = 0

    @hook(PrefillStats)
    def finalize(self, num_cached_tokens: int) -> None:
        if self.num_external_cached_tokens:
            self.num_cached_tokens = self.cached_by_prefiller
        super().finalize(num_cached_tokens)


class _Nothing(KVConnectorMetadata):
    """The driver speaks to the stages itself, so that pages don't have to wait for a step."""


_RANKS: ContextVar[Iterator[tuple[int, Traffic]]] = ContextVar("ranks")


@contextlib.contextmanager
def connectors_use(traffic: Traffic) -> Iterator[None]:
    """vLLM makes a connector for each rank's scheduler, in their order, and from its config alone."""
    outer = _RANKS.set(enumerate(itertools.repeat(traffic)))
    try:
        yield
    finally:
        _RANKS.reset(outer)


class PodlineConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._rank, self._traffic = next(_RANKS.get())
        self._handoff = self._traffic.handoff
        self._being_fetched: set[bytes] = set()  # prefixes, by their first lacking page
        self._leads: dict[str, bytes] = {}  # the one that each request is fetching

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """None has vLLM ask again. Requests with one prefix wait to share the first one's pages."""
        request_id, page = request.request_id, num_computed_tokens // self._traffic.page_size
        self._stop_leading(request_id)
        if self._handoff.has_own_pages_coming(request_id):
            tokens = self._handoff.tokens_to_load(request_id, num_computed_tokens)
        elif request.skip_reading_external_kv or page >= len(request.block_hashes):
            tokens = 0
        elif (lacking := request.block_hashes[page]) in self._being_fetched:
            tokens = None
        elif (tokens := self._traffic.tokens_elsewhere(self._rank, request, num_computed_tokens)) != 0:
            self._being_fetched.add(lacking)
            self._leads[request_id] = lacking
        return tokens, bool(tokens)

    def _stop_leading(self, request_id: str) -> None:
        if lacking := self._leads.pop(request_id, None):
            self._being_fetched.remove(lacking)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if not num_external_tokens:  # vLLM calls again once they have arrived, and are in its prefix cache.
            self._stop_leading(request.request_id)
        if self._handoff.expects(request.request_id):
            self._handoff.load(request.request_id, self._rank, blocks.get_block_ids(), num_external_tokens)
        elif tiers := self._traffic.tiers:
            tiers.load(self._rank, request, blocks.get_block_ids(), num_external_tokens)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """A lease pins its own pages, so vLLM may always free the request's."""
        self._stop_leading(request.request_id)
        self._handoff.abandon(request.request_id, reason=None)
        if tiers := self._traffic.tiers:
            tiers.note_end(self._rank, request)
        computed = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        # A request that was preempted while its last step ran has its token, but no pages.
        whole = request.num_computed_tokens >= request.num_prompt_tokens
        if not (computed and whole and (request.kv_transfer_params or {}).get(KEEP_PAGES)):
            return False, None
        tokens = request.num_prompt_tokens - 1
        return False, {
            _TICKET: self._traffic.keep(self._rank, request.request_id, block_ids, tokens, Purpose.PREFILL)
        }

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVConnectorMetadata:
        return _Nothing()

    # These belong to vLLM's workers, which Podline doesn't have.
    def start_load_kv(self, *arguments: Any, **options: Any) -> None: ...
    def wait_for_layer_load(self, *arguments: Any) -> None: ...
    def save_kv_layer(self, *arguments: Any, **options: Any) -> None: ...
    def wait_for_save(self) -> None: ...
