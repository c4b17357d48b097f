"""Divides a device's memory among weights, the programs' scratch space and KV pages."""

from dataclasses import dataclass
from typing import Self

from podline.runner.errors import SetupError
from podline.runner.stage import Stage


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**29 else f"{count / 2**20:.1f} MiB"


@dataclass(frozen=True)
class Budget:
    """Bytes on one device."""

    usable: int
    resident: int
    scratch: int
    page: int
    least_pages: int  # for one sequence of the greatest length, and the null page

    @classmethod
    def measure(cls, stage: Stage, usable: int, trial_pages: int | None = None) -> Self:
        """Compiles an abstract stage's largest programs, unless its weights alone are too large."""
        least, scratch = stage.config.limits.pages_per_slot + 1, 0
        if stage.resident_bytes + least * stage.layout.bytes <= usable:
            room = (usable - stage.resident_bytes) // stage.layout.bytes
            stage.allocate(min(trial_pages or least, room))
            stage.rehearse(stage.buckets.all()[0])
            scratch = stage.programs.scratch_bytes()
        return cls(usable, stage.resident_bytes, scratch, stage.layout.bytes, least)

    @property
    def pages(self) -> int:
        return (self.usable - self.resident - self.scratch) // self.page

    def require(self, pages: int) -> None:
        needed = self.resident + self.scratch + pages * self.page
        if needed > self.usable:
            raise SetupError(
                f"Too little memory: each device needs {format_bytes(needed)} "
                f"({format_bytes(self.resident)} of weights, {format_bytes(self.scratch)} of scratch space "
                f"and {format_bytes(pages * self.page)} of KV pages), and has {format_bytes(self.usable)}. "
                "Use more stages (--pipeline-parallel-size), a lower --max-model-len or a smaller KV pool."
            )
