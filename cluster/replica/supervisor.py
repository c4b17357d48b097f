"""Keeps one replica serving: builds its pipeline and engine, and builds them again when they fail."""

import functools
import gc
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray

from podline.cluster.config.autoscaling import load_of
from podline.cluster.replica.collector import Collector
from podline.cluster.replica.examiner import Examiner
from podline.cluster.replica.link_server import STATUS_SECONDS, LinkServer
from podline.cluster.replica.peers import Peers
from podline.cluster.replica.placement import is_any_leaving, nodes_under, reserve
from podline.cluster.replica.reconciler import Reconciler
from podline.cluster.state.desired import DesiredState
from podline.cluster.state.records import WAITING, Record, State
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec, Role
from podline.workers.driver.engine import Engine
from podline.workers.driver.pipeline import Pipeline, PipelineFailed, Placement
from podline.workers.host.background import Background
from podline.workers.host.heap import lasting_objects
from podline.workers.protocol.replica_messages import Loss, Status
from podline.workers.protocol.stage_messages import HostId, Phase, Progress

if TYPE_CHECKING:
    from podline.workers.engine.config import VllmSettings

logger = logging.getLogger("ray.serve")

BEAT_SECONDS = 1
_LONGEST_BACKOFF = 30
_FAULTY_BACKOFF = 300
_CLOSE_SECONDS = 15
_LOADS_AVERAGED = 5
_NOTICE_MARGIN = 3  # seconds before a node's deadline by which its requests have moved

Reserve = Callable[[ReplicaSpec, Callable[[str], None]], AbstractContextManager[dict[HostId, Placement]]]


class Faulty(SetupError):
    """A first start has ended in failed probes. A new process would not mend that."""


