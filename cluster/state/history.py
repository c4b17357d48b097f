"""What has happened to a model. It is one value, which every ingress adds to and which outlives each.

Several ingresses see the same event, so to add something for a second time changes nothing.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from podline.workers.protocol.replica_messages import Loss

FAILURES_KEPT, LONGEST_CAUSE = 50, 2000
PAST_EPOCHS_KEPT = 1000  # so that an ingress which reports one of them late doesn't count it again


class Failure(NamedTuple):
    process: str  # the id of a replica or of an ingress
    epoch: int
    time: float  # by the wall clock
    cause: str
    is_own_account: bool = False  # It names the cause, where others see only a closed link or silence.


class EpochCounts(NamedTuple):
    """What one epoch of a replica has counted, and how it was lost."""

    counters: dict[str, float]
    loss: Loss | None = None


@dataclass(frozen=True)
class History:
    serial: int = 0
    started_at: float = 0.0  # when the server's first ingress did
    failures: tuple[Failure, ...] = ()  # from the latest back
    totals: dict[str, float] = field(default_factory=dict)  # over all replicas and their epochs
    losses: dict[Loss, int] = field(default_factory=dict)
    counted: dict[str, EpochCounts] = field(default_factory=dict)  # what those two hold of each recent epoch
    engines: tuple[str, ...] = ()  # the replica that each value of vLLM's `engine` label stands for

    def with_failures(self, failures: Iterable[Failure], same_within: float) -> Self:
        """Accounts of one epoch that are less than `same_within` seconds apart are of one failure."""
        kept = list(self.failures)
        for new in failures:
            earlier = [each for each in kept if (each.process, each.epoch) == (new.process, new.epoch)]
            same = [each for each in earlier if abs(each.time - new.time) < same_within]
            if any(each.is_own_account for each in earlier) or (same and not new.is_own_account):
                continue
            kept = [each for each in kept if each not in same]
            kept.append(new._replace(cause=new.cause[:LONGEST_CAUSE]))
        kept.sort(key=lambda each: (each.time, each.process), reverse=True)
        return replace(self, failures=tuple(kept[:FAILURES_KEPT]))

    def with_tallies(self, tallies: Sequence[tuple[str, EpochCounts]]) -> Self:
        """Adds what each named epoch has counted since its last tally. Every running epoch must be given."""
        if not tallies:
            return self
        totals, losses, counted = dict(self.totals), dict(self.losses), dict(self.counted)
        for epoch, tally in tallies:
            known = counted.pop(epoch, EpochCounts({}))  # It goes to the end, to be forgotten last.
            risen = {name: n for name, n in tally.counters.items() if n > known.counters.get(name, 0)}
            for name, count in risen.items():
                totals[name] = totals.get(name, 0) + (count - known.counters.get(name, 0))
            if tally.loss and not known.loss:
                losses[tally.loss] = losses.get(tally.loss, 0) + 1
            counted[epoch] = EpochCounts(known.counters | risen, known.loss or tally.loss)
        if counted == self.counted:
            return self
        surplus = max(len(counted) - len(tallies) - PAST_EPOCHS_KEPT, 0)
        counted = dict(itertools.islice(counted.items(), surplus, None))
        return replace(self, totals=totals, losses=losses, counted=counted)

    def with_engines(self, serving: Collection[str], labels: int) -> Self:
        """A replica keeps its number, unless that is beyond the `labels` and a lower one comes free."""
        engines = list(self.engines)
        for replica_id in sorted(set(serving) - set(engines[:labels])):
            engines = ["" if holder == replica_id else holder for holder in engines]
            free = next((n for n, holder in enumerate(engines) if holder not in serving), len(engines))
            engines[free : free + 1] = [replica_id]
        return self if tuple(engines) == self.engines else replace(self, engines=tuple(engines))
