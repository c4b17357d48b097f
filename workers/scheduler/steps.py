"""The steps in flight: joins the ranks' plans into one, and divides its results among the clients."""

from collections import ChainMap, deque
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from podline.runner.batching.plan import (
    EncoderWork,
    Logprobs,
    Masks,
    PlannedRows,
    Samples,
    StepPlan,
    StepResult,
)
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.replica_messages import Failed
from podline.workers.protocol.work import LOGPROB_COLUMNS, Outputs
from podline.workers.scheduler.answers import Answer, Answers
from podline.workers.scheduler.kv.loads import Loads
from podline.workers.scheduler.outbox import Outbox
from podline.workers.scheduler.planner import Planner, RankPlan
from podline.workers.scheduler.rank import Rank
from podline.workers.scheduler.request import PROBER, Request
from podline.workers.scheduler.setup import Setup
from podline.workers.scheduler.slack import Slack


class _Step(NamedTuple):
    number: int
    parts: list[RankPlan | None]  # by rank

    @property
    def batch_share(self) -> float:
        tokens = sum(part.batch_tokens for part in self.parts if part)
        return tokens and tokens / sum(int(part.table[2].sum()) for part in self.parts if part)


class Steps:
    """A step is planned before the tokens of the last are known. The Frontier gives those to the stages."""

    def __init__(
        self,
        setup: Setup,
        ranks: Sequence[Rank],
        loads: Loads,
        outbox: Outbox,
        end: Callable[[Request, Failed | None], None],
    ) -> None:
        spec = self._spec = setup.spec
        self._grammars, self._ranks, self._outbox = setup.grammars, ranks, outbox
        self._planners = [Planner(spec, rank, loads) for rank in ranks]
        self._answers = [Answers(setup, rank, outbox, end) for rank in ranks]
        self._depth = len(spec.stages) + spec.options.async_scheduling
        self._turn, self.slack = 0, Slack(spec, ranks)
        self.in_flight: deque[_Step] = deque()
        self.owes_masks = False  # for the latest step. The last stage takes no other order until it has them.

    def plan(self) -> StepPlan | None:
        if self.owes_masks or len(self.in_flight) >= self._depth:
            return None
        plan = self._plan_with(slack := self.slack.tokens(self._outbox.now))
        if not (plan or slack or self.in_flight) and self.slack.is_needed_by_live:
            return self._plan_with(self.slack.whole_step)  # A live prompt may be waiting for a batch's.
        return plan

    def _plan_with(self, slack: int) -> StepPlan | None:
        for _ in self._spec.stages:
            self._turn += 1
            if any(parts := [planner.plan(self._turn, slack) for planner in self._planners]):
                return self._join(parts)
        return None

    def take_masks(self) -> Masks | None:
        """The latest step's, as soon as the earlier tokens of all its rows that need one are known."""
        step, drafts, slots = self.in_flight[-1], {}, []
        for rank, part in zip(self._ranks, step.parts, strict=True):
            if part is None:
                continue
            rows = rank.rows
            is_masked = rows.need_masks(part.sampled) & (rows.since[part.sampled] <= step.number)
            masked = part.sampled[is_masked]
            if (rows.in_flight[masked] > 1).any():
                return None
            for slot, room in zip(masked.tolist(), part.rooms[is_masked].tolist(), strict=True):
                drafts[rows.requests[slot]] = rows.drafts[slot, :room].tolist()
                slots.append(rank.first_slot + slot)
        self.owes_masks = False
        bits = self._grammars.masks(drafts) if drafts else np.zeros((0, 0, 0), np.int32)
        return Masks(np.array(slots, np.int32), bits)

    def finish(self, results: Sequence[StepResult], weights_version: int, label: str) -> None:
        """For the oldest step. Each host of the last stage has a result."""
        step, slots, answers = self.in_flight.popleft(), self._spec.limits.slots, []
        self.slack.note_result(step.batch_share, self._outbox.now)
        owed = 0
        for planner, part in zip(self._planners, step.parts, strict=True):
            if part:
                planner.prompts.in_flight -= part.prompt_tokens
                owed += len(part.sampled)
        for result in results:
            for scores in result.scores:
                if len(scores.slots):
                    self._answers[scores.slots[0] // slots].keep_scores(step.number, scores)
            for piece in result.experts:
                self._answers[piece.slot // slots].keep_experts(step.number, piece)
        for result in results:
            for made in result.samples or result.pooled:
                if len(made.slots):
                    part = step.parts[rank := made.slots.item(0) // slots]
                    assert part
                    owed -= len(made.slots)
                    answers.append(
                        self._answers[rank].of_samples(step.number, made, part.sampled, part.rooms)
                        if isinstance(made, Samples)
                        else self._answers[rank].of_vectors(step.number, made)
                    )
        if owed:
            raise RuntimeError(f"step {step.number} lacks the results of some of its requests")
        if answers:
            self._send(answers[0] if len(answers) == 1 else _join_answers(answers), weights_version, label)

    def _join(self, parts: list[RankPlan | None]) -> StepPlan:
        number, present = self._ranks[0].step, [part for part in parts if part]
        self.in_flight.append(_Step(number, parts))
        for rank, part in zip(self._ranks, parts, strict=True):
            rank.step += 1
            if part and rank.rows.with_masks:
                self.owes_masks |= bool(rank.rows.need_masks(part.sampled).any())
        part = present[0] if len(present) == 1 else _join_parts(present)
        return StepPlan(
            number,
            PlannedRows(part.table),
            tuple(part.admissions),
            tuple(part.new_pages),
            # A step that is no longer in flight has finished, so waiting for its Frontier costs nothing.
            max(number - self._depth, part.frontier_step),
            self.owes_masks,
            self._encoder_work() if self._spec.limits.image_tokens else None,
        )

    def _encoder_work(self) -> EncoderWork | None:
        freed, encodings = zip(*(rank.images.take_work() for rank in self._ranks), strict=True)
        work = EncoderWork(tuple(chain(*freed)), tuple(chain(*encodings)))
        return work if any(work) else None

    def _send(self, answer: Answer, weights_version: int, label: str) -> None:
        clients = dict.fromkeys(answer.clients.tolist())
        for client in clients.keys() & {PROBER} if self._spec.role == Role.PREFILL else clients:
            mine = answer.clients == client if len(clients) > 1 else slice(None)
            table, logprobs = answer.table[mine], None
            if answer.logprobs and (width := table[:, LOGPROB_COLUMNS].max()):
                tokens, values, ranks = answer.logprobs
                logprobs = Logprobs(tokens[mine, :, :width], values[mine, :, :width], ranks[mine])
            remarks = {
                number: remark for (owner, number), remark in answer.remarks.items() if owner == client
            }
            experts = None if answer.experts is None else answer.experts[mine]
            self._outbox.tell(
                client, Outputs(self._outbox.now, weights_version, table, remarks, logprobs, experts, label)
            )


def _join_parts(parts: list[RankPlan]) -> RankPlan:
    """Only what the stages are told."""
    return parts[0]._replace(
        table=np.concatenate([part.table for part in parts], axis=1),
        admissions=[each for part in parts for each in part.admissions],
        new_pages=[each for part in parts for each in part.new_pages],
        frontier_step=max(part.frontier_step for part in parts),
    )


def _join_answers(answers: list[Answer]) -> Answer:
    """All ranks run the same programs, so either all have logprobs or experts, or none."""
    clients, tables, logprobs, remarks, experts = zip(*answers, strict=True)
    joined = Logprobs(*map(np.concatenate, zip(*logprobs, strict=True))) if logprobs[0] else None
    return Answer(
        np.concatenate(clients),
        np.concatenate(tables),
        joined,
        dict(ChainMap(*remarks)),
        None if experts[0] is None else np.concatenate(experts),
    )
