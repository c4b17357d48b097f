"""Looks through a TPU's programs for what has failed other servers on real chips."""

import jax
from jax.extend.core import jaxprs_in_params

from podline.cluster.tpu.compiler import abstract_mesh
from podline.cluster.tpu.slices import GENERATIONS
from podline.kernels.backend import Backend
from podline.kernels.footprint import equations, footprints
from podline.runner.budget import shallow
from podline.runner.stage import Stage
from podline.workers.stage.devices import choose_backend
from support.tpu import pools_of, save_config

CHIPS = {each.name: each for each in GENERATIONS}
COLLECTIVES = {
    "psum",
    "pmax",
    "pmin",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "ragged_all_to_all",
    "ppermute",
}
PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}


def collectives_in_conditionals(jaxpr):
    branches = (
        branch
        for each in equations(jaxpr)
        if each.primitive.name == "cond"
        for branch in jaxprs_in_params(each.params)
    )
    return [each for branch in branches for each in equations(branch) if each.primitive.name in COLLECTIVES]


def narrow_products(jaxpr):
    products = (each for each in equations(jaxpr) if each.primitive.name in PRODUCTS)
    return [each for each in products if each.outvars[0].aval.dtype.itemsize < 4]


def rehearsed(folder, raw, tpu, flags, chip):
    """One layer of each kind, laid out as for `tpu`, with its largest programs traced for `chip`."""
    spec = pools_of(save_config(folder, raw), **{"tpu": tpu} | flags).generating
    config, backend = shallow(spec.last), choose_backend(spec, "tpu")[0]
    assert backend == Backend.PALLAS
    stage = Stage(config, abstract_mesh(CHIPS[chip], config.dp, config.tp), backend, None)
    stage.allocate((8 << 30) // stage.layout.bytes)
    stage.rehearse(stage.buckets.all()[0]._replace(rehearsal=True))
    return stage


def faults(stage):
    found = []
    for (name, _), program in stage.programs.traced.items():
        wrong = collectives_in_conditionals(program.jaxpr) + narrow_products(program.jaxpr)
        places = (jax.extend.source_info_util.summarize(each.source_info) for each in wrong)
        found += (f"{name}: {each.primitive} at {place}" for each, place in zip(wrong, places, strict=True))
        with jax.sharding.use_abstract_mesh(stage.mesh):
            kernels = footprints(program.jaxpr)
        found += (each for each in kernels if each.vmem > each.vmem_limit or each.smem > each.smem_limit)
    return found
