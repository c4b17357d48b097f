"""Pads a plan to a bucket. Every array here has its ranks one after another along the first axis.

What every step sends is packed into tables, since each array is a transfer of its own to the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from podline.runner.batching.buckets import Bucket
from podline.runner.batching.plan import Admission, Masks, PlannedRows, Sampling, StepPlan
from podline.runner.config import StageConfig
from podline.runner.tensors import Extents, Frontier

# Prompt tokens that are scored at once. It bounds the memory for their logits.
SCORE_CHUNK = 64
_IDLE = Sampling().packed


class Slots:
    """What a stage's host remembers about each request. A request keeps one slot for life."""

    def __init__(self, config: StageConfig) -> None:
        count = config.dp * config.limits.slots
        self.requests: dict[int, Admission] = {}
        self.known_lengths, self.unpooled = np.zeros((2, count), np.int32)
        self.adapters: np.ndarray = np.zeros(count, np.int64)  # Their ids are 62 random bits.
        self.has_controls, self.has_logprobs, self.has_experts = np.zeros((3, count), bool)
        self.logprob_tokens = np.full((count, config.limits.max_logprobs), -1, np.int32)
        self.samplings = np.zeros((count, len(_IDLE)), np.int32)
        self.scoring: set[int] = set()

    def update(self, plan: StepPlan) -> None:
        """A released slot needs no clearing: nothing reads it until the next admission overwrites it."""
        for admission in plan.admissions:
            slot, sampling = admission.slot, admission.sampling
            self.requests[slot] = admission
            self.known_lengths[slot], self.samplings[slot] = len(admission.tokens), sampling.packed
            self.adapters[slot], self.unpooled[slot] = admission.adapter, admission.unpooled
            self.has_controls[slot], self.has_logprobs[slot] = bool(sampling.controls), sampling.logprobs
            self.has_experts[slot] = sampling.experts_from is not None
            self.logprob_tokens[slot] = -1
            self.logprob_tokens[slot, : len(sampling.logprob_tokens)] = sampling.logprob_tokens
            (self.scoring.add if sampling.score_prompt else self.scoring.discard)(slot)


