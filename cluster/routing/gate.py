"""Decides whether an ingress takes a call of the API in, or refuses it.

The sequences inside are bounded by the ingress's share of the slots plus the length of its queue. When that
is reached, a call gets in only by displacing others that have not begun to answer: those of the tenant that
has most for its weight, or its own tenant's less urgent ones. If theirs have all begun, a tenant that is
within its share gets in beyond the bound, up to twice that.
"""

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

from podline.cluster.routing.batch_gate import BatchGate
from podline.cluster.routing.limits import Limits
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.desired import PauseMode
from podline.workers.config.tenant import DEFAULT, Tenant
from podline.workers.protocol.replica_messages import Refusal

STOPPING = "The server is stopping."
_PAUSED = "The server is paused. Try again after it resumes."
_ASLEEP = "The server is asleep. Try again after it wakes up."

_seniority = attrgetter("priority", "number")


@dataclass(eq=False)
class Call:
    sequences: int
    priority: int
    proceed: Callable[[], None]  # It may start. That is at once, or when a pause ends.
    displace: Callable[[], None]  # It has lost its room, and is to be ended with a 429.
    tenant: Tenant = DEFAULT
    input_guess: int = 0  # tokens, which its tenant's limit holds back until they are counted
    # The gate sets these.
    number: int = 0
    size: int = 0  # of the room that it takes
    held: int = 0  # what is left of the guess
    has_answered: bool = False


@dataclass
class _Party:
    """One tenant's calls."""

    weight: float
    sequences: int = 0
    unanswered: list[Call] = field(default_factory=list)  # by seniority


class Gate:
    def __init__(self, replicas: ReplicaSet, limits: Limits) -> None:
        self._replicas, self.limits = replicas, limits
        self._batches, self._numbers = BatchGate(replicas), itertools.count(1)
        self._inside: dict[int, Call] = {}
        self._parties: dict[str, _Party] = {}  # of the tenants that have calls inside
        self._is_paused = False
        self._unstarted: dict[Call, None] = {}  # that came during a pause
        self.sequences = 0
        self.rejected = 0

    def check(self, priority: int, tenant: Tenant = DEFAULT) -> None:
        """Refuses early, if not even the smallest call of this priority would get in."""
        self._find_room(1, priority, tenant)

    def enter(self, call: Call) -> None:
        call.size, displaced = self._find_room(call.sequences, call.priority, call.tenant)
        call.number = next(self._numbers)
        if call.tenant.is_in_a_batch:
            self._batches.enter(call)
            return
        for each in displaced:
            self.rejected += 1
            self.leave(each)
            each.displace()
        party = self._parties.setdefault(call.tenant.name, _Party(call.tenant.weight))
        party.weight = call.tenant.weight
        party.sequences += call.size
        self.sequences += call.size
        call.held = call.input_guess
        self.limits.buckets[call.tenant.name].held += call.held
        self._inside[call.number] = call
        bisect.insort(party.unanswered, call, key=_seniority)
        if self._is_paused:
            self._unstarted[call] = None
        else:
            call.proceed()

    def note_answer(self, number: int) -> None:
        """One of the call's sequences has a token, so the call is never displaced."""
        if call := self._inside.get(number) or self._batches.inside.get(number):
            call.has_answered = True
        if call := self._inside.get(number):
            self._release(call, -(-call.input_guess // call.sequences))
            self._strike_from_unanswered(call)
        else:
            self._batches.note_answer(number)

    def leave(self, call: Call) -> None:
        self._batches.leave(call)
        if self._inside.pop(call.number, None):
            self._strike_from_unanswered(call)
            self._release(call, call.held)
            self.sequences -= call.size
            (party := self._parties[call.tenant.name]).sequences -= call.size
            if not party.sequences:
                del self._parties[call.tenant.name]
            self._unstarted.pop(call, None)

    def pause(self, is_paused: bool) -> None:
        """Whole calls wait here, so that all of one's prompts, choices and beams get the same weights."""
        self._is_paused = is_paused
        self._batches.pause(is_paused)
        if not is_paused:
            calls, self._unstarted = self._unstarted, {}
            for call in calls:
                call.proceed()

    @property
    def calls(self) -> dict[int, Call]:
        return self._inside | self._batches.inside

    @property
    def started(self) -> int:
        """How many calls are under way."""
        return len(self._inside) - len(self._unstarted) + len(self._batches.inside)

    def _strike_from_unanswered(self, call: Call) -> None:
        unanswered = self._parties[call.tenant.name].unanswered
        place = bisect.bisect_left(unanswered, _seniority(call), key=_seniority)
        if unanswered[place : place + 1] == [call]:
            del unanswered[place]

    def _release(self, call: Call, tokens: int) -> None:
        tokens = min(tokens, call.held)
        call.held -= tokens
        self.limits.buckets[call.tenant.name].held -= tokens

    def _find_room(self, sequences: int, priority: int, tenant: Tenant) -> tuple[int, list[Call]]:
        """How much of the room a call takes, and which calls have to go for it.

        It takes at most half, so that the largest call neither needs an empty queue nor fills it.
        """
        if self._replicas.desired.stop_at is not None:
            raise Refusal(STOPPING, status=503)
        if self._replicas.desired.pause in (PauseMode.ABORT, PauseMode.WAIT):
            raise Refusal(_ASLEEP if self._replicas.desired.sleep.parts else _PAUSED, status=503)
        if (loss := self._replicas.lost_weights) and not (
            self._replicas.desired.pause or self._replicas.revisions.is_rolling
        ):
            raise Refusal(loss, status=503)
        if tenant.is_in_a_batch:
            return 0, []
        room = max(self._replicas.own_slots + self._replicas.revisions.lead.config.max_queued_requests, 1)
        size = min(sequences, max(room // 2, 1))
        excess, displaced, yielding = (
            self.sequences + size - room,
            [],
            self._yielding_to(tenant, size, priority),
        )
        while excess > 0:
            if (call := next(yielding, None)) is None:
                if self.sequences + size <= 2 * room and self._is_within_share(tenant, size, room):
                    return size, []
                self.rejected += 1
                raise Refusal("The server's queue is full. Try again shortly.", status=429)
            displaced.append(call)
            excess -= call.size
        return size, displaced

    def _is_within_share(self, tenant: Tenant, size: int, room: int) -> bool:
        own = self._parties.get(tenant.name) or _Party(tenant.weight)
        others = sum(each.weight for each in self._parties.values() if each is not own)
        return own.sequences + size <= max(room * tenant.weight / (tenant.weight + others), 1)

    def _yielding_to(self, tenant: Tenant, size: int, priority: int) -> Iterator[Call]:
        """In the order in which they would go."""
        own = self._parties.get(tenant.name) or _Party(tenant.weight)
        level = (own.sequences + size) / tenant.weight
        fuller = (each for each in self._parties.values() if each.sequences > level * each.weight)
        for theirs, call in heapq.merge(*map(_last_calls, fuller), key=itemgetter(0), reverse=True):
            if theirs <= level:
                break
            yield call
        yield from itertools.takewhile(lambda call: call.priority > priority, reversed(own.unanswered))


def _last_calls(party: _Party) -> Iterator[tuple[float, Call]]:
    """Each with what its tenant has for its weight, once those before it have gone."""
    left = party.sequences
    for call in reversed(party.unanswered):
        yield left / party.weight, call
        left -= call.size
