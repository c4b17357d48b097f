"""Turns the tensors that a layer asks for into arrays on the mesh, one shard at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from podline.kernels.backend import Backend
from podline.kernels.matmul.layout import pack, packed_shape
from podline.runner.config import LoraConfig, StageConfig
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import FLOATS, INTEGERS, Checkpoint
from podline.runner.loading.files import is_finite
from podline.runner.loading.naming import as_first_expert
from podline.runner.loading.nibbles import NibbleMatrix, cheapest_split
from podline.runner.loading.quantization import Quantization
from podline.runner.loading.shards import (
    Axis,
    Matrix,
    ScaledMatrix,
    Tensors,
    fused,
    join,
    one_unit,
    shard_shape,
    whole_shape,
)
from podline.runner.models.config import ModelConfig
from podline.runner.sharding import DATA, MODEL, AnyMesh, describe

__all__ = ["Axis", "Matrix", "Recipe", "Tensors", "Weights", "fused", "one_unit"]

Arrays = Any  # one array, or a tree of them


@dataclass(frozen=True)
class Recipe:
    """How a few arrays that belong together are made from a checkpoint."""

    stored_shapes: dict[str, tuple[int, ...]]
    size: float  # in bytes, as if one device held it all
    specs: Arrays
    check: Callable[[Checkpoint], None]
    read: Callable[[Checkpoint, int], Arrays]  # one shard of each, on the host

    def local_shards(self) -> list[tuple[int, jax.Device]]:
        spec = jax.tree.leaves(self.specs)[0]
        places, rows = spec.sharding.addressable_devices_indices_map(spec.shape), _local_shape(spec)[0]
        return sorted((((index[0].start or 0) // rows, d) for d, index in places.items()), key=lambda x: x[0])

    def read_all(self, checkpoint: Checkpoint) -> Iterator[tuple[int, Arrays]]:
        """Each of this host's shards, once."""
        shards = list(dict(self.local_shards()))
        read = checkpoint.reader.map(partial(self.read, checkpoint), shards)
        for shard, arrays in zip(shards, read, strict=True):
            if not all(map(is_finite, jax.tree.leaves(arrays))):
                names = " or ".join(list(self.stored_shapes)[:3])
                raise SetupError(f"In {checkpoint.reader.place}, {names} holds numbers that aren't finite.")
            yield shard, arrays

    def is_in(self, checkpoint: Checkpoint) -> bool:
        """Whether that stores any of its tensors, quantized or not."""
        plain = (f"{name.rpartition('.')[0]}.weight" for name in self.stored_shapes)
        return any(map(checkpoint.stores, {*self.stored_shapes, *plain}))

    def fetch(self, arrays: Arrays) -> dict[int, Arrays]:
        """What `put` takes."""

        def part_on(device: jax.Device, array: jax.Array) -> np.ndarray:
            return np.asarray(next(each.data for each in array.addressable_shards if each.device == device))

        return {
            shard: jax.tree.map(partial(part_on, device), arrays)
            for shard, device in dict(self.local_shards()).items()
        }

    def put(self, shards: Iterable[tuple[int, Arrays]]) -> Arrays:
        places = self.local_shards()
        placed = [
            jax.block_until_ready(jax.device_put(arrays, device))
            for shard, arrays in shards
            for held, device in places
            if held == shard
        ]
        return jax.tree.map(
            lambda spec, *parts: jax.make_array_from_single_device_arrays(
                spec.shape, spec.sharding, list(parts)
            ),
            self.specs,
            *placed,
        )


Update = dict[int, dict[int, Arrays]]  # by recipe, and then by shard


class _Widened(NamedTuple):
    """Reads a tensor as floats, whether or not the checkpoint has it quantized.

    It is for what the devices hold in 16 or 32 bits, such as a router, or a matrix that joins a plain one.
    """

    checkpoint: Checkpoint
    quantization: Quantization | None

    def format_of(self, name: str) -> Quantization | None:
        if not (self.quantization and name.endswith(".weight")):
            return None
        return self.quantization.stored_format(name.removesuffix(".weight"), self.checkpoint.stores)

    def __contains__(self, name: object) -> bool:
        return str(name) in self.checkpoint or self.format_of(str(name)) is not None

    def require(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...] = FLOATS) -> None:
        if matrix := self._quantized(name, shape):
            matrix.check(self.checkpoint)
        else:
            self.checkpoint.require(name, shape, kinds)

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
        if matrix := self._quantized(name, shape):
            return matrix.widen(self.checkpoint, name, index[0])[:, *index[1:]]
        return self.checkpoint.read(name, index)

    def are_equal(self, one: str, other: str) -> bool:
        if (stored := self.format_of(one)) != self.format_of(other):
            return False
        return all(
            self.checkpoint.are_equal(one.removesuffix("weight") + part, other.removesuffix("weight") + part)
            for part in (stored.parts if stored else ["weight"])
        )

    def _quantized(self, name: str, shape: tuple[int, ...]) -> NibbleMatrix | ScaledMatrix | None:
        if len(shape) != 2 or not (stored := self.format_of(name)):
            return None
        whole = {name: tuple(map(Axis, shape))}
        if stored.has_nibbles:
            return NibbleMatrix(whole, stored, 1, Backend.PLAIN)
        return ScaledMatrix(whole, stored, 1)


