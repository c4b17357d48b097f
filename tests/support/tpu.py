"""Compiling for a TPU with libtpu, or lowering for one with jaxlib alone. Nothing made here can run."""

import json
import math
import re
from functools import cache

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.tpu import compiler
from podline.cluster.tpu.compiler import absent_mesh, abstract_device
from podline.cluster.tpu.slices import Footprint, SliceType

TOPOLOGIES = {"v5e": "v5e:2x4", "v6e": "v6e:2x4", "7x": "tpu7x:2x2x1"}  # eight devices each


@cache
def devices(generation):
    return tuple(topologies.get_topology_desc(TOPOLOGIES[generation], "tpu").devices)


def mesh(generation, **axis_sizes):
    """A mesh over the first devices, such as `mesh("v6e", data=2, model=4)`. One device by default."""
    axis_sizes = axis_sizes or {"device": 1}  # a mesh with no axes would not say what it runs on
    shape = tuple(axis_sizes.values())
    return Mesh(np.reshape(devices(generation)[: math.prod(shape)], shape), tuple(axis_sizes))


def abstract_mesh(generation, **axis_sizes):
    """Like `mesh`, for lowering without libtpu."""
    axis_sizes = axis_sizes or {"device": 1}
    device = abstract_device(SliceType.parse(f"{generation}-8").generation)
    return AbstractMesh(tuple(axis_sizes.values()), tuple(axis_sizes), abstract_device=device)


def lower_for(mesh, function, *arguments, **jit_options):
    """Lower `function` on pytrees of `jax.ShapeDtypeStruct`. A leaf with no sharding is replicated."""

    def place(leaf):
        return leaf if leaf.sharding else leaf.update(sharding=NamedSharding(mesh, PartitionSpec()))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(function, **jit_options).trace(*jax.tree.map(place, arguments))
        return traced.lower(lowering_platforms=("tpu",))


def compile_for(mesh, function, *arguments, **jit_options):
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return lower_for(mesh, function, *arguments, **jit_options).compile()


def kernels_in(lowered):
    """The names of a lowered program's Pallas kernels."""
    return set(re.findall(r'kernel_name = "([^"]*)"', lowered.as_text()))


def donations(lowered):
    """How many arguments give their memory to a result."""
    return len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor = true", lowered.as_text()))


def compiled_stage_mesh(tpu, tp):
    return absent_mesh(Footprint.of(SliceType.parse(tpu), tp), 1, tp)


def lowered_stage_mesh(tpu, tp):
    return compiler.abstract_mesh(SliceType.parse(tpu).generation, 1, tp)


def _llama(layers, hidden_size, mlp_size, heads):
    return {
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden_size,
        "intermediate_size": mlp_size,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
    }


LLAMA_8B, LLAMA_70B = _llama(32, 4096, 14336, 32), _llama(80, 8192, 28672, 64)
LLAMA_70B_PARAMETERS = 70_553_706_496


def save_config(folder, config, **overrides):
    """A model folder with no weights and no tokenizer."""
    (folder / "config.json").write_text(json.dumps(config | overrides))
    return str(folder)


def pools_of(model, **settings):
    return Pools.of(parse_config({"model": model, **settings}))
