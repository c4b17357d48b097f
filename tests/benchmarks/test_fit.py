"""The planner's constants, against the published measurements that they come from."""

import re
from dataclasses import astuple
from pathlib import Path

import pytest

from benchmarks.tpu.fit import fit, ratios_on, read_rows, trials
from podline.cluster.planner.constants import FITTED

PAGE = Path(__file__).parents[2] / "docs/predictions.md"


def test_the_planners_constants_are_the_fit():
    for name, constants in fit(read_rows()).chips.items():
        assert astuple(FITTED[name][0]) == pytest.approx(astuple(constants), rel=0.03)


def test_the_docs_and_the_ranges_have_every_runs_error_with_the_constants_that_ship():
    lines = [line.split(" | ") for line in re.findall(r"(?m)^\| [ABC] \|.*%.*", PAGE.read_text())]
    found = trials(read_rows(), {name: constants for name, (constants, _) in FITTED.items()})
    for trial, line in zip(found, lines, strict=True):
        assert line[:6] == str(trial).split(" | ")[:6]
        stated = [1 + int(cell.rstrip("%")) / 100 for cell in line[6:8]]
        assert stated == pytest.approx(trial.ratios, rel=0.02)
    assert [trial.row.model for trial in found if not trial.row.is_steady] == ["DeepSeek-V3"]
    for name, (_, stated) in FITTED.items():
        assert stated == pytest.approx(ratios_on(name, found), rel=0.02)
