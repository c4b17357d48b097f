"""The fast memories of the TPU that is being traced for, from which the Pallas kernels size their tiles."""

from jax.pallas import tpu as pltpu

_INTERPRETED_VMEM_BYTES = 64 << 20


def vmem_bytes() -> int:
    """Vector memory: 16 MiB on v4, 64 MiB on v5p and 7x, and 128 MiB on v5e and v6e."""
    return pltpu.get_tpu_info().vmem_capacity_bytes if pltpu.is_tpu_device() else _INTERPRETED_VMEM_BYTES


def kernel_vmem_bytes() -> int:
    """What one kernel may take. The rest is XLA's, to prefetch weights into."""
    return min(vmem_bytes() * 15 // 16, (40 << 20) + vmem_bytes() // 8)
