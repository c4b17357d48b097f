"""The last stage's part: from hidden states to tokens, logprobs and the next Frontier."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from podline.kernels.invariance import by_tiles
from podline.runner.batching.batch import PaddedStep, SampleBatch, ScoreChunk
from podline.runner.batching.buckets import Bucket
from podline.runner.batching.plan import (
    NO_TOKEN,
    Admission,
    Logprobs,
    Masks,
    Samples,
    Sampling,
    Scores,
    StepResult,
)
from podline.runner.config import StageConfig
from podline.runner.models.decoder import Head
from podline.runner.models.layers import Tokens, vocabulary_axis
from podline.runner.programs import Flat, Programs
from podline.runner.routed_experts import PendingExperts
from podline.runner.sampling import controls, draws
from podline.runner.sampling.controls import ControlState
from podline.runner.sampling.draws import logits_of
from podline.runner.sampling.history import TokenHistory, uploads
from podline.runner.sharding import (
    BY_RANK,
    MODEL,
    WINDOWS_BY_SHARD,
    fetch,
    first_token,
    join_shards,
    line_of_one_rank,
    stack_shards,
    sum_shards,
    write_line,
)
from podline.runner.tensors import Extents, Frontier, JaxIntermediateTensors, describe_frontier

_NOBODY = Admission(slot=-1, tokens=np.zeros(0, np.int32), prompt_length=0, sampling=Sampling())


class Windows(NamedTuple):
    """The last token of each row, and its drafts. Position j chooses the token after the j-th of these."""

    hidden: Any  # [rows, window, the shard's columns]
    packed_extents: Any

    @staticmethod
    def pick(tensors: JaxIntermediateTensors, window: int) -> jax.Array:
        """Gives `hidden`. The layers' program ends with this, which saves a launch."""
        extents = tensors.extents
        firsts = extents.bounds[1:] - 1 - extents.drafts
        return tensors.hidden.at[jnp.maximum(firsts, 0)[:, None] + jnp.arange(window)].get(mode="clip")

    @property
    def drafts(self) -> jax.Array:
        return Extents(*self.packed_extents.T).drafts

    def chosen_positions(self, rows: jax.Array) -> jax.Array:
        extents = Extents(*self.packed_extents[rows].T)
        return (extents.lengths - extents.drafts)[:, None] + jnp.arange(self.hidden.shape[1])


@dataclass
class PendingResult:
    """A step's outputs, which the devices may still be computing."""

    sampled_slots: list[np.ndarray]
    batch: SampleBatch | None = None
    outcome: jax.Array | None = None  # as `Samples.table`
    logprobs: Logprobs[jax.Array] | None = None
    scores: list[tuple[ScoreChunk, Logprobs[jax.Array]]] = field(default_factory=list)
    experts: PendingExperts | None = None

    def wait(self) -> StepResult:
        samples, scores = [], []
        logprobs = _fetch_logprobs(self.logprobs) if self.logprobs else {}
        experts, of_prompts = self.experts.wait() if self.experts else ({}, ())
        for rank, outcome in (fetch(self.outcome) if self.outcome is not None else {}).items():
            slots = self.sampled_slots[rank]
            reduced = _first(logprobs[rank], len(slots)) if logprobs else None
            chosen = experts[rank][: len(slots)] if experts else None
            samples.append(Samples(slots, outcome[: len(slots)], reduced, chosen))
        for chunk, pending in self.scores:
            for rank, reduced in _fetch_logprobs(pending).items():
                count = chunk.count[rank]
                mine = slice(rank * len(reduced.ranks), rank * len(reduced.ranks) + count)
                scores.append(Scores(chunk.slots[mine], _first(reduced, count)))
        return StepResult(tuple(samples), tuple(scores), experts=of_prompts)


def _fetch_logprobs(logprobs: Logprobs[jax.Array]) -> dict[int, Logprobs[np.ndarray]]:
    tokens, values, ranks = map(fetch, logprobs)
    return {rank: Logprobs(tokens[rank], values[rank], ranks[rank]) for rank in ranks}


