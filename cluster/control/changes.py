"""Says in words what a roll-out will do, before it begins."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from podline.cluster.config.revision import Recipe, digest
from podline.cluster.state.desired import DesiredState, Tuning

_LONGEST_VALUE = 60


def describe_changes(
    old: Mapping[str, Recipe],
    new: Mapping[str, Recipe],
    desired: Mapping[str, DesiredState],
    free_chips: Mapping[str, int] | None,
    can_grow: bool,
) -> list[str]:
    """`free_chips` is None on a cluster of CPUs, where a replica always finds room."""
    lines: list[str] = []
    for name, recipe in new.items():
        if (before := old.get(name)) != recipe:
            news = list(_differences(before, recipe) if before else [f"is added, from {recipe.config.model}"])
            news += _effects(before, recipe, desired[name])
            if free_chips is not None and not (before and before.build == recipe.build):
                news += _shortage(before, recipe, free_chips, can_grow)
            lines += (f"{name}: {line}" for line in news)
    return lines + [f"{name}: is removed, once its requests have finished" for name in old if name not in new]


def describe_tuning(tuning: Tuning) -> str:
    """Empty if it holds only what the config does."""
    parts = [f"version {tuning.weights.version} of the weights"] if tuning.weights else []
    if names := sorted(tuning.adapters.keys() - tuning.modules.keys()):
        parts.append(f"the adapter{'s' * (len(names) > 1)} {', '.join(names)}")
    return " and ".join(parts)


def _differences(old: Recipe, new: Recipe) -> Iterator[str]:
    keys = sorted(
        key for key in {*old.settings, *new.settings} if old.settings.get(key) != new.settings.get(key)
    )
    before, after = (
        each.config.model_dump(mode="json", include=set(keys)) | each.settings for each in (old, new)
    )
    for key in keys:
        yield f"{key.replace('_', '-')} goes from {_shown(before[key])} to {_shown(after[key])}"
    if not keys and (old.files, old.adapters) != (new.files, new.adapters):
        yield "its files have changed"
    if old.release != new.release:
        yield "gets another release of Podline"


def _effects(old: Recipe | None, new: Recipe, desired: DesiredState) -> Iterator[str]:
    if old and old.build == new.build:
        yield "no replica restarts"
    elif old:
        yield "its replicas are replaced, one at a time"
    if old and old.base != new.base:
        yield "it gets other weights, and running requests finish on the old ones"
        if left := describe_tuning(desired.on(old.base).tuning):
            yield f"it leaves behind {left}, which an undo brings back"
    if not (old and old.base == new.base) and (found := describe_tuning(desired.on(new.base).tuning)):
        yield f"it gets back {found}"


def _shortage(
    old: Recipe | None, new: Recipe, free_chips: Mapping[str, int], can_grow: bool
) -> Iterator[str]:
    kinds = {each.slice_type for each in new.chips.values()}
    needs = {
        kind: sum(each.total for each in new.chips.values() if each.slice_type == kind) for kind in kinds
    }
    if all(count <= free_chips.get(kind, 0) for kind, count in needs.items()):
        return
    wait = f" If none come within {new.config.placement_timeout:g} s (placement-timeout):" * can_grow
    if old is None:
        outcome = "Only a model that is removed can make way for it."
    elif max(scale.least for _, scale in old.config.pools().values()) > 1:
        outcome = "Each old replica stops before its successor starts."
    else:
        outcome = "Its replica stops first, so requests PAUSE until the new one is ready."
    yield f"there are no spare chips for a new replica.{wait} {outcome}"


def _shown(value: Any) -> str:
    if value in (None, {}):
        return "unset" if value is None else "its defaults"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:40]}… ({digest(value)[:6]})"
