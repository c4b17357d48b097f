"""Chooses the old replica that makes way when a new one gets no chips."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from podline.cluster.control.keeper import Keeper
from podline.cluster.control.view import Member, Standing
from podline.cluster.state.catalog import Catalog, Outline
from podline.workers.config.replica_spec import Role


class Victim(NamedTuple):
    member: Member
    is_last: bool  # Its build has no other replica that generates.


def choose_victim(
    catalog: Catalog, keepers: Mapping[str, Keeper], name: str, target: Outline, free_chips: Mapping[str, int]
) -> Victim | None:
    """One of a model that is to go, or else the model's own that it misses least.

    An undo moves several models at once, and their old replicas come last. There is no victim if even the
    chips of them all would be too few.
    """
    keeper = keepers[name]
    kind = target.pools[keeper.own_that_are(Standing.WAITING)[0].role].chips.slice_type
    doomed = [model for model in catalog.listings if model not in catalog.aim.models]
    candidates = [each for model in doomed for each in keepers[model].own]
    candidates += (each for model in dict.fromkeys([*doomed, *catalog.moving]) for each in keepers[model].old)
    chips = {
        member: count
        for member in sorted(candidates, key=lambda each: each.standing.value)
        if member.standing != Standing.WAITING and (count := _chips_of(member, kind, catalog))
    }
    placed = Counter(each.role for each in keeper.own if each.is_working)
    lacking = sum(
        max(quota - placed[role], 0) * pool.chips.total
        for role, quota in (catalog.listings[name].quota or {}).items()
        if (pool := target.pools[role]).chips.slice_type == kind
    )
    if not chips or lacking > free_chips.get(kind, 0) + sum(chips.values()):
        return None
    sizes = Counter((each.model, each.build, each.role) for each in chips)
    victims = (
        Victim(each, each.role != Role.PREFILL and sizes[each.model, each.build, each.role] == 1)
        for each in reversed(chips)
    )

    def dispensability(victim: Victim) -> tuple[bool, ...]:
        member = victim.member
        has_peers = sizes[member.model, member.build, member.role] > 1
        return member.model in doomed, member.model == name, has_peers, member.role == Role.PREFILL

    return max(victims, key=dispensability)


def _chips_of(member: Member, kind: str, catalog: Catalog) -> int:
    for outline in catalog.listings[member.model].revisions.values():
        if outline.build == member.build and (chips := outline.pools[member.role].chips).slice_type == kind:
            return chips.total
    return 0
