"""How an ingress pauses, for an administrator or for a swap of the weights.

- WAIT: calls that have started run to their end, and later ones don't start.
- KEEP: every request comes back to the ingress with its tokens. There it is safe from a replica's loss, and
  after the pause it goes on with whatever weights are current.
- ABORT: the pause comes with an abort of all requests, so it only waits for them to be gone.

A replica has no paused state. It merely runs out of requests, and can then swap its weights.
"""

from collections.abc import Mapping

from podline.cluster.routing.gate import Gate
from podline.cluster.routing.placer import Placer
from podline.cluster.routing.replica_set import ReplicaHandle
from podline.cluster.routing.request import QUEUED, RequestState
from podline.cluster.state.desired import PauseMode
from podline.workers.protocol.replica_messages import PauseRequests


class Pause:
    def __init__(self, gate: Gate, placer: Placer, requests: Mapping[str, RequestState]) -> None:
        self._gate = gate
        self._placer = placer
        self._requests = requests
        self.mode: PauseMode | None = None

    def follow(self, mode: PauseMode | None, now: float) -> None:
        """None resumes."""
        earlier, self.mode = self.mode, mode
        if mode != earlier and PauseMode.KEEP in (mode, earlier):
            self._placer.paused_since = now if mode == PauseMode.KEEP else None
            if mode == PauseMode.KEEP:
                self._bring_all_back(now)
            self._placer.fill(now)
        self._gate.pause(mode == PauseMode.WAIT)

    @property
    def is_complete(self) -> bool:
        """Whether the ingress is paused, and none of its requests is on a replica any more."""
        if self.mode == PauseMode.WAIT:
            return not self._gate.started
        return self.mode is not None and len(self._placer.waiting) == len(self._requests)

    def hear_from(self, replica: ReplicaHandle, now: float) -> None:
        """The replica has stopped our requests, and has sent all of their tokens."""
        requests = [self._requests[request_id] for request_id in replica.backlog]
        requests = [request for request in requests if request.runs_on(replica)]
        for request in requests:
            self._placer.take_back(request)
        replica.is_pausing = False
        for request in requests:
            self._placer.enqueue(request, now)

    def _bring_all_back(self, now: float) -> None:
        self._placer.pins.clear()
        for request in self._requests.values():
            request.weights_version = None
            if request.status is QUEUED:  # Pages that are kept for it would stop a swap of the weights.
                self._placer.take_back(request)
                self._placer.enqueue(request, now)
            elif (replica := request.replica or request.prefiller) and not replica.is_pausing:
                replica.is_pausing = True
                replica.send(PauseRequests())
