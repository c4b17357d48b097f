"""TPU devices that libtpu can compile for on any machine. Nothing can run on them."""

import importlib.util
import os
from functools import cache
from typing import Any

from jax.experimental import topologies

from podline.cluster.tpu.slices import CHIP_BOUNDS, Footprint
from podline.runner.errors import SetupError


@cache
def absent_devices(footprint: Footprint) -> tuple[Any, ...]:
    if importlib.util.find_spec("libtpu") is None:
        raise SetupError("Compiling for a TPU needs libtpu, on Linux: pip install 'podline[tpu]'.")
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
