"""Turns one rank's results into outputs for the clients, and finds the requests that end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from podline.runner.batching.plan import NO_TOKEN, Logprobs, Pooled, PromptExperts, Samples, Scores
from podline.workers.protocol.replica_messages import Failed, Prefill
from podline.workers.protocol.work import COUNT, NUMBER, TOKENS, Finish, Remark, Start, Work
from podline.workers.scheduler.outbox import Outbox
from podline.workers.scheduler.rank import Rank, table_of
from podline.workers.scheduler.request import PROBER, Request
from podline.workers.scheduler.rows import NEVER
from podline.workers.scheduler.setup import Setup

_NOT_NUMBERS = "The scores of the next token are not numbers."


class Answer(NamedTuple):
    """A rank's part of the outputs of all clients. An entry of each array is one row."""

    clients: np.ndarray
    table: np.ndarray
    logprobs: Logprobs[np.ndarray] | None
    remarks: dict[tuple[int, int], Remark]  # by client and number
    experts: np.ndarray | None = None


class Answers:
    """`end(request, failure)` is called for each that is over, while it still has its pages."""

    def __init__(
        self, setup: Setup, rank: Rank, outbox: Outbox, end: Callable[[Request, Failed | None], None]
    ) -> None:
        self._config, self._grammars = setup.spec.last, setup.grammars
        self._rank, self._outbox, self._end = rank, outbox, end
        self._offsets = np.arange(self._config.window)

    def keep_scores(self, step: int, scores: Scores) -> None:
        """A request that scores reads no cached prefix, so its positions arrive in order from the first."""
        rank, (tokens, values, ranks) = self._rank, scores.logprobs
        for slot in np.unique(scores.slots).tolist():
            if rank.rows.since[slot - rank.first_slot] <= step:
                request, mine = rank.rows.requests[slot - rank.first_slot], scores.slots == slot
                width = request.work.prompt_logprobs
                request.scores.append(Logprobs(tokens[mine, :width], values[mine, :width], ranks[mine]))

    def keep_experts(self, step: int, piece: PromptExperts) -> None:
        rows, slot = self._rank.rows, piece.slot - self._rank.first_slot
        if rows.since[slot] <= step:
            rows.requests[slot].experts.append(piece.choices)

    def of_vectors(self, step: int, pooled: Pooled) -> Answer:
        rows, pooling = self._rank.rows, self._config.model.pooling
        slots = pooled.slots - self._rank.first_slot
        slots, vectors = slots[is_live := rows.since[slots] <= step], pooled.vectors[is_live]
        answer = Answer(rows.client[slots], np.pad(rows.labels[slots], ((0, 0), (0, 2))), None, {})
        for slot, vector in zip(slots.tolist(), vectors, strict=True):
            request, options = rows.requests[slot], rows.requests[slot].work.pooling
            assert pooling and options
            vector = pooling.finish(vector, options.dimensions, options.use_activation)
            remark = self._remark(request, Finish.STOP)._replace(vector=vector.astype(np.float32))
            answer.remarks[request.key.client, int(rows.labels[slot, NUMBER])] = remark
            self._end(request, None)
        return answer

    def of_samples(self, step: int, samples: Samples, slots: np.ndarray, rooms: np.ndarray) -> Answer:
        """`slots` are the rank's own numbers, and `rooms` the drafts that the plan made room for."""
        rows, (_, table, logprobs, experts) = self._rank.rows, samples
        if rows.last_vacated > step:
            is_live = rows.since[slots] <= step
            slots, table, rooms = slots[is_live], table[is_live], rooms[is_live]
            logprobs = logprobs and Logprobs(*(column[is_live] for column in logprobs))
            experts = None if experts is None else experts[is_live]

        before = rows.length[slots]
        rows.in_flight[slots] -= 1
        if self._config.drafts:
            made = Samples(slots, table)
            table, lengths = table[:, : 1 + self._config.window], before + made.counts
            rows.tokens[slots[:, None], before[:, None] + self._offsets] = made.tokens
            may_stop = rows.stoppers[made.tokens].any(axis=1)
            self._note_drafts(slots, made.counts - 1, made.drafts, rooms)
        else:  # One token for each row takes half the calls.
            rows.tokens[slots, before] = tokens = table[:, 1]
            lengths, may_stop = before + 1, rows.stoppers[tokens]
        rows.length[slots] = lengths
        table = np.concatenate([rows.labels.take(slots, axis=0), table], axis=1)
        answer = Answer(rows.client[slots], table, logprobs, {}, experts)
        is_due = np.logical_or(lengths >= rows.watch[slots], may_stop)
        for row in is_due.nonzero()[0].tolist():
            request = rows.requests[int(slots[row])]
            if remark := self._look_at(request, table[row]):
                answer.remarks[request.key.client, int(table[row, NUMBER])] = remark
        return answer

    def _note_drafts(
        self, slots: np.ndarray, accepted: np.ndarray, drafts: np.ndarray, rooms: np.ndarray
    ) -> None:
        rows, tally, window = self._rank.rows, self._outbox.tally, self._config.window
        drafted, had_room = np.minimum((rows.drafts[slots] >= 0).sum(axis=1), rooms), rooms > 0
        if self._rank.probe:
            had_room &= rows.client[slots] != PROBER
        if had_room.any():
            counts = [np.bincount(each[had_room], minlength=window) for each in (drafted, accepted)]
            tally.drafted = (counts[0] + (tally.drafted or 0)).tolist()
            tally.accepted = (counts[1] + (tally.accepted or 0)).tolist()
        rows.start[slots] -= rooms - accepted
        rows.drafts[slots], rows.accepted[slots] = drafts, accepted

    def _look_at(self, request: Request, line: np.ndarray) -> Remark | None:
        """Cuts the row's line of the outputs off where its request ends."""
        rank, work, slot = self._rank, request.work, request.slot
        count = int(line[COUNT])
        tokens, before = line[TOKENS : TOKENS + count].tolist(), int(rank.rows.length[slot]) - count
        failure = None
        if tokens[-1] == NO_TOKEN:
            del tokens[-1]
            failure = _dead_end(request)
        count, finish = _find_end(work, rank.rows.tokens[slot], before, tokens, request.longest)
        del tokens[count:]
        if (has_masks := work.has_masks) and not self._grammars.accept(request, tokens):
            count, finish, failure = 0, None, Failed(request.key.id, "Its grammar has refused its own token.")
        if work.thinking:
            rank.rows.masked_from[slot] = self._grammars.masked_from(request)
        line[COUNT], rank.rows.length[slot] = count, (length := before + count)

        table, watch = table_of(request), NEVER
        if request.is_cacheable:
            request.hash(rank.rows.tokens[slot, :length])
            rank.cache.publish(table, request.hashes, length - 1)
            watch = rank.cache.next_to_publish(table, length - 1) + 1
        needs_every_token = has_masks or work.repetition
        rank.rows.watch[slot] = 0 if needs_every_token else min(watch, request.longest)

        remark = None
        if count and (finish or request.preemptions or not request.has_output):
            is_stop_token = finish is Finish.STOP and tokens[-1] != work.end_token
            remark = self._remark(request, finish, tokens[-1] if is_stop_token else None)
        if finish or failure:
            self._end(request, None if finish or isinstance(request.message, Prefill) else failure)
        return remark

    def _remark(self, request: Request, finish: Finish | None, stop_token: int | None = None) -> Remark:
        start = None
        if not request.has_output:
            kept = min(table_of(request).published) * self._config.limits.page_size
            times = request.queued_at, request.scheduled_at or request.queued_at
            hits = request.hit_tokens, request.loaded_tokens, request.cached_tokens
            scores = _joined(request.scores, request.work) if request.scores_prompt else None
            start = Start(
                *times, *hits, kept, scores, np.concatenate(request.experts) if request.experts else None
            )
        remark = Remark(start, request.preemptions, finish, stop_token)
        request.has_output, request.preemptions, request.scores, request.experts = True, 0, [], []
        return remark


