"""This host's TPU chips and CPUs, and how a stage's process gets to use them."""

import errno
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

from podline.runner.errors import SetupError
from podline.workers.host.environment import CPU_XLA_FLAGS

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# v4, v5p, v5e, v6e and 7x. Google's network and disk devices have the same vendor.
_CHIPS = {"0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_PROCESS_PORT, _METRICS_PORT = 8476, 8431  # The first of each, with one for every chip.
_LOCAL_CHIPS = "PODLINE_LOCAL_CHIPS"
_RELEASE_SECONDS, _POLL_SECONDS = 120, 0.5


def count_tpu_chips(pci: Path = PCI_DEVICES) -> int:
    return len(_chips(pci))


def note_local_chips() -> None:
    """For a cluster of this machine alone.

    Its processes inherit the finding, and so choose the same defaults.
    """
    if count_tpu_chips():
        os.environ[_LOCAL_CHIPS] = "1"


def uses_local_chips() -> bool:
    return _LOCAL_CHIPS in os.environ


def _chips(pci: Path) -> list[Path]:
    """Asks the PCI bus, since /dev/vfio alone may belong to any device. A chip may have several functions."""
    return [
        vendor.parent
        for vendor in sorted(pci.glob("*.0/vendor"))
        if vendor.read_text().strip() == _GOOGLE and vendor.with_name("device").read_text().strip() in _CHIPS
    ]


def prepare_for_jax(environment: Mapping[str, str], pci: Path = PCI_DEVICES) -> None:
    """Call before JAX is first imported, with what placement has chosen for this process."""
    if not count_tpu_chips(pci):
        flags = f"{CPU_XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}".strip()
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", XLA_FLAGS=flags)
    elif "TPU_WORKER_HOSTNAMES" not in os.environ:
        # Unless the host's environment describes the slice, as GKE's does, libtpu must look its wiring up.
        # A stage inherits the opposite from its replica, which has no use for chips.
        os.environ.pop("TPU_SKIP_MDS_QUERY", None)
    if quota := cpu_quota():
        os.environ.setdefault("PJRT_NPROC", str(quota))  # XLA's own threads
    os.environ.update(environment)
    if "ALLOW_MULTIPLE_LIBTPU_LOAD" in environment and (visible := _visible_chips()):
        os.environ.update(_ports_for(visible))
    await_chips(pci)


def _visible_chips() -> list[int]:
    """Ray names them only where a process has some of a host's chips, and not all."""
    return [int(chip) for chip in os.environ.get("TPU_VISIBLE_CHIPS", "").split(",") if chip.isdecimal()]


def _ports_for(chips: list[int]) -> dict[str, str]:
    """Each libtpu on a host would listen on the same ones. No two have a chip in common."""
    port = _PROCESS_PORT + min(chips)
    return {
        "TPU_PROCESS_PORT": str(port),
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "CLOUD_TPU_TASK_ID": "0",
        "TPU_RUNTIME_METRICS_PORTS": ",".join(str(_METRICS_PORT + chip) for chip in chips),
    }


def await_chips(pci: Path, vfio: Path = Path("/dev/vfio"), seconds: float = _RELEASE_SECONDS) -> None:
    """A killed process holds its chips until its memory is unpinned, and libtpu tries them only once."""
    deadline, visible = time.monotonic() + seconds, _visible_chips()
    for number, chip in enumerate(_chips(pci)):
        group = vfio / (chip / "iommu_group").resolve().name
        while (number in visible or not visible) and _is_busy(group):
            if time.monotonic() > deadline:
                if visible:  # libtpu may number the chips otherwise, and this be a neighbour's.
                    return
                raise SetupError(
                    f"Another process still holds the chip {group} after {seconds:g} s. "
                    f"`sudo lsof {group}` names it."
                )
            time.sleep(_POLL_SECONDS)


def _is_busy(group: Path) -> bool:
    """Only one process can have a VFIO group open."""
    try:
        os.close(os.open(group, os.O_RDWR))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


def cpu_quota() -> int | None:
    """A container's, where it is less than the CPUs that it shows. More threads would stall each other."""
    from ray._private.utils import _get_docker_cpus

    quota = _get_docker_cpus()
    return max(math.floor(quota), 1) if quota and quota < len(os.sched_getaffinity(0)) else None


def usable_cpus() -> int:
    """How many this process can keep busy."""
    return cpu_quota() or len(os.sched_getaffinity(0))
