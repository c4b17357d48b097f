"""Turns the tensors that a layer asks for into arrays on the mesh, one shard at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from podline.kernels.backend import Backend
from podline.kernels.matmul import pack, packed_shape
from podline.runner.checkpoint import Checkpoint
from podline.runner.sharding import MODEL, describe


@dataclass(frozen=True)
class Axis:
    """A logical axis: `units` things of `width` numbers each, such as heads. Shards get whole units."""

    units: int
    width: int = 1
    split: bool = False

    @property
    def size(self) -> int:
        return self.units * self.width

    def shard_size(self, shards: int) -> int:
        return -(-self.units // shards) * self.width if self.split else self.size

    def shard(self, index: int, shards: int) -> slice:
        """Units that are fewer than the shards are repeated. Otherwise the last shard may be short."""
        if not self.split:
            return slice(0, self.size)
        size = self.shard_size(shards)
        first = index * self.units // shards * self.width if self.units < shards else index * size
        return slice(min(first, self.size), min(first + size, self.size))


Tensors = Mapping[str, tuple[Axis, ...]]


class Weights:
    """Without a checkpoint it gives abstract arrays, which are enough to compile with.
    On an abstract mesh it does too, once it has checked that the checkpoint holds what was asked for.

    Tensors that are asked for together are joined along their first axis, within each shard.
    """

    def __init__(
        self,
        mesh: Mesh | AbstractMesh,
        dtype: str,
        backend: Backend,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.backend = backend
        self.shards: int = mesh.shape[MODEL]
        self.requested: dict[str, tuple[int, ...]] = {}
        self._mesh = mesh
        self._dtype = jnp.dtype(dtype)
        self._checkpoint = checkpoint

    def has(self, name: str) -> bool:
        return self._checkpoint is None or name in self._checkpoint.names

    def integers(self, name: str, size: int) -> Any:
        return self._load({name: (Axis(size),)}, (size,), np.dtype(np.int32), lambda vector: vector)

    def vector(self, tensors: Tensors) -> Any:
        return self._load(tensors, self.shard_shape(tensors), np.dtype(np.float32), lambda vector: vector)

    def matrix(self, tensors: Tensors) -> Any:
        outputs, inputs = self.shard_shape(tensors)
        shape = packed_shape(outputs, inputs, self.backend)
        return self._load(tensors, shape, self._dtype, lambda matrix: pack(matrix, self.backend))

    def shard_shape(self, tensors: Tensors) -> tuple[int, ...]:
        shapes = [[axis.shard_size(self.shards) for axis in axes] for axes in tensors.values()]
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def _load(
        self,
        tensors: Tensors,
        local_shape: Sequence[int],
        dtype: np.dtype,
        arrange: Callable[[np.ndarray], np.ndarray],
    ) -> Any:
        shapes = {name: tuple(axis.size for axis in axes) for name, axes in tensors.items()}
        self.requested |= shapes
        split = any(axis.split for axes in tensors.values() for axis in axes)
        spec = describe(self._mesh, local_shape, dtype, P(MODEL) if split else P())
        if (checkpoint := self._checkpoint) is None:
            return spec
        for name, shape in shapes.items():
            checkpoint.require(name, shape, integers=dtype.kind == "i")
        if isinstance(self._mesh, AbstractMesh):
            return spec

        @lru_cache(maxsize=1)
        def read(shard: int) -> np.ndarray:
            joined = np.zeros(self.shard_shape(tensors), dtype)
            row = 0
            for name, axes in tensors.items():
                index = tuple(axis.shard(shard, self.shards) for axis in axes)
                if all(part.stop > part.start for part in index):
                    corner = tuple(slice(part.stop - part.start) for part in index)
                    joined[row:][corner] = checkpoint.read(name, index)
                row += axes[0].shard_size(self.shards)
            return arrange(joined)

        places = spec.sharding.addressable_devices_indices_map(spec.shape)
        shards = sorted(((index[0].start or 0) // local_shape[0], d.id, d) for d, index in places.items())
        arrays = [jax.device_put(read(shard), device).block_until_ready() for shard, _, device in shards]
        return jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, arrays)
