"""Probes a replica before it gets ready and while it serves, and ends its pipeline if it is out."""

import math
import time
from collections.abc import Callable
from concurrent import futures

from podline.cluster.config.revision import answers_of
from podline.cluster.replica.peers import Peers
from podline.cluster.replica.verdict import describe_gap, judge, own_gaps, tolerance_of
from podline.cluster.state.records import TAKEN_OUT, Record, State, Vote
from podline.cluster.state.registry import Registry
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.driver.engine import Engine
from podline.workers.driver.pipeline import Pipeline
from podline.workers.driver.prober import prompt_length
from podline.workers.protocol.replica_messages import Loss

_LOOK_SECONDS, _NEWCOMERS_LOOK_SECONDS = 2, 0.25
_PEER_SECONDS = 30  # for which a vote waits for those of peers


class Examiner:
    """It outlasts pipelines, and so does the vote in the replica's record, which later probes are held to."""

    def __init__(
        self,
        spec: ReplicaSpec,
        registry: Registry,
        record: Callable[[], Record],
        publish: Callable[..., None],
    ) -> None:
        self._record, self._publish = record, publish
        self._interval = spec.options.probe_interval
        self.is_on = bool(self._interval) and prompt_length(spec) > 1
        self._spec, self._tolerance = spec, tolerance_of(spec.last)
        self._peers = Peers(registry, record(), spec.options.failure_timeout)

    def run(self, pipeline: Pipeline, engine: Engine, get_ready: Callable[[], None]) -> None:
        """Ends with the pipeline."""
        is_ready, probed, due, waits_until = False, None, 0.0, 0.0
        while not pipeline.failure.done():
            fault, version = "", engine.scheduler.weights_version
            is_due = version != probed or time.monotonic() >= due
            if is_due and (found := self._probe(engine, version)) is not None:
                if version != probed:
                    waits_until = time.monotonic() + _PEER_SECONDS
                fault, probed, due = found, version, time.monotonic() + self._interval
            if not fault and version == probed and (peers := self._peers.living()) is not None:
                may_wait = time.monotonic() < waits_until
                fault, is_open = judge(self._record(), peers, self._tolerance, may_wait)
                if fault:
                    self._mark_vote(is_accepted=False)
                elif not (is_ready or is_open or pipeline.failure.done()):
                    self._mark_vote(is_accepted=True)
                    get_ready()
                    is_ready = True
            if fault:
                pipeline.close(f"{TAKEN_OUT} {fault}", Loss.PROBE)
            seconds = _LOOK_SECONDS if is_ready else _NEWCOMERS_LOOK_SECONDS
            futures.wait([pipeline.failure], min(seconds, self._interval))

    def _probe(self, engine: Engine, version: int) -> str | None:
        """Gives the fault, which is empty if there is none, or None if the probe did not get through."""
        record = self._record()
        first = record.vote if record.vote and record.vote.weights_version == version else None
        if first and not first.is_accepted:
            first = None
        if first and not first.numbers:  # These weights have given nothing to hold a probe to.
            return ""
        for patience in self._interval / 2, 0:  # Only a fault that shows twice running counts.
            if (reading := engine.prober.read(version, patience)) is None:
                return None
            words, size = max(own_gaps(reading, first).items(), key=lambda each: each[1])
            numbers = tuple(reading.signatures[0].tolist())
            if is_sound := size <= self._tolerance:
                break
        largest = max(record.largest_probe_gap, size if math.isfinite(size) else 0)
        self._publish(probes=record.probes + 1, largest_probe_gap=largest)
        # Updated weights may themselves be to blame, and only the peers can tell. Their vote is then empty.
        if not is_sound and (first or not version):
            return words + describe_gap(size, self._tolerance)
        if not first:
            is_serving = self._record().state == State.READY
            kind = f"{answers_of(self._spec)}/{prompt_length(self._spec)}"
            self._publish(vote=Vote(kind, version, numbers if is_sound else (), is_serving))
        return ""

    def _mark_vote(self, is_accepted: bool) -> None:
        if vote := self._record().vote:
            self._publish(vote=vote._replace(is_accepted=is_accepted))
