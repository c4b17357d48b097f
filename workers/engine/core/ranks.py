"""Data parallelism inside one mesh: one of vLLM's schedulers for each rank, stepping together.

vLLM's own data parallelism means separate engines, and a scheduler has only one pool of pages.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from podline.workers.engine.core.scheduler import EvenScheduler
from podline.workers.engine.core.states import usage_of

RANKS = "podline_ranks"  # in vLLM's additional_config
# A rank is worth one more request to wait behind for each this many tokens of the prompt that it holds.
_TOKENS_PER_REQUEST = 64


@dataclass
class RankedOutput:
    """The ranks' outputs, with what EngineCore asks of a whole step."""

    ranks: list[SchedulerOutput]

    def __post_init__(self) -> None:
        self.total_num_scheduled_tokens = sum(rank.total_num_scheduled_tokens for rank in self.ranks)
        self.pending_structured_output_tokens = any(r.pending_structured_output_tokens for r in self.ranks)
        self.has_structured_output_spec_decode = any(r.has_structured_output_spec_decode for r in self.ranks)

    def shares_requests_with(self, other: "RankedOutput") -> bool:
        return any(map(SchedulerOutput.shares_requests_with, self.ranks, other.ranks))


class RankedScheduler:
    """The part of vLLM's SchedulerInterface that our engine uses."""

    tokens_at_hand: Callable[[int, Request], int]  # of a request's, on a rank. The engine sets it.

    def __init__(self, vllm_config: VllmConfig, **options: Any) -> None:
        kind = EvenScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
        self.ranks = [kind(vllm_config, **options) for _ in range(vllm_config.additional_config[RANKS])]
        self.connector, self.ec_connector = self.ranks[0].connector, None

    def add_request(self, request: Request) -> None:
        def cost(number: int) -> float:
            rank, cached = self.ranks[number], self.tokens_at_hand(number, request)
            return rank.get_num_unfinished_requests() + usage_of(rank) - cached / _TOKENS_PER_REQUEST

        self.ranks[min(range(len(self.ranks)), key=cost)].add_request(request)

    def schedule(self, throttle_prefills: bool = False) -> RankedOutput:
        return RankedOutput([rank.schedule(throttle_prefills) for rank in self.ranks])

    def get_grammar_bitmask(self, step: RankedOutput) -> GrammarOutput | None:
        ids, masks = [], []
        for rank, scheduled in zip(self.ranks, step.ranks, strict=True):
            if grammar := rank.get_grammar_bitmask(scheduled):
                ids += grammar.structured_output_request_ids
                masks.append(grammar.grammar_bitmask.copy())  # The next rank fills the same buffer.
        return GrammarOutput(ids, np.concatenate(masks)) if ids else None

    def update_from_output(
        self, step: RankedOutput, output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        by_client: dict[int, EngineCoreOutputs] = defaultdict(EngineCoreOutputs)
        stats: list[SchedulerStats] = []
        for rank, scheduled in zip(self.ranks, step.ranks, strict=True):
            own = dataclasses.replace(output, kv_connector_output=_news_for(rank, output.kv_connector_output))
            for client, part in rank.update_from_output(scheduled, own).items():
                by_client[client].outputs += part.outputs
                stats += filter(None, [part.scheduler_stats])
        total: SchedulerStats = _add_up(stats)
        total.kv_cache_usage /= len(stats)
        by_client[next(iter(by_client))].scheduler_stats = total
        return by_client

    def update_draft_token_ids(self, drafts: DraftTokenIds) -> None:
        for rank in self.ranks:
            rank.update_draft_token_ids(drafts)

    def update_draft_token_ids_in_output(self, drafts: DraftTokenIds, step: RankedOutput) -> None:
        for rank, scheduled in zip(self.ranks, step.ranks, strict=True):
            rank.update_draft_token_ids_in_output(drafts, scheduled)

    def finish_requests(self, request_ids: Iterable[str], status: RequestStatus) -> list[Request]:
        return [request for rank in self.ranks for request in rank.finish_requests(request_ids, status)]

    def get_num_unfinished_requests(self) -> int:
        return sum(rank.get_num_unfinished_requests() for rank in self.ranks)

    def has_requests(self) -> bool:
        return any(rank.has_requests() for rank in self.ranks)

    def should_schedule(self) -> bool:
        return any(rank.should_schedule() for rank in self.ranks)

    def get_kv_connector(self) -> Any:
        return self.connector


def _news_for(rank: Scheduler, news: KVConnectorOutput | None) -> KVConnectorOutput | None:
    return news and KVConnectorOutput(
        finished_recving=news.finished_recving & rank.requests.keys(),
        failed_recving=news.failed_recving & rank.requests.keys(),
    )


def _add_up(values: list[Any]) -> Any:
    """vLLM's statistics are nests of dataclasses, dictionaries and lists, with counts as their leaves."""
    if not (values := [value for value in values if value is not None]):
        return None
    first = values[0]
    if dataclasses.is_dataclass(first):
        counts = (field.name for field in dataclasses.fields(first) if field.name != "num_spec_tokens")
        return dataclasses.replace(
            first, **{name: _add_up([getattr(v, name) for v in values]) for name in counts}
        )  # type: ignore[type-var]
    if isinstance(first, dict):
        return {key: _add_up([value.get(key) for value in values]) for each in values for key in each}
    if isinstance(first, list):
        return [_add_up(list(column)) for column in zip(*values, strict=True)]
    return any(values) if isinstance(first, bool) else sum(values)
