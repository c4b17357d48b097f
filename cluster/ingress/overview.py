"""What /cluster says of the models and of a roll-out. The status page and `podline status` only show it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields

from podline.cluster.config.serve import OF_THE_ADDRESS
from podline.cluster.config.tenants import as_written
from podline.cluster.ingress.condition import (
    Condition,
    Described,
    Reason,
    Verdict,
    judge_model,
    judge_server,
    with_fault,
)
from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.catalog import Catalog, RolloutState
from podline.cluster.state.history import FAILURES_KEPT
from podline.cluster.state.records import Record, State, Totals

_COUNTS = [field.name for field in fields(Totals) if field.name != "time"]
_SUMMARIES = {
    RolloutState.STARTING: "Config {goal} is starting.",
    RolloutState.ROLLING: "Config {goal} is rolling out.",
    RolloutState.UNDOING: "Config {goal} is being undone.",
    RolloutState.DONE: "Config {goal} is serving.",
    RolloutState.UNDONE: "Config {goal} has been undone, and config {settled} is serving.",
}


def describe_model(
    view: ReplicaSet,
    ingresses: Mapping[str, Totals | None],
    least_ingresses: int,
    own_fault: str | None,
    now: float,
    wall_time: float,
) -> Described:
    lead = view.revisions.lead
    others = (each for build, each in view.revisions.by_build.items() if build != lead.build)
    model: Described = {
        "model": lead.config.model,
        "served_model_name": view.name,
        "revision": lead.number,
        "task": lead.pools.generating.last.model.purpose,
        "started_at": view.history.started_at,
        "healthy": view.healthy and not own_fault,
        "weights_version": view.desired.on(lead.base).weights_version,
        "weights_label": weights.label or None if (weights := view.desired.on(lead.base).weights) else None,
        "adapter_labels": {name: each.label for name, each in view.desired.adapters.items() if each.label},
        "paused": view.desired.pause,
        "pools": lead.pools.describe(),
        "old_pools": [pool | {"revision": each.number} for each in others for pool in each.pools.describe()],
        "replicas": [each | _describe_probes(view.records[each["id"]]) for each in view.describe(now)],
        "ingresses": [{"id": name} | vars(totals) for name, totals in ingresses.items() if totals],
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
    return _judged(model, judge_model(model, view, least_ingresses, own_fault))


def _describe_probes(record: Record) -> Described:
    return {"probes": record.probes, "largest_probe_gap": record.largest_probe_gap}


def describe_unserved(name: str, error: str | None) -> Described:
    """A model of which this ingress has no front end."""
    names = {"model": name, "served_model_name": name, "revision": None, "task": None}
    state: Described = {"started_at": 0.0, "healthy": False, "weights_version": 0, "paused": None}
    state |= {"weights_label": None, "adapter_labels": {}}
    lists: Described = {key: [] for key in ("pools", "old_pools", "replicas", "ingresses", "failures")}
    reason = Reason(error or "The model is being added.", model=name)
    return _judged(names | state | lists, (Condition.NOT_SERVING if error else Condition.STARTING, [reason]))


def describe_cluster(
    models: Sequence[Described], catalog: Catalog, healthy: bool, only: str | None = None
) -> Described:
    """Its top level is that of its one model, or of the model `only`. Of several, it sums them up."""
    leaving = {name for name, each in catalog.listings.items() if each.target is None}
    staying = [each for each in models if each["served_model_name"] not in leaving]
    models = [_as_leaving(each) if each["served_model_name"] in leaving else each for each in models]
    shown = [each for each in models if only in (None, each["served_model_name"])]
    if len(shown) == 1:
        cluster, verdict = shown[0], _verdict_on(shown[0])
    else:
        cluster = _summed_up(shown) | {"healthy": healthy}
        verdict = judge_server(list(map(_verdict_on, staying)), catalog.rollout)
    if fault := catalog.database_fault:
        verdict = with_fault(verdict, Reason(f"{fault} Requests are served, and changes are refused."))
    entries = [
        {key: value for key, value in each.items() if key not in ("replicas", "failures")}
        | {"ready_replicas": sum(replica["state"] == State.READY for replica in each["replicas"])}
        for each in models
    ]
    return _judged(cluster, verdict) | {"models": entries, "rollout": describe_rollout(catalog)}


def describe_for_tenant(tenant: str, views: Mapping[str, ReplicaSet]) -> Described:
    """Only whether its own models serve, by its own names for them. All else tells of other tenants too."""
    models = []
    for name, view in views.items():
        task, serves = view.revisions.lead.pools.generating.last.model.purpose, view.healthy
        condition = Condition.PAUSED if view.desired.pause else Condition.HEALTHY
        model = describe_unserved(name, None) | {"task": task, "healthy": serves}
        models.append(_judged(model, (condition if serves else Condition.NOT_SERVING, [])))
    conditions = {each["condition"] for each in models}
    overall = conditions.pop() if len(conditions) == 1 else Condition.DEGRADED
    top = models[0] if len(models) == 1 else _summed_up(models)
    own = {"tenant": tenant, "healthy": any(each["healthy"] for each in models), "models": models}
    return _judged(top, (overall, [])) | own | {"rollout": None}


def _judged(described: Described, verdict: Verdict) -> Described:
    return described | {"condition": verdict[0], "reasons": list(map(asdict, verdict[1]))}


def _verdict_on(model: Described) -> Verdict:
    return model["condition"], [Reason(**each) for each in model["reasons"]]


def _as_leaving(model: Described) -> Described:
    reason = Reason("A roll-out is removing the model.", model=model["served_model_name"])
    return _judged(model, (Condition.STOPPING, [reason]))


def _summed_up(models: Sequence[Described]) -> Described:
    ingresses: dict[str, Described] = {}
    for entry in (entry for each in models for entry in each["ingresses"]):
        if (total := ingresses.setdefault(entry["id"], entry)) is not entry:
            ingresses[entry["id"]] = total | {name: total[name] + entry[name] for name in _COUNTS}
    failures: dict[tuple[str, str, int], Described] = {}
    for each in models:
        for failure in each["failures"]:  # That of an ingress is in every model's history, and is of none.
            key = failure["replica"], failure["cause"], round(failure["time"])
            failures[key] = failure | {"model": None if key in failures else each["served_model_name"]}
    return {
        "started_at": min((each["started_at"] for each in models if each["started_at"]), default=0.0),
        "replicas": [replica for each in models for replica in each["replicas"]],
        "ingresses": list(ingresses.values()),
        "failures": sorted(failures.values(), key=lambda each: -each["time"])[:FAILURES_KEPT],
    }


def describe_rollout(catalog: Catalog) -> Described:
    """The latest. `refused` is why a later `serve deploy` has begun none. A plain start has no summary."""
    rollout, progress = catalog.rollout, catalog.rollout.progress
    if rollout.is_reached and rollout.is_under_way and catalog.database_fault:
        progress = f"It can't be acknowledged yet. {catalog.database_fault}"
    summary = _SUMMARIES[rollout.state].format(goal=rollout.goal.number, settled=catalog.settled.number)
    return {
        "number": rollout.goal.number,
        "state": rollout.state,
        "summary": summary if rollout.changes or rollout.cause or catalog.refusal else None,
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
    if tenants := catalog.settled.tenants:
        config["tenants"] = list(map(as_written, tenants))
    numbers = {"number": catalog.settled.number, "previous": catalog.settled.previous}
    return numbers | {"config": config, "rollout": describe_rollout(catalog)}
