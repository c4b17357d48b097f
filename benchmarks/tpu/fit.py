"""Fits the planner's constants to other servers' published measurements, and says how far off they are.

    python -m benchmarks.tpu.fit

docs/predictions.md has the sources of published.csv, and the tables that this prints.
"""

import csv
import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache, lru_cache
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.tpu.models import CONFIGS
from podline.cluster.planner.constants import Constants, Ratios
from podline.cluster.planner.step_time import StepTime
from podline.cluster.planner.workload import Lengths, Prediction, predict
from podline.cluster.tpu.slices import Footprint, SliceType
from podline.runner.config import Limits, StageConfig
from podline.runner.loading.quantization import FP8, Quantization
from podline.runner.models.config import ModelConfig
from podline.runner.models.families import parse_model_config

# What one would guess. It decides only the constants about which the rows say little.
_PRIOR = Constants(0.8, 0.6, 0.6, 0.2, 0.7, 1e-6, 3e-5, 5e-5, 1e-6)
_PRIOR_WEIGHT = 0.1  # To be twice the guess costs as much as one row that is 7% off.
_LIKENESS_WEIGHT = 0.2  # Generations are alike, unless their rows say otherwise.
_TYPICAL_ERROR = 0.1  # Rows that are further off pull less, as those of a server with a fault would.
_OF_A_CHIP = 9  # of the constants. The others are known, but for each server's own time on its host.
_SLOW_HOST = 0.015  # The search starts here, since a host that no step waits for gives it no slope.


class Fit(NamedTuple):
    chips: dict[str, Constants]  # by generation
    host_seconds: dict[str, float]  # by source. One that isn't here gets Podline's own, as a plan does.


class Row(NamedTuple):
    source: str
    model: str
    layout: str
    generation: str
    time: StepTime
    lengths: Lengths
    concurrency: int
    tokens_per_second: float
    token_seconds: float | None
    is_steady: bool  # A run with stalls is predicted, and never fitted to.

    def predict(self, fitted: Fit) -> Prediction:
        constants = fitted.chips[self.generation]
        if self.source in fitted.host_seconds:
            constants = replace(constants, host_seconds=fitted.host_seconds[self.source])
        return _predict(self, constants)

    def ratio(self, fitted: Fit) -> float:
        """Of the predicted tokens a second to the published ones."""
        return self.predict(fitted).requests_per_second * self.lengths.output_len / self.tokens_per_second


@lru_cache(maxsize=4096)  # A change to one generation's constants leaves the other's rows as they are.
def _predict(row: Row, constants: Constants) -> Prediction:
    row.time.constants = constants
    return predict(row.time, row.lengths, row.concurrency)


@cache
def read_rows() -> tuple[Row, ...]:
    with Path(__file__).with_name("published.csv").open() as file:
        return tuple(map(_read_row, csv.DictReader(file)))


def _read_row(line: dict[str, str]) -> Row:
    tp, dp, tokens, *lengths, concurrency = (
        int(line[name]) for name in ("tp", "dp", "step_tokens", "input_len", "output_len", "concurrency")
    )
    narrow = Quantization(FP8, activations=line["quantization"].endswith("activations"))
    model = replace(_model(line["model"]), quantization=narrow if line["quantization"] else None)
    limits, spread = Limits(max(concurrency, 256), tokens, sum(lengths)), bool(line["expert_parallel"])
    config = StageConfig(
        model,
        range(model.layers),
        limits,
        tp=tp,
        dp=dp,
        kv_dtype=FP8 if line["kv_dtype"] else None,
        expert_parallel=spread,
    )
    slice_type = SliceType.parse(line["tpu"])
    layout = [
        f"tp {tp}",
        *[f"dp {dp}"] * (dp > 1),
        *["experts"] * spread,
        *["fp8"] * bool(line["quantization"]),
    ]
    return Row(
        line["source"],
        line["model"],
        ", ".join([line["tpu"], *layout]),
        slice_type.generation.name,
        StepTime([config], Footprint.of(slice_type, tp * dp), _PRIOR),
        Lengths(*lengths),
        concurrency,
        float(line["tokens_per_second"]),
        float(line["token_ms"]) / 1e3 if line["token_ms"] else None,
        line["steady"] == "yes",
    )


