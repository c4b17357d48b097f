"""Stands in for a replica's stages. It runs each plan as they do, on pages that remember what they hold.

So a step that reads a stale, a foreign or a freed page fails, and so does one that real stages couldn't run.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from podline.runner.batching.plan import Admission, Logprobs, Pooled, Samples, Scores, StepResult
from simulation.model import ANY, WORDS, marks_of, mix, score_of, token_after

_SCORE_CHUNK = 8


class Page(NamedTuple):
    group: int
    marks: list
    drafters: list  # the marks of a drafter's layer, each of which also depends on the next token

    def copy(self):
        return Page(self.group, self.marks[:], self.drafters[:])


class State(NamedTuple):
    marks: list  # of the last position that it has taken in, and of the drafts after it

    def copy(self):
        return self


class Frontier(NamedTuple):
    """One slot's line of it."""

    step: int
    accepted: int
    drafts: list


@dataclass
class Slot:
    admission: Admission
    tokens: list  # the known ones, and then those that it has sampled
    marks: list
    tables: list  # by cache group: page ids, by their place in the sequence
    drafters: list = field(default_factory=list)
    frontier: Frontier | None = None
    end: int | None = None  # of its last chunk


class Row(NamedTuple):
    number: int  # of its slot
    rank: int
    slot: Slot
    start: int
    end: int
    drafts: list
    behind: int  # drafts that the last step accepted, and that its state lacks
    samples: bool


