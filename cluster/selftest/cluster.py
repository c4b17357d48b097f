"""`podline selftest --address`: reserves a layout as a replica does, and checks its hosts and their links."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product
from statistics import mode
from typing import Any, NamedTuple

import ray

from podline.cluster.cli.launch import joined_ray
from podline.cluster.config.parsing import Settings, build_config, flag_of
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import ServeConfig
from podline.cluster.replica.placement import reserve
from podline.cluster.selftest.host import HostActor, versions
from podline.cluster.selftest.model import POSITIONS, SeededModel
from podline.cluster.selftest.report import Finding, Report
from podline.cluster.tpu.slices import SliceType
from podline.runner.errors import SetupError
from podline.runner.kv.spec import Reach
from podline.workers.config.replica_spec import Role
from podline.workers.driver.pipeline import Placement
from podline.workers.host.address import host_and_port
from podline.workers.host.environment import VLLM_ENVIRONMENT
from podline.workers.host.heap import lasting_objects
from podline.workers.protocol.kv_transfer import Geometry, KVTicket, arrange_transfer
from podline.workers.protocol.stage_messages import HostId, neighbours_of
from podline.workers.sources.source import ModelSource

LAYOUT_FLAGS = (
    *("address", "tpu", "hosts_per_stage", "prefill", "decode", "dtype", "kernels"),
    *("pipeline_parallel_size", "tensor_parallel_size", "data_parallel_size"),
    *("placement_timeout", "kv_transfer_timeout"),
)
# Small enough to compile few programs. Of those, only the ones that the requests need are compiled.
_SETTINGS = {
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "num_gpu_blocks_override": 2 * POSITIONS // 16,
    "enforce_eager": True,
    "failure_timeout": 60,
    "generation_config": "vllm",
}
_RemoteHost = ray.remote(num_cpus=0)(HostActor)


class _Place(NamedTuple):
    role: Role
    host: HostId


_Call = Callable[[_Place, Any], Any]  # starts a call of that place's actor


class _Stopped(Exception):
    """A check has failed that the later ones build on."""


def check_cluster(layout: Settings, model: ModelSource | None, report: Report, seconds: float) -> None:
    os.environ.update(VLLM_ENVIRONMENT, JAX_PLATFORMS="cpu")  # This host's chips stay free for a stage.
    logging.disable(logging.WARNING)  # vLLM's are about its own models.
    config, pools = _read_layout(layout, report)
    with joined_ray(str(config.address)), contextlib.ExitStack() as held, contextlib.suppress(_Stopped):
        try:
            placements = {role: held.enter_context(reserve(spec)) for role, spec in pools.specs.items()}
        except SetupError as error:
            return report.add("the cluster", [Finding("placement", False, str(error))])
        with contextlib.closing(_Hosts(pools, placements, report, seconds)) as hosts:
            hosts.check(model)
        if not report.failures:
            report.say("Serving a small model")
            with lasting_objects():
                import podline.workers.engine.frontend.app  # noqa: F401  Before two threads race to.
                from podline.cluster.selftest.serving import check_serving
            report.add("the cluster", [check_serving(config, pools, placements, seconds)])
    return None


def _read_layout(given: Settings, report: Report) -> tuple[ServeConfig, Pools]:
    if others := [name for name in given.values if name not in LAYOUT_FLAGS]:
        taken = ", ".join(map(flag_of, LAYOUT_FLAGS))
        raise SetupError(f"selftest takes no {flag_of(others[0])}. It takes a MODEL to open, and {taken}.")
    config = build_config(Settings(_SETTINGS | {"model": "selftest"}) | given, report.say)
    if not config.address:
        raise SetupError("A layout is checked on a Ray cluster: give --address, such as --address auto.")
    layouts = [options for options, _ in config.pools().values()]
    shards = [
        each.tensor_parallel_size
        or (max(SliceType.parse(each.tpu).devices // each.data_parallel_size, 1) if each.tpu else 1)
        for each in layouts
    ]
    model = SeededModel.for_layouts([each.pipeline_parallel_size for each in layouts], shards)
    pools = Pools.of(config.model_copy(update={"model": str(model.folder())}))
    specs = {
        role: replace(
            spec, source=model, weights=model, options=spec.options.model_copy(update={"model": "selftest"})
        )
        for role, spec in pools.specs.items()
    }
    return config, replace(pools, specs=specs)


class _Hosts:
    """Each step runs on all hosts at once, and has one deadline."""

    def __init__(
        self, pools: Pools, placements: dict[Role, dict[HostId, Placement]], report: Report, seconds: float
    ) -> None:
        self._specs = pools.specs
        self._report = report
        self._seconds = seconds
        self._placements = {
            _Place(role, host): at for role, each in placements.items() for host, at in each.items()
        }
        self._actors = {
            place: _RemoteHost.options(**at.ray_options).remote() for place, at in self._placements.items()
        }
        self._addresses: dict[_Place, tuple[str, int]] = {}

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)

    def check(self, model: ModelSource | None) -> None:
        self._addresses = self._ask("start", lambda _, actor: actor.locate.remote())
        self._check_versions()
        if model:
            self._find("model", lambda _, actor: actor.check_model.remote(model))
        self._find("devices", self._start)
        self._stop_if_failed()
        self._find("kernels", self._calling("check_kernels", self._seconds))
        self._find("collectives", self._calling("check_collectives", self._seconds))
        ends = self._ask("links", self._calling("ends"))

        def check_ring(place: _Place, actor: Any) -> Any:
            ring = [end for other, (end, _, _) in ends.items() if other.role == place.role]
            return actor.call.remote("check_ring", *neighbours_of(place.host, ring))

        self._find("links", check_ring)
        if Role.PREFILL in self._specs:
            self._check_pages(ends)
        self._stop_if_failed()
        self._find("links", self._calling("time_ring"))
        self._stop_if_failed()
        one_for_each_node = {ip: place for place, (ip, _) in reversed(self._addresses.items())}
        self._find("timings", self._calling("time_kernels"), one_for_each_node.values())

    def _check_versions(self) -> None:
        def prepare(place: _Place, actor: Any) -> Any:
            environment = self._placements[place].environment
            return actor.prepare.remote(self._specs[place.role], place.host, environment)

        found = self._ask("versions", prepare)
        # This machine may well have no libtpu, so for that the hosts are compared with each other.
        ours = versions() | {"libtpu": mode(each["libtpu"] for each in found.values())}
        findings = {}
        for place, theirs in found.items():
            wrong = [
                f"{name} is {theirs[name]}, and elsewhere {ours[name]}"
                for name in ours
                if theirs[name] != ours[name]
            ]
            detail = "; ".join(wrong) or ", ".join(f"{name} {version}" for name, version in theirs.items())
            findings[self._name(place)] = [Finding("versions", not wrong, detail)]
        self._report.add_from_all(findings)
        self._stop_if_failed()

    def _start(self, place: _Place, actor: Any) -> Any:
        coordinator = host_and_port(*self._addresses[_Place(place.role, HostId(place.host.stage, 0))])
        return actor.start.remote(self._specs[place.role], place.host, coordinator)

    def _check_pages(self, ends: dict[_Place, Any]) -> None:
        if len(layouts := {layout for _, _, layout in ends.values()}) > 1:
            detail = f"the pools order a page differently, as {sorted(layouts)}. Give them one type of slice."
            return self._report.add("the cluster", [Finding("pages", False, detail)])
        senders, receivers = ([at for at in ends if at.role == role] for role in (Role.PREFILL, Role.DECODE))
        prefill, decode = self._specs[Role.PREFILL].last, self._specs[Role.DECODE].last
        geometry = Geometry("", 0, "", "", "", decode.limits.page_size, decode.layer_runs)
        for source, target in product(range(prefill.dp), range(decode.dp)):
            sending, taking = (
                tuple(holder for at in places for holder in ends[at][1] if holder.rank == rank)
                for places, rank in ((senders, source), (receivers, target))
            )
            spans = {Reach(): range(POSITIONS // geometry.page_size)}
            ticket = KVTicket(geometry, sending, POSITIONS)
            transfer = arrange_transfer(ticket, taking, spans)._replace(with_proof=True)
            name = f"pages from prefill rank {source} to rank {target}"
            self._ask(name, self._calling("offer_pages", transfer), senders)
            self._find(name, self._calling("pull_pages", transfer, name), receivers)
        return None

    @staticmethod
    def _calling(*call: Any) -> _Call:
        return lambda _, actor: actor.call.remote(*call)

    def _find(self, check: str, call: _Call, places: Iterable[_Place] | None = None) -> None:
        findings, faults = self._gather(check, call, places)
        self._report.add_from_all({self._name(place): each for place, each in findings.items()})
        self._stop_at(faults)

    def _ask(self, check: str, call: _Call, places: Iterable[_Place] | None = None) -> dict[_Place, Any]:
        answers, faults = self._gather(check, call, places)
        self._stop_at(faults)
        return answers

    def _gather(
        self, check: str, call: _Call, places: Iterable[_Place] | None
    ) -> tuple[dict[_Place, Any], dict[_Place, Finding]]:
        asked = {place: call(place, self._actors[place]) for place in places or self._actors}
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=self._seconds)
        answers, faults = {}, {}
        for place, answer in asked.items():
            try:
                answers[place] = ray.get(answer, timeout=0)
            except ray.exceptions.GetTimeoutError:
                faults[place] = Finding(check, False, f"no result in {self._seconds:g} s")
            except ray.exceptions.RayError as error:
                faults[place] = Finding(check, False, str(getattr(error, "cause", error)))
        return answers, faults

    def _stop_at(self, faults: dict[_Place, Finding]) -> None:
        """A host that has raised or doesn't answer ends the run, since the others would wait for it."""
        self._report.add_from_all({self._name(place): [fault] for place, fault in faults.items()})
        if faults:
            raise _Stopped

    def _stop_if_failed(self) -> None:
        if self._report.failures:
            raise _Stopped

    def _name(self, place: _Place) -> str:
        role = "" if place.role == Role.BOTH else f"{place.role} "
        node = f" on {self._addresses[place][0]}" if place in self._addresses else ""
        return f"{role}{place.host}{node}"
