"""Sets JAX up in a stage's process, and says what its devices can do."""

import os
from pathlib import Path

import jax
import psutil

from podline.kernels import native
from podline.kernels.attention.pallas import HEAD_DIMS
from podline.kernels.attention.pallas_blocks import LANES
from podline.kernels.backend import Backend
from podline.runner.errors import SetupError
from podline.runner.kv.spec import Kept, Recurrent
from podline.workers.config.replica_spec import ReplicaSpec, tpu_page_size
from podline.workers.host.caches import cache_home
from podline.workers.host.chips import cpu_quota


def start_jax(spec: ReplicaSpec, host: int, coordinator: str) -> list[jax.Device]:
    """The devices of the stage's whole mesh. On the CPU they are virtual."""
    options = spec.options
    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS"))  # A fork has imported JAX earlier.
    jax.config.update("jax_num_cpu_devices", spec.devices_per_host)
    if (quota := cpu_quota()) and native.available():
        native.set_threads(quota)
    if spec.hosts_per_stage > 1:
        jax.distributed.initialize(
            coordinator,
            spec.hosts_per_stage,
            host,
            cluster_detection_method="deactivate",
            initialization_timeout=int(options.placement_timeout) + 1,
            coordinator_bind_address=coordinator,
        )
    devices, wanted = jax.devices(), spec.last.tp * spec.last.dp
    if len(devices) < wanted:
        raise SetupError(f"A stage needs {wanted} devices (tp x dp), and JAX finds {len(devices)}.")
    # A CPU program that has come from JAX's own cache would lose its code on the way into ours.
    jax.config.update("jax_enable_compilation_cache", False)
    return devices[:wanted]


def compile_cache(spec: ReplicaSpec) -> Path | None:
    if jax.default_backend() == "cpu" and spec.hosts_per_stage > 1:
        return None  # A CPU program that comes from a cache hangs in its first collective between processes.
    return Path(spec.options.compile_cache or cache_home() / "xla")


def choose_backend(spec: ReplicaSpec, platform: str) -> tuple[Backend, str]:
    """The kernels to use, and how start-up describes them."""
    backend, words = _fastest_backend(spec, platform)
    if backend == Backend.PLAIN and spec.last.batch_invariant:
        raise SetupError(f"--batch-invariant needs a device's own kernels, and this stage has {words}.")
    return backend, words


def _fastest_backend(spec: ReplicaSpec, platform: str) -> tuple[Backend, str]:
    config, limits = spec.last, spec.limits
    if spec.options.kernels == "plain":
        return Backend.PLAIN, "plain JAX kernels"
    layers = config.cache_groups.layers.values()
    if sizes := [size for layer in layers for size in _misfits(layer.stored(1), platform)]:
        return Backend.PLAIN, f"plain JAX kernels, since no faster one takes heads of size {sizes[0]}"
    if platform == "tpu":
        if limits.page_size < (needed := tpu_page_size(limits.slots, limits.max_model_len, config.kv_dtype)):
            raise SetupError(
                f"A TPU needs larger pages for these limits and this KV type: use --block-size {needed}."
            )
        return Backend.PALLAS, "Pallas kernels"
    if native.available():
        return Backend.NATIVE, f"native CPU kernels ({native.instruction_set()})"
    return Backend.PLAIN, "plain JAX kernels, which are slow: the install found no C++ compiler"


def _misfits(spec: Kept, platform: str) -> list[int]:
    """The sizes of its heads that only the plain kernels take."""
    if isinstance(spec, Recurrent):
        sizes = (spec.key_dim, spec.value_dim) if spec.key_dim else ()
        return [size for size in sizes if size % (LANES if platform == "tpu" else 8)]
    fits = not spec.has_heads or (spec.width in HEAD_DIMS if platform == "tpu" else spec.width % 8 == 0)
    return [] if fits else [spec.width]


def free_bytes(devices: list[jax.Device], neighbours: int) -> int:
    """For each local device. CPU devices share their machine's memory with `neighbours` - 1 other hosts."""
    if devices[0].platform == "cpu":
        return psutil.virtual_memory().available // (len(devices) * neighbours)
    return min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in (d.memory_stats() for d in devices))
