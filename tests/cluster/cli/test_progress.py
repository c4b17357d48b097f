"""Which news of a replica ends a start."""

import re

import pytest

from podline.cluster.cli.progress import ProgressReporter
from podline.cluster.state.catalog import Catalog, Listing, Rollout
from podline.cluster.state.records import WAITING, Record, State
from podline.runner.errors import SetupError


def test_a_shortage_is_told_once_and_does_not_use_up_the_time_of_a_start():
    said, detail = [], f"{WAITING} Too few free v6e-8 slices"
    progress = ProgressReporter(said.append)
    for _ in range(2):
        before = progress.last_shortage
        progress.update(Catalog(), [Record("a", "both", detail=detail, phase=detail)], starting=True)
        assert progress.last_shortage > before
    assert said == [f"replica a: {detail}"]


def test_the_controller_decides_whether_a_replicas_failure_ends_the_start():
    failed = {"state": State.FAILED, "detail": "the cause", "last_failure": "the cause", "epoch": 1}
    ProgressReporter((said := []).append).update(Catalog(), [Record("a", "both", **failed)], starting=True)
    assert said == ["replica a: failed: the cause"]
    for catalog, records in (
        (Catalog(rollout=Rollout(cause="the cause")), []),
        (Catalog(), [Record("i", None, **failed)]),
    ):
        with pytest.raises(SetupError, match="the cause"):
            ProgressReporter().update(catalog, records, starting=True)


def test_a_server_that_comes_back_with_several_models_starts_without_one_that_fails():
    listings = dict.fromkeys("ab", Listing())
    catalog = Catalog(is_restored=True, rollout=Rollout(cause="a: the cause"), listings=listings)
    ProgressReporter((said := []).append).update(catalog, [], starting=True)
    assert said == ["Config 0 has failed: a: the cause"]


STEPS = [  # phase, figures, share done
    ("placing stages", "", 0),
    ("loading layers 0 to 29", "", 3 / 6),
    ("loading layers 0 to 29", " (1.0 GiB fetched)", 3 / 6),
    *(("compiling", f" ({number} of 59)", (4 + number / 59) / 6) for number in range(1, 60)),
]


def start(records):
    progress = ProgressReporter()
    with progress.drawing_bar():
        for phase, figures, share in STEPS:
            records[0] = Record("a", "both", detail=phase + figures, phase=phase, share_done=share)
            progress.update(Catalog(), records, starting=True)


def test_a_log_gets_a_line_for_each_phase(capsys):
    start([None])
    phases = "placing stages", "loading layers 0 to 29", "compiling"
    assert capsys.readouterr().out.splitlines() == [f"replica a: {phase}" for phase in phases]


def test_a_terminal_gets_one_bar_for_all_replicas(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    start([None, Record("b", "both", State.READY, "plain JAX kernels")])
    line, drawn = capsys.readouterr().out.split("\n")
    assert "replica b: ready" in line and "compiling (59 of 59)" in drawn
    shares = list(map(int, re.findall(r"(\d+)% ", drawn)))
    assert shares == sorted(shares) and shares[-1] == 92
