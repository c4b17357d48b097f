"""A replica's figures, in the form from which vLLM makes its `vllm:*` series."""

from itertools import accumulate

from vllm.v1.engine import EngineCoreEvent, EngineCoreEventType
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.metrics.stats import KV_FETCH_STAGES, PrefillStats, PrefixCacheStats, SchedulerStats
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from podline.workers.protocol.work import Figures, Remark, Start, Tally


def scheduler_stats(figures: Figures) -> SchedulerStats:
    levels, tally = figures
    elsewhere = PrefixCacheStats()
    if tally.tokens_queried_elsewhere:
        sources = {CacheHitSource.EXTERNAL_UNSPECIFIED: tally.loaded_tokens}
        elsewhere.record(tally.tokens_queried_elsewhere, tally.loaded_tokens, False, sources)
    loads = levels.to_load, levels.loading, levels.loaded
    return SchedulerStats(
        num_running_reqs=levels.running,
        num_waiting_reqs=levels.waiting,
        num_skipped_waiting_reqs=levels.deferred,
        num_preempted_reqs=tally.preemptions,
        num_kv_fetch_reqs_by_stage=dict(zip(KV_FETCH_STAGES, loads, strict=True)),
        kv_cache_usage=levels.kv_usage,
        prefix_cache_stats=PrefixCacheStats(queries=tally.queried_tokens, hits=tally.hit_tokens),
        connector_prefix_cache_stats=elsewhere,
        spec_decoding_stats=_draft_stats(tally) if any(tally.drafted) else None,
    )


def prefill_stats(start: Start, prompt_length: int) -> PrefillStats:
    stats = PrefillStats()
    stats.set(prompt_length, start.hit_tokens, start.loaded_tokens)
    stats.num_cached_tokens = start.cached_tokens
    stats.finalize(start.kept_tokens)
    return stats


def events(remark: Remark, time: float) -> list[EngineCoreEvent]:
    kinds, start = EngineCoreEventType, remark.start
    beginning = [(kinds.QUEUED, start.queued_at), (kinds.SCHEDULED, start.scheduled_at)] if start else []
    preemptions = [(kinds.PREEMPTED, time), (kinds.SCHEDULED, time)] * remark.preemptions
    return [EngineCoreEvent(kind, at) for kind, at in beginning + preemptions]


def _draft_stats(tally: Tally) -> SpecDecodingStats:
    drafted, accepted = _by_position(tally.drafted), _by_position(tally.accepted)
    return SpecDecodingStats(
        num_spec_tokens=len(drafted),
        num_drafts=sum(tally.drafted),
        num_draft_tokens=sum(drafted),
        num_verified_tokens=sum(drafted),
        num_accepted_tokens=sum(accepted),
        num_accepted_tokens_per_pos=accepted,
        num_draft_tokens_per_pos=drafted,
        num_verified_tokens_per_pos=drafted,
    )


def _by_position(rows_by_count: list[int]) -> list[int]:
    """How many rows had a first draft, a second, and so on."""
    return list(accumulate(reversed(rows_by_count[1:])))[::-1]
