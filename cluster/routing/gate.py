"""Decides whether an ingress takes a call of the API in, or refuses it.

The sequences inside are bounded by the ingress's share of the slots plus the length of its queue. When that
is reached, only an urgent call gets in, by displacing less urgent ones that have not begun to answer.
"""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.desired import PauseMode
from podline.workers.protocol.replica_messages import Refusal

STOPPING = "The server is stopping."

_seniority = attrgetter("priority", "number")


@dataclass(eq=False)
class Call:
    sequences: int
    priority: int
    proceed: Callable[[], None]  # It may start. That is at once, or when a pause ends.
    displace: Callable[[], None]  # It has lost its room, and is to be ended with a 429.
    # The gate sets these.
    number: int = 0
    weight: int = 0


class Gate:
    def __init__(self, replicas: ReplicaSet) -> None:
        self._replicas = replicas
        self._numbers = itertools.count(1)
        self._inside: dict[int, Call] = {}
        self._unanswered: list[Call] = []  # by seniority
        self._is_paused = False
        self._unstarted: dict[Call, None] = {}  # that came during a pause
        self.sequences = 0
        self.rejected = 0

    def check(self, priority: int) -> None:
        """Refuses early, if not even the smallest call of this priority would get in."""
        self._find_room(1, priority)

    def enter(self, call: Call) -> None:
        call.weight, displaced = self._find_room(call.sequences, call.priority)
        for each in displaced:
            self.rejected += 1
            self.leave(each)
            each.displace()
        call.number = next(self._numbers)
        self.sequences += call.weight
        self._inside[call.number] = call
        bisect.insort(self._unanswered, call, key=_seniority)
        if self._is_paused:
            self._unstarted[call] = None
        else:
            call.proceed()

    def note_answer(self, number: int) -> None:
        """The call has a token, so it is never displaced."""
        if call := self._inside.get(number):
            self._strike_from_unanswered(call)

    def leave(self, call: Call) -> None:
        if self._inside.pop(call.number, None):
            self._strike_from_unanswered(call)
            self.sequences -= call.weight
            self._unstarted.pop(call, None)

    def pause(self, is_paused: bool) -> None:
        """Whole calls wait here, so that all of one's prompts, choices and beams get the same weights."""
        self._is_paused = is_paused
        if not is_paused:
            calls, self._unstarted = self._unstarted, {}
            for call in calls:
                call.proceed()

    @property
    def started(self) -> int:
        """How many calls are under way."""
        return len(self._inside) - len(self._unstarted)

    def _strike_from_unanswered(self, call: Call) -> None:
        place = bisect.bisect_left(self._unanswered, _seniority(call), key=_seniority)
        if self._unanswered[place : place + 1] == [call]:
            del self._unanswered[place]

    def _find_room(self, sequences: int, priority: int) -> tuple[int, list[Call]]:
        """How much of the room a call takes, and which calls have to go for it.

        It takes at most half, so that the largest call neither needs an empty queue nor fills it.
        """
        if self._replicas.desired.stop_at is not None:
            raise Refusal(STOPPING, status=503)
        if self._replicas.desired.pause in (PauseMode.ABORT, PauseMode.WAIT):
            raise Refusal("The server is paused. Try again after it resumes.", status=503)
        room = max(self._replicas.own_slots + self._replicas.revisions.lead.config.max_queued_requests, 1)
        weight = min(sequences, max(room // 2, 1))
        excess, displaced = self.sequences + weight - room, []
        for call in reversed(self._unanswered):
            if excess <= 0 or call.priority <= priority:
                break
            displaced.append(call)
            excess -= call.weight
        if excess > 0:
            self.rejected += 1
            raise Refusal("The server's queue is full. Try again shortly.", status=429)
        return weight, displaced
