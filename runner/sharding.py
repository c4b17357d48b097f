"""A stage's device mesh, and the collectives that run on it.

Every program is written for one device and runs under `shard_map`. Weights are split along MODEL.
Whatever belongs to requests is split along DATA, by its first axis.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from podline.kernels.invariance import all_reduce

DATA, MODEL = "data", "model"
BY_RANK = P(DATA)
BY_RANK_AND_SHARD = P(DATA, MODEL)
WINDOWS_BY_SHARD = P(DATA, None, MODEL)  # [rows, window, hidden size or vocabulary]

# An abstract mesh has a shape and a kind of device, but no devices. Programs can only be lowered for it.
AnyMesh = Mesh | AbstractMesh


def make_mesh(devices: Sequence[Any], dp: int, tp: int) -> Mesh:
    """On a TPU, neighbours along MODEL are neighbours in the chips' own network."""
    grid = mesh_utils.create_device_mesh((dp, tp), devices, allow_split_physical_axes=True)
    return Mesh(grid, (DATA, MODEL))


def platform_of(mesh: AnyMesh) -> str:
    return mesh.abstract_mesh.abstract_device.platform


def sum_shards(partial: jax.Array) -> jax.Array:
    return all_reduce(partial, MODEL) if lax.axis_size(MODEL) > 1 else partial


def stack_shards(own: Any) -> Any:
    """Takes a tree of arrays, and gives each a first axis of shards."""
    return lax.all_gather(own, MODEL) if lax.axis_size(MODEL) > 1 else jax.tree.map(lambda x: x[None], own)


def join_shards(columns: jax.Array) -> jax.Array:
    if lax.axis_size(MODEL) == 1:
        return columns
    return lax.all_gather(columns, MODEL, axis=columns.ndim - 1, tiled=True)


def own_shard(whole: jax.Array) -> jax.Array:
    width = whole.shape[-1] // lax.axis_size(MODEL)
    return lax.dynamic_slice_in_dim(whole, lax.axis_index(MODEL) * width, width, axis=-1)


def first_token(own: jax.Array) -> jax.Array:
    """Of the part of the vocabulary that the last axis of this shard's array is for."""
    return lax.axis_index(MODEL) * own.shape[-1]


def line_of_one_rank(rank: int, line: int, ranks: int, lines: int) -> np.ndarray:
    """An index for `write_line`. The other ranks get one that is out of range, and so write nothing."""
    return np.where(np.arange(ranks) == rank, line, lines).astype(np.int32)


def write_line(state: Any, index: jax.Array, line: Any) -> Any:
    return jax.tree.map(lambda field, value: field.at[index].set(value, mode="drop"), state, line)


def describe(
    mesh: AnyMesh, local_shape: Sequence[int], dtype: Any, spec: P = BY_RANK
) -> jax.ShapeDtypeStruct:
    """The global array of which each device holds `local_shape`."""
    shape = list(local_shape)
    for axis, names in enumerate(spec):
        for name in (names,) if isinstance(names, str) else names or ():
            shape[axis] *= mesh.shape[name]
    return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=NamedSharding(mesh, spec))


def zeros(specs: Any) -> Any:
    """Arrays for a tree of descriptions. Nothing is compiled, and no host holds more than its shards."""

    def make(spec: jax.ShapeDtypeStruct) -> jax.Array:
        shape = spec.sharding.shard_shape(spec.shape)
        return jax.make_array_from_callback(spec.shape, spec.sharding, lambda _: np.zeros(shape, spec.dtype))

    return jax.tree.map(make, specs)


def put(mesh: AnyMesh, whole: np.ndarray, spec: P = BY_RANK) -> jax.Array:
    """Give each device its part of an array that every host has whole."""
    return jax.make_array_from_callback(whole.shape, NamedSharding(mesh, spec), whole.__getitem__)


def fetch(array: jax.Array) -> dict[int, np.ndarray]:
    """The parts, by rank, that this host answers for. Each rank has exactly one such host."""
    if len(array.sharding.device_set) == 1:
        return {0: np.asarray(array)}
    return {
        (shard.index[0].start or 0) // shard.data.shape[0]: np.asarray(shard.data)
        for shard in array.addressable_shards
        if shard.replica_id == 0
    }