class Weights:
    """Without a checkpoint it gives abstract arrays, which are enough to compile with.
    On an abstract mesh it does too, once it has checked that the checkpoint holds what was asked for.

    Tensors that are asked for together are joined along their first axis, within each shard.
    `model` says which of them belong to the decoder's blocks, and how those are quantized.
    Every other matrix is held in `dtype`, and widened to it if it is stored quantized.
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
        self._checkpoint = checkpoint and self._view(checkpoint)
        self._held_once: list[tuple[str, str]] = []
        self._loaded: list[tuple[Recipe, Arrays]] = []
        self._parked: Update | None = None  # while the devices have none

    @classmethod
    def of(
        cls, config: StageConfig, mesh: AnyMesh, backend: Backend, checkpoint: Checkpoint | None = None
    ) -> Self:
        return cls(mesh, config.dtype, backend, checkpoint, config.model, config.expert_parallel, config.lora)

    def has(self, name: str) -> bool:
        return self._checkpoint is None or name in self._widened(self._checkpoint)

    def stores(self, name: str) -> bool:
        """Unlike `has`, this is false where there are no files to look at."""
        return self._checkpoint is not None and self._checkpoint.stores(name)

    def can_share(self, one: str, other: str) -> bool:
        """Whether one array can stand for two tensors. If so, that must hold for later updates too."""
        checkpoint = self._checkpoint
        if checkpoint and not self.is_abstract and not self._widened(checkpoint).are_equal(one, other):
            return False
        self._held_once.append((one, other))
        return True

    def _view(self, checkpoint: Checkpoint) -> Checkpoint:
        if (model := self._model) is None:
            return checkpoint
        checkpoint = checkpoint.with_naming(model.naming).with_stacks(
            model.hidden_size, model.transposed_experts
        )
        return checkpoint.with_tied(*model.tied_tensors) if model.tied_tensors else checkpoint

    def _widened(self, checkpoint: Checkpoint) -> _Widened:
        return _Widened(checkpoint, self._model.quantization if self._model else None)

    def in_blocks(self, tensors: Tensors) -> bool:
        in_layers = self._model is not None and min(tensors).startswith(f"{self._model.block_prefix}.")
        return in_layers and not self._in_mtp(tensors)

    def _in_mtp(self, tensors: Tensors) -> bool:
        return bool(self._model and self._model.mtp and min(tensors).startswith(f"{self._model.mtp.block}."))

    def narrows_inputs(self, *experts: Tensors) -> bool:
        """Whether the activations that meet this matrix are quantized to its type."""
        quantization = self._quantization_of(_together(experts))
        return bool(quantization and quantization.activations)

    def shard_shape(self, tensors: Tensors) -> tuple[int, ...]:
        return shard_shape(tensors, self.shards)

    def inner_axis(self, size: int) -> Axis:
        """The split of an MLP's inner size, which is the inputs of its last matrix."""
        quantization = self._model and self._model.quantization
        if quantization and quantization.nibbles:
            return cheapest_split(size, self.shards, quantization.nibbles)
        return Axis(size, split=True)

    def integers(self, name: str, shape: tuple[int, ...], allowed: range | None = None) -> Any:
        recipe = self._plain({name: tuple(map(Axis, shape))}, np.int32, kinds=INTEGERS)

        def read(checkpoint: Checkpoint, shard: int) -> Arrays:
            values = recipe.read(checkpoint, shard)
            if allowed and not allowed.start <= values.min() <= values.max() < allowed.stop:
                raise SetupError(f"{name} holds numbers that aren't from {allowed[0]} to {allowed[-1]}.")
            return values

        return self._load(replace(recipe, read=read))

    def by_head(self, name: str, heads: Axis) -> nnx.Param:
        """A number for each head. Kimi's checkpoints have them with three more axes, or padded."""
        recipe = self._plain({name: (heads,)}, np.float32)

        def check(checkpoint: Checkpoint) -> None:
            shape = checkpoint.shape(name)
            fits = shape == (1, 1, heads.size, 1) or (len(shape) == 1 and shape[0] > heads.size)
            checkpoint.require(name, shape if fits else (heads.size,))

        def read(checkpoint: Checkpoint, shard: int) -> Arrays:
            return checkpoint.read(name).ravel()[heads.shard(shard, self.shards)].astype(np.float32)

        return nnx.Param(self._load(replace(recipe, check=check, read=read)))

    def scalar(self, name: str) -> Any:
        """As a vector of one number."""
        recipe = self._plain({name: (Axis(1),)}, np.float32)
        return self._load(
            replace(recipe, stored_shapes={name: ()}, check=lambda stored: stored.require(name, ()))
        )

    def vector(self, tensors: Tensors) -> Any:
        """In float32 and as it is stored, whatever its shape."""
        return self._load(self._plain(tensors, np.float32))

    def param(self, name: str, *axes: Axis) -> nnx.Param:
        """One such tensor, for a layer to hold."""
        return nnx.Param(self.vector({name: axes}))

    def rows(self, name: str, shape: tuple[int, int], numbers: Sequence[int]) -> Any:
        """Like `vector`, for a few rows of a large matrix."""
        recipe = self._plain({name: (Axis(len(numbers)), Axis(shape[1]))}, np.float32)

        def check(checkpoint: Checkpoint) -> None:
            self._widened(checkpoint).require(name, shape)

        def read(checkpoint: Checkpoint, shard: int) -> Arrays:
            rows = [self._widened(checkpoint).read(name, shape, (slice(row, row + 1),)) for row in numbers]
            return np.vstack(rows).astype(np.float32)

        return self._load(replace(recipe, stored_shapes={name: shape}, check=check, read=read))

    def matrix(self, tensors: Tensors) -> Matrix:
        return self._load(self._matrix(tensors, self._quantization_of(tensors)))

    def expert_vectors(self, experts: Sequence[Tensors]) -> Any:
        """Like `vector`, with a first axis for the experts that a device holds."""
        return self._load(self._stack([self._plain(tensors, np.float32) for tensors in experts]))

    def expert_matrices(self, experts: Sequence[Tensors]) -> Matrix:
        quantization = self._quantization_of(_together(experts))
        return self._load(self._stack([self._matrix(tensors, quantization) for tensors in experts]))

    def read_update(self, checkpoint: Checkpoint, changes: Sequence[Checkpoint] | None = None) -> Update:
        """This host's shards from another checkpoint: all, or what `changes` has. Nothing changes yet."""
        views = list(map(self._view, changes or ()))
        recipes = enumerate(recipe for recipe, _ in self._loaded)
        return self._read(
            checkpoint,
            [index for index, recipe in recipes if changes is None or any(map(recipe.is_in, views))],
        )

    def read_lacking(self, checkpoint: Checkpoint) -> Update:
        return self._read(checkpoint, self.lacking)

    def _read(self, checkpoint: Checkpoint, indices: Sequence[int]) -> Update:
        checkpoint, recipes = self._view(checkpoint), {index: self._loaded[index][0] for index in indices}
        for recipe in recipes.values():
            recipe.check(checkpoint)
        for one, other in self._held_once:
            if not self._widened(checkpoint).are_equal(one, other):
                raise SetupError(f"{one} and {other} differ, and the running model holds them as one.")
        return {index: dict(recipe.read_all(checkpoint)) for index, recipe in recipes.items()}

    def apply_update(self, update: Update) -> Iterator[tuple[jax.Array, jax.Array]]:
        """Each old array with its successor, a few at a time, since a device has no room for two models."""
        if self._parked is not None:
            self._parked |= update
            return
        while update:
            index, shards = update.popitem()
            recipe, old = self._loaded[index]
            self._loaded[index] = recipe, recipe.put(shards.items())
            yield from zip(*map(jax.tree.leaves, (old, self._loaded[index][1])), strict=True)

    def park(self, keeps_copy: bool) -> None:
        """Frees the devices' memory. Updates then wait in the host's."""
        if self._parked is None:
            self._parked = {}
            for index, (recipe, arrays) in enumerate(self._loaded):
                self._parked |= {index: recipe.fetch(arrays)} if keeps_copy else {}
                jax.tree.map(lambda array: array.delete(), arrays)

    @property
    def lacking(self) -> list[int]:
        """The recipes whose arrays are neither on the devices nor parked."""
        return [] if self._parked is None else sorted(set(range(len(self._loaded))) - self._parked.keys())

    def unpark(self) -> Iterator[tuple[jax.Array, jax.Array]]:
        parked, self._parked = self._parked, None
        return self.apply_update(parked or {})

    def _spread(self, tensors: Tensors, shards: Arrays) -> Arrays:
        """From descriptions of one shard to those of the whole arrays."""
        spec = P(MODEL) if any(axis.split for axes in tensors.values() for axis in axes) else P()
        return jax.tree.map(lambda shard: describe(self.mesh, shard.shape, shard.dtype, spec), shards)

    def _plain(self, tensors: Tensors, dtype: Any, kinds: tuple[str, ...] = FLOATS) -> Recipe:
        shapes = {name: whole_shape(axes) for name, axes in tensors.items()}

        def check(checkpoint: Checkpoint) -> None:
            for name, shape in shapes.items():
                self._widened(checkpoint).require(name, shape, kinds)

        def read(checkpoint: Checkpoint, shard: int) -> Arrays:
            stored = self._widened(checkpoint)
            return join(
                tensors, shard, self.shards, dtype, lambda name, at: stored.read(name, shapes[name], at)
            )

        size = _numbers(tensors) * min(np.dtype(dtype).itemsize, self.dtype.itemsize)
        specs = self._spread(tensors, jax.ShapeDtypeStruct(self.shard_shape(tensors), dtype))
        return Recipe(shapes, size, specs, check, read)

    def _quantization_of(self, tensors: Tensors) -> Quantization | None:
        """How the devices hold these as one matrix. If they are stored in several formats, that is plain."""
        if not (model := self._model) or not model.quantization:
            return None
        if min(tensors) in model.vocabulary_tensors:
            return model.quantization.vocabulary
        if model.mtp and f"{model.mtp.projection}.weight" in tensors:
            return None
        if not (self.in_blocks(tensors) or self._in_mtp(tensors)):
            return None
        modules = dict.fromkeys(as_first_expert(name.removesuffix(".weight")) for name in tensors)
        first, *others = map(model.format_of, modules)
        return first if all(other is first for other in others) else None

    def _matrix(self, tensors: Tensors, quantization: Quantization | None) -> Recipe:
        outputs, inputs = self.shard_shape(tensors)

        def packed(columns: int, dtype: Any, blocks: int = 1) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(packed_shape(outputs, columns, self.backend, blocks), dtype)

        if quantization is None:
            plain = self._plain(tensors, self.dtype)
            specs = self._spread(tensors, Matrix(packed(inputs, self.dtype)))
            return replace(
                plain, specs=specs, read=lambda *shard: Matrix(pack(plain.read(*shard), self.backend))
            )
        size = _numbers(tensors) * quantization.bits() / 8
        if quantization.has_nibbles:
            narrow = NibbleMatrix(tensors, quantization, self.shards, self.backend)
            specs = self._spread(tensors, narrow.describe())
            return Recipe(narrow.stored_shapes, size, specs, narrow.check, narrow.read)
        scaled = ScaledMatrix(tensors, quantization, self.shards)

        def read(checkpoint: Checkpoint, shard: int) -> Arrays:
            return Matrix(*(pack(part, self.backend, scaled.runs) for part in scaled.read(checkpoint, shard)))

        specs = self._spread(
            tensors,
            Matrix(
                packed(inputs, quantization.dtype, scaled.runs), packed(scaled.runs, np.float32, scaled.runs)
            ),
        )
        return Recipe(scaled.stored_shapes, size, specs, scaled.check, read)

    def _stack(self, recipes: Sequence[Recipe]) -> Recipe:
        held = len(recipes) // self.mesh.size if self.expert_parallel else len(recipes)
        split = P((DATA, MODEL)) if self.expert_parallel else P(MODEL)

        def check(checkpoint: Checkpoint) -> None:
            for recipe in recipes:
                recipe.check(checkpoint)

        def read(checkpoint: Checkpoint, shard: int) -> Arrays:
            own = recipes[shard * held :][:held] if self.expert_parallel else recipes
            each = checkpoint.reader.map(lambda recipe: recipe.read(checkpoint, shard), own)
            return jax.tree.map(lambda *parts: np.stack(parts), *each)

        shapes = {name: shape for recipe in recipes for name, shape in recipe.stored_shapes.items()}
        specs = jax.tree.map(
            lambda spec: describe(self.mesh, (held, *_local_shape(spec)), spec.dtype, split), recipes[0].specs
        )
        return Recipe(shapes, sum(recipe.size for recipe in recipes), specs, check, read)

    def _load(self, recipe: Recipe) -> Arrays:
        if self.requested.keys().isdisjoint(recipe.stored_shapes):
            self.distinct_bytes += round(recipe.size)
        self.requested |= recipe.stored_shapes
        if (checkpoint := self._checkpoint) is not None:
            recipe.check(checkpoint)
        if checkpoint is None or self.is_abstract:
            return recipe.specs
        arrays = recipe.put(recipe.read_all(checkpoint))
        self._loaded.append((recipe, arrays))
        return arrays


def _together(experts: Sequence[Tensors]) -> Tensors:
    return {name: axes for tensors in experts for name, axes in tensors.items()}


def _numbers(tensors: Tensors) -> int:
    return sum(math.prod(whole_shape(axes)) for axes in tensors.values())


def _local_shape(spec: jax.ShapeDtypeStruct) -> tuple[int, ...]:
    return spec.sharding.shard_shape(spec.shape)
