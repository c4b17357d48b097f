"""Judges how a model is doing, and a server of several. Only what is healthy has no reasons."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from podline.cluster.routing.replica_set import ReplicaSet
from podline.cluster.state.catalog import Rollout, RolloutState
from podline.cluster.state.desired import PauseMode
from podline.cluster.state.records import State
from podline.workers.config.replica_spec import Role

_MODELS_NAMED = 3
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


# A model in any other condition gives its server no reasons. The most worrying comes first.
_NOTABLE = Condition.NOT_SERVING, Condition.DEGRADED, Condition.PAUSED, Condition.UPDATING


@dataclass(frozen=True)
class Reason:
    text: str
    replica: str | None = None  # If there is one, the text goes on from its id.
    model: str | None = None  # None if it is about the whole server


Verdict = tuple[Condition, list[Reason]]


def judge_model(model: Described, view: ReplicaSet, least_ingresses: int, own_fault: str | None) -> Verdict:
    if view.desired.stop_at is not None:
        return Condition.STOPPING, [Reason("The server is stopping. New requests get a 503.")]
    if own_fault:
        last_line = own_fault.strip().splitlines()[-1]
        return Condition.NOT_SERVING, [Reason(f"The ingress that answered has failed: {last_line}")]
    condition, reasons = _judge_replicas(model, view)
    reasons = [replace(each, model=view.name) for each in reasons]
    if (count := len(model["ingresses"])) < least_ingresses:
        text = f"The server has {count} of the {least_ingresses} ingresses that it needs."
        return with_fault((condition, reasons), Reason(text))
    return condition, reasons


def with_fault(verdict: Verdict, fault: Reason) -> Verdict:
    """For one that stops no request."""
    condition, reasons = verdict
    is_well = condition in (Condition.HEALTHY, Condition.IDLE)
    return Condition.DEGRADED if is_well else condition, [*reasons, fault]


def judge_server(verdicts: Sequence[Verdict], rollout: Rollout) -> Verdict:
    """Models that scale to zero and wake again are a server's ordinary life."""
    conditions = {condition for condition, _ in verdicts}
    is_starting = Condition.STARTING in conditions and rollout.state == RolloutState.STARTING
    notable = (*_NOTABLE, Condition.STARTING) if is_starting else _NOTABLE
    named = [
        own
        for kind in notable
        for condition, reasons in verdicts
        if condition == kind and (own := [each for each in reasons if each.model])
    ]
    reasons = list(dict.fromkeys(each for _, theirs in verdicts for each in theirs if not each.model))
    reasons += (each for own in named[:_MODELS_NAMED] for each in own)
    if unnamed := len(named[_MODELS_NAMED:]):
        reasons.append(Reason(f"{unnamed} more of the models {'are' if unnamed > 1 else 'is'} not healthy."))

    if Condition.STOPPING in conditions:
        return Condition.STOPPING, reasons
    if is_starting:
        return Condition.STARTING, reasons
    if conditions == {Condition.NOT_SERVING}:
        return Condition.NOT_SERVING, reasons
    if conditions & {Condition.NOT_SERVING, Condition.DEGRADED}:
        return Condition.DEGRADED, reasons
    if worst := next((each for each in _NOTABLE if each in conditions), None):
        return worst, reasons
    if rollout.state in (RolloutState.ROLLING, RolloutState.UNDOING):
        return Condition.UPDATING, [*reasons, Reason("A roll-out is under way.")]
    return Condition.DEGRADED if reasons else Condition.HEALTHY, reasons


def _judge_replicas(model: Described, view: ReplicaSet) -> Verdict:
    desired, replicas, is_rolling = view.desired, model["replicas"], view.revisions.is_rolling
    # No replica is late until a swap has ended, and those of a roll-out may have other weights.
    version = 0 if desired.is_updating or view.turns or is_rolling else model["weights_version"]
    can_generate = any(_takes_requests(each, version) for each in replicas if each["role"] != Role.PREFILL)
    pools = [] if is_rolling and can_generate else model["pools"]  # A roll-out's are short by design.
    faults = [reason for pool in pools for reason in _faults_of(pool, replicas, version)]
    notices = []
    if desired.sleep.parts:
        notices.append(Reason(f"Asleep at level {desired.sleep.level}, until /wake_up."))
    elif desired.pause:
        notices.append(Reason(f'Paused in the mode "{desired.pause}". {_PAUSES[desired.pause]}'))
    elif desired.is_updating:
        notices.append(Reason("The weights are being swapped. New requests wait until that is done."))
    elif view.turns:
        notices.append(Reason("The replicas are changing their weights in turn."))
    if view.lost_weights:
        return Condition.NOT_SERVING, [Reason(view.lost_weights), *notices]
    if is_rolling:
        notices.append(Reason(f"A roll-out is bringing the model to revision {model['revision']}."))

    if view.revisions.may_idle and not (can_generate or any(map(_has_failed, replicas))):
        if any(each["state"] == State.STARTING for each in replicas):
            return Condition.STARTING, notices + faults
        idle = Reason("The model has scaled to zero. The next request waits for a replica.")
        return Condition.PAUSED if desired.pause else Condition.IDLE, [*notices, idle]
    if not view.has_opened and (can_generate or not view.history.failures):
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
    is_awake = pool["role"] != Role.PREFILL and any(each["state"] != State.DRAINING for each in members)
    able, least = sum(_takes_requests(each, version) for each in members), pool["least"] or int(is_awake)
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


def _has_failed(replica: Described) -> bool:
    state = replica["state"]
    return state == State.FAILED or (state == State.STARTING and bool(replica["last_failure"]))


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
