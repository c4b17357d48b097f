"""Tells the console what changes in the replicas' records."""

import time
from collections.abc import Callable

from podline.cluster.state.records import WAITING, Record, State
from podline.runner.errors import SetupError


def say(text: str) -> None:
    print(text, flush=True)


class ProgressReporter:
    def __init__(self, read_records: Callable[[], list[Record]], say: Callable[[str], None] = say) -> None:
        self._say = say
        self._read_records = read_records
        self._seen: dict[str, Record] = {}
        self.last_shortage = time.monotonic()  # The time of a start counts from then.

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
            if before and (before.state, before.detail) == (record.state, record.detail):
                continue
            if record.state == State.STARTING:
                self._tell(record, record.detail)
            elif record.state == State.READY and record.role is not None:
                self._tell(record, f"ready, with room for {record.kv_tokens:,} tokens and {record.detail}")
            elif record.state == State.DRAINING:
                self._tell(record, "draining")
        for record in self._seen.values():
            if record.id not in records:
                self._tell(record, "gone" if record.state == State.DRAINING else "stopped reporting")
        self._seen = records

    def _tell(self, record: Record, news: str) -> None:
        kind = {None: "", "both": "replica "}.get(record.role, f"{record.role} replica ")
        self._say(f"{kind}{record.id}: {news}")
