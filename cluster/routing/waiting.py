"""The ingress's queue: the requests for which no replica has room yet.

Within a priority, a place that comes free goes to the tenant whose turn it is. Three of every four of its
places go to its shortest prompt, and the fourth to its oldest request. So a short prompt lets at most one
long one go before it, and a long one never starves.
"""

import bisect
import heapq
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from podline.cluster.routing.prefixes import PrefixIndex
from podline.cluster.routing.request import Needs, RequestState
from podline.cluster.routing.shares import Account

_OLDEST_SHARE = 4
# How far down a lane a replica looks for a prompt that it has cached, and how often one may be passed over.
_LOOKAHEAD = 64
_WORTH_OVERTAKING = 512  # cached tokens


def seniority(request: RequestState) -> tuple[int, ...]:
    return request.job.priority, request.arrival


def _size(request: RequestState) -> tuple[int, ...]:
    """A call's tenth sequence counts ten times, so that nobody waits for all of a large call.

    An answer that has begun counts as nothing, since its client is waiting in the middle of a stream.
    """
    job = request.job
    return job.priority, 0 if request.output else job.prompt_length * (job.place + 1), request.arrival


def is_oldests_turn(account: Account) -> bool:
    return (account.places + 1) % _OLDEST_SHARE == 0


class _Line(NamedTuple):
    """One tenant's part of a lane."""

    by_seniority: list[RequestState]
    by_size: list[RequestState]


class Lane:
    """Requests with the same needs. If the first can't go anywhere, the others needn't be tried."""

    def __init__(self, needs: Needs) -> None:
        self.needs = needs
        self.lines: dict[Account, _Line] = {}  # none of which is empty
        self.count = self.tokens = 0
        self.last_served = 0.0  # when a replica that could run them was last seen, with room or without

    @property
    def requests(self) -> list[RequestState]:
        """By seniority."""
        return list(heapq.merge(*(line.by_seniority for line in self.lines.values()), key=seniority))

    def next_line(self, takes_turns: bool) -> tuple[tuple[float, ...], list[RequestState]]:
        """The requests of the tenant that comes next, and where the first stands among those of all lanes."""
        account = min(self.lines, key=lambda each: (self.lines[each].by_size[0].job.priority, each.turn))
        line, is_oldest = self.lines[account], takes_turns and is_oldests_turn(account)
        requests = line.by_seniority if is_oldest else line.by_size
        first = requests[0]
        priority, *rest = seniority(first) if is_oldest else _size(first)
        return (priority, is_oldest or not first.output, account.turn, *rest), requests


class WaitingRequests:
    def __init__(self) -> None:
        self.lanes: dict[Needs, Lane] = {}  # none of which is empty

    def __len__(self) -> int:
        return sum(lane.count for lane in list(self.lanes.values()))

    @property
    def live(self) -> int:
        return sum(lane.count for lane in list(self.lanes.values()) if not lane.needs.batch)

    def in_order(self, takes_turns: bool) -> list[list[RequestState]]:
        """Who comes next in each lane. Suspects wait for trials, and are left out."""
        lines = (lane.next_line(takes_turns) for lane in self.lanes.values() if not lane.needs.trial)
        return [requests for _, requests in sorted(lines, key=itemgetter(0))]

    def add(self, request: RequestState) -> None:
        if (lane := self.lanes.get(request.needs)) is None:
            lane = self.lanes[request.needs] = Lane(request.needs)
        line = lane.lines.setdefault(request.account, _Line([], []))
        bisect.insort(line.by_seniority, request, key=seniority)
        bisect.insort(line.by_size, request, key=_size)
        request.account.queued += 1
        lane.count += 1
        lane.tokens += request.length

    def remove(self, request: RequestState) -> None:
        lane = self.lanes[request.needs]
        line = lane.lines[request.account]
        for requests, key in (line.by_seniority, seniority), (line.by_size, _size):
            del requests[bisect.bisect_left(requests, key(request), key=key)]
        if not line.by_size:
            del lane.lines[request.account]
        request.account.queued -= 1
        lane.count -= 1
        lane.tokens -= request.length
        if not lane.count:
            del self.lanes[lane.needs]


def best_for(prefixes: PrefixIndex, requests: Sequence[RequestState], page_size: int) -> RequestState:
    """Under load a request can't choose its replica, so the replica that has room chooses a request.

    It passes over the first for one of which it has much more cached, and less to compute.
    """

    def cached(request: RequestState) -> int:
        return prefixes.expected(request.job.keys).at_hand * page_size

    first = requests[0]
    if first.overtaken < _LOOKAHEAD:
        own = cached(first)
        for place, request in enumerate(requests[:_LOOKAHEAD]):
            enough = own + max(_WORTH_OVERTAKING, request.length - first.length)
            is_peer = request.job.priority == first.job.priority
            if is_peer and request.length >= enough and cached(request) >= enough:
                for earlier in requests[:place]:
                    earlier.overtaken += 1
                return request
    return first
