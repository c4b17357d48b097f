"""Chooses one rank's rows for a step: first those that decode, and then chunks of prompts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from podline.runner.batching.plan import Admission, NewPages
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.scheduler.kv.loads import Loads
from podline.workers.scheduler.prompts import PromptPlanner
from podline.workers.scheduler.rank import Rank, table_of
from podline.workers.scheduler.request import DECODING, Request


class RankPlan(NamedTuple):
    table: np.ndarray  # the columns of `PlannedRows`, each as one line
    sampled: np.ndarray  # the rank's own numbers for the slots that get a token
    admissions: list[Admission]
    new_pages: list[NewPages]
    frontier_step: int  # the last one whose tokens these rows go on from
    prompt_tokens: int
    batch_tokens: int

    @property
    def rooms(self) -> np.ndarray:
        """The drafts that each row that samples has room for."""
        drafts = self.table[3]
        return drafts if len(self.sampled) == len(drafts) else drafts[self.table[4] > 0]


class Planner:
    def __init__(self, spec: ReplicaSpec, rank: Rank, loads: Loads) -> None:
        config = spec.last
        self._rank, self._limits = rank, spec.limits
        self._stages, self._drafts = len(spec.stages), config.drafts
        self._steps_for_a_row = 1 + spec.options.async_scheduling
        self._ahead = config.drafted_positions
        self._most_rows = self._limits.step_tokens // config.window
        self.prompts = PromptPlanner(spec, rank, loads, self._ahead)

    def plan(self, turn: int, slack: int) -> RankPlan | None:
        """Turns go by like steps, but also where there is nothing to run. `Slack` explains `slack`."""
        rank, rows = self._rank, self._rank.rows
        slots = self._ready_rows(turn, with_batches=bool(slack))
        growing = [rows.requests[slot] for slot in slots[rows.start[slots] > rows.room[slots]].tolist()]
        stalled = [request for request in growing if not self._grow(request)]
        # With n stages a row runs in every n-th step, and each step takes an n-th, so that none idles.
        count = min(len(slots) - len(stalled), -(-rows.decoding // self._stages), self._most_rows)
        chunks = {}
        if rank.prompts:
            budget = self._limits.step_tokens - count * (1 + self._drafts)
            others_decode = bool(count or rows.in_flight.any())
            chunks = self.prompts.plan(min(budget, slack or budget), stalled, others_decode, bool(slack))
        if stalled or rows.last_vacated == rank.step:
            slots = slots[rows.start[slots] <= np.minimum(rows.room[slots], rows.last_start[slots])]
        if len(slots) > count:
            slots = slots[rows.last_step[slots].argsort(kind="stable")[:count]]
        if not (len(slots) or chunks):
            return None

        table = np.empty((5, len(slots) + len(chunks)), np.int32)
        frontier_step = (
            self._add_rows(table[:, : len(slots)] if chunks else table, slots) if len(slots) else -1
        )
        new_pages = [
            news
            for request in growing
            if request.status is DECODING
            for news in rank.cache.news(
                table_of(request), rank.first_slot + request.slot, self._limits.max_model_len
            )
        ]
        admissions: list[Admission] = []
        if chunks:
            table[:, len(slots) :].T[:] = [
                self._add_chunk(*each, admissions, new_pages) for each in chunks.items()
            ]
            slots = table[0, table[4] > 0].astype(np.int64)
        rows.in_flight[slots] += 1
        rows.last_step[slots] = rank.step
        if self._stages > 1:
            rows.turn[slots] = turn + self._stages
        batch_tokens = int(table[2, rows.is_batch[table[0]]].sum()) if rank.batched else 0
        if rank.first_slot:
            table[0] += rank.first_slot
        return RankPlan(
            table, slots, admissions, new_pages, frontier_step, sum(chunks.values()), batch_tokens
        )

    def _ready_rows(self, turn: int, with_batches: bool) -> np.ndarray:
        rows = self._rank.rows
        is_ready = (rows.start <= rows.last_start) & (rows.in_flight < self._steps_for_a_row)
        if self._stages > 1:
            is_ready &= rows.turn <= turn
        if not with_batches:
            is_ready &= ~rows.is_batch
        return is_ready.nonzero()[0]

    def _grow(self, request: Request) -> bool:
        """Gets a row the pages of its next step. Its juniors give theirs up, and without any it waits."""
        rank, rows, longest = self._rank, self._rank.rows, self._limits.max_model_len
        if (table := request.table) is None:  # A senior has just preempted it.
            return True
        slot, beyond = request.slot, 1 + self._drafts + self._ahead
        first = rank.cache.settled(table, int(rows.length[slot]) - 1)
        end = min(int(rows.start[slot]) + beyond, longest)
        while not rank.cache.reserve(table, first, end):
            if (junior := rank.junior_to(request, ())) is None:
                return False
            rank.preempt(junior)
        end += -end % self._limits.page_size
        rows.room[slot] = end - beyond if end < longest else longest
        return True

    def _add_rows(self, table: np.ndarray, slots: np.ndarray) -> int:
        rows = self._rank.rows
        starts = rows.start[slots]
        drafts = np.minimum(rows.last_start[slots] - starts, self._drafts) if self._drafts else 0
        table[0], table[1], table[2::2], table[3] = slots, starts, 1, drafts
        rows.start[slots] = starts + (1 + drafts)
        return max(rows.last_step[slots].tolist())

    def _add_chunk(
        self, request: Request, count: int, admissions: list[Admission], new_pages: list[NewPages]
    ) -> tuple[int, ...]:
        rank, work, slot, start = self._rank, request.work, request.slot, request.planned
        if rank.rows.since[slot] > rank.step:
            rank.rows.since[slot] = rank.step
            admissions.append(_admission(request, rank.first_slot + slot))
        if work.images:
            rank.images.note_planned(request, start + count, rank.step)
        request.planned += count
        samples = not request.unplanned
        new_pages += rank.cache.news(table_of(request), rank.first_slot + slot, request.planned + self._ahead)
        if samples:
            rank.begin_to_decode(request)
        return slot, start, count, 0, samples


def _admission(request: Request, slot: int) -> Admission:
    work, sampling = request.work, request.work.sampling
    if sampling.score_prompt and not request.scores_prompt:  # Its scores went out with its first token.
        sampling = replace(sampling, score_prompt=False)
    if sampling.experts_from is not None and request.has_output:  # So did its prompt's experts.
        sampling = replace(sampling, experts_from=len(work.prompt))
    images = tuple(image.placed for image in work.images)
    unpooled = work.pooling.unpooled if work.pooling else 0
    return Admission(slot, request.tokens, len(work.prompt), sampling, work.adapter, images, unpooled)
