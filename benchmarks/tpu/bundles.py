"""Reads the instruction schedule that libtpu dumps for a kernel.

A TPU issues one *bundle* of instructions at a time. This is the schedule after register allocation, in which
a stall is still an empty bundle. The final listing drops those, and so hides the latencies.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

_BUNDLE = re.compile(r"\s*(0x[0-9a-f]+|0)\s+([A-Z]{2})?\s*:[\s>]*\{")
_BRANCH = re.compile(r"sbr\.rel .*?target bundleno = (\d+)")
_BRANCH_SHADOW = 4  # the most bundles that are issued after a branch and before its target


@dataclass(frozen=True)
class Loop:
    """`slots` and `code` leave out the loops inside."""

    slots: Counter[str]  # that each unit fills, and "bundles" in all
    code: str
    inner: list["Loop"]

    def has(self, instruction: str) -> bool:
        return instruction in self.code or any(loop.has(instruction) for loop in self.inner)

    def inner_with(self, instruction: str) -> list["Loop"]:
        return [loop for loop in self.inner if loop.has(instruction)]


def dump_flags(folder: Path) -> str:
    """For LIBTPU_INIT_ARGS, before libtpu loads."""
    return f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"


def read_kernel(folder: Path, name: str) -> tuple[Loop, dict[str, int]]:
    """The kernel as one outermost loop, and the slots that a bundle has for each unit."""
    (listing,) = folder.glob(f"*-{name}*[0-9]-packed-bundles-post-ra.txt")
    (table,) = folder.glob(f"*-{name}*-pre-delay_hlo-static-per-bundle-utilization.txt")
    _, header, capacities, _, *usage = table.read_text().splitlines()
    units = header.split(", ")
    bundles = list(filter(_BUNDLE.match, listing.read_text().splitlines()))
    if len(bundles) != len(usage):
        raise ValueError(f"{listing.name} lists {len(bundles)} bundles, and {table.name} {len(usage)}")

    ends = {}  # of loops, by their first bundle
    for index, bundle in enumerate(bundles):
        if (branch := _BRANCH.search(bundle)) and int(branch[1]) <= index:
            shadow = range(index + 1, min(index + 1 + _BRANCH_SHADOW, len(bundles)))
            labelled = (later for later in shadow if (line := _BUNDLE.match(bundles[later])) and line[2])
            ends[int(branch[1])] = next(labelled, shadow.stop)

    def read_loop(start: int, end: int) -> Loop:
        slots, code, inner, index = Counter[str](), [], [], start
        while index < end:
            if index > start and index in ends:
                inner.append(read_loop(index, ends[index]))
                index = ends[index]
                continue
            slots.update(dict(zip(units, map(int, usage[index].split()), strict=True)), bundles=1)
            code.append(bundles[index])
            index += 1
        return Loop(slots, "\n".join(code), inner)

    return read_loop(0, len(bundles)), dict(zip(units, map(int, capacities.split()), strict=True))
