"""Whether this host has TPU chips."""

from pathlib import Path

_GOOGLE = "0x1ae0"
# v4, v5p, v5e, v6e and 7x. Google's network and disk devices have the same vendor.
_CHIPS = {"0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def count_tpu_chips(pci: Path = Path("/sys/bus/pci/devices")) -> int:
    """Asks the PCI bus, since /dev/vfio alone may belong to any device."""
    return sum(
        vendor.read_text().strip() == _GOOGLE and vendor.with_name("device").read_text().strip() in _CHIPS
        for vendor in pci.glob("*/vendor")
    )


def has_tpu_chips() -> bool:
    return count_tpu_chips() > 0
