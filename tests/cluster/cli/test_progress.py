"""Which news of a replica ends a start."""

import pytest

from podline.cluster.cli.progress import ProgressReporter
from podline.cluster.state.records import WAITING, Record, State
from podline.runner.errors import SetupError


def test_a_shortage_is_told_once_and_does_not_use_up_the_time_of_a_start():
    said, detail = [], f"{WAITING} Too few free v6e-8 slices"
    progress = ProgressReporter(lambda: [Record("a", "both", detail=detail)], said.append)
    for _ in range(2):
        before = progress.last_shortage
        progress.update(starting=True)
        assert progress.last_shortage > before
    assert said == [f"replica a: {detail}"]


def test_a_replica_that_cannot_start_ends_the_start_and_one_that_has_served_does_not():
    failed = {"state": State.FAILED, "detail": "the cause", "last_failure": "the cause", "epoch": 1}
    with pytest.raises(SetupError, match="the cause"):
        ProgressReporter(lambda: [Record("a", "both", **failed)]).update(starting=True)
    said, stages = [], [{"layers": [0, 3], "hosts": []}]
    ProgressReporter(lambda: [Record("a", "both", last_stages=stages, **failed)], said.append).update(
        starting=True
    )
    assert said == ["replica a: failed: the cause"]
