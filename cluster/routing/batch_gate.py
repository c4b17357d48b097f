"""Lets the lines of batches in, as fast as the replicas take them.

They take none of the room that live calls have at the gate, and are never refused for lack of it.
"""

from collections import Counter
from typing import TYPE_CHECKING

from podline.cluster.routing.replica_set import ReplicaSet
from podline.workers.scheduler.counting import count_in

if TYPE_CHECKING:
    from podline.cluster.routing.gate import Call

_AHEAD = 2  # sequences without a token, for each slot, so that no slot waits for a prompt to be tokenized


class BatchGate:
    def __init__(self, replicas: ReplicaSet) -> None:
        self._replicas = replicas
        self._waiting: dict[Call, None] = {}  # Each running batch brings its next line only after the last.
        self.inside: dict[int, Call] = {}
        self._unanswered: Counter[str] = Counter()  # sequences, by tenant
        self._is_paused = False

    def enter(self, call: "Call") -> None:
        self._waiting[call] = None
        self._let_in()

    def note_answer(self, number: int) -> None:
        if (call := self.inside.get(number)) and call.size:
            self._count(call, -1)
            self._let_in()

    def leave(self, call: "Call") -> None:
        self._waiting.pop(call, None)
        if self.inside.pop(call.number, None):
            self._count(call, -call.size)
            self._let_in()

    def pause(self, is_paused: bool) -> None:
        """To be called often, since a replica that joins makes room too."""
        self._is_paused = is_paused
        self._let_in()

    def _let_in(self) -> None:
        while self._waiting and not self._is_paused:
            if self._unanswered.total() >= _AHEAD * max(self._replicas.own_slots, 1):
                return
            call = min(
                self._waiting, key=lambda each: self._unanswered[each.tenant.name] / each.tenant.weight
            )
            del self._waiting[call]
            self.inside[call.number] = call
            self._count(call, call.sequences)
            call.proceed()

    def _count(self, call: "Call", change: int) -> None:
        call.size += change
        count_in(self._unanswered, call.tenant.name, change)
