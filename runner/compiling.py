"""What the compiler is told, and what is checked before a TPU's gets a program."""

from typing import Any, NamedTuple

from jax.pallas import tpu as pltpu

from podline.kernels.footprint import footprints
from podline.runner.errors import SetupError
from podline.runner.sharding import AnyMesh


class _Option(NamedTuple):
    names: tuple[str, ...]
    value: str
    devices: tuple[str, ...] = ()  # by JAX's names. With none, it is for all.


# Others have found each of these on real chips. None has been tried with Podline's programs.
_OPTIONS = (
    # An all-gather before a matmul, or a reduce-scatter after one, goes piece by piece beside it.
    _Option(
        ("xla_tpu_all_gather_collective_matmul_mode", "xla_tpu_reduce_scatter_collective_matmul_mode"),
        "post_spmd_conservative",
    ),
    # A collective that fits VMEM is done sooner than a SparseCore could be started for it.
    _Option(
        (
            "xla_tpu_sparse_core_all_reduce_offload_min_size_in_bytes",
            "xla_tpu_sparse_core_all_gather_offload_min_size_in_bytes",
        ),
        str(64 << 20),
        ("TPU7x",),
    ),
)


def compiler_options(mesh: AnyMesh) -> dict[str, Any]:
    device = mesh.abstract_mesh.abstract_device
    if (
        device.platform == "cpu"
    ):  # This library sums the lines of large arrays in another order than XLA does small ones'.
        return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    own = (each for each in _OPTIONS if not each.devices or device.device_kind in each.devices)
    return {name: each.value for each in own for name in each.names} if device.platform == "tpu" else {}


def check_kernels_fit(jaxpr: Any) -> None:
    """The kernels have chosen their smallest tiles by then. The compiler's own refusal names no flag."""
    for kernel in footprints(jaxpr):
        for memory, needed, limit, remedy in (
            (
                "vector",
                kernel.vmem,
                kernel.vmem_limit,
                "Lower --max-model-len, or raise --tensor-parallel-size",
            ),
            (
                "scalar",
                kernel.smem,
                kernel.smem_limit,
                "Raise --block-size, or lower --max-num-seqs or --max-num-batched-tokens",
            ),
        ):
            if needed > limit:
                raise SetupError(
                    f"The kernel {kernel.name} needs {needed >> 10:,} KiB of {memory} memory, and a "
                    f"{pltpu.get_tpu_info().chip_version} chip has {limit >> 10:,} for it. {remedy}."
                )
