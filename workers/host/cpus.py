"""How many CPUs this process can keep busy."""

import math
import os


def cpu_quota() -> int | None:
    """A container's, where it is less than the CPUs that it shows. More threads would stall each other."""
    from ray._private.utils import _get_docker_cpus

    quota = _get_docker_cpus()
    return max(math.floor(quota), 1) if quota and quota < len(os.sched_getaffinity(0)) else None


def usable_cpus() -> int:
    return cpu_quota() or len(os.sched_getaffinity(0))
