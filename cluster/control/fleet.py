"""The replicas' processes, which are named Ray actors. They outlast a controller, and the next finds them."""

import contextlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, unquote

import ray

from podline.cluster.config.placement import ACTOR_OPTIONS, lasting_placement
from podline.cluster.config.revision import Recipe
from podline.cluster.control.view import Death, Member, Standing
from podline.cluster.replica.actor import Replica
from podline.cluster.state.records import Record, State
from podline.cluster.state.registry import Registry
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.codec import VERSION

_SILENT_TIMEOUTS = 3  # failure timeouts without a beat, after which a process is ended
_CLOSE_SECONDS = 20
_NOTICE_MARGIN = 5


class Pulses:
    """When each process last beat. Only time in which this one could read the registry counts as silence."""

    def __init__(self) -> None:
        self._beats: dict[Any, tuple[Any, float]] = {}
        self._clock, self._last_look = 0.0, 0.0

    def hear(self, beats: Mapping[Any, Any], now: float) -> None:
        self._clock, self._last_look = self._clock + min(now - self._last_look, 1), now
        known = self._beats
        self._beats = {
            key: known[key] if key in known and known[key][0] == beat else (beat, self._clock)
            for key, beat in beats.items()
        }

    def silence_of(self, key: Any) -> float:
        return self._clock - self._beats[key][1]


@dataclass
class _Process:
    member: Member
    actor: Any
    created: Any = None  # raises if the actor's constructor could not run
    has_been_ready: bool = False
    has_links: bool = False  # It may hold requests.
    gone_by: float | None = None  # once it has been told to leave


class Fleet:
    def __init__(self, registry: Registry, cache_key: str, is_detached: bool = True) -> None:
        """Replicas that aren't detached end with this process."""
        self._registry, self._cache_key = registry, cache_key
        self._namespace = f"podline/{registry.application}"
        self._lifetime = "detached" if is_detached else None
        self._processes: dict[str, _Process] = {}  # by the actor's name
        self._pulses = Pulses()
        self._killed: set[str] = set()  # that Ray still lists

    def look(
        self, records: Mapping[str, Record], recipe_of: Callable[[Member], Recipe | None], now: float
    ) -> tuple[list[Member], list[Death]]:
        """It also ends the processes that have failed, fallen silent, or not left in time."""
        self._killed &= (names := self._names())
        ours = {name for name in names - self._killed if name.startswith(f"{VERSION}/")}
        for name in ours - self._processes.keys():
            with contextlib.suppress(ValueError):  # It has just ended.
                _, model, build, role, replica_id = name.split("/")
                member = Member(replica_id, unquote(model), build, Role(role))
                self._processes[name] = _Process(member, ray.get_actor(name, self._namespace))
        beats = {name: records.get(each.member.id) for name, each in self._processes.items()}
        self._pulses.hear({name: record and record.beat for name, record in beats.items()}, now)
        notices, deaths = ray._private.state.state.get_draining_nodes(), []
        for name, process in list(self._processes.items()):
            record, recipe = beats[name], recipe_of(process.member)
            death = self._death_of(name, process, record, recipe, name in ours, now)
            if death:
                ray.kill(self._processes.pop(name).actor)
                self._killed.add(name)
                deaths += [death] * (process.gone_by is None)
            elif record and process.gone_by is None:
                process.has_been_ready |= record.state == State.READY
                process.has_links = record.endpoint is not None
                process.member = _as_reported(process.member, record, recipe, notices.get(record.node_id))
        return [each.member for each in self._processes.values()], deaths

    def start(self, recipe: Recipe, role: Role) -> None:
        member = Member(secrets.token_hex(4), recipe.name, recipe.build, role)
        name = _name_of(member)
        options = {"name": name, "namespace": self._namespace, "lifetime": self._lifetime}
        actor = (
            ray.remote(Replica)
            .options(**options, **ACTOR_OPTIONS, **lasting_placement())
            .remote(self._registry.application, member.id, recipe, role, self._cache_key)
        )
        self._processes[name] = _Process(member, actor, actor.__ray_ready__.remote())

    def stop(self, member: Member, recipe: Recipe | None, now: float) -> None:
        """Its requests get --drain-timeout to finish, and then move."""
        process = self._processes[_name_of(member)]
        process.member, process.gone_by = replace(member, standing=Standing.LEAVING, load=0), now
        if process.has_links and recipe:
            seconds = recipe.config.drain_timeout
            if member.leave_by:
                seconds = max(min(seconds, member.leave_by + seconds - now), 0)
            process.gone_by += seconds + recipe.config.kv_transfer_timeout + _CLOSE_SECONDS
            process.actor.leave.remote(seconds)

    def kill_all(self, version: int | None = None) -> None:
        """Of every release, or of those with one version of the protocol."""
        for name in self._names():
            with contextlib.suppress(ValueError):  # It has just ended.
                if version is None or name.startswith(f"{version}/"):
                    ray.kill(ray.get_actor(name, self._namespace))

    def _names(self) -> set[str]:
        named = ray.util.list_named_actors(all_namespaces=True)
        return {each["name"] for each in named if each["namespace"] == self._namespace}

    def _death_of(
        self,
        name: str,
        process: _Process,
        record: Record | None,
        recipe: Recipe | None,
        lives: bool,
        now: float,
    ) -> Death | None:
        member, silence = process.member, self._pulses.silence_of(name)
        if process.gone_by is not None:
            if lives and now < process.gone_by:
                return None
            if record:
                self._registry.remove(record)
            return Death(member, "")
        if record and record.fault:
            return Death(member, record.fault, could_not_start=not process.has_been_ready)
        if not lives:
            return Death(member, _why_it_ended(process))
        config = recipe and recipe.config
        if config and silence > (
            _SILENT_TIMEOUTS * config.failure_timeout if record else config.startup_timeout
        ):
            return Death(member, f"Its process has not reported for {silence:.0f} s.")
        return None


def _name_of(member: Member) -> str:
    return f"{VERSION}/{quote(member.model, safe='')}/{member.build}/{member.role}/{member.id}"


def _as_reported(member: Member, record: Record, recipe: Recipe | None, deadline_ms: int | None) -> Member:
    """A notice without a deadline has one of 0."""
    leave_by = None
    if deadline_ms is not None:
        seconds = _NOTICE_MARGIN + (recipe.config.drain_timeout if recipe else 0)
        leave_by = deadline_ms / 1000 - seconds if deadline_ms else float("inf")
    detail = record.last_failure if record.is_faulty else record.detail  # It may be trying again.
    return replace(member, standing=Standing.of(record), detail=detail, load=record.load, leave_by=leave_by)


def _why_it_ended(process: _Process) -> str:
    try:
        ray.get(process.created or [], timeout=1)
    except ray.exceptions.RayError as error:
        return f"Its process could not start: {str(error).strip().splitlines()[-1]}"
    return "Its process has died."
