"""Each tenant's tokens a minute, over all models and all ingresses.

A tenant has a bucket that holds a minute's worth and fills evenly. A call gets in while anything is left, and
is never cut short, so the bucket can be overdrawn. Every ingress keeps a copy, and takes out what any spends.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from podline.cluster.state.records import Spending
from podline.workers.config.tenant import Tenant

_UNUSED = Spending(0, 0, 0)


@dataclass(slots=True)
class Bucket:
    spent: int = 0  # through this ingress, since it started or the tenant got its limit
    held: int = 0  # a guess at the prompts of its calls that have yet to be answered
    held_elsewhere: int = 0
    drawn: float = 0.0  # how far it is from full
    counted: int = 0  # of `spent`, in `drawn`
    time: float = 0.0

    def settle(self, limit: int, now: float) -> None:
        self.drawn = max(self.drawn - (now - self.time) * limit / 60, 0) + self.spent - self.counted
        self.counted, self.time = self.spent, now


class Balance(NamedTuple):
    limit: int
    left: float

    @property
    def is_used_up(self) -> bool:
        return self.left < 1

    def seconds_until(self, tokens: int) -> float:
        return max(tokens - self.left, 0) * 60 / self.limit

    @property
    def headers(self) -> dict[str, str]:
        """OpenAI's. Its clients wait by the last two."""
        headers = {
            "x-ratelimit-limit-tokens": str(self.limit),
            "x-ratelimit-remaining-tokens": str(max(int(self.left), 0)),
            "x-ratelimit-reset-tokens": _duration(self.seconds_until(self.limit)),
        }
        if self.is_used_up:
            wait = self.seconds_until(1)
            headers |= {"Retry-After": str(math.ceil(wait)), "retry-after-ms": str(math.ceil(1000 * wait))}
        return headers


class Limits:
    def __init__(self) -> None:
        self.buckets = defaultdict[str, Bucket](Bucket)
        self._limits: dict[str, int] = {}
        self._heard: dict[str, Mapping[str, Spending]] = {}  # by ingress

    def follow(self, tenants: Iterable[Tenant], now: float) -> None:
        """A tenant that gets a limit begins with a full bucket."""
        limits = {each.name: each.tokens_per_minute for each in tenants if each.tokens_per_minute}
        for name in limits.keys() - self._limits.keys():
            bucket = self.buckets[name]
            bucket.spent, bucket.counted, bucket.drawn, bucket.time = 0, 0, 0, now
        self._limits = limits

    def balance(self, tenant: Tenant, now: float) -> Balance | None:
        if not (limit := self._limits.get(tenant.name)):
            return None
        (bucket := self.buckets[tenant.name]).settle(limit, now)
        return Balance(limit, limit - bucket.drawn - bucket.held - bucket.held_elsewhere)

    def report(self, now: float) -> dict[str, Spending]:
        """To be called a few times a second. It leaves out the tenants that have used nothing."""
        spendings = {}
        for name, limit in self._limits.items():
            (bucket := self.buckets[name]).settle(limit, now)
            if bucket.spent or bucket.held or bucket.drawn:
                spendings[name] = Spending(bucket.spent, bucket.held, int(bucket.drawn))
        return spendings

    def hear(self, reports: Mapping[str, Mapping[str, Spending]], now: float) -> None:
        """The latest report of every other ingress that lives."""
        for name, limit in self._limits.items():
            (bucket := self.buckets[name]).settle(limit, now)
            bucket.held_elsewhere, drawn = 0, 0
            for ingress, report in reports.items():
                if theirs := report.get(name):
                    bucket.held_elsewhere += theirs.held
                    if (earlier := self._heard.get(ingress)) is not None:
                        bucket.drawn += max(theirs.spent - earlier.get(name, _UNUSED).spent, 0)
                    else:  # Its total may be a year's, so its own reckoning is taken over.
                        drawn = max(drawn, theirs.drawn)
            bucket.drawn = max(bucket.drawn, drawn)
        self._heard = dict(reports)


def _duration(seconds: float) -> str:
    """As OpenAI writes one, such as 20ms or 6m0s."""
    if seconds < 1:
        return f"{math.ceil(1000 * seconds)}ms"
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"
