"""Compiling for a TPU with libtpu alone. Nothing compiled here can run."""

import math
from functools import cache

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

TOPOLOGIES = {"v5e": "v5e:2x4", "v6e": "v6e:2x4", "7x": "tpu7x:2x2x1"}  # eight devices each


@cache
def devices(generation):
    return tuple(topologies.get_topology_desc(TOPOLOGIES[generation], "tpu").devices)


def mesh(generation, **axis_sizes):
    """A mesh over the first devices, such as `mesh("v6e", data=2, model=4)`. One device by default."""
    axis_sizes = axis_sizes or {"device": 1}  # a mesh with no axes would not say what it runs on
    shape = tuple(axis_sizes.values())
    return Mesh(np.reshape(devices(generation)[: math.prod(shape)], shape), tuple(axis_sizes))


def compile_for(mesh, function, *arguments, **jit_options):
    """Compile `function` on pytrees of `jax.ShapeDtypeStruct`. A leaf with no sharding is replicated."""

    def place(leaf):
        return leaf if leaf.sharding else leaf.update(sharding=NamedSharding(mesh, PartitionSpec()))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, **jit_options).lower(*jax.tree.map(place, arguments)).compile()
