"""One stage's computation: its layers, its pages, and on the last stage the outlet."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from podline.kernels.backend import Backend
from podline.kernels.rows import Rows
from podline.runner import inlet
from podline.runner.batch import Batch, Padding
from podline.runner.buckets import Bucket, Buckets
from podline.runner.checkpoint import Checkpoint
from podline.runner.config import StageConfig
from podline.runner.kv_cache import KVCache, PageLayout
from podline.runner.models.dense import load_embedding, load_model
from podline.runner.models.eagle3 import OWN_EMBEDDING, Eagle3
from podline.runner.models.layers import Context, Rotation
from podline.runner.outlet import Outlet, PendingResult
from podline.runner.plan import Masks, StepPlan
from podline.runner.programs import Flat, Programs
from podline.runner.sharding import BY_RANK_AND_SHARD, join_shards, own_shard, put, zeros
from podline.runner.slots import Slots
from podline.runner.spec.config import NgramConfig
from podline.runner.spec.drafter import Drafter, VerifiedStep
from podline.runner.spec.eagle import EagleDrafter
from podline.runner.spec.ngram import NgramDrafter
from podline.runner.tensors import (
    TENSORS_SHARDING,
    Frontier,
    JaxIntermediateTensors,
    activation_dtype,
    describe_frontier,
    describe_tensors,
)
from podline.runner.weights import Weights

Inflow = Frontier | JaxIntermediateTensors


class Stage:
    """Without a checkpoint the stage is abstract: warming it up compiles its programs and runs none."""

    def __init__(
        self,
        config: StageConfig,
        mesh: Mesh,
        backend: Backend,
        checkpoint: Checkpoint | None,
        draft_checkpoint: Checkpoint | None = None,
    ) -> None:
        self.config = config
        self.mesh = mesh
        self.backend = backend
        self.buckets = Buckets(config)
        self.layout = PageLayout.of(config)
        self.programs = Programs(mesh, abstract=checkpoint is None)
        self.pages: KVCache = []
        self._zeros: Callable[[Any], Any] = zeros if checkpoint else lambda specs: specs

        weights = Weights(mesh, config.dtype, backend, checkpoint)
        trunk, head = load_model(weights, config.model, config.layers)
        self._trunk = Flat(trunk)
        self._slots = Slots(config)
        self._page_tables: Any = None
        self._run_layers = self.programs.define(self._layers, (TENSORS_SHARDING, BY_RANK_AND_SHARD), (1,))
        self._outlet = Outlet(config, self.programs, head, self._zeros) if head else None
        self.drafter: Drafter | None = None
        if head and isinstance(config.drafter, NgramConfig):
            self.drafter = NgramDrafter(config.drafter, config.drafts, self.programs)
        elif head and (eagle := config.eagle):
            draft_weights = Weights(mesh, config.dtype, backend, draft_checkpoint)
            borrowed = None
            if not draft_weights.has(f"{OWN_EMBEDDING}.weight"):
                held = head.vocabulary if config.model.tied_embeddings else trunk.embedding
                borrowed = held or load_embedding(weights, config.model)
            self.drafter = EagleDrafter(config, eagle, Eagle3(draft_weights, eagle, borrowed), self.programs)

    @property
    def resident_bytes(self) -> int:
        """What each device holds for good, pages aside."""
        held = self._trunk.arrays + [
            a for part in (self._outlet, self.drafter) if part for a in part.resident
        ]
        distinct = {id(array): array for array in held}.values()
        sizes = (jax.ShapeDtypeStruct(a.sharding.shard_shape(a.shape), a.dtype) for a in distinct)
        return sum(size.size * size.dtype.itemsize for size in sizes)

    def allocate(self, pages: int) -> None:
        self.pages = self._zeros(self.layout.describe(self.mesh, pages))

    def describe_inflow(self, bucket: Bucket) -> Inflow:
        if self.config.is_first:
            return describe_frontier(self.config, self.mesh)
        return describe_tensors(self.config, self.mesh, bucket.tokens, self.config.layers.start)

    def rehearse(self, bucket: Bucket) -> None:
        """Send the empty plan down the path that every step takes."""
        plan = StepPlan()
        tensors = self.forward(plan, bucket, self._zeros(self.describe_inflow(bucket)))
        if self.config.is_last:
            self.sample(plan, bucket, tensors, None)
        jax.block_until_ready(tensors)

    def forward(self, plan: StepPlan, bucket: Bucket, inflow: Inflow) -> JaxIntermediateTensors:
        """Launches the layers. `inflow` need not have arrived yet."""
        self._slots.update(plan)
        if plan.new_pages or self._page_tables is None:
            tables = self._slots.page_tables.copy()  # On the CPU, the device would see later changes.
            self._page_tables = tables if self.programs.abstract else put(self.mesh, tables)
        self._padding = Padding(plan, self._slots, self.config)
        self._batch = self._padding.batch(bucket.tokens)
        own = slice(len(self.config.layers))
        tensors, self.pages[own] = self._run_layers(
            bucket.tokens, self._trunk.arrays, self.pages[own], self._batch, self._page_tables, inflow
        )
        return tensors

    def sample(
        self, plan: StepPlan, bucket: Bucket, tensors: JaxIntermediateTensors, masks: Masks | None
    ) -> tuple[Frontier, PendingResult]:
        """Launches the rest of the step that `forward` began."""
        outlet = self._outlet
        assert outlet is not None, "only the last stage samples"
        result = outlet.run(plan, self._padding, bucket, tensors, masks)
        if self.drafter:
            step = VerifiedStep(
                bucket, self._batch, self._page_tables, tensors, outlet.history, outlet.frontier, result.batch
            )
            drafters = slice(len(self.config.layers), None)
            proposal, self.pages[drafters] = self.drafter.propose(step, self.pages[drafters])
            if proposal:
                outlet.adopt(proposal.tokens, bucket, result)
        return outlet.frontier, result

    def _layers(
        self, arrays: list[jax.Array], pages: KVCache, batch: Batch, page_tables: jax.Array, inflow: Any
    ) -> tuple[JaxIntermediateTensors, KVCache]:
        trunk, model = self._trunk.rebuild(arrays), self.config.model
        if trunk.embedding is not None:
            tokens, extents = inlet.resolve(batch, inflow)
            hidden = trunk.embedding.embed(tokens, activation_dtype(self.config, self.mesh))
        else:
            hidden, extents = join_shards(inflow.hidden), inflow.extents
        rows = Rows(batch.count, extents.bounds, extents.lengths, batch.slots, page_tables)
        rotation = Rotation.at(extents.positions(len(hidden)), model)
        context = Context(rows, rotation, live=rows.bounds[-1:])
        aux, written = () if self.config.is_first else inflow.aux, []
        for layer, block, layer_pages in zip(self.config.layers, trunk.blocks, pages, strict=True):
            aux += (own_shard(hidden),) * self.config.aux_layers.count(layer)
            hidden, layer_pages = block(hidden, layer_pages, context)
            written.append(layer_pages)
        return JaxIntermediateTensors(own_shard(hidden), jnp.stack(extents, axis=1), aux), written