def _first(logprobs: Logprobs[np.ndarray], count: int) -> Logprobs[np.ndarray]:
    return Logprobs(*(column[:count] for column in logprobs))


class Sampler:
    """Each optional feature is a program of its own, which a step that doesn't need it skips."""

    def __init__(self, config: StageConfig, programs: Programs, head: Flat[Head]) -> None:
        self._config = config
        self._head = head
        self._put = programs.put
        self._vocabulary = config.tp * vocabulary_axis(config.model.vocab_size).shard_size(config.tp)

        def per_slot(line: np.ndarray, spec: Any = BY_RANK) -> Any:
            shape = config.dp * config.limits.slots, *line.shape
            sharding = NamedSharding(programs.mesh, spec)
            return programs.zeros(jax.ShapeDtypeStruct(shape, line.dtype, sharding=sharding))

        self.frontier: Frontier = programs.zeros(describe_frontier(config, programs.mesh))
        self.history = TokenHistory(per_slot(np.zeros(config.limits.max_model_len + config.window, np.int32)))
        self._controls = ControlState(
            *map(per_slot, controls.initial_line(_NOBODY, self._vocabulary), controls.SHARDING)
        )

        define, logits = programs.define, WINDOWS_BY_SHARD
        self._run_write_history = define(TokenHistory.take_in, donate=(0,), name="write_history")
        self._run_write_controls = define(write_line, controls.SHARDING, donate=(0,), name="write_controls")
        self._run_logits = define(self._logits, logits)
        self._run_masks = define(draws.apply_masks, logits)
        self._run_adjust = define(_adjust, (controls.SHARDING, logits), donate=(0,))
        self._run_sample = define(self._sample, (BY_RANK, BY_RANK, BY_RANK, logits), donate=(0,))
        self._run_lone_row = define(self._lone_row, donate=(0,))
        self._run_adopt = define(_adopt_drafts, donate=(0,))
        self._run_logprobs = define(self._logprobs)
        self._run_excerpt = define(_excerpt)
        self._run_score = define(self._score)

    @property
    def state(self) -> list[Any]:
        return [*self.history, *self._controls]

    def run(
        self,
        admissions: Sequence[Admission],
        step: PaddedStep,
        tensors: JaxIntermediateTensors,
        windows: Windows,
        masks: Masks | None,
    ) -> PendingResult:
        padding, bucket, _, batch, adapter_slots = step
        if admissions or bucket.rehearsal:
            self._admit(admissions, bucket.rehearsal)
        result = PendingResult(padding.sampled_slots, batch)
        size, has_extras = bucket.sampled_rows, masks or padding.has_controls or padding.has_logprobs
        inputs = self._head.arrays, windows, batch, adapter_slots
        if is_fused := batch and size == 1 and not has_extras:
            self.history, self.frontier, result.outcome = self._run_lone_row(
                size, self.history, self.frontier, *inputs
            )
        if batch and (bucket.rehearsal or not is_fused):
            logits = self._run_logits(size, *inputs)
            result.outcome, result.logprobs = self._choose_tokens(logits, windows, step, masks)
        for chunk in padding.score_chunks(at_least=bucket.rehearsal):
            hidden = self._run_excerpt(bucket.tokens, tensors, chunk.rows, chunk.offsets)
            tokens = Tokens(chunk.count, None if adapter_slots is None else adapter_slots[chunk.slots])
            scores = self._run_score(0, self._head.arrays, hidden, chunk.targets, tokens)
            result.scores.append((chunk, scores))
        return result

    def adopt(self, drafts: jax.Array, bucket: Bucket, result: PendingResult) -> None:
        """The next step of each row verifies these."""
        assert result.batch is not None
        self.history, self.frontier, result.outcome = self._run_adopt(
            bucket.sampled_rows, self.history, self.frontier, result.outcome, result.batch, drafts
        )

    def _admit(self, admissions: Sequence[Admission], rehearsal: bool) -> None:
        config = self._config
        for pieces in uploads(admissions, config, at_least=rehearsal):
            self.history = self._run_write_history(0, self.history, pieces)
        for request in [_NOBODY] if rehearsal else (each for each in admissions if each.sampling.controls):
            rank, slot = divmod(request.slot, config.limits.slots)
            slots = line_of_one_rank(rank, slot, config.dp, config.limits.slots)
            line = controls.initial_line(request, self._vocabulary)
            lines = (np.repeat(part[None], config.dp, axis=0) for part in line)
            state = ControlState(*map(self._put, lines, controls.SHARDING))
            self._controls = self._run_write_controls(0, self._controls, slots, state)

    def _choose_tokens(
        self, raw: jax.Array, windows: Windows, step: PaddedStep, masks: Masks | None
    ) -> tuple[jax.Array, Logprobs[jax.Array] | None]:
        padding, bucket, _, batch, _ = step
        size, logits = bucket.sampled_rows, raw
        if masks or bucket.rehearsal:
            bits = self._put(padding.masks(masks, size, self._vocabulary), WINDOWS_BY_SHARD)
            logits = self._run_masks(size, logits, bits)
        if padding.has_controls or bucket.rehearsal:
            arguments = logits, self.history, windows, batch, padding.controlled(size)
            self._controls, logits = self._run_adjust(size, self._controls, *arguments)
        self.history, self.frontier, outcome, processed = self._run_sample(
            size, self.history, self.frontier, logits, windows, batch
        )
        if padding.has_logprobs or bucket.rehearsal:
            logits = raw if processed is None else processed
            return outcome, self._run_logprobs(size, logits, outcome, padding.logprob_tokens(size))
        return outcome, None

    def _logits(
        self, arrays: list[jax.Array], windows: Windows, batch: SampleBatch, adapter_slots: jax.Array | None
    ) -> jax.Array:
        window, rows, slots = self._config.window, batch.rows, batch.slots
        ends = jnp.arange(len(rows)) * window + 1 + windows.drafts[rows]
        live = jnp.where(slots < self._config.limits.slots, ends, 0).max(keepdims=True)
        hidden = join_shards(windows.hidden[rows].reshape(len(rows) * window, -1))
        if adapter_slots is not None:
            adapter_slots = jnp.repeat(adapter_slots.at[slots].get(mode="clip"), window)
        return self._head.rebuild(arrays)(hidden, Tokens(live, adapter_slots)).reshape(len(rows), window, -1)

    def _sample(
        self,
        history: TokenHistory,
        frontier: Frontier,
        logits: jax.Array,
        windows: Windows,
        batch: SampleBatch,
    ) -> tuple[TokenHistory, Frontier, jax.Array, jax.Array | None]:
        """Verifying is sampling: a draft is accepted if its position draws that very token."""
        positions = windows.chosen_positions(batch.rows)
        drawn = draws.draw(logits, positions, batch)
        chosen = jnp.where(logits_of(drawn.tokens, logits) > -jnp.inf, drawn.tokens, NO_TOKEN)
        drafted = history.read(batch.slots[:, None], positions[:, :-1])
        agree = (chosen[:, :-1] == drafted) & (
            jnp.arange(self._config.drafts) < windows.drafts[batch.rows, None]
        )
        accepted = jnp.cumprod(agree, axis=1).sum(axis=1, keepdims=True, dtype=jnp.int32)
        history = history.write(batch.slots, positions[:, 0], drawn.tokens)

        last = positions[:, :1] + accepted
        drafts = jnp.full_like(drafted, -1)
        lines = jnp.concatenate(
            [last, accepted, jnp.take_along_axis(drawn.tokens, accepted, axis=1), drafts], axis=1
        )
        frontier = Frontier(frontier.table.at[batch.slots].set(lines, mode="drop"))
        outcome = jnp.concatenate([accepted + 1, chosen, drafts], axis=1)
        processed = drawn.logits if self._config.logprobs_mode.startswith("processed") else None
        return history, frontier, outcome, processed

    def _lone_row(
        self,
        history: TokenHistory,
        frontier: Frontier,
        arrays: list[jax.Array],
        windows: Windows,
        batch: SampleBatch,
        adapter_slots: jax.Array | None,
    ) -> tuple[TokenHistory, Frontier, jax.Array]:
        """One launch for two, where no other rows share its cost. For every size it would slow the start."""
        logits = jax.lax.optimization_barrier(self._logits(arrays, windows, batch, adapter_slots))
        return self._sample(history, frontier, logits, windows, batch)[:3]

    def _logprobs(self, logits: jax.Array, outcome: jax.Array, wanted: jax.Array) -> Logprobs[jax.Array]:
        window = self._config.window
        return reduce_logits(logits, outcome[:, 1 : 1 + window], self._config, wanted.repeat(window, axis=0))

    def _score(
        self, arrays: list[jax.Array], hidden: jax.Array, targets: jax.Array, tokens: Tokens
    ) -> Logprobs[jax.Array]:
        return reduce_logits(self._head.rebuild(arrays)(hidden, tokens), targets, self._config)


