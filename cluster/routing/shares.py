"""Each tenant's account with one model: what it has used, and whose turn it is.

A tenant's clock runs with its tokens, divided by its weight, and the earliest clock gets the next place.
One that had nothing queued is moved up to just behind the others, so idle time earns next to no credit.
"""

from dataclasses import dataclass, field

from podline.cluster.routing.limits import Bucket, Limits
from podline.cluster.state.usage import Usage
from podline.workers.config.tenant import Tenant

INPUT_COST = 0.25  # of a prompt's token that isn't cached, where an output token costs 1
# A placed request is charged this until it ends. Otherwise the earliest clock would take every free place.
_DEPOSIT = 64
# How far behind the others a tenant comes back, and from how far behind it is owed a place at once.
_HEAD_START, _OWED = 512, 128


@dataclass(eq=False, slots=True)
class Account:
    bucket: Bucket
    weight: float = 1.0
    usage: Usage = field(default_factory=Usage)  # since the ingress started
    requests: int = 0  # that have not ended
    queued: int = 0  # of those
    places: int = 0  # that it has been given
    prompt_cost: float = 0.0
    offset: float = 0.0

    @property
    def clock(self) -> float:
        cost = self.prompt_cost + self.usage.output_tokens + _DEPOSIT * (self.requests - self.queued)
        return self.offset + cost / self.weight


class Shares:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.accounts: dict[str, Account] = {}
        self._time = 0.0  # the clock that the busy tenants have reached

    def open_request(self, tenant: Tenant) -> Account:
        if (account := self.accounts.get(tenant.name)) is None:
            account = self.accounts[tenant.name] = Account(self._limits.buckets[tenant.name])
            account.offset = self._time - _HEAD_START / tenant.weight
        clock, account.weight = account.clock, tenant.weight
        least = clock if account.queued else max(clock, self._time - _HEAD_START / tenant.weight)
        account.offset += least - account.clock
        account.requests += 1
        return account

    def advance(self) -> None:
        """To be called a few times a second. What was used while nobody waited is held against nobody."""
        accounts = [each for each in self.accounts.values() if each.requests]
        waiting = [each.clock for each in accounts if each.queued]
        time = min(waiting) if waiting else max((each.clock for each in accounts), default=0)
        self._time = max(self._time, time)

    def is_owed(self, account: Account) -> bool:
        """Whether it uses less than its share."""
        return account.clock < self._time - _OWED / account.weight