@cache
def _model(name: str) -> ModelConfig:
    return parse_model_config(CONFIGS[name])


def fit(rows: Sequence[Row]) -> Fit:
    """To tokens a second alone, in logarithms. No share can pass 1."""
    rows = [row for row in rows if row.is_steady]
    chips, sources = sorted({row.generation for row in rows}), sorted({row.source for row in rows})
    guesses = list(astuple(_PRIOR)[:_OF_A_CHIP]) * len(chips)
    prior, start = (np.log(guesses + [host] * len(sources)) for host in (_PRIOR.host_seconds, _SLOW_HOST))
    weights = [_PRIOR_WEIGHT] * len(guesses) + [_PRIOR_WEIGHT / 4] * len(sources)

    def unpack(values: list[float]) -> Fit:
        each = (Constants(*own) for own in batched(values[: len(guesses)], _OF_A_CHIP))
        return Fit(
            dict(zip(chips, each, strict=True)), dict(zip(sources, values[len(guesses) :], strict=True))
        )

    def residuals(logs: np.ndarray) -> np.ndarray:
        fitted = unpack(np.exp(logs).tolist())
        by_chip = logs[: len(guesses)].reshape(len(chips), -1)
        unlike = _LIKENESS_WEIGHT * np.diff(by_chip, axis=0).ravel()
        return np.concatenate([np.log([row.ratio(fitted) for row in rows]), weights * (logs - prior), unlike])

    found = least_squares(
        residuals, start, bounds=(-np.inf, 0), loss="soft_l1", f_scale=_TYPICAL_ERROR, ftol=1e-3
    )
    return unpack([float(f"{value:.3g}") for value in np.exp(found.x)])


class Trial(NamedTuple):
    """A row, as a plan would predict it: with no time fitted to its server's host."""

    row: Row
    shipped: Fit
    without_its_source: Fit

    @property
    def ratios(self) -> tuple[float, float]:
        return self.row.ratio(self.shipped), self.row.ratio(self.without_its_source)

    def __str__(self) -> str:
        row, token = self.row, ["", ""]
        if published := row.token_seconds:
            token = [
                f"{published * 1e3:.1f}",
                f"{row.predict(self.shipped).next_token.total() / published - 1:+.0%}",
            ]
        rate = f"{row.tokens_per_second:,.{int(row.tokens_per_second < 100)}f}"
        workload = f"{row.lengths.input_len} / {row.lengths.output_len}", str(row.concurrency)
        errors = (f"{ratio - 1:+.0%}" for ratio in self.ratios)
        return f"| {' | '.join((row.source, row.model, row.layout, *workload, rate, *errors, *token))} |"


def trials(rows: Sequence[Row], shipped: dict[str, Constants]) -> list[Trial]:
    without = {
        source: Fit(fit([row for row in rows if row.source != source]).chips, {})
        for source in {row.source for row in rows}
    }
    return [Trial(row, Fit(shipped, {}), without[row.source]) for row in rows]


def ratios_on(generation: str, found: Sequence[Trial]) -> Ratios:
    steady = (each for each in found if each.row.generation == generation and each.row.is_steady)
    ratios = [ratio for each in steady for ratio in each.ratios]
    return Ratios(math.floor(100 * min(ratios)) / 100, math.ceil(100 * max(ratios)) / 100)


def main() -> None:
    fitted = fit(read_rows())
    found = trials(read_rows(), fitted.chips)
    print(fitted, {name: ratios_on(name, found) for name in fitted.chips}, *found, sep="\n")


if __name__ == "__main__":
    main()
