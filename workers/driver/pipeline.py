"""The driver's view of a replica's stages: starts them, sends them steps, and watches them."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any, Protocol

import ray

from podline.runner.batching.plan import Masks, StepPlan, StepResult
from podline.runner.errors import SetupError
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.protocol.admin_tasks import (
    AdminTask,
    CollectTask,
    Discard,
    Outcome,
    SleepTask,
    SwapWeights,
    WeightsTask,
)
from podline.workers.protocol.kv_tiers import RestorePages, StorePages
from podline.workers.protocol.kv_transfer import Copied, DropPages, PullPages
from podline.workers.protocol.link import Endpoint, LinkLost, LinkSilent, Listener
from podline.workers.protocol.replica_messages import Loss
from podline.workers.protocol.stage_messages import (
    Failure,
    Heartbeat,
    HostId,
    HostReport,
    Progress,
    neighbours_of,
)
from podline.workers.protocol.wires import DRIVER_END, LinkToStage, ToStage
from podline.workers.sources.kv_folder import open_folder
from podline.workers.stage.actor import StageActor

# Not as a decorator, with which Ray would pickle the class by value, and all that its module has with it.
_RemoteStage = ray.remote(num_cpus=0, max_restarts=0)(StageActor)


class Fallible(Protocol):
    @property
    def error(self) -> str | None: ...


class Gather[Answer: Fallible]:
    """Makes one answer of those that all hosts of a pipeline give to the same question.

    `join(last, answers)` is called once all hosts have answered, or the last of them with an error.
    """

    def __init__(self, hosts: int, join: Callable[[HostId, Mapping[HostId, Answer]], Answer]) -> None:
        self._hosts = hosts
        self._join = join
        self._open: dict[int, tuple[Future[Answer], dict[HostId, Answer]]] = {}
        self._lock = threading.Lock()

    def expect(self, question: int) -> Future[Answer]:
        future: Future[Answer] = Future()
        with self._lock:
            self._open[question] = future, {}
        return future

    def forget(self, question: int) -> None:
        with self._lock:
            self._open.pop(question, None)

    def add(self, question: int, host: HostId, answer: Answer) -> None:
        with self._lock:
            if question not in self._open:
                return
            future, answers = self._open[question]
            answers[host] = answer
            if not answer.error and len(answers) < self._hosts:
                return
            del self._open[question]
        future.set_result(self._join(host, answers))


class PipelineFailed(RuntimeError):
    """A pipeline fails whole, and is never used again."""

    def __init__(self, reason: str, loss: Loss = Loss.DRAIN, host: HostId | None = None) -> None:
        super().__init__(reason)
        self.loss, self.host = loss, host


@dataclass(frozen=True)
class Placement:
    """Where one host's actor goes, and the environment that it gets there."""

    ray_options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class _Step:
    deadline: float
    on_done: Callable[[list[StepResult]], None]
    parts: dict[HostId, StepResult] = field(default_factory=dict)


