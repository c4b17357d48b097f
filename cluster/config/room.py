"""Whether a replica would fit its devices, by an estimate that compiles nothing."""

import psutil
from jax.sharding import AbstractDevice, AbstractMesh

from podline.cluster.tpu.compiler import abstract_mesh
from podline.cluster.tpu.slices import SliceType
from podline.runner.budget import scratch_allowance
from podline.runner.sharding import DATA, MODEL, platform_of
from podline.runner.stage import Stage
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.stage.devices import choose_backend
from podline.workers.stage.pool import PoolSize


def has_room(spec: ReplicaSpec, chips_here: SliceType | None = None) -> bool:
    """Without --tpu or chips here, the devices are taken to share half of this machine's memory."""
    dp, tp = spec.last.dp, spec.last.tp
    if slice_type := SliceType.parse(spec.options.tpu) if spec.options.tpu else chips_here:
        generation = slice_type.generation
        mesh, free = abstract_mesh(generation, dp, tp), generation.hbm_bytes
    else:
        mesh = AbstractMesh((dp, tp), (DATA, MODEL), abstract_device=AbstractDevice("cpu", None, "cpu"))
        free = psutil.virtual_memory().total // (2 * len(spec.stages) * mesh.size)
    backend, _ = choose_backend(spec, platform_of(mesh))
    return not any(
        PoolSize.assuming(spec, Stage(config, mesh, backend, None), free, scratch_allowance(config)).shortfall
        for config in spec.stages
    )
