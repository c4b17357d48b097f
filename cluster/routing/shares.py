"""Each tenant's account with one model: what it has used, and whose turn it is.

A tenant's clock runs with its tokens, divided by its weight, and the earliest clock gets the next place.
One that had nothing queued is moved up to the others, so idle time earns no credit.
"""

from dataclasses import dataclass, field

from podline.cluster.routing.limits import Bucket, Limits
from podline.cluster.state.usage import Usage
from podline.workers.config.tenant import Tenant

INPUT_COST = 0.25  # of a prompt's token that isn't cached, where an output token costs 1
# What a placed request is expected to cost yet. Without it, the earliest clock would take every free place.
_DEPOSIT = 64
_FLOOD = 8  # times as many queued requests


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
        return self.offset + (self.prompt_cost + self.usage.output_tokens) / self.weight

    @property
    def turn(self) -> float:
        """The earliest comes next."""
        return self.clock + _DEPOSIT * (self.requests - self.queued) / self.weight


class Shares:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.accounts: dict[str, Account] = {}
        self._time = 0.0  # the clock that the busy tenants have reached
        self._served: set[Account] = set()  # since it last advanced
        self._longest = 0.0  # the most that any has queued, for its weight

    def open_request(self, tenant: Tenant) -> Account:
        if (account := self.accounts.get(tenant.name)) is None:
            account = self.accounts[tenant.name] = Account(self._limits.buckets[tenant.name])
        clock, account.weight = account.clock, tenant.weight
        least = clock if account.queued else max(clock, self._time)
        account.offset += least - account.clock
        account.requests += 1
        return account

    def note_place(self, account: Account) -> None:
        self._served.add(account)

    def advance(self) -> None:
        """To be called a few times a second. What was used while nobody waited is held against nobody.

        Only tenants that get places count, since one whose priority is too low would hold the time still.
        """
        accounts = [each for each in self.accounts.values() if each.requests]
        served = self._served if any(each.queued for each in accounts) else accounts
        waiting = [each.clock for each in served if each.queued]
        time = min(waiting) if waiting else max((each.clock for each in served), default=0)
        self._time, self._served = max(self._time, time), set()
        self._longest = max((each.queued / each.weight for each in accounts), default=0)

    def is_owed(self, account: Account) -> bool:
        """Whether, when its turn comes, its request is to run at once, even by preempting.

        Among tenants that all have a backlog, that would only waste work.
        """
        return account.queued == 1 or _FLOOD * account.queued / account.weight <= self._longest