def _column(index: int | slice, dtype: type = np.int32) -> Any:
    return property(lambda self: self.table[:, index].view(dtype))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """The rows of a step. Padding rows come last, and have no tokens."""

    table: Any
    tokens: Any  # [tokens]: those of the rows that don't continue, each in its place

    slots, starts, counts, drafts, samples = map(_column, range(5))
    continues = _column(5)  # whether the row's tokens and position come from the Frontier

    @property
    def count(self) -> jax.Array:
        """[1]: the rows of this device's rank."""
        return (self.counts > 0).sum(keepdims=True, dtype=np.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SampleBatch:
    """The rows that sample. Padding rows have a slot that is out of range, so writes to it are dropped."""

    table: Any

    rows, slots = map(_column, range(2))
    # The rest is a request's `Sampling.packed`.
    seeds = _column(slice(2, 4), np.uint32)
    top_k = _column(4)
    temperature, top_p, min_p = (_column(index, np.float32) for index in range(5, 8))


class ScoreChunk(NamedTuple):
    """Prompt tokens to score, each by the hidden state at `offsets` into its row."""

    count: Any  # [1]
    rows: Any  # [SCORE_CHUNK]
    offsets: Any
    targets: Any
    slots: Any


class Padding:
    """A plan's rows, ready to be padded for each program that needs them."""

    def __init__(self, rows: PlannedRows, slots: Slots, config: StageConfig) -> None:
        self._slots = slots
        self._config = config
        self._size = config.limits.slots
        self._ranks = [rows] if config.dp == 1 else self._by_rank(rows)
        self.sampled_slots = [rows.slots[rows.samples > 0] for rows in self._ranks]
        self.all_continue = bool((rows.starts >= slots.known_lengths[rows.slots]).all())
        sampled = rows.slots[rows.samples > 0]
        self.has_controls = bool(slots.has_controls[sampled].any())
        self.has_logprobs = bool(slots.has_logprobs[sampled].any())
        self.has_experts = bool(slots.has_experts[sampled].any())

    def _by_rank(self, rows: PlannedRows) -> list[PlannedRows]:
        chosen = (rows.slots // self._size == rank for rank in range(self._config.dp))
        return [PlannedRows(rows.table[:, mine]) for mine in chosen]

    def sampled_rows(self, rank: int) -> np.ndarray:
        return self._ranks[rank].samples.nonzero()[0]

    def batch(self, size: int) -> Batch:
        table = np.zeros((len(self._ranks), self._size, 6), np.int32)
        tokens = np.zeros((len(self._ranks), size), np.int32)
        for rank, rows in enumerate(self._ranks):
            continues = rows.starts >= self._slots.known_lengths[rows.slots]
            live = table[rank, : len(continues)].T
            live[:5], live[0], live[5] = rows.table, rows.slots % self._size, continues
            ends = rows.counts.cumsum()
            prompts = rows.table[:3, ~continues].T.tolist()
            for (slot, start, count), end in zip(prompts, ends[~continues].tolist(), strict=True):
                tokens[rank, end - count : end] = self._slots.requests[slot].tokens[start : start + count]
        return Batch(table.reshape(-1, 6), tokens.ravel())

    def sample_batch(self, size: int) -> SampleBatch:
        table = np.empty((len(self._ranks), size, 2 + len(_IDLE)), np.int32)
        table[:] = 0, self._size, *_IDLE
        for rank, (lines, slots) in enumerate(zip(table, self.sampled_slots, strict=True)):
            live = lines[: len(slots)]
            live[:, 0], live[:, 1] = self.sampled_rows(rank), slots % self._size
            live[:, 2:] = self._slots.samplings[slots]
        return SampleBatch(table.reshape(-1, table.shape[-1]))

    def unpooled(self) -> np.ndarray:
        return _stack([self._slots.unpooled[rows.slots] for rows in self._ranks], self._size, np.int32)

    def controlled(self, size: int) -> np.ndarray:
        return _stack([self._slots.has_controls[slots] for slots in self.sampled_slots], size, bool)

    def logprob_tokens(self, size: int) -> np.ndarray:
        """For each row that samples. Where it has -1, the best tokens stay."""
        tables = (self._slots.logprob_tokens[slots] for slots in self.sampled_slots)
        return np.vstack([np.pad(each, ((0, size - len(each)), (0, 0))) for each in tables])

    def experts_of_ending_prompts(self) -> Iterator[list[tuple[int, range]]]:
        """For each rank: the slots, and the positions whose choices they ask for."""
        for rows in self._ranks:
            ends = (rows.samples > 0) & (rows.starts < self._slots.known_lengths[rows.slots])
            requests = map(self._slots.requests.__getitem__, rows.slots[ends].tolist())
            yield [
                (each.slot, range(each.sampling.experts_from, each.prompt_length))
                for each in requests
                if each.sampling.experts_from is not None
            ]

    def masks(self, masks: Masks | None, size: int, vocabulary: int) -> np.ndarray:
        """Masks are matched to rows by slot. A row without one allows every token."""
        words = -(-vocabulary // 32)
        bits = np.full((len(self._ranks), size, self._config.window, words), -1, np.int32)
        given = dict(zip(masks.slots.tolist(), masks.bits, strict=True)) if masks else {}
        for rank, slots in enumerate(self.sampled_slots):
            for row, slot in enumerate(slots.tolist()):
                if slot in given:
                    bits[rank, row, :, : given[slot].shape[1]] = given[slot]
        return bits.reshape(-1, *bits.shape[2:])

    def score_chunks(self, at_least: int = 0) -> Iterator[ScoreChunk]:
        if not (at_least or self._slots.scoring):
            return
        wanted = [self._tokens_to_score(rows) for rows in self._ranks]
        for first in range(0, max(at_least, *(table.shape[1] for table in wanted)), SCORE_CHUNK):
            parts = [table[:, first : first + SCORE_CHUNK] for table in wanted]
            columns = (_stack(column, SCORE_CHUNK, np.int32) for column in zip(*parts, strict=True))
            yield ScoreChunk(np.array([part.shape[1] for part in parts], np.int32), *columns)

    def _tokens_to_score(self, rows: PlannedRows) -> np.ndarray:
        """A chunk's last hidden state scores the first token of the next chunk."""
        tables = [np.zeros((4, 0), np.int32)]
        for row in np.flatnonzero(rows.starts < self._slots.known_lengths[rows.slots]):
            if (slot := rows.slots[row]) in self._slots.scoring:
                request = self._slots.requests[slot]
                first = rows.starts[row] + 1
                positions = np.arange(first, min(first + rows.counts[row], request.prompt_length))
                columns = row, positions - first, request.tokens[positions], slot
                tables.append(np.stack(np.broadcast_arrays(*columns)))
        return np.concatenate(tables, axis=1)


class PaddedStep(NamedTuple):
    """What a step's programs take from the host."""

    padding: Padding
    bucket: Bucket
    batch: Batch
    sampled: SampleBatch | None  # None where the stage samples nothing
    adapter_slots: Any


def _stack(ranks: Any, size: int, dtype: type) -> np.ndarray:
    stacked: np.ndarray = np.zeros((len(ranks), size), dtype)
    for rank, values in enumerate(ranks):
        stacked[rank, : len(values)] = values
    return stacked.ravel()


def resolve_inputs(batch: Batch, frontier: Frontier) -> tuple[jax.Array, Extents]:
    """The first stage's part: decides which tokens a step runs, and at which positions.

    Prompt rows come from the plan, and decode rows from the Frontier.

    Room that was made for drafts that don't exist is closed up, so that it costs nothing.
    """
    continues = batch.continues > 0
    windows = frontier.tokens[batch.slots]
    offered = jnp.cumprod(windows[:, 1:] >= 0, axis=1).sum(axis=1, dtype=jnp.int32)
    drafts = jnp.where(continues, jnp.minimum(batch.drafts, offered), 0)
    starts = jnp.where(continues, frontier.positions[batch.slots], batch.starts)
    counts = batch.counts + drafts
    accepted = jnp.where(continues, frontier.accepted[batch.slots], 0)
    extents = Extents(counts, starts + counts, drafts, accepted)

    rows, offsets = extents.locate(len(batch.tokens))
    planned = batch.tokens.at[(jnp.cumsum(batch.counts) - batch.counts)[rows] + offsets].get(mode="clip")
    continued = windows.at[rows, offsets].get(mode="clip")
    return jnp.where(continues[rows], continued, planned), extents