class Supervisor:
    def __init__(
        self,
        record: Record,
        spec: ReplicaSpec,
        registry: Registry,
        drain_seconds: float,
        base: str,
        reserve: Reserve = reserve,
    ) -> None:
        """`record` says who it is, and `base` names its first weights."""
        self._reserve = reserve
        self._desired, self._base = registry.desired(record.model), base
        self._drain_seconds = drain_seconds
        self._spec = spec
        self._registry = registry
        self._record = replace(record, pid=os.getpid())
        self._publishing = threading.Lock()
        self._progress: dict[int, Progress] = {}
        self._nodes: set[str] = set()
        self._pipeline: Pipeline | None = None
        self._link_server: LinkServer[Engine] | None = None
        self._loads = deque([0.0], maxlen=_LOADS_AVERAGED)
        self._leaving = threading.Event()
        self._gone = threading.Event()
        self.first_start: Future[None] = Future()
        self._examiner = Examiner(spec, registry, lambda: self._record, self._publish)
        self._background = Background()
        importer = ThreadPoolExecutor(1, "vllm-import")  # It is as slow as loading a small model.
        self._settings = importer.submit(_vllm_settings, spec)
        importer.shutdown(wait=False)
        self._thread = self._background.start("engine", self._supervise)
        self._background.start("beat", self._beat)

    @property
    def fault(self) -> str | None:
        """What only a new process can mend. An engine that waits for a step is woken within its timeout."""
        link_server, seconds = self._link_server, 2 * self._spec.options.step_timeout
        if link_server and time.monotonic() > link_server.engine.last_turn + seconds:
            return "its engine has hung"
        error = self.first_start.done() and self.first_start.exception()
        if error and not isinstance(error, Faulty):
            return str(error)
        if not (self._thread.is_alive() or self._leaving.is_set()):
            return self._background.failure or "its engine has ended"
        return self._background.failure

    @property
    def status(self) -> Status:
        return link_server.status if (link_server := self._link_server) else Status()

    def _measure_load(self) -> float:
        """For the autoscaler, which mustn't take a pause for a lull."""
        if not self._desired.value.pause_in_force:
            link_server = self._link_server
            self._loads.append(load_of(link_server.load if link_server else Status(), self._spec))
        return sum(self._loads) / len(self._loads)

    def _read_desired(self) -> DesiredState:
        return self._desired.read().on(self._base)

    def drain(self, seconds: float) -> None:
        """Take no new requests, and end when the others have. Those that outlast `seconds` move."""
        self._leaving.set()
        self._wind_down(seconds, self._spec.options.kv_transfer_timeout, "the replica is leaving")
        self._thread.join(_CLOSE_SECONDS)
        with self._publishing:
            self._gone.set()
            self._registry.remove(self._record)

    def _wind_down(self, to_finish: float, to_move: float, reason: str) -> None:
        pipeline, deadline = self._pipeline, time.monotonic() + to_finish
        self._publish(state=State.DRAINING)
        time.sleep(min(to_finish, 4 * STATUS_SECONDS))  # For requests that are already on their way.
        self._await_idle(deadline)
        if (link_server := self._link_server) and self._spec.has_peers and self._spec.role != Role.PREFILL:
            link_server.engine.leave()
            self._await_idle(deadline + to_move)
        if pipeline:
            pipeline.close(reason)

    def _await_idle(self, deadline: float) -> None:
        """It asks the engine itself, since the last report may be older than a request."""
        while (server := self._link_server) and server.engine.status().holds_requests:
            if time.monotonic() > deadline:
                return
            time.sleep(STATUS_SECONDS)

    def _heed_drain_notices(self, pipeline: Pipeline) -> None:
        """Those of its stages' nodes. When its own node goes, the controller replaces it."""
        nodes = {report.node_id: report.node for report in pipeline.reports.values()}
        while not futures.wait([pipeline.failure], BEAT_SECONDS).done:
            for node_id, deadline_ms in ray._private.state.state.get_draining_nodes().items():
                if node_id in nodes:
                    left = deadline_ms / 1000 - time.time() - _NOTICE_MARGIN if deadline_ms else math.inf
                    to_move = max(min(self._spec.options.kv_transfer_timeout, left / 2), 0)
                    to_finish = max(min(self._drain_seconds, left - to_move), 0)
                    return self._wind_down(to_finish, to_move, f"Ray is draining its node {nodes[node_id]}")
        return None

    def _supervise(self) -> None:
        backoff = 0.0
        while not self._leaving.wait(backoff):
            try:
                self._serve_one_epoch()
            except Exception as error:
                if self._leaving.is_set():
                    return
                was_serving = self._record.endpoint is not None
                # A failed start undoes a roll-out, so the loss of a slice mustn't count as one.
                is_resumed = not self.first_start.done() and is_any_leaving(self._nodes)
                self._report(error, State.STARTING if is_resumed else State.FAILED)
                if not (self.first_start.done() or is_resumed):
                    self.first_start.set_exception(SetupError(self._record.detail))
                    return
                backoff = 0 if was_serving else min(2 * backoff + 1, _LONGEST_BACKOFF)
            gc.collect()

    def _report(self, error: Exception, state: State, **more: Any) -> None:
        expected = isinstance(error, SetupError | PipelineFailed)
        cause = str(error) if expected else f"{type(error).__name__}: {error}"
        logger.error("Replica %s failed: %s", self._record.id, cause, exc_info=None if expected else error)
        epoch, last_stages = self._record.epoch + 1, self._record.last_stages
        if self._record.stages and self._pipeline:
            last_stages = _describe_stages(self._pipeline)
        self._publish(
            state=state,
            detail=cause,
            phase=cause,
            last_failure=cause,
            failed_at=time.time(),
            endpoint=None,
            stages=[],
            last_stages=last_stages,
            outcomes={},
            holders=(),
            holds=frozenset(),
            epoch=epoch,
            **more,
        )

    def _serve_one_epoch(self) -> None:
        """A faulty replica tries again on the chips that it has, so that no successor gets those."""
        self._nodes = set()
        self._publish_progress(placing := Progress("placing stages"), state=State.STARTING)
        with self._reserve(self._spec, self._note_shortage) as placements:
            self._nodes = nodes_under(placements.values())
            while not self._leaving.is_set():
                self._publish_progress(placing, state=State.STARTING)
                try:
                    self._serve_on(placements)
                except PipelineFailed as error:
                    if error.loss != Loss.PROBE:
                        raise
                    self._report(error, State.FAILED, is_faulty=True)
                if not self.first_start.done():
                    self.first_start.set_exception(Faulty(self._record.detail))
                self._leaving.wait(_FAULTY_BACKOFF)

    def _serve_on(self, placements: dict[HostId, Placement]) -> None:
        spec = self._spec
        self._progress.clear()
        if weights := self._read_desired().weights:
            spec = replace(
                spec,
                weights=weights.source,
                weights_version=weights.files_version,
                weights_label="" if weights.arrays else weights.label,
            )
        self._pipeline = pipeline = Pipeline(spec, self._note_progress)
        try:
            pipeline.start(placements)
            self._publish_progress(Progress("starting the scheduler", Phase.STARTING))
            self._serve(pipeline, self._settings.result(spec.options.startup_timeout))
        finally:
            pipeline.close()

    def _serve(self, pipeline: Pipeline, settings: "VllmSettings") -> None:
        from podline.workers.engine.grammars import VllmGrammars

        spec, threads = self._spec, []
        make_engine = functools.partial(Engine, pipeline, functools.partial(VllmGrammars, settings.config))
        ip = ray.util.get_node_ip_address()
        link_server = LinkServer(ip, spec.options.failure_timeout, make_engine, self._background)
        self._link_server = link_server
        try:
            self._publish(holders=pipeline.holders)
            peers = Peers(self._registry, self._record, spec.options.failure_timeout)
            collector = Collector(self._record, pipeline, peers.living)
            # Until an adapter is loaded, ingresses send only the requests that don't need it.
            reconciler = Reconciler(self._record.id, pipeline, link_server, collector, self._publish)
            threads.append(self._background.start("reconciler", reconciler.run, self._read_desired))
            threads.append(self._background.start("probes", self._examine, pipeline, link_server, reconciler))
            if not self._leaving.is_set():
                link_server.engine.run()
        finally:
            self._link_server = None
            loss = pipeline.failure.result().loss if pipeline.failure.done() else Loss.CRASH
            link_server.close(loss)
            link_server.engine.close()
            pipeline.close()
            for thread in threads:  # They mustn't publish anything after the failure is reported.
                thread.join(_CLOSE_SECONDS)
            if loss.is_suspicious:
                self._publish(last_crash=link_server.endpoint)

    def _examine(self, pipeline: Pipeline, link_server: LinkServer[Engine], reconciler: Reconciler) -> None:
        awaited: list[Future[Any]] = [pipeline.failure, reconciler.caught_up]
        if not futures.wait(awaited, BEAT_SECONDS, futures.FIRST_COMPLETED).done:
            self._publish_progress(Progress("copying the weights from a peer", Phase.STARTING))
        if not futures.wait(awaited, self._spec.options.startup_timeout, futures.FIRST_COMPLETED).done:
            pipeline.close("the weights did not come from a peer within --startup-timeout")
        if pipeline.failure.done():
            return
        get_ready = functools.partial(self._get_ready, pipeline, link_server, reconciler)
        if self._examiner.is_on:
            self._publish_progress(Progress("checking its numbers", Phase.STARTING))
            self._examiner.run(pipeline, link_server.engine, get_ready)
        else:
            get_ready()

    def _get_ready(self, pipeline: Pipeline, link_server: LinkServer[Engine], reconciler: Reconciler) -> None:
        spec, config = self._spec, self._spec.last
        self._publish(
            state=State.READY,
            is_faulty=False,
            detail=pipeline.reports[pipeline.hosts[0]].kernels,
            endpoint=link_server.endpoint,
            slots=config.dp * config.limits.slots,
            kv_tokens=config.dp * spec.tokens_in(pipeline.pages - 1),
            stages=_describe_stages(pipeline),
            last_stages=[],
        )
        if not self.first_start.done():
            self.first_start.set_result(None)
        reconciler.may_sleep = True
        self._background.start("drain notices", self._heed_drain_notices, pipeline)

    def _note_shortage(self, shortage: str) -> None:
        if self._leaving.is_set():
            raise PipelineFailed("the replica is leaving")
        if (detail := f"{WAITING} {shortage}") != self._record.detail:
            logger.warning("Replica %s is %s", self._record.id, detail)
            self._publish(detail=detail, phase=detail)

    def _note_progress(self, host: HostId, progress: Progress) -> None:
        if host.worker == 0:
            name = f"stage {host.stage} " if len(self._spec.stages) > 1 else ""
            self._progress[host.stage] = progress._replace(text=name + progress.text)
            self._publish_progress(*(each for _, each in sorted(self._progress.items())))

    def _publish_progress(self, *stages: Progress, **more: Any) -> None:
        self._publish(
            detail=", ".join(
                f"{each.text} ({each.figures})" if each.figures else each.text for each in stages
            ),
            phase=", ".join(each.text for each in stages),
            share_done=min(each.phase + each.done for each in stages) / len(Phase),
            **more,
        )

    def _beat(self) -> None:
        while not (self._gone.wait(BEAT_SECONDS) or self._record.fault):
            self._publish(load=self._measure_load(), fault=self.fault or "")

    def _publish(self, **changes: Any) -> None:
        with self._publishing:
            if self._leaving.is_set():
                changes["state"] = State.DRAINING
            self._record = replace(self._record, beat=self._record.beat + 1, **changes)
            if not self._gone.is_set():
                self._registry.publish(self._record)


def _vllm_settings(spec: ReplicaSpec) -> "VllmSettings":
    with lasting_objects():
        import podline.workers.engine.grammars  # noqa: F401
        from podline.workers.engine.config import vllm_settings

        return vllm_settings(spec)


def _describe_stages(pipeline: Pipeline) -> list[dict[str, Any]]:
    failure = pipeline.failure.result() if pipeline.failure.done() else None
    return [
        {
            "layers": [config.layers.start, config.layers.stop],
            "hosts": [
                {
                    "state": ("failed" if host == failure.host else "stopped") if failure else "ready",
                    "node": report.node,
                    "pid": report.pid,
                    "devices": list(report.devices),
                    "compile_seconds": round(pipeline.compile_seconds[host], 2),
                }
                for host, report in pipeline.reports.items()
                if host.stage == stage
            ],
        }
        for stage, config in enumerate(pipeline.spec.stages)
    ]
