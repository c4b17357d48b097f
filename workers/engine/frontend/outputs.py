"""Where the replicas' outputs and figures wait for vLLM's output processor, in the form that it takes."""

import asyncio
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch
from msgspec.structs import replace
from vllm.outputs import RequestError
from vllm.v1.engine import (
    EngineCoreEvent,
    EngineCoreEventType,
    EngineCoreOutput,
    EngineCoreOutputs,
    FinishReason,
)
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.metrics.stats import KV_FETCH_STAGES, PrefillStats, PrefixCacheStats, SchedulerStats
from vllm.v1.outputs import LogprobsLists, LogprobsTensors
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from podline.workers.protocol.replica_messages import Made
from podline.workers.protocol.work import Figures, Finish, Outputs, Remark, Start, Tally

_SCORES_AT_ONCE = 128  # prompt logprobs, each of which has its token decoded
_REASONS = {None: None} | {each: FinishReason[each.name] for each in Finish}


class OutputQueue:
    """A request waits here at most once: while it does, its later tokens join those that are here.

    So an ingress that keeps up passes each token on at once, and one that falls behind makes larger chunks,
    which cost less for each token. `engines` is how many labels vLLM's metrics have for the replicas.
    """

    def __init__(self, engines: int) -> None:
        self.engines = engines
        self._batches: asyncio.Queue[EngineCoreOutputs] = asyncio.Queue()
        self._waiting: dict[str, EngineCoreOutput] = {}
        self._scored: asyncio.Queue[EngineCoreOutputs] = asyncio.Queue()  # each with one output

    async def get(self) -> EngineCoreOutputs:
        if not self._batches.empty():
            await asyncio.sleep(0)  # The last batch's streams write, and the links are read.
        batch = await self._batches.get()
        for output in batch.outputs:
            self._waiting.pop(output.request_id, None)
        return batch

    def deliver(self, engine_index: int, outputs: Outputs, rows: list[Made]) -> None:
        has_extras = outputs.remarks or outputs.logprobs or outputs.experts is not None
        theirs = [
            EngineCoreOutput(each.job.id, each.tokens, trace_headers=each.job.trace_headers) for each in rows
        ]
        for output, made in zip(theirs, rows, strict=True) if has_extras else ():
            if made.logprob_columns and outputs.logprobs:
                tokens, values, ranks = (each[made.row, : len(made.tokens)] for each in outputs.logprobs)
                columns = slice(made.logprob_columns)
                output.new_logprobs = LogprobsLists(tokens[:, columns], values[:, columns], ranks)
            if made.remark:
                _add_remark(output, made.remark, made.job.prompt_length, outputs.time)
            if made.job.returns_experts and outputs.experts is not None:
                output.routed_experts = _experts_of(made, outputs.experts)
        for label in {made.job.label for made in rows}:
            own = [output for output, made in zip(theirs, rows, strict=True) if made.job.label == label]
            version = label or outputs.weights_label or str(outputs.weights_version)
            self._put(
                engine_index, EngineCoreOutputs(outputs=own, timestamp=outputs.time, weight_version=version)
            )

    def record(self, engine_index: int, figures: Figures) -> None:
        self._put(engine_index, EngineCoreOutputs(scheduler_stats=_scheduler_stats(figures)))

    def _put(self, engine_index: int, batch: EngineCoreOutputs) -> None:
        # While one replica replaces another, there can be more of them than of the metrics' labels.
        batch.engine_index = engine_index % self.engines
        fresh = []
        for output in batch.outputs:
            earlier = self._waiting.setdefault(output.request_id, output)
            if earlier is not output and earlier.finished:  # It was aborted, with tokens on their way.
                continue
            # vLLM would drop the tokens that come with an error.
            if earlier is not output and output.finish_reason != FinishReason.ERROR:
                _merge(earlier, output)
            elif output.new_prompt_logprobs_tensors is None:
                fresh.append(output)
            else:
                self._scored.put_nowait(replace(batch, outputs=[output], scheduler_stats=None))
        batch.outputs = fresh
        if fresh or batch.scheduler_stats:
            self._batches.put_nowait(batch)

    async def digest_scores(self, processor: OutputProcessor) -> None:
        """vLLM would take in all of a prompt's logprobs at once. Here requests take turns, a few each."""
        while True:
            batch = await self._scored.get()
            [output] = batch.outputs
            tables = output.new_prompt_logprobs_tensors[:3]
            state = processor.request_states.get(output.request_id)
            rows = max(_SCORES_AT_ONCE // tables[0].shape[1], 1)
            if state and len(tables[0]) > rows:
                state.logprobs_processor._update_prompt_logprobs(LogprobsTensors(*(t[:rows] for t in tables)))
                output.new_prompt_logprobs_tensors = LogprobsTensors(*(table[rows:] for table in tables))
                self._scored.put_nowait(batch)
            else:
                self._batches.put_nowait(batch)
            await asyncio.sleep(0)

    def fail(self, request_id: str, message: str, retryable: bool) -> None:
        self._end_with(
            request_id, RequestError("unavailable" if retryable else "internal_error", message, retryable)
        )

    def refuse(self, request_id: str, message: str) -> None:
        self._end_with(request_id, RequestError("validation_error", message))

    def _end_with(self, request_id: str, error: RequestError) -> None:
        output = EngineCoreOutput(request_id, [], finish_reason=FinishReason.ERROR, error=error)
        self._put(0, EngineCoreOutputs(outputs=[output]))

    def abort(self, request_id: str, trace_headers: Mapping[str, str] | None = None, time: float = 0) -> None:
        """It ends after the tokens that have come. `time` is that of its last one, by its replica's clock."""
        output = EngineCoreOutput(
            request_id, [], finish_reason=FinishReason.ABORT, trace_headers=trace_headers
        )
        batch = EngineCoreOutputs(outputs=[output])
        batch.timestamp = time  # Its constructor would take our own clock for a 0.
        self._put(0, batch)

    def retire(self, engine_index: int) -> None:
        """Its gauges would otherwise stay at their last values."""
        self._put(engine_index, EngineCoreOutputs(scheduler_stats=SchedulerStats()))


def _add_remark(output: EngineCoreOutput, remark: Remark, prompt_length: int, time: float) -> None:
    output.finish_reason, output.events = _REASONS[remark.finish], _events(remark, time)
    output.stop_reason = "repetition_detected" if remark.finish == Finish.REPETITION else remark.stop_token
    if remark.vector is not None:
        output.pooling_output = torch.tensor(remark.vector)
    if start := remark.start:
        output.prefill_stats = _prefill_stats(start, prompt_length)
        if start.scores:
            output.new_prompt_logprobs_tensors = LogprobsTensors(*map(torch.tensor, start.scores))


def _experts_of(made: Made, experts: np.ndarray) -> np.ndarray:
    """A first token comes with the choices of the prompt's last one, which count as the prompt's."""
    own, start = experts[made.row, : len(made.tokens)], made.remark and made.remark.start
    if not start:
        return own.copy()  # A view would keep all of the step's for as long as the request runs.
    return own[1:].copy() if start.experts is None else np.concatenate([start.experts, own[1:]])


def _merge(earlier: EngineCoreOutput, later: EngineCoreOutput) -> None:
    """What is known of the prompt comes only with the first token."""
    earlier.new_token_ids += later.new_token_ids
    earlier.finish_reason, earlier.stop_reason = later.finish_reason, later.stop_reason
    if later.events:
        earlier.events = (earlier.events or []) + later.events
    if later.routed_experts is not None:
        earlier.routed_experts = np.concatenate([earlier.routed_experts, later.routed_experts])
    if earlier.new_logprobs is None:
        earlier.new_logprobs = later.new_logprobs
    elif later.new_logprobs is not None:
        tables = zip(earlier.new_logprobs[:3], later.new_logprobs[:3], strict=True)
        earlier.new_logprobs = LogprobsLists(*map(np.concatenate, tables))


def _scheduler_stats(figures: Figures) -> SchedulerStats:
    """What vLLM makes its `vllm:*` series from."""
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


def _prefill_stats(start: Start, prompt_length: int) -> PrefillStats:
    stats = PrefillStats()
    stats.set(prompt_length, start.hit_tokens, start.loaded_tokens)
    stats.num_cached_tokens = start.cached_tokens
    stats.finalize(start.kept_tokens)
    return stats


def _events(remark: Remark, time: float) -> list[EngineCoreEvent]:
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
