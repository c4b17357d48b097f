"""Turns the tensors that a layer asks for into arrays on the mesh, one shard at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from podline.kernels.backend import Backend
from podline.kernels.matmul.layout import pack, packed_shape
from podline.runner.config import LoraConfig, StageConfig
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import FLOATS, INTEGERS, Checkpoint
from podline.runner.loading.shards import Axis, ScaledMatrix, Tensors, join, shard_shape, whole_shape
from podline.runner.models.config import ModelConfig
from podline.runner.sharding import DATA, MODEL, AnyMesh, describe

__all__ = ["Axis", "Recipe", "Tensors", "Weights"]

HostArrays = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Recipe:
    """How a few arrays that belong together are made from a checkpoint."""

    stored_shapes: dict[str, tuple[int, ...]]
    specs: tuple[jax.ShapeDtypeStruct, ...]
    check: Callable[[Checkpoint], None]
    read: Callable[[Checkpoint, int], HostArrays]  # one shard of each

    def local_shards(self) -> list[tuple[int, jax.Device]]:
        spec = self.specs[0]
        places, rows = spec.sharding.addressable_devices_indices_map(spec.shape), _local_shape(spec)[0]
        return sorted((((index[0].start or 0) // rows, d) for d, index in places.items()), key=lambda x: x[0])

    def read_all(self, checkpoint: Checkpoint) -> Iterator[tuple[int, HostArrays]]:
        """Each of this host's shards, once."""
        shards = list(dict(self.local_shards()))
        return zip(shards, checkpoint.reader.map(partial(self.read, checkpoint), shards), strict=True)

    def put(self, shards: Iterable[tuple[int, HostArrays]]) -> tuple[jax.Array, ...]:
        places = self.local_shards()
        placed = [
            jax.block_until_ready(jax.device_put(arrays, device))
            for shard, arrays in shards
            for held, device in places
            if held == shard
        ]
        return tuple(
            jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, list(shards))
            for spec, shards in zip(self.specs, zip(*placed, strict=True), strict=True)
        )


Update = list[dict[int, HostArrays]]  # for each recipe, by shard


