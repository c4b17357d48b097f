"""Pads a plan to a bucket. Every array here has its ranks one after another along the first axis."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from podline.runner.config import StageConfig
from podline.runner.plan import Masks, PlannedRows, Sampling, StepPlan
from podline.runner.slots import Slots

# Prompt tokens that are scored at once. It bounds the memory for their logits.
SCORE_CHUNK = 64


class Batch(NamedTuple):
    """The rows of a step. Padding rows have no tokens."""

    count: Any  # [1]
    slots: Any  # [rows]
    starts: Any
    counts: Any
    drafts: Any
    continues: Any  # whether the row's tokens and position come from the Frontier
    tokens: Any  # [tokens]: those of the other rows, each in its place


class SampleBatch(NamedTuple):
    """The rows that sample. Padding rows have a slot that is out of range, so writes to it are dropped."""

    rows: Any
    slots: Any
    top_k: Any
    seeds: Any  # uint32 [rows, 2]
    temperature: Any
    top_p: Any
    min_p: Any


class ScoreChunk(NamedTuple):
    """Prompt tokens to score, each by the hidden state at `offsets` into its row."""

    count: Any  # [1]
    rows: Any  # [SCORE_CHUNK]
    offsets: Any
    targets: Any
    slots: Any


class Padding:
    """One plan, ready to be padded for each program that needs it."""

    def __init__(self, plan: StepPlan, slots: Slots, config: StageConfig) -> None:
        self._slots = slots
        self._config = config
        self._size = config.limits.slots
        self._ranks = [plan.rows] if config.dp == 1 else self._by_rank(plan.rows)
        self.sampled_slots = [rows.slots[rows.samples > 0] for rows in self._ranks]
        self.samplings = [
            [slots.requests[slot].sampling for slot in sampled.tolist()] for sampled in self.sampled_slots
        ]

    def _by_rank(self, rows: PlannedRows) -> list[PlannedRows]:
        chosen = (rows.slots // self._size == rank for rank in range(self._config.dp))
        return [PlannedRows(*(column[mine] for column in rows)) for mine in chosen]

    def batch(self, size: int) -> Batch:
        columns = np.zeros((5, len(self._ranks), self._size), np.int32)
        tokens = np.zeros((len(self._ranks), size), np.int32)
        for rank, rows in enumerate(self._ranks):
            continues = rows.starts >= self._slots.known_lengths[rows.slots]
            filled = rows.slots % self._size, rows.starts, rows.counts, rows.drafts, continues
            columns[:, rank, : len(rows.slots)] = filled
            ends = np.cumsum(rows.counts)
            for row in np.flatnonzero(~continues):
                known = self._slots.requests[rows.slots[row]].tokens[rows.starts[row] :]
                tokens[rank, ends[row] - rows.counts[row] : ends[row]] = known[: rows.counts[row]]
        count = np.array([len(rows.slots) for rows in self._ranks], np.int32)
        return Batch(count, *columns.reshape(5, -1), tokens.ravel())  # type: ignore[call-arg]

    def sampled_rows(self, size: int) -> np.ndarray:
        return _stack([np.flatnonzero(rows.samples) for rows in self._ranks], size, np.int32)

    def sample_batch(self, size: int) -> SampleBatch:
        def option(name: str, dtype: type) -> np.ndarray:
            values = [[getattr(sampling, name) for sampling in rank] for rank in self.samplings]
            return _stack(values, size, dtype, getattr(Sampling, name))

        return SampleBatch(
            rows=self.sampled_rows(size),
            slots=_stack([slots % self._size for slots in self.sampled_slots], size, np.int32, self._size),
            top_k=option("top_k", np.int32),
            seeds=option("seed", np.uint64).view(np.uint32).reshape(-1, 2),
            temperature=option("temperature", np.float32),
            top_p=option("top_p", np.float32),
            min_p=option("min_p", np.float32),
        )

    def controlled(self, size: int) -> np.ndarray:
        return _stack([[s.controls is not None for s in rank] for rank in self.samplings], size, bool)

    def masks(self, masks: Masks | None, size: int) -> np.ndarray:
        """Masks are matched to rows by slot. A row without one allows every token."""
        words = -(-self._config.model.vocab_size // 32)
        bits = np.full((len(self._ranks), size, self._config.window, words), -1, np.int32)
        given = dict(zip(masks.slots.tolist(), masks.bits, strict=True)) if masks else {}
        for rank, slots in enumerate(self.sampled_slots):
            for row, slot in enumerate(slots.tolist()):
                if slot in given:
                    bits[rank, row] = given[slot]
        return bits.reshape(-1, *bits.shape[2:])

    def score_chunks(self, at_least: int = 0) -> Iterator[ScoreChunk]:
        wanted = [self._tokens_to_score(rows) for rows in self._ranks]
        for first in range(0, max(at_least, *(table.shape[1] for table in wanted)), SCORE_CHUNK):
            parts = [table[:, first : first + SCORE_CHUNK] for table in wanted]
            columns = (_stack(column, SCORE_CHUNK, np.int32) for column in zip(*parts, strict=True))
            yield ScoreChunk(np.array([part.shape[1] for part in parts], np.int32), *columns)

    def _tokens_to_score(self, rows: PlannedRows) -> np.ndarray:
        """A chunk's last hidden state scores the first token of the next chunk."""
        tables = [np.zeros((4, 0), np.int32)]
        for row, slot in enumerate(rows.slots.tolist()):
            request = self._slots.requests[slot]
            if request.sampling.score_prompt:
                first = rows.starts[row] + 1
                positions = np.arange(first, min(first + rows.counts[row], request.prompt_length))
                columns = row, positions - first, request.tokens[positions], slot
                tables.append(np.stack(np.broadcast_arrays(*columns)))
        return np.concatenate(tables, axis=1)


def _stack(ranks: Any, size: int, dtype: type, fill: Any = 0) -> np.ndarray:
    stacked: np.ndarray = np.full((len(ranks), size), fill, dtype)
    for rank, values in enumerate(ranks):
        stacked[rank, : len(values)] = values
    return stacked.ravel()
