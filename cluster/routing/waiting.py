"""The requests for which no replica has room yet. Those with the same needs wait in one lane."""

import bisect
from operator import attrgetter

from podline.cluster.routing.prefixes import PrefixIndex
from podline.cluster.routing.request import Needs, RequestState

# How far down a lane a replica looks for a prompt that it has cached, and how often one may be passed over.
_LOOKAHEAD = 64
_WORTH_OVERTAKING = 512  # cached tokens

_rank = attrgetter("rank")


class Lane:
    def __init__(self, needs: Needs) -> None:
        self.needs = needs
        self.requests: list[RequestState] = []
        self.tokens = 0
        self.last_served = 0.0  # when a replica that could run them was last seen, with room or without

    def __lt__(self, other: "Lane") -> bool:
        return self.requests[0].rank < other.requests[0].rank

    def best_for(self, prefixes: PrefixIndex, page_size: int) -> RequestState:
        """Under load a request can't choose its replica, so the replica that has room chooses a request."""

        def cached(request: RequestState) -> int:
            return prefixes.expected(request.job.keys).at_hand

        first = self.requests[0]
        if first.overtaken < _LOOKAHEAD:
            enough = cached(first) + _WORTH_OVERTAKING / page_size
            for place, request in enumerate(self.requests[:_LOOKAHEAD]):
                if request.job.priority == first.job.priority and cached(request) >= enough:
                    for earlier in self.requests[:place]:
                        earlier.overtaken += 1
                    return request
        return first


class WaitingRequests:
    def __init__(self) -> None:
        self.lanes: dict[Needs, Lane] = {}  # none of which is empty

    def __len__(self) -> int:
        return sum(len(lane.requests) for lane in list(self.lanes.values()))

    def add(self, request: RequestState, needs: Needs) -> None:
        if (lane := self.lanes.get(needs)) is None:
            lane = self.lanes[needs] = Lane(needs)
        bisect.insort(lane.requests, request, key=_rank)
        lane.tokens += request.length
        request.needs = needs

    def discard(self, request: RequestState) -> None:
        if request.needs is None:
            return
        lane, request.needs = self.lanes[request.needs], None
        del lane.requests[bisect.bisect_left(lane.requests, request.rank, key=_rank)]
        lane.tokens -= request.length
        if not lane.requests:
            del self.lanes[lane.needs]
