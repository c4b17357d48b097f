"""Tells the console what changes in the replicas' records."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

from podline.cluster.state.records import WAITING, Record, State
from podline.runner.errors import SetupError


def say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


class ProgressReporter:
    def __init__(self, read_records: Callable[[], list[Record]], say: Callable[[str], None] = say) -> None:
        self._say = say
        self._read_records = read_records
        self._seen: dict[str, Record] = {}
        self._bar: tqdm | None = None
        self.last_shortage = time.monotonic()  # The time of a start counts from then.

    @contextlib.contextmanager
    def drawing_bar(self) -> Iterator[None]:
        """On a terminal, one bar for all replicas then takes the place of a line for each phase."""
        layout = "{percentage:3.0f}% |{bar:20}| {elapsed} {desc}"
        with tqdm(
            total=1, file=sys.stdout, bar_format=layout, dynamic_ncols=True, leave=False, disable=None
        ) as bar:
            self._bar = None if bar.disable else bar
            yield
        self._bar = None

    def update(self, starting: bool) -> None:
        """While the server starts, a process that can't start ends it. Other failures are recovered from."""
        records = {record.id: record for record in self._read_records()}
        for record in records.values():
            before = self._seen.get(record.id)
            if record.state == State.FAILED and starting and not record.last_stages:
                raise SetupError(record.detail)
            if record.detail.startswith(WAITING):
                self.last_shortage = time.monotonic()
            if record.epoch > (before.epoch if before else 0):
                self._tell(record, f"failed: {record.last_failure}")
            for task_id, outcome in record.outcomes.items():
                if outcome.error and not (before and task_id in before.outcomes):
                    self._tell(record, outcome.error)
            if before and (before.state, before.phase) == (record.state, record.phase):
                continue
            if record.state == State.STARTING:
                if record.phase and (self._bar is None or record.detail.startswith(WAITING)):
                    self._tell(record, record.phase)
            elif record.state == State.READY and record.role is not None:
                self._tell(record, f"ready, with room for {record.kv_tokens:,} tokens and {record.detail}")
            elif record.state == State.DRAINING:
                self._tell(record, "draining")
        for record in self._seen.values():
            if record.id not in records:
                self._tell(record, "gone" if record.state == State.DRAINING else "stopped reporting")
        self._seen = records
        if self._bar is not None and (replicas := [record for record in records.values() if record.role]):
            self._bar.n = statistics.mean(map(_share_done, replicas))
            self._bar.set_description_str(min(replicas, key=_share_done).detail)

    def _tell(self, record: Record, news: str) -> None:
        kind = {None: "", "both": "replica "}.get(record.role, f"{record.role} replica ")
        self._say(f"{kind}{record.id}: {news}")


def _share_done(record: Record) -> float:
    return 1 if record.state == State.READY else record.share_done