def _adopt_drafts(
    history: TokenHistory, frontier: Frontier, outcome: jax.Array, batch: SampleBatch, drafts: jax.Array
) -> tuple[TokenHistory, Frontier, jax.Array]:
    slots, last = batch.slots, -drafts.shape[1]
    history = history.write(slots, frontier.positions.at[slots].get(mode="clip") + 1, drafts)
    frontier = Frontier(frontier.table.at[slots, last:].set(drafts, mode="drop"))
    return history, frontier, outcome.at[:, last:].set(drafts)


def _adjust(
    state: ControlState,
    logits: jax.Array,
    history: TokenHistory,
    windows: Windows,
    batch: SampleBatch,
    active: jax.Array,
) -> tuple[ControlState, jax.Array]:
    return controls.adjust(state, logits, history, batch.slots, windows.chosen_positions(batch.rows), active)


def _excerpt(tensors: JaxIntermediateTensors, rows: jax.Array, offsets: jax.Array) -> jax.Array:
    return join_shards(tensors.hidden[tensors.extents.bounds[rows] + offsets])


def reduce_logits(
    logits: jax.Array, tokens: jax.Array, config: StageConfig, wanted: jax.Array | None = None
) -> Logprobs[jax.Array]:
    """Reduces a shard's logits, on the device, to the few numbers that a client asked for."""
    shape, vocabulary = tokens.shape, config.model.vocab_size
    # XLA's fast top-k takes a matrix.
    logits, tokens = logits.reshape(-1, logits.shape[-1]), tokens.ravel()
    own = logits_of(tokens, logits)[:, None]
    best_values, best_tokens = _top_k(logits, min(config.limits.max_logprobs, vocabulary))
    if wanted is not None:
        wanted = wanted[:, : best_tokens.shape[1]]
        best_values = jnp.where(wanted < 0, best_values, logits_of(wanted, logits[:, None]))
        best_tokens = jnp.where(wanted < 0, best_tokens, wanted)
    values = jnp.concatenate([own, best_values], axis=1)
    if config.logprobs_mode.endswith("logprobs"):
        totals = by_tiles(partial(jax.nn.logsumexp, axis=1, keepdims=True), logits, size=1)
        values -= reduce(jnp.logaddexp, jnp.unstack(stack_shards(totals)))
    ranks = sum_shards((logits >= own).sum(axis=1, dtype=jnp.int32))
    return Logprobs(
        tokens=jnp.concatenate([tokens[:, None], best_tokens], axis=1).reshape(*shape, -1),
        values=values.reshape(*shape, -1),
        ranks=jnp.minimum(ranks, vocabulary).reshape(shape),  # Padding ties with a token that is ruled out.
    )


def _top_k(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    values, tokens = lax.top_k(logits, min(count, logits.shape[1]))
    if lax.axis_size(MODEL) == 1 or not count:
        return values, tokens
    values, places = lax.top_k(join_shards(values), count)
    return values, jnp.take_along_axis(join_shards(first_token(logits) + tokens), places, axis=1)
