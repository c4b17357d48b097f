"""The types of TPU slice: what each holds, what others call it, and how a stage sits on it."""

import math
import re
from dataclasses import dataclass
from typing import Self

from podline.runner.errors import SetupError

# A slice's shape, by its number of chips.
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8"}
# The shape of the chips that one process drives.
CHIP_BOUNDS = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}


@dataclass(frozen=True)
class Generation:
    """Memory is what libtpu lets a program use. The peaks are those of `jax.pallas.tpu.get_tpu_info`."""

    name: str  # also libtpu's
    cloud_name: str
    ray_name: str
    device_kind: str  # JAX's name
    cores_per_chip: int
    devices_per_chip: int  # v4 and v5p show JAX their two cores as one device
    hbm_gib: float  # of one device, as are the two peaks
    bytes_per_second: float
    flops_per_second: float  # in bfloat16
    link_bytes_per_second: float  # of one link between two chips, in one direction
    fast_dtype: str | None = None  # the 8-bit type that it multiplies twice as fast

    @property
    def hbm_bytes(self) -> int:
        return int(self.hbm_gib * 2**30)

    @property
    def axes(self) -> int:
        """Of the grid in which chips are linked."""
        return 2 if self.cores_per_chip == 1 else 3

    @property
    def torus_chips(self) -> int:
        """From this many on, the grid's opposite sides are linked."""
        return 256 if self.axes == 2 else 64

    @property
    def slices(self) -> list["SliceType"]:
        """From the smallest up."""
        shapes = _FLAT if self.axes == 2 else _CUBIC
        return [SliceType(self, chips, topology) for chips, topology in shapes.items()]


GENERATIONS = (
    Generation("v4", "v4", "v4", "TPU v4", 2, 1, 30.75, 1.23e12, 2.75e14, 4.5e10),
    Generation("v5e", "v5litepod", "v5litepod", "TPU v5 lite", 1, 1, 15.75, 8.2e11, 1.97e14, 4.5e10, "int8"),
    Generation("v5p", "v5p", "v5p", "TPU v5", 2, 1, 95.73, 2.46e12, 4.59e14, 9e10, "int8"),
    Generation("v6e", "v6e", "v6e", "TPU v6 lite", 1, 1, 31.24, 1.64e12, 9.2e14, 9e10, "int8"),
    Generation("tpu7x", "tpu7x", "v7x", "TPU7x", 2, 2, 94.74, 3.7e12, 1.155e15, 9e10, "float8_e4m3fn"),
)
_SPELLINGS = {
    spelling: each
    for each in GENERATIONS
    for spelling in (each.name, each.name.removeprefix("tpu"), each.cloud_name, each.ray_name)
}


@dataclass(frozen=True)
class SliceType:
    generation: Generation
    chips: int
    topology: str

    @classmethod
    def parse(cls, name: str) -> "SliceType":
        """Takes Google Cloud's, Ray's and libtpu's spellings. The number counts cores."""
        match = re.fullmatch(r"(\w+)-(\d+)", name.strip().lower())
        if not match or match[1] not in _SPELLINGS:
            known = ", ".join(generation.name for generation in GENERATIONS)
            raise SetupError(f"{name!r} is no TPU slice type. Write one like v6e-16, of {known}.")
        slices = _SPELLINGS[match[1]].slices
        for slice_type in slices:
            if str(slice_type.cores) == match[2]:
                return slice_type
        raise SetupError(f"There is no slice type {name}. These exist: {', '.join(map(str, slices))}.")

    def __str__(self) -> str:
        return f"{self.generation.name}-{self.cores}"

    @property
    def cloud_name(self) -> str:
        """Google Cloud's accelerator type."""
        return f"{self.generation.cloud_name}-{self.cores}"

    @property
    def ray_name(self) -> str:
        """The value of a node's label ray.io/tpu-pod-type."""
        return f"{self.generation.ray_name}-{self.cores}"

    @property
    def head_resource(self) -> str:
        """Ray gives one of these to each slice's worker 0. Asking for it makes an autoscaler add a slice."""
        return f"TPU-{self.ray_name}-head"

    @property
    def cores(self) -> int:
        return self.chips * self.generation.cores_per_chip

    @property
    def devices(self) -> int:
        return self.chips * self.generation.devices_per_chip

    @property
    def chips_per_host(self) -> int:
        return self.chips if self.generation.cores_per_chip == 1 and self.chips <= 8 else 4

    @property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host


@dataclass(frozen=True)
class Footprint:
    """The chips of one stage: a whole slice, or some or all of one host's."""

    slice_type: SliceType
    chips: int

    @classmethod
    def of(cls, slice_type: SliceType, devices: int, hosts: int | None = None) -> Self:
        per_chip = slice_type.generation.devices_per_chip
        on_one_host = range(1, slice_type.chips_per_host * per_chip + 1)
        sizes = sorted({*(size for size in on_one_host if size.bit_count() == 1), slice_type.devices})
        if devices not in sizes:
            exact = (other for other in slice_type.generation.slices if other.devices == devices)
            advice = "".join(f" Or use --tpu {other}." for other in exact)
            if devices > slice_type.devices:
                advice += " A stage never spans slices: to use several, raise --pipeline-parallel-size."
            raise SetupError(
                f"A stage can't have {devices} devices (tp x dp) on a {slice_type}. It takes the whole "
                f"slice or a block of one host's chips, so one of: {', '.join(map(str, sizes))}.{advice}"
            )
        footprint = cls(slice_type, -(-devices // per_chip))
        if hosts not in (None, footprint.hosts):
            raise SetupError(
                f"On a {slice_type}, a stage of {devices} devices needs --hosts-per-stage {footprint.hosts}, "
                f"not {hosts}."
            )
        return footprint

    @property
    def is_whole_slice(self) -> bool:
        return self.chips == self.slice_type.chips

    @property
    def hosts(self) -> int:
        return self.slice_type.hosts if self.is_whole_slice else 1

    @property
    def chips_per_host(self) -> int:
        return self.chips // self.hosts

    def slices_for(self, stages: int) -> int:
        return math.ceil(stages * self.chips / self.slice_type.chips)


def alone_on(chips: int) -> dict[str, str]:
    """Has libtpu treat some of a host's chips as a slice of their own. It knows two names for each bound."""
    bounds = ",".join(map(str, CHIP_BOUNDS[chips]))
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
        "TPU_CHIPS_PER_HOST_BOUNDS": bounds,
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
