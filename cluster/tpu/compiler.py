"""TPUs that aren't here. libtpu can compile for them, and jaxlib alone can lower. Nothing can run on them."""

import os
from functools import cache
from typing import Any

from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from podline.cluster.tpu.slices import CHIP_BOUNDS, Footprint, Generation
from podline.runner.errors import SetupError
from podline.runner.sharding import DATA, MODEL, make_mesh
from podline.workers.host.libtpu import INSTALL_HINT, has_libtpu


def abstract_device(generation: Generation) -> AbstractDevice:
    cores = generation.cores_per_chip // generation.devices_per_chip
    return AbstractDevice(generation.device_kind, cores, "tpu")


def abstract_mesh(generation: Generation, dp: int, tp: int) -> AbstractMesh:
    return AbstractMesh((dp, tp), (DATA, MODEL), abstract_device=abstract_device(generation))


def absent_mesh(footprint: Footprint, dp: int, tp: int) -> Mesh:
    return make_mesh(absent_devices(footprint)[: dp * tp], dp, tp)


@cache
def absent_devices(footprint: Footprint) -> tuple[Any, ...]:
    if not has_libtpu():
        raise SetupError(f"Compiling for a TPU needs libtpu: {INSTALL_HINT}.")
    slice_type, generation = footprint.slice_type, footprint.slice_type.generation
    # libtpu reads these as it loads. With them it asks no metadata service, and takes no lock on real chips.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", slice_type.cloud_name)
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")

    bounds, axes = CHIP_BOUNDS[footprint.chips_per_host], slice_type.topology.count("x") + 1
    shape = slice_type.topology if footprint.is_whole_slice else "x".join(map(str, bounds[:axes]))
    options: dict[str, Any] = {"chips_per_host_bounds": bounds}
    if generation.devices_per_chip < generation.cores_per_chip:
        options["chip_config_name"] = "megacore"
    return tuple(topologies.get_topology_desc(f"{generation.name}:{shape}", "tpu", **options).devices)
