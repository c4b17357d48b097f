"""The order in which waiting calls get the database. Tenants share its time evenly, whatever a call costs."""

import heapq
from collections import defaultdict, deque
from dataclasses import dataclass, field

GROUP_SECONDS = 0.05
_LEAST_SECONDS = 0.0002


@dataclass
class _Line[Item]:
    items: deque[Item] = field(default_factory=deque)
    clock: float = 0.0  # the time that it has used
    cost: float = _LEAST_SECONDS  # of its last call, as a guess at the next


class Turns[Item]:
    def __init__(self) -> None:
        self._lines = defaultdict[str, _Line[Item]](_Line)
        self._busy: dict[str, _Line[Item]] = {}
        self._time = 0.0

    def __bool__(self) -> bool:
        return bool(self._busy)

    def add(self, tenant: str, item: Item) -> None:
        """Idle time earns no credit."""
        line = self._busy[tenant] = self._lines[tenant]
        if not line.items:
            line.clock = max(line.clock, self._time)
        line.items.append(item)

    def next_group(self) -> list[Item]:
        """They stay until they are `done`. A costly call goes alone, so that no cheap one waits for it."""
        self._time = min(line.clock for line in self._busy.values())
        heads = [(line.clock + line.cost, tenant, 0) for tenant, line in self._busy.items()]
        heapq.heapify(heads)
        group, seconds = list[Item](), 0.0
        while heads:
            end, tenant, place = heapq.heappop(heads)
            if (seconds := seconds + (line := self._busy[tenant]).cost) > GROUP_SECONDS and group:
                break
            group.append(line.items[place])
            if place + 1 < len(line.items):
                heapq.heappush(heads, (end + line.cost, tenant, place + 1))
        return group

    def done(self, tenant: str, item: Item, seconds: float) -> None:
        (line := self._busy[tenant]).items.remove(item)
        line.clock, line.cost = line.clock + seconds, max(seconds, _LEAST_SECONDS)
        if not line.items:
            del self._busy[tenant]
