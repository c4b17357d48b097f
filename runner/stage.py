"""One stage's computation: its layers, its pages, and on the last stage the sampler."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from podline.kernels import native
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.recurrent.route import Route, plan_route
from podline.runner.batching.batch import Batch, PaddedStep, Padding, Slots, resolve_inputs
from podline.runner.batching.buckets import Bucket, Buckets
from podline.runner.batching.page_tables import PageTables
from podline.runner.batching.plan import Masks, StepPlan
from podline.runner.config import StageConfig
from podline.runner.kv.cache import KVCache, PageLayout
from podline.runner.kv.spec import Recurrent
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.loading.weights import Update, Weights
from podline.runner.lora.adapter_slots import Adapters
from podline.runner.models.branches import pack_streams, summarize, unpack_streams
from podline.runner.models.decoder import Head, Trunk, lend_embedding, load_model
from podline.runner.models.dflash import DFlash
from podline.runner.models.eagle3 import Eagle3
from podline.runner.models.layers import Tokens
from podline.runner.models.mixer import AnyContext, Context, MlpContext, RecurrentContext, Rotation
from podline.runner.models.mixer_config import AttentionConfig, RecurrentConfig
from podline.runner.models.mtp import Mtp
from podline.runner.pooling.pooler import PendingVectors, Pooler
from podline.runner.programs import Flat, Programs
from podline.runner.routed_experts import ExpertReader, side_by_side, store_choices
from podline.runner.sampling.sampler import PendingResult, Sampler, Windows
from podline.runner.sharding import BY_RANK_AND_SHARD, WINDOWS_BY_SHARD, AnyMesh, join_shards, own_shard
from podline.runner.spec.config import NgramConfig
from podline.runner.spec.drafters import (
    BlockDrafter,
    Drafter,
    HeadDrafter,
    NgramDrafter,
    VerifiedStep,
    load_draft_model,
)
from podline.runner.tensors import (
    TENSORS_SHARDING,
    Extents,
    Frontier,
    JaxIntermediateTensors,
    activation_dtype,
    describe_frontier,
    describe_tensors,
)
from podline.runner.token_split import TokenSplit
from podline.runner.vision.inputs import Features, ImageInputs
from podline.runner.vision.store import ImageStore, load_encoder

Inflow = Frontier | JaxIntermediateTensors
Pending = PendingResult | PendingVectors


class Stage:
    """Without a checkpoint the stage is abstract: warming it up compiles its programs and runs none."""

    def __init__(
        self,
        config: StageConfig,
        mesh: AnyMesh,
        backend: Backend,
        checkpoint: Checkpoint | None,
        draft_checkpoint: Checkpoint | None = None,
    ) -> None:
        self.config = config
        self.mesh = mesh
        self.backend = backend
        self.buckets = Buckets(config)
        self.layout = PageLayout.of(config, backend)
        invariant = config.batch_invariant or backend == Backend.NATIVE  # There it costs next to nothing.
        self.programs = Programs(mesh, checkpoint is None, invariant)
        self.pages: KVCache = []
        self._pool_pages = 0

        self._weights = Weights.of(config, mesh, backend, checkpoint)
        self._draft_weights: list[Weights] = []
        self._modules: list[Flat[Any]] = []
        trunk, head = load_model(self._weights, config.model, config.layers)
        self._trunk = self._hold(trunk)
        self.images: ImageStore | None = None
        if config.vision:
            encoder = self._hold(load_encoder(self._weights, config.vision, config.model.hidden_size))
            self.images = ImageStore(config, encoder, self.programs)
        self._slots = Slots(config)
        self._page_tables = PageTables(config, self.programs)
        self._shape: tuple[bytes, bytes, Bucket] | None = None  # of the last step
        self._on_host: PaddedStep | None = None
        self._step: PaddedStep | None = None  # the same, or its copy on the devices
        self._windows: jax.Array | None = None
        outputs = TENSORS_SHARDING, WINDOWS_BY_SHARD, BY_RANK_AND_SHARD
        self._run_layers = self.programs.define(self._layers, outputs, (1,))
        self._sampler = self._pooler = self.drafter = None
        if isinstance(head, Head):
            self._sampler = Sampler(config, self.programs, self._hold(head))
            self.drafter = self._load_drafter(trunk, head, draft_checkpoint)
        elif head:
            self._pooler = Pooler(config, self.programs, self._hold(head))
        self._experts: ExpertReader | None = None
        if config.returns_experts and config.is_last:
            self._experts = ExpertReader(
                config, self.layout.places[len(config.model.cache_specs)], self.programs
            )
        self.adapters: Adapters | None = None
        if config.lora:
            self.adapters = Adapters(config, config.lora, self._weights.banks, self.programs, self._replace)
        self._settle_weights()

    def _hold(self, module: Any) -> Flat[Any]:
        self._modules.append(Flat(module))
        return self._modules[-1]

    def _replace(self, successors: Iterable[tuple[jax.Array, jax.Array]]) -> None:
        for old, new in successors:
            for module in self._modules:
                module.replace(old, new)

    def _settle_weights(self) -> None:
        if self.backend == Backend.NATIVE and not self.programs.abstract:
            native.use_huge_pages(
                array for module in self._modules for array in module.arrays if not array.is_deleted()
            )

    def _load_drafter(self, trunk: Trunk, head: Head, checkpoint: Checkpoint | None) -> Drafter | None:
        config = self.config
        if isinstance(config.drafter, NgramConfig):
            return NgramDrafter(config.drafter, config.drafts, self.programs)
        model: Eagle3 | DFlash | Mtp
        borrow = partial(lend_embedding, self._weights, config.model, trunk, head)
        if config.mtp:
            model = Mtp(self._weights, config.model, config.mtp, borrow(), head)
        elif draft := config.draft_model:
            weights = Weights(self.mesh, config.dtype, self.backend, checkpoint, draft.model)
            self._draft_weights.append(weights)
            model = load_draft_model(weights, draft, borrow, lambda: head.vocabulary)
        else:
            return None
        places = [self.layout.places[layer] for layer in config.cache_layers[-len(config.draft_attentions) :]]
        if isinstance(model, DFlash):
            return BlockDrafter(config, self._hold(model), places, self.programs)
        return HeadDrafter(config, self._hold(model), places[0], self.programs)

    def read_update(self, checkpoint: Checkpoint, changes: Sequence[Checkpoint] | None = None) -> Update:
        """Into the host's memory. Steps may run meanwhile."""
        return self._weights.read_update(checkpoint, changes)

    def apply_update(self, update: Update) -> None:
        self._replace(self._weights.apply_update(update))
        self._settle_weights()

    def park_weights(self, keeps_copy: bool) -> None:
        """No update brings a draft model's, so those are always kept."""
        self._weights.park(keeps_copy)
        for weights in self._draft_weights:
            weights.park(keeps_copy=True)

    @property
    def lacks_weights(self) -> bool:
        return bool(self._weights.lacking)

    def read_lacking(self, checkpoint: Checkpoint) -> Update:
        return self._weights.read_lacking(checkpoint)

    def unpark_weights(self) -> None:
        for weights in self._weights, *self._draft_weights:
            self._replace(weights.unpark())
        self._settle_weights()

    def free_pages(self) -> None:
        pages, self.pages = self.pages, []
        jax.tree.map(lambda array: array.delete(), pages)

    def restore_pages(self) -> None:
        if not self.pages:
            self.allocate(self._pool_pages)

    @property
    def resident(self) -> list[Any]:
        """What the devices hold for good, pages aside."""
        held = [self._page_tables.ids, *(array for module in self._modules for array in module.arrays)]
        held += self._sampler.state if self._sampler else []
        held += [self.images.cache] if self.images else []
        return list({id(array): array for array in held}.values())

    @property
    def resident_bytes(self) -> int:
        """On each device."""
        sizes = (jax.ShapeDtypeStruct(a.sharding.shard_shape(a.shape), a.dtype) for a in self.resident)
        return sum(size.size * size.dtype.itemsize for size in sizes)

    def allocate(self, pages: int) -> None:
        """On the devices themselves, since a pool may be larger than the host's memory."""

        def empty_pool() -> KVCache:
            return jax.tree.map(lambda x: jnp.zeros(x.sharding.shard_shape(x.shape), x.dtype), described)

        self._pool_pages = pages
        self.pages = described = self.layout.describe(self.mesh, pages)
        if not self.programs.abstract:
            self.pages = self.programs.define(empty_pool, BY_RANK_AND_SHARD)(pages)

    def describe_inflow(self, bucket: Bucket) -> Inflow:
        if self.config.is_first:
            return describe_frontier(self.config, self.mesh)
        return describe_tensors(self.config, self.mesh, bucket.tokens, self.config.layers.start)

    def rehearse(self, bucket: Bucket) -> None:
        """Send the empty plan down the path that every step takes."""
        plan = StepPlan()
        if bucket == self.buckets.all()[0]:
            for part in self.adapters, self.images:
                if part:
                    part.rehearse()
        tensors = self.forward(plan, bucket, self.programs.zeros(self.describe_inflow(bucket)))
        if self.config.is_last:
            self.sample(plan, bucket, tensors, None)
        jax.block_until_ready(tensors)

    def forward(self, plan: StepPlan, bucket: Bucket, inflow: Inflow) -> JaxIntermediateTensors:
        """Launches the layers. `inflow` need not have arrived yet."""
        if plan.new_pages or bucket.rehearsal:
            self._page_tables.add(plan.new_pages, bucket.rehearsal)
        self._pad(plan, bucket)
        on_host, step = self._on_host, self._step
        assert on_host and step
        if self.images and plan.encoder_work:
            self.images.take(plan.encoder_work)
        images = ImageInputs.of(on_host.batch, self._slots, self.config, self.images)
        inputs = step.batch, self._page_tables.ids, step.adapter_slots, images, inflow
        tensors, self._windows, self.pages = self._run_layers(
            bucket.tokens, self._trunk.arrays, self.pages, *inputs
        )
        return tensors

    def sample(
        self, plan: StepPlan, bucket: Bucket, tensors: JaxIntermediateTensors, masks: Masks | None
    ) -> tuple[Frontier, Pending]:
        """Launches the rest of the step that `forward` began."""
        assert self._step, "`forward` comes first"
        sampler, padded = self._sampler, self._step
        if self._pooler:
            return self._pooler.frontier, self._pooler.run(plan, padded.padding, bucket, tensors)
        assert sampler, "only the last stage samples"
        windows = Windows(self._windows, tensors.packed_extents)
        result = sampler.run(plan.admissions, padded, tensors, windows, masks)
        if self._experts:
            result.experts = self._experts.read(self.pages, self._page_tables.ids, padded, windows)
        if self.drafter:
            step = VerifiedStep(
                bucket,
                padded.batch,
                self._page_tables.ids,
                tensors,
                sampler.history,
                sampler.frontier,
                result.batch,
            )
            proposal, self.pages = self.drafter.propose(step, self.pages)
            if proposal:
                sampler.adopt(proposal.tokens, bucket, result)
        return sampler.frontier, result

    def _pad(self, plan: StepPlan, bucket: Bucket) -> None:
        """Most decode steps have the rows of the one before. Those pad nothing, and soon upload nothing."""
        table, last = plan.rows.table, self._on_host
        # The Frontier says where a row that continues starts, so the plan's `starts` don't count.
        before, self._shape = self._shape, (table[0].tobytes(), table[2:].tobytes(), bucket)
        is_repeat = before == self._shape and not (plan.admissions or bucket.rehearsal)
        if is_repeat and last and last.padding.all_continue:
            if self._step is last:
                arrays = jax.tree.map(self.programs.put, last[2:])
                self._step = PaddedStep(last.padding, bucket, *arrays)
            return
        self._slots.update(plan)
        padding, samples = Padding(plan.rows, self._slots, self.config), plan.samples or bucket.rehearsal
        self._on_host = self._step = PaddedStep(
            padding,
            bucket,
            padding.batch(bucket.tokens),
            padding.sample_batch(bucket.sampled_rows) if self._sampler and samples else None,
            self.adapters.assign(plan.rows.slots, self._slots) if self.adapters else None,
        )

    def _layers(
        self,
        arrays: list[jax.Array],
        pages: KVCache,
        batch: Batch,
        page_tables: jax.Array,
        adapter_slots: jax.Array | None,
        images: ImageInputs,
        inflow: Any,
    ) -> tuple[JaxIntermediateTensors, jax.Array | None, KVCache]:
        trunk, config, size = self._trunk.rebuild(arrays), self.config, len(batch.tokens)
        ids, extents = resolve_inputs(batch, inflow) if config.is_first else (None, inflow.extents)
        tokens = Tokens(
            extents.bounds[-1:],
            None if adapter_slots is None else adapter_slots[batch.slots][extents.locate(size)[0]],
            split := TokenSplit(size if config.splits_tokens(size) else 0),
        )
        positions, features = images.positions(batch, extents), images.features(batch, extents)
        ahead = extents.tokens_ahead(size) if config.model.encoder else images.tokens_ahead(batch, extents)
        hidden, block_inputs = self._receive(trunk, ids, positions, tokens, features, inflow)

        rows = [
            Rows(batch.count, extents.bounds, extents.lengths, batch.slots, tables)
            for tables in jnp.unstack(page_tables, axis=1)
        ]
        rotation_for = cache(partial(Rotation.at, positions))
        route_for = cache(partial(self._route, batch, extents, rows[-1]))
        aux, pages = () if config.is_first else inflow.aux, list(pages)
        picks_into = config.model.picks_into
        picks = join_shards(inflow.picks)[:, :count] if (count := picks_into(config.layers.start)) else None

        def context_of(layer: int, tables: list[Rows]) -> AnyContext:
            match mixer := config.model.blocks[layer].attention:
                case AttentionConfig():
                    hashed = ids if layer < config.model.hashed_layers else None
                    return Context(
                        tables[0], rotation_for(mixer), tokens, ahead, picks, (*tables[1:],), hashed
                    )
                case RecurrentConfig():
                    return RecurrentContext(route_for(mixer.cache_spec), tokens)
            return MlpContext(tokens)

        stream, chosen = unpack_streams(hidden, config.model.hidden_size), []
        for layer, block in zip(config.layers, trunk.blocks, strict=True):
            if layer in config.aux_layers:
                aux += (split.to_columns(summarize(stream, config.model)),) * config.aux_layers.count(layer)
            places, own_input = self.layout.places_of(layer), block_inputs.pop(0) if block_inputs else None
            with jax.named_scope(f"layer_{layer}"):
                cuts = [place.cut(pages[place.entry], rows[place.group]) for place in places]
                own, context = [each for each, _ in cuts], context_of(layer, [each for _, each in cuts])
                stream, updated, picks, experts = block(
                    stream, own[0] if len(own) == 1 else own, context, own_input
                )
                for place, each in zip(places, [updated] if len(own) == 1 else updated, strict=True):
                    pages[place.entry] = place.join(each)
            picks = picks if picks_into(layer + 1) else None
            chosen.append(experts)
        hidden = pack_streams(stream) if trunk.confluence is None else trunk.confluence(stream)
        to_come = own_shard(jnp.concatenate(block_inputs, axis=1)) if block_inputs else None
        lent = (
            None if picks is None else own_shard(jnp.pad(picks, ((0, 0), (0, -picks.shape[1] % config.tp))))
        )
        packed, experts = jnp.stack(extents, axis=1), None
        if config.returns_experts:
            experts = split.gather(side_by_side(chosen, len(hidden), config))
            experts = experts if config.is_first else jnp.hstack([inflow.experts, experts])
        if self._experts:
            entry, group, *_ = self._experts.place
            pages[entry], experts = store_choices(experts, pages[entry], rows[group]), None
        tensors = JaxIntermediateTensors(split.to_columns(hidden), packed, aux, to_come, lent, experts)
        if not self._sampler:
            return tensors, None, pages
        # The barrier keeps XLA from computing the hidden states a second time, and rounding them otherwise.
        tensors = jax.lax.optimization_barrier(tensors)
        return tensors, Windows.pick(tensors, config.window), pages

    def _route(self, batch: Batch, extents: Extents, rows: Rows, spec: Recurrent) -> Route:
        """No state takes in a token that may be rejected, or that another replica will run again."""
        config = self.config
        return plan_route(
            rows,
            extents.accepted,
            batch.samples if config.hands_over else extents.drafts,
            tokens=len(batch.tokens),
            page_size=config.limits.page_size,
            taps=spec.taps,
            drafts=config.drafts,
        )

    def _receive(
        self,
        trunk: Trunk,
        ids: Any,
        positions: jax.Array,
        tokens: Tokens,
        features: Features | None,
        inflow: Any,
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The hidden states that this stage starts from, and the inputs of each block from here on."""
        config, split, inputs = self.config, tokens.split, None
        sizes = config.block_input_sizes(config.layers.start)
        if trunk.embedding is None:
            hidden = split.from_columns(inflow.hidden)
            inputs = join_shards(inflow.block_inputs) if sizes else None
        else:
            hidden = trunk.embedding(ids, positions, tokens, activation_dtype(config, self.mesh))
            if features:
                own, deep = jnp.split(features.values.astype(hidden.dtype), [hidden.shape[1]], axis=1)
                hidden = jnp.where(split.own(features.in_image)[:, None], split.own(own), hidden)
                inputs = deep[:, : sum(sizes)]
                ids = jnp.where(features.in_image, config.model.image_input_token, ids)
            if trunk.block_inputs:
                inputs = trunk.block_inputs(ids, split.gather(hidden), tokens.live)
        return hidden, jnp.split(inputs, len(sizes), axis=1) if sizes and inputs is not None else []