class Pipeline:
    def __init__(self, spec: ReplicaSpec, on_progress: Callable[[HostId, Progress], None]) -> None:
        self.spec = spec
        self.hosts = spec.hosts
        self.pages = 0
        self.reports: dict[HostId, HostReport] = {}
        self.compile_seconds: dict[HostId, float] = {}
        self.heartbeats = dict.fromkeys(self.hosts, Heartbeat())
        self.weights = {spec.weights_version: WeightsTask(spec.weights, spec.weights_version)}
        self.failure: Future[PipelineFailed] = Future()
        self._on_progress = on_progress
        self._last_hosts = self.hosts[-spec.hosts_per_stage :]
        self._actors: dict[HostId, Any] = {}
        self._links: dict[HostId, LinkToStage] = {}
        self._in_flight: deque[_Step] = deque()
        self._outcomes = Gather(len(self.hosts), self._join_outcomes)
        self._swaps = Gather(len(self.hosts), self._join_outcomes)  # A task may be discarded during its swap.
        self._copies = Gather(len(self.hosts), _join_copies)
        self._lock = threading.RLock()
        self._listener = Listener(ray.util.get_node_ip_address(), DRIVER_END, self._listen)

    def start(self, placements: Mapping[HostId, Placement] | None = None) -> None:
        """All stages load at the same time, and then all compile at the same time."""
        spec, options = self.spec, self.spec.options
        placements = placements or dict.fromkeys(self.hosts, Placement())
        for host in self.hosts:
            self._actors[host] = _RemoteStage.options(**placements[host].ray_options).remote()
        places = self._on_every_host(
            "start", options.placement_timeout, lambda _, actor: actor.locate.remote()
        )
        sharing = Counter(place.ip for place in places.values())

        def load(host: HostId, actor: Any) -> Any:
            stage = [place for other, place in places.items() if other.stage == host.stage]
            environment, neighbours = placements[host].environment, sharing[places[host].ip]
            return actor.load.remote(spec, host, environment, self._listener.endpoint, stage, neighbours)

        def connect(host: HostId, actor: Any) -> Any:
            return actor.connect.remote(
                *neighbours_of(host, [each.ring_end for each in self.reports.values()])
            )

        started = time.monotonic()
        self.reports = self._on_every_host("load", options.startup_timeout, load)
        self.pages = min(report.pages for report in self.reports.values())
        self._check_folder()
        self._on_every_host("connect", options.kv_transfer_timeout + options.step_timeout, connect)
        left = options.startup_timeout - (time.monotonic() - started)
        self.compile_seconds = self._on_every_host(
            "compile", left, lambda _, actor: actor.warm_up.remote(self.pages)
        )
        for link in self._links.values():
            link.set_timeout(options.failure_timeout)

    def submit(self, plan: StepPlan, on_done: Callable[[list[StepResult]], None]) -> None:
        """`on_done` is called for steps in their order, or the pipeline fails within the step timeout."""
        step = _Step(time.monotonic() + self.spec.options.step_timeout, on_done)
        with self._lock:
            if self.failure.done():
                raise self.failure.result()
            self._in_flight.append(step)
        first, rest = self.hosts[: len(self._last_hosts)], self.hosts[len(self._last_hosts) :]
        self.broadcast(plan, first)
        if rest:
            self.broadcast(replace(plan, encoder_work=None) if plan.encoder_work else plan, rest)

    def send_masks(self, masks: Masks) -> None:
        self.broadcast(masks, self._last_hosts)

    def ask(self, task: AdminTask | CollectTask | SleepTask) -> Future[Outcome]:
        """Done when every host has carried the task out, or one has failed to. Steps go on meanwhile."""
        if isinstance(task, WeightsTask):
            self.weights[task.version] = task
        outcome = self._outcomes.expect(task.id)
        self.broadcast(task)
        return outcome

    def swap(self, order: SwapWeights) -> Future[Outcome]:
        outcome = self._swaps.expect(order.task_id)
        self.broadcast(order)
        return outcome

    @property
    def holders(self) -> tuple[tuple[Endpoint, ...], ...]:
        """By stage."""
        hosts = (report.holder for report in self.reports.values() if report.holder)
        return tuple(batched(hosts, self.spec.hosts_per_stage))

    def discard(self, task_id: int) -> None:
        self._outcomes.forget(task_id)
        self.broadcast(Discard(task_id))

    def copy_pages(self, order: PullPages | RestorePages | StorePages) -> Future[Copied]:
        """Done when every host has copied its pieces, or one has failed to."""
        copied = self._copies.expect(order.transfer.id if isinstance(order, PullPages) else order.id)
        self.broadcast(order)
        return copied

    def drop_pages(self, order: DropPages) -> None:
        self._copies.forget(order.transfer_id)
        self.broadcast(order)

    def broadcast(self, message: ToStage, hosts: list[HostId] | None = None) -> None:
        """A host that is slow to read isn't lost. Its heartbeats and the step's deadline decide that."""
        for host in hosts or self.hosts:
            try:
                self._links[host].send(message, patient=True)
            except LinkLost as error:
                self._lose(host, error)

    def close(self, reason: str = "the pipeline was closed", loss: Loss = Loss.DRAIN) -> None:
        self._fail(PipelineFailed(reason, loss))
        self._listener.close()
        for actor in self._actors.values():
            ray.kill(actor)

    def _check_folder(self) -> None:
        """On a host's own disk no one would find its files, or ever delete them."""
        if name := self.spec.options.kv_offloading_dir:
            ours = open_folder(name).identify()
            if apart := [self._name(host) for host, each in self.reports.items() if each.kv_folder != ours]:
                raise SetupError(
                    f"--kv-offloading-dir must be one folder that all hosts share, and {apart[0]} has "
                    f"another {name} than the replica's own process."
                )

    def _on_every_host(
        self, task: str, seconds: float, call: Callable[[HostId, Any], Any]
    ) -> dict[HostId, Any]:
        deadline = time.monotonic() + seconds
        waiting = {call(host, actor): host for host, actor in self._actors.items()}
        answers = {}
        while waiting:
            if self.failure.done():
                raise self.failure.result()
            if time.monotonic() > deadline:
                missing = "; ".join(map(self._name, waiting.values()))
                raise PipelineFailed(f"{missing} did not {task} within {seconds:.0f} s")
            for done in ray.wait(list(waiting), timeout=0.2)[0]:
                host = waiting.pop(done)
                try:
                    answers[host] = ray.get(done, timeout=seconds)
                except ray.exceptions.RayError as error:
                    cause = getattr(error, "cause", None) or error
                    if isinstance(cause, SetupError):
                        raise cause from None
                    raise PipelineFailed(f"{self._name(host)} could not {task}: {cause}") from error
        return {host: answers[host] for host in self.hosts}

    def _listen(self, link: LinkToStage) -> None:
        if not isinstance(host := link.receive(), HostId):
            return
        link.set_timeout(self.spec.options.startup_timeout)
        self._links[host] = link
        try:
            while True:
                match message := link.receive():
                    case StepResult():
                        self._deliver(host, message)
                    case Heartbeat():
                        self.heartbeats[host] = message
                        self._check_deadline()
                    case Outcome(task_id):
                        # In this order, since a task's outcome leads to its swap.
                        self._swaps.add(task_id, host, message)
                        self._outcomes.add(task_id, host, message)
                    case Copied(transfer_id):
                        self._copies.add(transfer_id, host, message)
                    case Progress():
                        self._on_progress(host, message)
                    case Failure(reason):
                        self._fail(PipelineFailed(f"{self._name(host)} failed: {reason}", Loss.CRASH, host))
        except LinkLost as error:
            self._lose(host, error)

    def _deliver(self, host: HostId, result: StepResult) -> None:
        with self._lock:
            if self.failure.done():
                return
            step = next(step for step in self._in_flight if host not in step.parts)
            step.parts[host] = result
            if len(step.parts) == len(self._last_hosts):
                self._in_flight.popleft().on_done(list(step.parts.values()))

    def _join_outcomes(self, last: HostId, parts: Mapping[HostId, Outcome]) -> Outcome:
        error = parts[last].error and f"On {self._name(last)}: {parts[last].error}"
        traces = tuple(trace for _, part in sorted(parts.items()) for trace in part.traces)
        return Outcome(parts[last].task_id, error, traces)

    def _check_deadline(self) -> None:
        with self._lock:
            if self._in_flight and time.monotonic() > self._in_flight[0].deadline:
                behind = min(self.hosts, key=lambda host: self.heartbeats[host].steps_finished)
                reason = f"{self._name(behind)} did not finish a step in {self.spec.options.step_timeout:g} s"
                self._fail(PipelineFailed(reason, Loss.HANG, behind))

    def _lose(self, host: HostId, error: LinkLost) -> None:
        loss = Loss.SILENCE if isinstance(error, LinkSilent) else Loss.CRASH
        self._fail(PipelineFailed(f"{self._name(host)} {error}", loss, host))

    def _fail(self, error: PipelineFailed) -> None:
        """The first failure is the cause. Those that follow from it are dropped."""
        with self._lock:
            if not self.failure.done():
                self.failure.set_result(error)
                self._in_flight.clear()
        for link in list(self._links.values()):
            link.close()  # That wakes a thread that is sending.

    def _name(self, host: HostId) -> str:
        report = self.reports.get(host)
        return f"{host} (pid {report.pid} on {report.node})" if report else str(host)


def _join_copies(last: HostId, parts: Mapping[HostId, Copied]) -> Copied:
    return parts[last]._replace(bytes=sum(part.bytes for part in parts.values()))
