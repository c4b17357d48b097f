"""Divides a step's tokens among prompts, and lets waiting requests in.

A quarter of each step is kept for the oldest prompt, and the rest goes to the shortest first. So a short
prompt never waits for a long one, and a long one never starves. Half is kept for prompts that go ahead of a
tenant that has more here. All of this is within one priority.
"""

import math
from collections.abc import Collection, Sequence

from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.scheduler.kv.loads import Loads
from podline.workers.scheduler.rank import Rank, by_seniority, table_of
from podline.workers.scheduler.request import PREFILLING, WAITING, Request

_OLDEST_SHARE = 4


class PromptPlanner:
    """`ahead` is how many positions after a prompt its last step writes."""

    def __init__(self, spec: ReplicaSpec, rank: Rank, loads: Loads, ahead: int) -> None:
        self._spec, self._rank, self._loads, self._ahead = spec, rank, loads, ahead
        self._size = spec.limits.page_size
        self._longest_chunk = spec.options.long_prefill_token_threshold or spec.limits.step_tokens
        self.in_flight = 0  # tokens
        self._credit = 0  # The oldest saves its share up, if it can't be cut that small.
        # The pages that prompts are about to compute, as of this step and of the last.
        self._upcoming: set[bytes] = set()
        self._upcoming_before: set[bytes] = set()

        # Of the step being planned:
        self._prompts: Collection[Request] = ()  # that may be in it
        self._chunks: dict[Request, int] = {}
        self._others_decode = False
        self._stuck: Request | None = None  # the oldest, if it lacks room
        # The priorities from which on no request is let in, and none with an adapter.
        self._closed_from = self._adapters_closed_from = math.inf

    def plan(
        self, budget: int, stalled: Sequence[Request], others_decode: bool, with_batches: bool
    ) -> dict[Request, int]:
        """How many tokens each prompt runs. The `stalled` rows lack pages, and get the next that are free."""
        rank = self._rank
        self._prompts = prompts = rank.prompts if with_batches else self._set_batches_aside()
        self._chunks, self._others_decode, self._stuck = {}, others_decode, None
        self._closed_from = min((each.work.priority for each in stalled), default=math.inf)
        self._adapters_closed_from = math.inf
        self._upcoming_before, self._upcoming = self._upcoming, set()
        rank.cache.unwritten.clear()

        left = budget = min(budget, self._microbatch())
        self._credit = min(self._credit + -(-budget // _OLDEST_SHARE), self._spec.limits.step_tokens)
        if len(prompts) > 1:
            left -= self._serve_oldest(budget)
            left -= self._serve_those_ahead(min(-(-budget // 2), left))
        for request in sorted(prompts, key=self._shortest_first):
            if left <= 0:
                break
            left -= self._extend(request, left)
        if len(prompts) <= 1:
            self._credit = 0
        self.in_flight += budget - left
        return self._chunks

    def _set_batches_aside(self) -> list[Request]:
        """Gives the others. They give up their images' room, and fetch pages that a peer is keeping."""
        rank = self._rank
        for request in (each for each in rank.prompts if each.is_batch and each.work.images):
            rank.images.release(request)
        return [each for each in rank.prompts if each.ticket or not each.is_batch]

    def _microbatch(self) -> int:
        """Prompts are cut into steps small enough to fill every stage."""
        if (stages := len(self._spec.stages)) == 1:
            return self._spec.limits.step_tokens
        tokens = self.in_flight + sum(each.unplanned for each in self._prompts)
        return max(-(-tokens // stages), self._spec.least_microbatch)

    def _shortest_first(self, request: Request) -> tuple[float, ...]:
        priority, arrival = request.seniority
        return priority, request.unplanned - self._chunks.get(request, 0), arrival

    def _serve_oldest(self, budget: int) -> int:
        """If the oldest can't be let in, its share goes to the oldest that has been."""
        prompts, share = self._prompts, min(self._credit, budget)
        oldest = self._stuck = min(prompts, key=by_seniority)
        if self._is_too_long(oldest, budget):  # It needs a step in which fewer rows decode.
            self._closed_from = min(self._closed_from, self._barrier_for(oldest))
            return 0
        tokens = self._extend(oldest, share)
        if oldest.status is not WAITING:
            self._stuck = None
        elif peers := [
            r
            for r in prompts
            if r.status is PREFILLING and (oldest.is_probe or r.work.priority == oldest.work.priority)
        ]:
            tokens = self._extend(min(peers, key=by_seniority), share)
        if tokens:
            self._credit = 0
        return tokens

    def _serve_those_ahead(self, budget: int) -> int:
        prompts, left = self._prompts, budget
        if ahead := [each for each in prompts if each.goes_ahead]:
            urgent = min(each.work.priority for each in prompts if not each.is_probe)
            for request in sorted(ahead, key=self._shortest_first):
                if left > 0 and request.work.priority == urgent:
                    left -= self._extend(request, left)
        return budget - left

    def _extend(self, request: Request, budget: int) -> int:
        """Adds up to `budget` tokens to the request's chunk, and says how many."""
        rank, given = self._rank, self._chunks.get(request, 0)
        if self._is_too_long(request, given + budget):
            return 0
        if request.status is not PREFILLING and not (request.status is WAITING and self._let_in(request)):
            return 0
        start, length, table = request.planned, len(request.tokens), table_of(request)
        end = min(start + min(given + budget, self._longest_chunk), length)
        if self._is_too_long(request, given + budget):  # Less of it may have been cached than was thought.
            return 0
        if request.work.images:
            may_wait = self._others_decode and rank.rows.since[request.slot] < rank.step
            end = rank.images.limit(request, end, rank.step, may_wait)
        if end <= start + given:
            return 0
        written = min(end + self._ahead * (end == length), self._spec.limits.max_model_len)
        while not rank.cache.reserve(table, start, written):
            if (junior := rank.junior_to(request, self._chunks)) is None:
                self._closed_from = min(self._closed_from, request.work.priority)
                if not given:  # The senior that has the pages may be waiting for the room of these images.
                    rank.images.release(request)
                return 0
            rank.preempt(junior)
        rank.cache.publish(table, request.hashes, end)
        self._upcoming.update(request.hashes[end // self._size : end // self._size + (end < length)])
        self._chunks[request] = end - start
        return end - start - given

    def _is_too_long(self, request: Request, budget: int) -> bool:
        """Without chunked prefill, a new prompt waits for a step that has room for all of it."""
        return request.unplanned > budget and not (
            self._spec.options.enable_chunked_prefill or request.has_output
        )

    def _let_in(self, request: Request) -> bool:
        """Gives it a slot and pages. One whose pages come from elsewhere gets the slot when they are here."""
        rank, work, busy = self._rank, request.work, self._chunks
        is_overdue = self._stuck not in (None, request) and not self._lets_pass(self._stuck)
        if work.priority >= self._closed_from + (request.goes_ahead and not is_overdue) and not request.table:
            return False
        if work.adapter and work.priority >= self._adapters_closed_from:
            return False
        if not (rank.rows.free or rank.yields_slot_to(request, busy)):
            return False
        while not rank.has_room_for_adapter(request):
            if (victim := rank.less_urgent_than(request, busy, by_adapter=True)) is None:
                self._adapters_closed_from = min(self._adapters_closed_from, self._barrier_for(request))
                return False
            rank.preempt(victim)
        if not (request.table or self._open_pages(request)):
            return False
        if not rank.rows.free:
            victim = rank.yields_slot_to(request, busy)
            assert victim, "any other that was preempted has left a slot"
            rank.preempt(victim)
        rank.seat(request)
        if self._stuck and self._stuck is not request:
            self._stuck.passed_by += request.unplanned
        return True

    def _open_pages(self, request: Request) -> bool:
        """It waits a step for pages that another prompt is about to compute, and then shares them."""
        rank, hashes = self._rank, request.usable_hashes
        hit = rank.cache.look_up(hashes)
        cached = hit.pages * self._size
        request.planned = max(cached, request.ticket.tokens if request.ticket else 0)
        if hit.pages and hashes[hit.pages - 1] in rank.cache.unwritten:
            return False
        lacking = hashes[hit.shared : hit.shared + 1]
        if not request.ticket and lacking and lacking[0] in self._upcoming | self._upcoming_before:
            return False
        if (loaded := self._loads.tokens_elsewhere(request, cached)) is None:
            return False
        known, prompt = len(request.tokens), len(request.work.prompt)
        while (table := rank.cache.open(request.hashes, hit, known, prompt, loaded)) is None:
            if (victim := rank.yields_pages_to(request, self._chunks)) is None:
                self._closed_from = min(self._closed_from, self._barrier_for(request))
                return False
            rank.preempt(victim)
        request.table, request.planned = table, cached + loaded
        if request.scheduled_at is None:
            request.hit_tokens, request.loaded_tokens, request.cached_tokens = cached, loaded, cached + loaded
        self._loads.start(request, loaded)
        return not loaded

    def _barrier_for(self, request: Request) -> int:
        return request.work.priority + self._lets_pass(request)

    def _lets_pass(self, request: Request | None) -> bool:
        """The oldest lets others of its priority take room that it lacks, until they add up to its size."""
        return bool(request and request is self._stuck and request.passed_by < request.unplanned)