class Weights:
    """Without a checkpoint it gives abstract arrays, which are enough to compile with.
    On an abstract mesh it does too, once it has checked that the checkpoint holds what was asked for.

    Tensors that are asked for together are joined along their first axis, within each shard.
    `model` says which of them belong to the decoder's blocks, and how those are quantized.
    """

    def __init__(
        self,
        mesh: AnyMesh,
        dtype: str,
        backend: Backend,
        checkpoint: Checkpoint | None = None,
        model: ModelConfig | None = None,
        expert_parallel: bool = False,
        lora: LoraConfig | None = None,
    ) -> None:
        self.mesh = mesh
        self.dtype = jnp.dtype(dtype)
        self.backend = backend
        self.shards: int = mesh.shape[MODEL]
        self.expert_parallel = expert_parallel
        self.lora = lora
        self.is_abstract = checkpoint is None or isinstance(mesh, AbstractMesh)
        self.requested: dict[str, tuple[int, ...]] = {}
        self.distinct_bytes = 0  # of what was asked for, as if one device held it in its own type
        self.banks: list[Any] = []  # filled by the layers that take adapters
        self._model = model
        self._checkpoint = checkpoint and self._tie(checkpoint)
        self._held_once: list[tuple[str, str]] = []
        self._loaded: list[tuple[Recipe, tuple[Any, ...]]] = []

    @classmethod
    def of(
        cls, config: StageConfig, mesh: AnyMesh, backend: Backend, checkpoint: Checkpoint | None = None
    ) -> Self:
        return cls(mesh, config.dtype, backend, checkpoint, config.model, config.expert_parallel, config.lora)

    def has(self, name: str) -> bool:
        return self._checkpoint is None or name in self._checkpoint

    def can_share(self, one: str, other: str) -> bool:
        """Whether one array can stand for two tensors. If so, that must hold for later updates too."""
        if self._checkpoint and not self.is_abstract and not self._checkpoint.are_equal(one, other):
            return False
        self._held_once.append((one, other))
        return True

    def _tie(self, checkpoint: Checkpoint) -> Checkpoint:
        tied = self._model and self._model.tied_tensors
        return checkpoint.with_tied(*tied) if tied else checkpoint

    def in_blocks(self, tensors: Tensors) -> bool:
        return self._model is not None and min(tensors).startswith(f"{self._model.prefix}.layers.")

    def shard_shape(self, tensors: Tensors) -> tuple[int, ...]:
        return shard_shape(tensors, self.shards)

    def integers(self, name: str, size: int) -> Any:
        return self._load(self._plain({name: (Axis(size),)}, np.int32, kinds=INTEGERS))[0]

    def vector(self, tensors: Tensors) -> Any:
        """In float32 and as it is stored, whatever its shape."""
        return self._load(self._plain(tensors, np.float32))[0]

    def matrix(self, tensors: Tensors) -> Any:
        return self._load(self._packed(self._plain(tensors, self.dtype)))[0]

    def scaled_matrix(self, tensors: Tensors) -> tuple[Any, Any]:
        """With its scales, or None where it isn't quantized."""
        return self._load_with_scales(self._matrix(tensors))

    def expert_matrices(self, experts: Sequence[Tensors]) -> tuple[Any, Any]:
        """Like `scaled_matrix`, with a first axis for the experts that a device holds."""
        recipes = [self._matrix(tensors) for tensors in experts]
        if len({len(recipe.specs) for recipe in recipes}) > 1:
            raise SetupError(f"Only some of the experts beside {min(experts[0])} are quantized.")
        held = len(experts) // self.mesh.size if self.expert_parallel else len(experts)
        split = P((DATA, MODEL)) if self.expert_parallel else P(MODEL)

        def check(checkpoint: Checkpoint) -> None:
            for recipe in recipes:
                recipe.check(checkpoint)

        def read(checkpoint: Checkpoint, shard: int) -> HostArrays:
            own = recipes[shard * held :][:held] if self.expert_parallel else recipes
            each = checkpoint.reader.map(lambda recipe: recipe.read(checkpoint, shard), own)
            return tuple(map(np.stack, zip(*each, strict=True)))

        shapes = {name: shape for recipe in recipes for name, shape in recipe.stored_shapes.items()}
        specs = tuple(describe(self.mesh, (held, *_local_shape(s)), s.dtype, split) for s in recipes[0].specs)
        return self._load_with_scales(Recipe(shapes, specs, check, read))

    def read_update(self, checkpoint: Checkpoint) -> Update:
        """This host's shards of all that has been loaded, from another checkpoint. Nothing changes yet."""
        checkpoint = self._tie(checkpoint)
        for recipe, _ in self._loaded:
            recipe.check(checkpoint)
        for one, other in self._held_once:
            if not checkpoint.are_equal(one, other):
                raise SetupError(f"{one} and {other} differ, and the running model holds them as one.")
        update = []
        for recipe, _ in self._loaded:
            shards = dict(recipe.read_all(checkpoint))
            if not all(np.isfinite(array).all() for arrays in shards.values() for array in arrays):
                names = " or ".join(list(recipe.stored_shapes)[:3])
                raise SetupError(f"In {checkpoint.reader.place}, {names} holds numbers that aren't finite.")
            update.append(shards)
        return update

    def apply_update(self, update: Update) -> Iterator[tuple[jax.Array, jax.Array]]:
        """Each old array with its successor, a few at a time, since a device has no room for two models."""
        for index, (recipe, old) in enumerate(self._loaded):
            self._loaded[index] = recipe, recipe.put(update[index].items())
            yield from zip(old, self._loaded[index][1], strict=True)

    def _spec(self, tensors: Tensors, local_shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
        split = any(axis.split for axes in tensors.values() for axis in axes)
        return describe(self.mesh, local_shape, dtype, P(MODEL) if split else P())

    def _plain(self, tensors: Tensors, dtype: Any, kinds: tuple[str, ...] = FLOATS) -> Recipe:
        shapes = {name: whole_shape(axes) for name, axes in tensors.items()}

        def check(checkpoint: Checkpoint) -> None:
            for name, shape in shapes.items():
                checkpoint.require(name, shape, kinds)

        def read(checkpoint: Checkpoint, shard: int) -> HostArrays:
            return (join(tensors, shard, self.shards, dtype, checkpoint.read),)

        return Recipe(shapes, (self._spec(tensors, self.shard_shape(tensors), dtype),), check, read)

    def _matrix(self, tensors: Tensors) -> Recipe:
        quantization = self._model.quantization if self._model and self.in_blocks(tensors) else None
        covered = {bool(quantization and quantization.covers(n.removesuffix(".weight"))) for n in tensors}
        if len(covered) > 1:
            raise SetupError(f"{' and '.join(tensors)} run as one matrix, so all or none must be quantized.")
        if not (quantization and any(covered)):
            return self._packed(self._plain(tensors, self.dtype))
        matrix, (outputs, inputs) = (
            ScaledMatrix(tensors, quantization, self.shards),
            self.shard_shape(tensors),
        )
        specs = (
            self._spec(tensors, (outputs, inputs), quantization.dtype),
            self._spec(tensors, (outputs, matrix.runs), np.float32),
        )
        return self._packed(Recipe(matrix.stored_shapes, specs, matrix.check, matrix.read))

    def _packed(self, recipe: Recipe) -> Recipe:
        def repack(spec: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            outputs, inputs = _local_shape(spec)
            return describe(
                self.mesh, packed_shape(outputs, inputs, self.backend), spec.dtype, spec.sharding.spec
            )

        def read(checkpoint: Checkpoint, shard: int) -> HostArrays:
            return tuple(pack(matrix, self.backend) for matrix in recipe.read(checkpoint, shard))

        return Recipe(recipe.stored_shapes, tuple(map(repack, recipe.specs)), recipe.check, read)

    def _load_with_scales(self, recipe: Recipe) -> tuple[Any, Any]:
        values, *scales = self._load(recipe)
        return values, scales[0] if scales else None

    def _load(self, recipe: Recipe) -> tuple[Any, ...]:
        numbers = sum(
            math.prod(shape) for name, shape in recipe.stored_shapes.items() if name not in self.requested
        )
        self.distinct_bytes += numbers * min(recipe.specs[0].dtype.itemsize, self.dtype.itemsize)
        self.requested |= recipe.stored_shapes
        if (checkpoint := self._checkpoint) is not None:
            recipe.check(checkpoint)
        if checkpoint is None or self.is_abstract:
            return recipe.specs
        arrays = recipe.put(recipe.read_all(checkpoint))
        self._loaded.append((recipe, arrays))
        return arrays


def _local_shape(spec: jax.ShapeDtypeStruct) -> tuple[int, ...]:
    return spec.sharding.shard_shape(spec.shape)
