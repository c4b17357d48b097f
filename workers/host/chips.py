"""Whether this host has TPU chips, and how a stage's process gets to use them."""

import os
from collections.abc import Mapping
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# v4, v5p, v5e, v6e and 7x. Google's network and disk devices have the same vendor.
_CHIPS = {"0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def count_tpu_chips(pci: Path = PCI_DEVICES) -> int:
    """Asks the PCI bus, since /dev/vfio alone may belong to any device. A chip may have several functions."""
    return sum(
        vendor.read_text().strip() == _GOOGLE and vendor.with_name("device").read_text().strip() in _CHIPS
        for vendor in pci.glob("*.0/vendor")
    )


def prepare_for_jax(environment: Mapping[str, str]) -> None:
    """Call before JAX is first imported, with what placement has chosen for this process."""
    if not count_tpu_chips():
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    elif "TPU_WORKER_HOSTNAMES" not in os.environ:
        # Unless the host's environment describes the slice, as GKE's does, libtpu must look its wiring up.
        # A stage inherits the opposite from its replica, which has no use for chips.
        os.environ.pop("TPU_SKIP_MDS_QUERY", None)
    os.environ.update(environment)
