"""Tells the console what changes in the replicas' records and in the catalog."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm

from podline.cluster.cli.remote import printable
from podline.cluster.state.catalog import Catalog, RolloutState
from podline.cluster.state.records import WAITING, Record, State
from podline.runner.errors import SetupError


def say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


class ProgressReporter:
    def __init__(self, say: Callable[[str], None] = say) -> None:
        self._say = say
        self._catalog = Catalog()
        self._seen: dict[str, Record] = {}
        self._bar: tqdm | None = None
        self.last_shortage = time.monotonic()  # The time of a start counts from then.

    @property
    def has_started(self) -> bool:
        return self._catalog.rollout.state != RolloutState.STARTING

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

    def update(self, catalog: Catalog, latest: Sequence[Record], starting: bool) -> None:
        """While the server starts, a process that can't start ends it. Other failures are recovered from."""
        self._follow(catalog, starting)
        records = {record.id: record for record in latest}
        for record in records.values():
            before = self._seen.get(record.id)
            if record.state == State.FAILED and starting and not record.role:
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

    def _follow(self, catalog: Catalog, starting: bool) -> None:
        before, rollout, self._catalog = self._catalog, catalog.rollout, catalog
        number, news = rollout.goal.number, []
        if number != before.rollout.goal.number:
            news += [f"Rolling out config {number}"] * (not starting) + list(rollout.changes)
        # A server that comes back with several models keeps those that still work.
        if starting and rollout.cause and not (catalog.is_restored and len(catalog.listings) > 1):
            for line in news:
                self._say(printable(line))
            raise SetupError(rollout.cause)
        if rollout.cause not in ("", before.rollout.cause):
            news.append(f"Config {number} has failed: {rollout.cause}")
        if not (starting or rollout.is_under_way) and rollout != before.rollout:
            news.append(f"Config {catalog.settled.number} is serving")
        if catalog.database_fault != before.database_fault:
            news.append(catalog.database_fault or "The database is back")
        for line in news:
            self._say(printable(line))

    def _tell(self, record: Record, news: str) -> None:
        kind = {None: "", "both": "replica "}.get(record.role, f"{record.role} replica ")
        model = f"{record.model} " if record.role and len(self._catalog.listings) > 1 else ""
        self._say(f"{model}{kind}{record.id}: {news}")


def _share_done(record: Record) -> float:
    return 1 if record.state == State.READY else record.share_done