class Stages:
    def __init__(self, spec, pages, dice, weights):
        self._config = config = spec.last
        self._limits, self._size, self._dice = config.limits, config.limits.page_size, dice
        self._reaches = config.cache_groups.reaches
        self._pool_sizes = [config.pool_size(reach, pages) for reach in self._reaches]
        pools = defaultdict(dict)
        # By rank and cache group. Groups of one kind share their ids.
        self.pages = [[pools[rank, reach.kind] for reach in self._reaches] for rank in range(config.dp)]
        self.weights, self.version, self.adapters = weights, spec.weights_version, set()
        self.images = [{} for _ in range(config.dp)]
        self._slots = {}
        self._step = self._frontier_step = -1
        self.unsampled = None  # the rows of a step that waits for its masks

    def forward(self, plan):
        """All rows of a step write their pages before any reads them. States are read first."""
        assert plan.step == self._step + 1 > plan.frontier_step, "steps are out of order"
        self._step, self._frontier_step = plan.step, max(self._frontier_step, plan.frontier_step)
        self._take_news(plan)
        rows = [self._resolve(*line) for line in plan.rows.table.T.tolist()]
        self._check_limits(plan, rows)
        for group, reach in enumerate(self._reaches):
            if reach.recurrent:
                sources = {self._read_state(row, group): row for row in rows}
                for row in rows:
                    self._write_states(row, group, sources)
                continue
            for row in rows:
                self._write(row, group, "marks", row.start, row.slot.marks[row.start : row.end])
            for row in rows:
                self._read(row, group, "marks", row.end)
        self.unsampled = rows

    def sample(self, masks=None):
        rows, self.unsampled = self.unsampled, None
        allowed = dict(zip(masks.slots.tolist(), masks.bits.tolist(), strict=True)) if masks else {}
        sampled = [row for row in rows if row.samples]
        assert allowed.keys() <= {row.number for row in sampled}, "masks are for rows that don't sample"
        has_logprobs = any(row.slot.admission.sampling.logprobs for row in sampled)
        samples, scores, pooled = [], [], []
        for rank in range(self._config.dp):
            scores += self._score([row for row in rows if row.rank == rank])
            mine = [row for row in sampled if row.rank == rank]
            slots = np.array([row.number for row in mine], np.int32)
            if sampled and self._config.model.pooling:
                vectors = np.array([score_of(row.slot.marks[-1]) for row in mine], np.float32)
                pooled.append(Pooled(slots, vectors[:, None]))
            elif sampled:
                samples.append(self._sample(slots, mine, allowed, has_logprobs))
        if self._config.draft_attentions:
            self._run_drafter(rows)
        return StepResult(tuple(samples), tuple(scores), tuple(pooled))

    def _take_news(self, plan):
        freed, encodings = plan.encoder_work or ((), ())
        for rank, key in freed:
            del self.images[rank][key]
        for rank, key, pixels, _ in encodings:
            self.images[rank][key] = pixels, self.version
            held = sum(len(pixels) for pixels, _ in self.images[rank].values())
            assert held <= self._limits.image_tokens, "the cache of images has overflowed"
        for admission in plan.admissions:
            tokens = admission.tokens.tolist()
            marks = marks_of(self.weights, self.version, admission.adapter, tokens, admission.images)
            self._slots[admission.slot] = Slot(admission, tokens, marks, [{} for _ in self._reaches])
        for slot, group, first, ids in plan.new_pages:
            assert 0 <= min(ids) <= max(ids) < self._pool_sizes[group], "a page lies outside its pool"
            self._slots[slot].tables[group].update(enumerate(ids, first))

    def _resolve(self, number, start, count, room, samples):
        slot, rank = self._slots[number], number // self._limits.slots
        if start < (known := len(slot.admission.tokens)):
            assert slot.end in (None, start), "a prompt's chunks don't join up"
            assert count > 0 == room and start + count <= known and samples == (start + count == known)
            slot.end = start + count
            self._read_images(slot.admission, rank, start, slot.end)
            return Row(number, rank, slot, start, slot.end, [], 0, samples)
        assert slot.frontier and count == samples == 1, "a row goes on from a token that nobody has sampled"
        assert slot.frontier.step <= self._frontier_step, "a row goes on from a stale Frontier"
        position, drafts = len(slot.tokens) - 1, slot.frontier.drafts[:room]
        assert position <= start, "a row is further on than its plan has it"
        assert position + len(drafts) < self._limits.max_model_len, "a row runs past the greatest length"
        del slot.marks[position:]
        for token in slot.tokens[-1], *drafts:
            slot.marks.append(mix(slot.marks[-1], token))
        return Row(number, rank, slot, position, len(slot.marks), drafts, slot.frontier.accepted, True)

    def _read_images(self, admission, rank, start, end):
        for key, places, _ in admission.images:
            if ((start <= places) & (places < end)).any():
                pixels, version = self.images[rank].get(key, ([None], None))
                assert (pixels[0], version) == (int(key), self.version), "a step reads an image that is gone"
                assert end > places[-1] or not self._limits.whole_image_tokens, "a step ends within an image"

    def _check_limits(self, plan, rows):
        config = self._config
        assert len({row.number for row in rows}) == len(rows) > 0, "a step is empty, or has a row twice"
        tokens, adapters = [0] * config.dp, [set() for _ in range(config.dp)]
        for row, planned in zip(rows, (plan.rows.counts + plan.rows.drafts).tolist(), strict=True):
            tokens[row.rank] += planned
            if adapter := row.slot.admission.adapter:
                assert adapter in self.adapters, "a row's adapter has been discarded"
                adapters[row.rank].add(adapter)
                assert len(adapters[row.rank]) <= config.lora.max_loras, "a step has too many adapters"
            assert (row.samples and not row.start) or not config.model.takes_whole_prompts, "a text is cut up"
        assert max(tokens) <= self._limits.step_tokens, "a step has too many tokens"

    def _id_at(self, row, group, place):
        assert place in row.slot.tables[group], "a step uses an entry that its page table was never sent"
        return row.slot.tables[group][place]

    def _write(self, row, group, layer, start, marks):
        pages, size = self.pages[row.rank][group], self._size
        while marks:
            place, offset = divmod(start, size)
            page = pages.get(page_id := self._id_at(row, group, place))
            assert page_id, "a step writes to the null page"
            if page is None or page.group != group:
                page = pages[page_id] = Page(group, [None] * size, [None] * size)
            part, marks = marks[: size - offset], marks[size - offset :]
            getattr(page, layer)[offset : offset + len(part)] = part
            start += len(part)

    def _read(self, row, group, layer, end):
        pages, table, size = self.pages[row.rank][group], row.slot.tables[group], self._size
        first = max(row.start + 1 - (self._reaches[group].window or end), 0)
        found = []
        for place in range(first // size, -(-end // size)):
            page = pages.get(table.get(place))
            assert page and page.group == group, "a step reads a freed page, or one of another group"
            found += getattr(page, layer)
        right = getattr(row.slot, layer)[first:end]
        assert found[first % size :][: end - first] == right, "a step reads a stale or a foreign page"

    def _read_state(self, row, group):
        if not (taken_in := row.start - row.behind):
            return None
        state = self.pages[row.rank][group].get(
            page_id := self._id_at(row, group, (taken_in - 1) // self._size)
        )
        right = row.slot.marks[taken_in - 1 : row.start]
        assert state and state.marks[: len(right)] == right, "a step reads a stale, foreign or freed state"
        return row.rank, page_id

    def _write_states(self, row, group, sources):
        """At the end of each page that has an entry, and where the sequence then stands."""
        taken_in, size = row.start - row.behind, self._size
        settled = row.end - (row.samples if self._config.hands_over else len(row.drafts))
        for done in [*range(taken_in + size - taken_in % size, settled, size), settled] * (
            settled > taken_in
        ):
            if page_id := self._id_at(row, group, (done - 1) // size):
                assert sources.get((row.rank, page_id), row) is row, (
                    "a step writes a state that it also reads"
                )
                marks = row.slot.marks[done - 1 : min(done + self._config.drafts, row.end)]
                self.pages[row.rank][group][page_id] = State(marks)

    def _sample(self, slots, rows, allowed, has_logprobs):
        window, lines, scores = self._config.window, [], []
        for row in rows:
            slot, seed, masks = row.slot, row.slot.admission.sampling.seed, allowed.get(row.number)
            marks = slot.marks[row.end - 1 - len(row.drafts) : row.end]
            chosen = [
                token_after(mark, seed, masks[at][0] if masks else ANY) for at, mark in enumerate(marks)
            ]
            accepted = next(
                (at for at, draft in enumerate(row.drafts) if draft != chosen[at]), len(row.drafts)
            )
            slot.tokens += [max(token, 0) for token in chosen[: accepted + 1]]
            slot.frontier = Frontier(
                self._step, accepted, self._guess(marks[accepted], slot.tokens[-1], seed)
            )
            unused = [self._dice.randrange(-1, WORDS) for _ in range(window - len(chosen))]
            lines.append(
                [accepted + 1, *chosen, *unused, *(slot.frontier.drafts + [-1] * window)[: window - 1]]
            )
            scores += [score_of(mark) for mark in marks] + [0] * len(unused)
        table = np.array(lines, np.int32).reshape(-1, 2 * window)
        tokens = table[:, 1 : 1 + window]
        logprobs = self._logprobs(tokens, np.reshape(scores, tokens.shape)) if has_logprobs else None
        return Samples(slots, table, logprobs)

    def _guess(self, mark, token, seed):
        """Most drafts are right. A drafter without a layer may have fewer than there is room for."""
        drafts, dice = [], self._dice
        while len(drafts) < self._config.drafts and (self._config.draft_attentions or dice.random() < 0.8):
            mark = mix(mark, token)
            drafts.append(token := token_after(mark, seed + (dice.random() < 0.25)))
        return drafts

    def _run_drafter(self, rows):
        """What it stores for rejected tokens and for its own drafts is of no use to anyone."""
        last, ends = self._limits.max_model_len - 1, []
        for row in rows:
            slot, have = row.slot, len(row.slot.drafters)
            ends.append(end := min(row.end, len(slot.tokens) - 1))
            slot.drafters += map(mix, slot.marks[have:end], slot.tokens[have + 1 : end + 1])
            self._write(row, 0, "drafters", row.start, slot.drafters[row.start : end] + [0] * (row.end - end))
            for position in range(end, end + self._config.drafts - 1) if row.samples else ():
                self._write(row, 0, "drafters", min(position, last), [0])
        for row, end in zip(rows, ends, strict=True):
            self._read(row, 0, "drafters", end)

    def _score(self, rows):
        scored = [
            (row.number, row.slot.tokens[position + 1], score_of(row.slot.marks[position]))
            for row in rows
            if row.slot.admission.sampling.score_prompt
            for position in range(row.start, min(row.end, row.slot.admission.prompt_length - 1))
        ]
        for first in range(0, len(scored), _SCORE_CHUNK):
            slots, tokens, scores = np.array(scored[first : first + _SCORE_CHUNK], np.int32).T
            yield Scores(slots, self._logprobs(tokens, scores))

    def _logprobs(self, tokens, scores):
        columns = 1 + self._limits.max_logprobs
        values = scores.astype(np.float32)[..., None].repeat(columns, -1)
        return Logprobs(tokens[..., None].repeat(columns, -1), values, np.ones_like(tokens))
