"""Whether libtpu is installed. It drives a host's TPU chips, and on any host it compiles for them.

As a script, this is what `make install` says when libtpu could not be had.
"""

import importlib.util
import sys
from pathlib import Path

from podline.runner.errors import SetupError
from podline.workers.host.chips import PCI_DEVICES, count_tpu_chips

INSTALL_HINT = "pip install '.[tpu]' in Podline's checkout"


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def require_libtpu_for_chips(pci: Path = PCI_DEVICES) -> None:
    """Without it JAX would pass the chips over, and serve from the CPU."""
    if (chips := count_tpu_chips(pci)) and not has_libtpu():
        raise SetupError(f"This host has {chips} TPU chips, but no libtpu to drive them: {INSTALL_HINT}.")


def explain_absence(log: str, pci: Path = PCI_DEVICES) -> int:
    print(f"libtpu could not be installed, and {log} says why.")
    try:
        require_libtpu_for_chips(pci)
    except SetupError as error:
        print(error, file=sys.stderr)
        return 1
    print(
        "Serving from the CPU doesn't need it. Without it nothing is compiled for a TPU: `podline plan` "
        "estimates scratch space, and the tests only lower TPU programs."
    )
    return 0


if __name__ == "__main__":
    sys.exit(explain_absence(sys.argv[1]))