def _find_end(
    work: Work, sequence: np.ndarray, before: int, tokens: Sequence[int], longest: int
) -> tuple[int, Finish | None]:
    """How many of a step's tokens the request keeps, and why it ends after those, if it does."""
    for count, token in enumerate(tokens, 1):
        if token == work.end_token or token in work.stop_tokens:
            return count, Finish.STOP
        if before + count >= longest:
            return count, Finish.LENGTH
        if work.repetition and _is_repeating(work, sequence[len(work.prompt) : before + count]):
            return count, Finish.REPETITION
    return len(tokens), None


def _is_repeating(work: Work, output: np.ndarray) -> bool:
    assert work.repetition
    (lengths, count), controls = work.repetition, work.sampling.controls
    if controls and len(output) < controls.min_tokens:
        return False
    # Most lengths are ruled out at once, since the last token is not one pattern back too.
    sizes = np.arange(lengths.start, min(lengths.stop, len(output) // count + 1))
    sizes = sizes[output[-1 - sizes] == output[-1]]
    return any(
        np.array_equal(output[-size * (count - 1) :], output[-size * count : -size])
        for size in sizes.tolist()
    )


def _dead_end(request: Request) -> Failed:
    if names := request.work.constraints:
        return Failed(request.key.id, f"No token is left that satisfies {names}.", is_invalid=True)
    return Failed(request.key.id, _NOT_NUMBERS)


def _joined(parts: list[Logprobs[np.ndarray]], work: Work) -> Logprobs[np.ndarray]:
    """A prompt of one token has no scores."""
    width = work.prompt_logprobs
    none = Logprobs(np.zeros((0, width), np.int32), np.zeros((0, width), np.float32), np.zeros(0, np.int32))
    return Logprobs(*map(np.concatenate, zip(none, *parts, strict=True)))
