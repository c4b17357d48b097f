"""What /cluster says: how the server is doing, and why. The status page and `podline status` only show it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any

from podline.cluster.config.serve import OF_THE_ADDRESS
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.catalog import Catalog
from podline.cluster.state.desired import PauseMode
from podline.cluster.state.history import FAILURES_KEPT
from podline.cluster.state.records import Record, State, Totals
from podline.workers.config.replica_spec import Role

_CULPRITS_NAMED = 3  # in each pool
_LONGEST_REASON = 500  # The replica's own entry has all of its cause.
_POOLS = {Role.BOTH: "The pool", Role.PREFILL: "The prefill pool", Role.DECODE: "The decode pool"}
_PAUSES = {
    PauseMode.ABORT: "New requests get a 503, and running ones were aborted.",
    PauseMode.WAIT: "New requests get a 503, and running ones may finish.",
    PauseMode.KEEP: "New and running requests wait.",
}

Described = dict[str, Any]  # the cluster, a pool or a replica, as /cluster has it


class Condition(StrEnum):
    HEALTHY = "healthy"
    DEGRADED = "degraded"
    PAUSED = "paused"
    UPDATING = "updating"
    STARTING = "starting"
    IDLE = "idle"
    STOPPING = "stopping"
    NOT_SERVING = "not_serving"


@dataclass(frozen=True)
class Reason:
    text: str
    replica: str | None = None  # If there is one, the text goes on from its id.


def describe_model(
    view: ReplicaSet,
    ingresses: Mapping[str, Totals | None],
    least_ingresses: int,
    own_fault: str | None,
    now: float,
    wall_time: float,
) -> Described:
    lead = view.revisions.lead
    pools = lead.pools
    cluster: Described = {
        "model": lead.config.model,
        "served_model_name": view.name,
        "revision": lead.number,
        "task": pools.generating.last.model.purpose,
        "started_at": view.history.started_at,
        "healthy": view.healthy and not own_fault,
        "weights_version": view.desired.on(lead.base).weights_version,
        "paused": view.desired.pause,
        "pools": pools.describe(),
        "replicas": [each | _describe_probes(view.records[each["id"]]) for each in view.describe(now)],
        "ingresses": [{"id": name} | asdict(totals) for name, totals in ingresses.items() if totals],
        "failures": [
            {
                "replica": process,
                "time": time,
                "seconds_ago": round(max(wall_time - time, 0), 1),
                "cause": cause,
            }
            for process, _, time, cause, _ in view.history.failures
        ],
    }
    condition, reasons = judge(cluster, view, least_ingresses, own_fault)
    return cluster | {"condition": condition, "reasons": list(map(asdict, reasons))}


def _describe_probes(record: Record) -> Described:
    return {"probes": record.probes, "largest_probe_gap": record.largest_probe_gap}


def describe_unserved(name: str, error: str | None) -> Described:
    """A model of which this ingress has no front end."""
    condition, text = (
        (Condition.NOT_SERVING, error) if error else (Condition.STARTING, "The model is being added.")
    )
    names = {"model": name, "served_model_name": name, "revision": None, "task": None, "started_at": 0.0}
    state = {"healthy": False, "weights_version": 0, "paused": None, "condition": condition}
    lists: Described = {key: [] for key in ("pools", "replicas", "ingresses", "failures")}
    return names | state | lists | {"reasons": [asdict(Reason(text))]}


def describe_cluster(
    models: Sequence[Described], catalog: Catalog, healthy: bool, only: str | None = None
) -> Described:
    """Its top level is that of its one model, or of the model `only`. Of several, it sums them up."""
    shown = [each for each in models if only in (None, each["served_model_name"])]
    cluster: Described = dict(shown[0]) if len(shown) == 1 else _summed_up(shown) | {"healthy": healthy}
    if catalog.database_fault:
        text = f"{catalog.database_fault} Requests are served, and changes are refused."
        cluster["reasons"] = [*cluster["reasons"], asdict(Reason(text))]
        if cluster["condition"] in (Condition.HEALTHY, Condition.IDLE):
            cluster["condition"] = Condition.DEGRADED
    entries = [
        {key: value for key, value in each.items() if key not in ("replicas", "ingresses", "failures")}
        | {"ready_replicas": sum(replica["state"] == State.READY for replica in each["replicas"])}
        for each in models
    ]
    return cluster | {"models": entries, "rollout": describe_rollout(catalog)}


def _summed_up(models: Sequence[Described]) -> Described:
    conditions = {each["condition"] for each in models}
    if conditions <= {Condition.STARTING, Condition.NOT_SERVING} or Condition.STOPPING in conditions:
        order = Condition.STOPPING, Condition.STARTING, Condition.NOT_SERVING
        condition = next((each for each in order if each in conditions), Condition.STARTING)
    elif conditions & {Condition.NOT_SERVING, Condition.DEGRADED}:
        condition = Condition.DEGRADED
    else:
        order = Condition.UPDATING, Condition.STARTING, Condition.PAUSED
        condition = next((each for each in order if each in conditions), Condition.HEALTHY)
    ingresses: dict[str, Described] = {}
    for entry in (entry for each in models for entry in each["ingresses"]):
        if (total := ingresses.setdefault(entry["id"], entry)) is not entry:
            counts = (field.name for field in fields(Totals) if field.name != "time")
            ingresses[entry["id"]] = total | {name: total[name] + entry[name] for name in counts}
    # Every model has seen the failure of an ingress.
    failures = {(f["replica"], f["cause"], round(f["time"])): f for each in models for f in each["failures"]}
    return {
        "started_at": min((each["started_at"] for each in models if each["started_at"]), default=0.0),
        "condition": condition,
        "reasons": [
            reason | {"model": each["served_model_name"]}
            for each in models
            for reason in each["reasons"]
            if each["condition"] != Condition.IDLE
        ],
        "replicas": [replica for each in models for replica in each["replicas"]],
        "ingresses": list(ingresses.values()),
        "failures": sorted(failures.values(), key=lambda each: -each["time"])[:FAILURES_KEPT],
    }


def describe_rollout(catalog: Catalog) -> Described:
    """The latest. `refused` is why a later `serve deploy` has begun none."""
    rollout, progress = catalog.rollout, catalog.rollout.progress
    if rollout.is_reached and rollout.is_under_way and catalog.database_fault:
        progress = f"It can't be acknowledged yet. {catalog.database_fault}"
    return {
        "number": rollout.goal.number,
        "state": rollout.state,
        "changes": rollout.changes,
        "progress": progress,
        "cause": rollout.cause or None,
        "refused": catalog.refusal or None,
    }


def describe_config(catalog: Catalog, settings: Sequence[Described]) -> Described:
    """For GET /admin/config. Its `config` can be changed, and put back."""
    models = [{key.replace("_", "-"): value for key, value in each.items()} for each in settings]
    shared = {key: value for key, value in models[0].items() if key.replace("-", "_") in OF_THE_ADDRESS}
    own = [{key: value for key, value in each.items() if key not in shared} for each in models]
    config = shared | {"models": own} if len(models) > 1 else models[0]
    numbers = {"number": catalog.settled.number, "previous": catalog.settled.previous}
    return numbers | {"config": config, "rollout": describe_rollout(catalog)}


def judge(
    cluster: Described, view: ReplicaSet, least_ingresses: int, own_fault: str | None
) -> tuple[Condition, list[Reason]]:
    """Only a healthy server has no reasons."""
    desired, replicas, ingresses = view.desired, cluster["replicas"], len(cluster["ingresses"])
    if desired.stop_at is not None:
        return Condition.STOPPING, [Reason("The server is stopping. New requests get a 503.")]
    if own_fault:
        last_line = own_fault.strip().splitlines()[-1]
        return Condition.NOT_SERVING, [Reason(f"The ingress that answered has failed: {last_line}")]

    version = 0 if desired.is_updating else desired.weights_version  # Until the swap ends, none is late.
    is_rolling = view.revisions.is_rolling
    if is_rolling:  # Its pools are then short by design, and may have other weights.
        version = 0
    faults = [
        reason
        for pool in cluster["pools"] * (not is_rolling)
        for reason in _faults_of(pool, replicas, version)
    ]
    if ingresses < least_ingresses:
        faults.append(Reason(f"The server has {ingresses} of the {least_ingresses} ingresses that it needs."))
    notices = []
    if desired.pause:
        notices.append(Reason(f'Paused in the mode "{desired.pause}". {_PAUSES[desired.pause]}'))
    elif desired.is_updating:
        notices.append(Reason("The weights are being swapped. New requests wait until that is done."))
    if is_rolling:
        notices.append(Reason(f"Revision {cluster['revision']} is rolling out."))

    can_generate = any(_takes_requests(each, version) for each in replicas if each["role"] != Role.PREFILL)
    if view.revisions.may_idle and not (
        can_generate or any(each["state"] == State.FAILED for each in replicas)
    ):
        if any(each["state"] == State.STARTING for each in replicas):
            return Condition.STARTING, [*notices, Reason("Requests wait for the replica that is starting.")]
        condition = Condition.PAUSED if desired.pause else Condition.IDLE
        notices.append(Reason("It has scaled to zero. The next request waits for a replica."))
    elif is_rolling and not can_generate:
        condition = Condition.NOT_SERVING if view.has_opened else Condition.STARTING
    elif not view.has_opened and (can_generate or not view.history.failures):
        condition = Condition.STARTING
    elif not (view.healthy and can_generate):
        condition = Condition.NOT_SERVING
    elif notices:
        condition = Condition.PAUSED if desired.pause else Condition.UPDATING
    else:
        condition = Condition.DEGRADED if faults else Condition.HEALTHY
    return condition, notices + faults


def _faults_of(pool: Described, replicas: Sequence[Described], version: int) -> Iterator[Reason]:
    """A replica that is down matters only while its pool is short, since another may have replaced it."""
    members = [each for each in replicas if each["role"] == pool["role"]]
    able, least = sum(_takes_requests(each, version) for each in members), pool["least"]
    if able < least:
        has = f"{able} of the {least} replicas that it needs" if able else "no replica that takes requests"
        yield Reason(f"{_POOLS[pool['role']]} has {has}.")
    suspects = (each for each in members if able < least or each["state"] == State.READY)
    culprits = [
        Reason(trouble[:_LONGEST_REASON], each["id"])
        for each in sorted(suspects, key=_innocence)
        if (trouble := _trouble_with(each, version))
    ]
    yield from culprits[:_CULPRITS_NAMED]
    if unnamed := len(culprits[_CULPRITS_NAMED:]):
        yield Reason(f"{_POOLS[pool['role']]} has {unnamed} more like these.")


def _takes_requests(replica: Described, version: int) -> bool:
    return replica["state"] == State.READY and replica["weights_version"] >= version


def _innocence(replica: Described) -> tuple[bool, bool, bool]:
    state = replica["state"]
    return state != State.FAILED, state == State.DRAINING, state == State.STARTING and not replica["epoch"]


def _trouble_with(replica: Described, version: int) -> str | None:
    match replica["state"]:
        case State.FAILED:
            return f"has failed: {replica['detail']}"
        case State.STARTING if replica["last_failure"]:
            return f"is restarting ({replica['detail']}) after a failure: {replica['last_failure']}"
        case State.STARTING:
            return f"is starting: {replica['detail']}".removesuffix(": ")
        case State.DRAINING:
            return "is draining."
    if (own := replica["weights_version"]) < version:
        return f"has version {own} of the weights and not {version}, so it gets no new requests."
    for name, cause in replica["adapter_errors"].items():
        return f"lacks the adapter {name}: {cause}"
    return None
