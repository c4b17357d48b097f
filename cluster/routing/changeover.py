"""Keeps each call on one version of the weights, while replicas of two versions serve.

When new calls begin to get a new version, those that have begun are *pinned* to the old one. Their sequences
that still wait, and a beam search's later steps, then go only to replicas that have yet to change.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from podline.cluster.routing.gate import Gate
from podline.cluster.routing.placer import Placer
from podline.cluster.routing.replica_set import ReplicaHandle, ReplicaSet
from podline.cluster.routing.request import QUEUED, RequestState
from podline.cluster.routing.revisions import Pool
from podline.cluster.state.desired import Turns
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.admin_tasks import WeightsTask


def plan_turns(ready: Iterable[ReplicaHandle], weights: WeightsTask) -> Turns | None:
    """None if a pool that generates has no second replica."""
    pools = defaultdict[Pool, list[str]](list)
    for replica in sorted(ready, key=lambda each: each.requests):
        if replica.status.weights_version == weights.version - 1:
            pools[replica.pool].append(replica.record.id)
    if min((len(members) for (_, role), members in pools.items() if role != Role.PREFILL), default=0) < 2:
        return None
    first = frozenset(each for members in pools.values() for each in members[: len(members) // 2])
    return Turns(weights, first, frozenset().union(*pools.values()) - first)


class Changeover:
    def __init__(
        self, replicas: ReplicaSet, gate: Gate, placer: Placer, requests: Mapping[str, RequestState]
    ) -> None:
        self._replicas, self._gate, self._placer, self._requests = replicas, gate, placer, requests
        self._base, self._version = replicas.desired.base, replicas.desired.weights_version

    def follow(self, turns: Turns | None, now: float) -> None:
        """To be called as soon as the replicas follow another desired state, and before a pause does."""
        replicas, before = self._replicas, (self._base, self._version, self._replicas.turns)
        replicas.turns = turns
        self._base, self._version = replicas.desired.base, replicas.version_on(replicas.desired)
        if self._base == before[0] and self._version > before[1] and self._placer.paused_since is None:
            begun = self._begun() - self._placer.pins.keys()
            self._placer.pins |= dict.fromkeys(begun, before[1])
            self._review(begun)
        if (self._base, self._version, turns) != before:
            replicas.has_changed = True
            self._placer.fill(now)

    def tick(self) -> None:
        """Frees the calls that have ended, and those that are back in the queue with nothing to show."""
        if (pins := self._placer.pins) and (freed := pins.keys() - self._begun()):
            self._placer.pins = {call: version for call, version in pins.items() if call not in freed}
            self._review(freed)

    def _begun(self) -> set[int]:
        placed = {each.job.call for each in self._requests.values() if each.status is not QUEUED}
        return {number for number, call in self._gate.calls.items() if call.has_answered or number in placed}

    def _review(self, calls: Collection[int]) -> None:
        for request in self._requests.values():
            if request.status is QUEUED and request.job.call in calls:
                self._placer.review_version(request)
