"""The drafters. Each proposes tokens after a step, and returns the stage's pages with what it has stored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from podline.kernels.attention.rows import Rows
from podline.runner.batching.batch import Batch, SampleBatch
from podline.runner.batching.buckets import Bucket
from podline.runner.config import StageConfig
from podline.runner.kv.cache import Entry, KVCache, Place
from podline.runner.loading.weights import Weights
from podline.runner.models.dflash import DFlash
from podline.runner.models.eagle3 import Eagle3
from podline.runner.models.layers import Tokens, Vocabulary
from podline.runner.models.mixer import Context, Rotation
from podline.runner.models.mtp import Mtp
from podline.runner.programs import Flat, Programs
from podline.runner.sampling.draws import best
from podline.runner.sampling.history import TokenHistory
from podline.runner.sharding import BY_RANK, BY_RANK_AND_SHARD, WINDOWS_BY_SHARD
from podline.runner.spec.config import DFlashConfig, DraftModelConfig, EagleConfig, NgramConfig
from podline.runner.tensors import Extents, Frontier, JaxIntermediateTensors, activation_dtype
from podline.runner.token_split import TokenSplit

_Carry = tuple[jax.Array, jax.Array, Entry]  # tokens, hidden states, pages


class VerifiedStep(NamedTuple):
    """A step whose tokens are in the history and the Frontier. None of it has been read to the host."""

    bucket: Bucket
    batch: Batch
    page_tables: Any
    tensors: JaxIntermediateTensors
    history: TokenHistory
    frontier: Frontier
    sampled: SampleBatch | None  # None if the step only ran chunks of prompts


class Proposal(NamedTuple):
    tokens: Any  # [sampled rows, drafts]; -1 from where there is no guess
    logits: Any = None  # over the draft's own vocabulary


class NgramDrafter:
    """Guesses that the text goes on as it did when its last few tokens first appeared."""

    def __init__(self, config: NgramConfig, drafts: int, programs: Programs) -> None:
        self._config = config
        self._drafts = drafts
        self._run_lookup = programs.define(self._lookup)

    def propose(self, step: VerifiedStep, pages: KVCache) -> tuple[Proposal | None, KVCache]:
        if step.sampled is None:
            return None, pages
        size = step.bucket.sampled_rows
        return Proposal(self._run_lookup(size, step.history, step.frontier, step.sampled)), pages

    def _lookup(self, history: TokenHistory, frontier: Frontier, batch: SampleBatch) -> jax.Array:
        slots = batch.slots
        lines, lasts = (table.at[slots].get(mode="clip") for table in (history.tokens, frontier.positions))
        return jax.vmap(self._continuation)(lines, lasts)

    def _continuation(self, line: jax.Array, last: jax.Array) -> jax.Array:
        """After the longest match, and of those the earliest, which has the most tokens after it."""
        matching = jnp.arange(len(line)) < last
        lengths = jnp.zeros(len(line), jnp.int32)
        for back in range(self._config.longest):
            shifted = jnp.pad(line, (back, 0), constant_values=-1)[: len(line)]
            matching &= shifted == line[jnp.maximum(last - back, 0)]
            lengths += matching
        following = best(lengths) + 1 + jnp.arange(self._drafts)
        found = (lengths.max() >= self._config.shortest) & (following <= last)
        return jnp.where(found, line[following], -1)


class HeadDrafter:
    """Drafts with a head of one layer: an Eagle3 model, or the checkpoint's own MTP head.

    Its position p reads the target's hidden states at p and the token at p + 1. So it keeps the target's rows
    and page tables. What it stores for rejected tokens lies past the sequence's true end, and is overwritten.
    """

    def __init__(
        self, config: StageConfig, model: Flat[Eagle3 | Mtp], place: Place, programs: Programs
    ) -> None:
        self._config = config
        self._shape = config.draft_attentions[0]
        self._model = model
        self._place = place
        self._run_extend = programs.define(self._extend, (BY_RANK, BY_RANK_AND_SHARD), donate=(1,))
        self._run_draft = programs.define(
            self._draft, (Proposal(BY_RANK, WINDOWS_BY_SHARD), BY_RANK_AND_SHARD), donate=(1,)
        )

    def propose(self, step: VerifiedStep, pages: KVCache) -> tuple[Proposal | None, KVCache]:
        arrays, shared = self._model.arrays, (step.page_tables, step.frontier)
        pages, entry = list(pages), self._place.entry
        hidden, pages[entry] = self._run_extend(
            step.bucket.tokens, arrays, pages[entry], *shared, step.tensors, step.history, step.batch
        )
        if (sampled := step.sampled) is None:
            return None, pages
        proposal, pages[entry] = self._run_draft(
            step.bucket.sampled_rows, arrays, pages[entry], *shared, hidden, sampled
        )
        return proposal, pages

    def _tokens(self, live: jax.Array, size: int) -> Tokens:
        """An MTP head's block is like the target's."""
        splits = self._config.mtp and self._config.splits_tokens(size)
        return Tokens(live, None, TokenSplit(size if splits else 0))

    def _extend(
        self,
        arrays: list[jax.Array],
        pages: Entry,
        page_tables: jax.Array,
        frontier: Frontier,
        tensors: JaxIntermediateTensors,
        history: TokenHistory,
        batch: Batch,
    ) -> tuple[jax.Array, Entry]:
        """Runs over the step's tokens, and returns each row's state at the last one that was accepted."""
        model, extents, size = self._model.rebuild(arrays), tensors.extents, len(tensors.hidden)
        slots = batch.slots
        rows = Rows(batch.count, extents.bounds, extents.lengths, slots, page_tables[:, self._place.group])
        positions = extents.positions(size)
        context = Context(rows, Rotation.at(positions, self._shape), self._tokens(rows.bounds[-1:], size))
        tokens = history.read(slots[extents.locate(size)[0]], positions + 1)
        hidden, pages = model(tokens, model.read(tensors, context.tokens.live), pages, context)
        accepted = rows.bounds[1:] - 1 - (extents.lengths - frontier.positions[slots])
        return hidden[accepted.clip(0, size - 1)], pages

    def _draft(
        self,
        arrays: list[jax.Array],
        pages: Entry,
        page_tables: jax.Array,
        frontier: Frontier,
        hidden: jax.Array,
        sampled: SampleBatch,
    ) -> tuple[Proposal, Entry]:
        model, limits = self._model.rebuild(arrays), self._config.limits
        rows, is_live = sampled.rows, sampled.slots < limits.slots
        slots, live = jnp.where(is_live, sampled.slots, 0), is_live.sum(keepdims=True, dtype=jnp.int32)
        bounds = jnp.minimum(jnp.arange(len(rows) + 1), live)

        def guess(hidden: jax.Array) -> Proposal:
            logits = model.logits(hidden, live)
            return Proposal(model.to_target(best(logits)), logits)

        def go_on(carry: _Carry, offset: jax.Array) -> tuple[_Carry, Proposal]:
            tokens, hidden, pages = carry
            # Past the greatest length there is no page, and no draft will be asked for.
            positions = jnp.minimum(frontier.positions[slots] + offset, limits.max_model_len - 1)
            one_each = Rows(
                live, bounds, jnp.where(is_live, positions + 1, 0), slots, page_tables[:, self._place.group]
            )
            context = Context(one_each, Rotation.at(positions, self._shape), self._tokens(live, len(rows)))
            hidden, pages = model(tokens, hidden, pages, context)
            proposal = guess(hidden)
            return (proposal.tokens, hidden, pages), proposal

        first = guess(hidden[rows])
        carry = first.tokens, hidden[rows], pages
        (_, _, pages), rest = lax.scan(go_on, carry, jnp.arange(self._config.drafts - 1))
        joined = jax.tree.map(
            lambda one, more: jnp.concatenate([one[None], more]).swapaxes(0, 1), first, rest
        )
        return joined, pages


class BlockDrafter:
    """Drafts with DFlash, in one pass for all drafts. Its layers' pages are the target's last ones.

    What a block stores lies past the tokens that the target has run, and is overwritten once it runs them.
    """

    def __init__(
        self, config: StageConfig, model: Flat[DFlash], places: list[Place], programs: Programs
    ) -> None:
        assert isinstance(config.drafter, DFlashConfig)
        self._config, self._dflash = config, config.drafter
        self._shape, self._dtype = config.draft_attentions[0], activation_dtype(config, programs.mesh)
        self._model = model
        self._entries, self._group = [place.entry for place in places], places[0].group
        self._run_extend = programs.define(self._extend, BY_RANK_AND_SHARD, donate=(1,))
        self._run_draft = programs.define(
            self._draft, (Proposal(BY_RANK, WINDOWS_BY_SHARD), BY_RANK_AND_SHARD), donate=(1,)
        )

    def propose(self, step: VerifiedStep, pages: KVCache) -> tuple[Proposal | None, KVCache]:
        arrays, own, proposal = self._model.arrays, [pages[entry] for entry in self._entries], None
        own = self._run_extend(step.bucket.tokens, arrays, own, step.page_tables, step.tensors, step.batch)
        if step.sampled is not None:
            inputs = step.page_tables, step.frontier, step.sampled
            proposal, own = self._run_draft(step.bucket.sampled_rows, arrays, own, *inputs)
        updated = dict(zip(self._entries, own, strict=True))
        return proposal, [updated.get(entry, each) for entry, each in enumerate(pages)]

    def _extend(
        self,
        arrays: list[jax.Array],
        pages: KVCache,
        page_tables: jax.Array,
        tensors: JaxIntermediateTensors,
        batch: Batch,
    ) -> KVCache:
        extents = tensors.extents
        rows = Rows(batch.count, extents.bounds, extents.lengths, batch.slots, page_tables[:, self._group])
        rotation = Rotation.at(extents.positions(len(tensors.hidden)), self._shape)
        return self._model.rebuild(arrays).remember(
            tensors, pages, Context(rows, rotation, Tokens(rows.bounds[-1:]))
        )

    def _draft(
        self,
        arrays: list[jax.Array],
        pages: KVCache,
        page_tables: jax.Array,
        frontier: Frontier,
        sampled: SampleBatch,
    ) -> tuple[Proposal, KVCache]:
        model, limits, drafts = self._model.rebuild(arrays), self._config.limits, self._config.drafts
        is_live, block = sampled.slots < limits.slots, self._dflash.block_size(drafts)
        slots, live = jnp.where(is_live, sampled.slots, 0), is_live.sum(keepdims=True, dtype=jnp.int32)
        anchors, size = frontier.positions[slots], len(slots) * block
        # Past the greatest length there is no page.
        counts = jnp.where(is_live, (limits.max_model_len - anchors).clip(0, block), 0)
        extents = Extents(counts, anchors + counts, None, None)  # type: ignore[arg-type]
        rows = Rows(live, extents.bounds, extents.lengths, slots, page_tables[:, self._group])
        row, offset = extents.locate(size)
        tokens = jnp.where(offset == 0, frontier.tokens[slots[row], 0], self._dflash.mask_token)
        rotation = Rotation.at(extents.positions(size), self._shape)
        context = Context(rows, rotation, Tokens(rows.bounds[-1:]), extents.tokens_ahead(size))
        hidden, pages = model(model.embedding.embed(tokens, self._dtype), pages, context)
        guessing = jnp.arange(block - drafts, block)
        logits = model.logits(hidden[(rows.bounds[:-1, None] + guessing).ravel()], live * drafts)
        guesses = model.to_target(best(logits)).reshape(len(slots), drafts)
        guesses = jnp.where(guessing < counts[:, None], guesses, -1)
        return Proposal(guesses, logits.reshape(len(slots), drafts, -1)), pages


Drafter = NgramDrafter | HeadDrafter | BlockDrafter


def load_draft_model(
    weights: Weights,
    config: DraftModelConfig,
    borrow_embedding: Callable[[], Vocabulary],
    borrow_head: Callable[[], Vocabulary],
) -> Eagle3 | DFlash:
    if isinstance(config, DFlashConfig):
        return DFlash(weights, config, borrow_embedding, borrow_head)
    assert isinstance(config, EagleConfig)
    return Eagle3(weights, config, borrow_embedding)
