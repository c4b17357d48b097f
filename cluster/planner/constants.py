"""How near a generation of chips comes to its peaks: as others have measured it, or as a selftest has."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from podline.cluster.tpu.slices import Generation
from podline.runner.errors import SetupError


@dataclass(frozen=True)
class Constants:
    hbm_share: float  # of the peak bandwidth, at which a matmul reads its weights
    matrix_share: float  # of the matrix unit's peak, in a matmul of many tokens
    attention_hbm_share: float
    attention_matrix_share: float
    link_share: float
    hop_seconds: float  # that a collective waits for each link on its longest way, and once to start
    layer_seconds: float  # to start a layer's kernels, and for its small operations
    routing_seconds: float  # to choose a layer's experts, and to sort its tokens by them
    row_seconds: float  # for attention to take up a row
    transfer_bytes_per_second: float = 8.86e9  # between two hosts, as published for v6e
    # Scheduler, links and packing, as `python -m benchmarks.host` measures them with 16 rows and with 256.
    host_seconds: float = 0.47e-3
    host_row_seconds: float = 2.9e-6


class Ratios(NamedTuple):
    """The least and the greatest ratio of predicted tokens a second to published ones."""

    least: float
    greatest: float

    def around_rate(self, rate: float) -> tuple[float, float]:
        return rate / self.greatest, rate / self.least

    def around_time(self, seconds: float) -> tuple[float, float]:
        return seconds * self.least, seconds * self.greatest


@dataclass(frozen=True)
class Calibration:
    constants: Constants
    source: str
    ratios: Ratios
    error: float | None = None  # the largest, relative. None where `ratios` are of other chips or constants.

    @property
    def caveat(self) -> str:
        origin = f"Speeds are predictions, and not measurements. They come from {self.source}."
        runs = "Steady runs" if self.error else "Their error is not known. Other steady runs"
        ratios = f"{self.ratios.least:.2f} to {self.ratios.greatest:.2f} times their tokens a second"
        return f"{origin} {runs} are predicted at {ratios}, hence the ranges."


# As `python -m benchmarks.tpu.fit` prints them, and a test holds them to that.
FITTED = {
    "v6e": (
        Constants(0.8, 0.736, 0.474, 0.178, 0.657, 1.33e-6, 4.45e-5, 9.15e-5, 5.23e-7),
        Ratios(0.73, 2.0),
    ),
    "tpu7x": (
        Constants(0.984, 0.877, 0.558, 0.178, 0.467, 1.32e-6, 4.27e-5, 1.17e-4, 6e-7),
        Ratios(0.69, 1.55),
    ),
}
_STAND_IN = "v6e"  # for a generation of which no server's figures were found

# A constant, the selftest's checks that measure it, and which of their figures.
_MEASURED = (
    ("hbm_share", r"matmul, 1 x .*", "roofline_share"),
    ("matrix_share", r"matmul, \d\d+ x .*", "roofline_share"),
    ("attention_hbm_share", r"attention, \d+ x 1 tokens .*", "roofline_share"),
    ("attention_matrix_share", r"attention, 1 x \d\d+ tokens .*", "roofline_share"),
    ("link_share", r"links along \w+", "link_share"),
    ("hop_seconds", r"links along \w+", "hop_seconds"),
    ("transfer_bytes_per_second", r"(link|pages) from .*", "bytes_per_second"),
)
_LARGEST_REPORT = 64 << 20


def calibration_for(generation: Generation, selftest: Path | None = None) -> Calibration:
    known = generation.name if generation.name in FITTED else _STAND_IN
    constants, ratios = FITTED[known]
    source = f"constants fitted to other servers' published measurements on {known}"
    if selftest is None:
        error = round(max(ratios.greatest - 1, 1 - ratios.least), 2)
        return Calibration(constants, source, ratios, error if known == generation.name else None)
    measured = _read_selftest(selftest, generation)
    return Calibration(
        replace(constants, **measured),
        f"{selftest} for {', '.join(measured)}, and for the rest from {source}",
        ratios,
    )


def _read_selftest(path: Path, generation: Generation) -> dict[str, float]:
    """The median over the hosts."""
    try:
        with path.open("rb") as file:
            report: Any = json.loads(file.read(_LARGEST_REPORT))
        checks, passed = report["checks"], report["passed"]
        peaks = {check["detail"].rpartition(", ")[2] for check in checks if check["check"] == "roofline"}
        found = {
            name: [
                float(each["figures"][figure])
                for each in checks
                if re.fullmatch(pattern, each["check"]) and figure in each["figures"]
            ]
            for name, pattern, figure in _MEASURED
        }
    except OSError as error:
        raise SetupError(f"Could not read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SetupError(f"{path} is not what `podline selftest --json` writes.") from None
    if not passed:
        raise SetupError(f"The selftest in {path} failed, so its timings can't be trusted.")
    if peaks != {f"the peaks of {generation.name}"}:
        raise SetupError(
            f"The selftest in {path} did not run on {generation.name} alone, which this plan is for."
        )
    measured = {name: median(figures) for name, figures in found.items() if figures}
    if not measured or not all(0 < figure < float("inf") for figure in measured.values()):
        raise SetupError(f"The selftest in {path} has no timings, or one that is not above 0.")
    return measured
