"""The controller's whole logic, as a function from a look at the cluster to the next catalog and orders.

A roll-out takes the models one after another, so spare chips for one replica are enough. If one of them
doesn't get ready, all go back to the config that took last.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from podline.cluster.control.keeper import MOST_FAULTY, Keeper, aimed_at, by_worth, closed
from podline.cluster.control.view import Member, Order, Standing, Stop, View
from podline.cluster.state.catalog import Catalog, Config, Listing, Outline, Rollout, RolloutState
from podline.workers.config.replica_spec import Role

STARTING, ROLLING, UNDOING, DONE, UNDONE = RolloutState

_MOST_DEATHS = 3  # of a new build's processes, for no cause that they could tell
_FREED_SECONDS = 8  # for a replica that waits to get the chips that another has left


def begin(catalog: Catalog, goal: Config, changes: Sequence[str] = (), launch: str = "") -> Catalog:
    """It takes the place of a roll-out that is under way."""
    is_first = not catalog.settled.models
    rollout = Rollout(goal, STARTING if is_first else ROLLING, tuple(changes), launch=launch)
    return replace(catalog, rollout=rollout, settled=goal if is_first else catalog.settled, refusal="")


def undo(catalog: Catalog, cause: str) -> Catalog:
    """Of the roll-out that is under way."""
    return replace(catalog, rollout=replace(catalog.rollout, state=UNDOING, cause=cause, is_reached=False))


def finish(catalog: Catalog) -> Catalog:
    """Of a roll-out that is reached, and that the database has heard of."""
    rollout = catalog.rollout
    is_stored = catalog.is_stored or not rollout.cause
    ended = replace(rollout, state=UNDONE if rollout.state == UNDOING else DONE, progress="")
    return replace(
        catalog,
        settled=catalog.aim,
        rollout=ended,
        launch=rollout.launch or catalog.launch,
        is_stored=is_stored,
    )


class _Watch:
    """How long one model's part of a roll-out has stood still."""

    def __init__(self, now: float) -> None:
        self.moved_at = self.fed_at = now  # The second is when it last had no want of chips.
        self.most_ready = self.deaths = 0


class Steering:
    def __init__(self) -> None:
        self._keepers: dict[str, Keeper] = {}
        self._watches: dict[tuple[str, int | None], _Watch] = {}

    def step(self, catalog: Catalog, view: View) -> tuple[Catalog, list[Order]]:
        """The orders hold only once that catalog is in the registry."""
        self._view, self._serial, self._orders = view, catalog.serial + 1, list[Order]()
        catalog = _with_targets(catalog)
        members: dict[str, list[Member]] = defaultdict(list)
        for member in view.members:
            members[member.model].append(member)
        self._keepers = {name: self._keepers.get(name) or Keeper(name) for name in catalog.listings}
        for death in view.deaths:
            if keeper := self._keepers.get(death.member.model):
                keeper.note(death, view.now)
        listings = {
            name: self._keepers[name].tend(listing, members.pop(name, []), view, self._serial, self._orders)
            for name, listing in catalog.listings.items()
        }
        strays = (each for rest in members.values() for each in rest if each.standing != Standing.LEAVING)
        self._orders += map(Stop, strays)
        catalog = replace(catalog, listings={name: each for name, each in listings.items() if each.revisions})
        if catalog.rollout.is_under_way:
            catalog = self._review(catalog)
        else:
            self._watches.clear()
        return catalog, self._orders

    def _review(self, catalog: Catalog) -> Catalog:
        moving = {name: each for name, each in catalog.listings.items() if each.quota is not None}
        keys = [(name, each.target) for name, each in moving.items()]
        self._watches = {key: self._watches.get(key) or _Watch(self._view.now) for key in keys}
        progress, state = [], catalog.rollout.state
        for name, listing in moving.items():
            if listing.outline and catalog.rollout.state == state:
                catalog = self._review_one(
                    catalog, name, listing.outline, self._watches[name, listing.target]
                )
                progress.append(self._describe(name, listing))
        # Whichever ingress gets the next request then knows of every model that is to stay.
        is_followed = catalog.rollout.is_reached or self._view.all_follow(catalog.serial)
        is_reached = is_followed and not (moving or _unaimed(catalog))
        rollout = replace(catalog.rollout, progress="; ".join(progress), is_reached=is_reached)
        return replace(catalog, rollout=rollout)

    def _review_one(self, catalog: Catalog, name: str, target: Outline, watch: _Watch) -> Catalog:
        view, keeper, rollout = self._view, self._keepers[name], catalog.rollout
        waiting = [each for each in keeper.own if each.standing == Standing.WAITING]
        # The chips of a replica that is on its way out will soon be free.
        is_freeing = any(each.standing == Standing.LEAVING for each in view.members) or any(
            each.finishing for each in catalog.listings.values()
        )
        if not waiting or is_freeing:
            watch.fed_at = view.now
        if keeper.ready.total() > watch.most_ready or (waiting and (is_freeing or rollout.state == STARTING)):
            watch.moved_at, watch.most_ready = view.now, max(keeper.ready.total(), watch.most_ready)
        cause = self._fault_in(name, target, watch)
        patience = target.placement_timeout if view.can_grow and not rollout.in_place else _FREED_SECONDS
        if not cause and view.now > watch.fed_at + patience:
            if rollout.state != STARTING and (eased := self._make_way(catalog, name, target, waiting[0])):
                watch.fed_at = watch.moved_at = view.now
                return eased
            if faulty := [each for each in keeper.own if each.standing == Standing.FAULTY]:
                cause = faulty[0].detail
            elif rollout.state != STARTING:
                cause = waiting[0].detail
        return _give_up(catalog, name, cause) if cause else catalog

    def _fault_in(self, name: str, target: Outline, watch: _Watch) -> str | None:
        view, own = self._view, self._keepers[name].own
        for ingress in view.voters:
            if error := ingress.errors.get(name, {}).get(target.number):
                return error
        for member, cause, could_not_start in view.deaths:
            if (member.model, member.build) == (name, target.build):
                watch.deaths += member.standing != Standing.READY
                if could_not_start or watch.deaths >= _MOST_DEATHS:
                    return cause
        if len(faulty := [each for each in own if each.standing == Standing.FAULTY]) > MOST_FAULTY:
            return faulty[0].detail
        if view.now > watch.moved_at + (seconds := target.placement_timeout + target.startup_timeout):
            details = (each.detail for each in own if each.standing != Standing.READY)
            why = next(details, "not every ingress has reached one.")
            return f"No further replica got ready within {seconds:g} s: {why}"
        return None

    def _make_way(self, catalog: Catalog, name: str, target: Outline, waiting: Member) -> Catalog | None:
        """Gives up an old replica, unless even the chips of all would be too few."""
        listing, kind = catalog.listings[name], target.pools[waiting.role].chips.slice_type
        doomed = [name, *(each for each in catalog.listings if each not in catalog.aim.models)]
        chips = {
            member: pool.chips.total
            for model in doomed
            for member in by_worth(self._candidates(catalog, name, model))
            for outline in catalog.listings[model].revisions.values()
            if outline.build == member.build and (pool := outline.pools[member.role]).chips.slice_type == kind
        }
        placed = Counter(each.role for each in self._keepers[name].own if each.standing != Standing.WAITING)
        lacking = sum(
            max(quota - placed[role], 0) * pool.chips.total
            for role, quota in (listing.quota or {}).items()
            if (pool := target.pools[role]).chips.slice_type == kind
        )
        if not chips or lacking > self._view.free_chips.get(kind, 0) + sum(chips.values()):
            if any(listing.wanted[target.build].values()):
                return None
            # It needs no replica now, so it goes unproved and doesn't take another model's chips.
            return replace(catalog, listings=catalog.listings | {name: replace(listing, quota={})})
        peers = Counter((each.model, each.build, each.role) for each in chips)
        victim = max(
            reversed(chips),
            key=lambda m: (m.model != name, peers[m.model, m.build, m.role] > 1, m.role == Role.PREFILL),
        )
        theirs = catalog.listings[victim.model]
        is_last = victim.role != Role.PREFILL and peers[victim.model, victim.build, victim.role] == 1
        numbers = [
            n for n in theirs.open if theirs.revisions[n].build == victim.build and not victim.leave_by
        ]
        if victim.model != name:  # It was to go at the roll-out's end.
            theirs = aimed_at(theirs, None, is_proved=False)
        elif is_last and numbers:
            theirs = closed(theirs, numbers, self._serial, self._view.now)
        else:
            self._orders.append(Stop(victim))
        listings = catalog.listings | {victim.model: theirs}
        return replace(catalog, listings=listings, rollout=replace(catalog.rollout, in_place=True))

    def _candidates(self, catalog: Catalog, name: str, model: str) -> list[Member]:
        keeper = self._keepers[model]
        members = keeper.old if model == name else keeper.old + keeper.own
        return [each for each in members if each.standing != Standing.WAITING]

    def _describe(self, name: str, listing: Listing) -> str:
        keeper = self._keepers[name]
        text = f"{name} has {keeper.ready.total()} of {sum((listing.quota or {}).values())} replicas"
        text += f" of revision {listing.target} ready"
        if any(each.standing == Standing.WAITING for each in keeper.own):
            text += ", and one waits for chips"
        return text + (f", with {len(keeper.old)} old left" if keeper.old else "")


def _give_up(catalog: Catalog, name: str, cause: str) -> Catalog:
    """With nothing to go back to, the model's keeper goes on trying, and the others serve meanwhile."""
    rollout, cause = catalog.rollout, f"{name}: {cause}" if len(catalog.listings) > 1 else cause
    if rollout.state == ROLLING:
        return undo(catalog, cause)
    if rollout.state == UNDOING:
        cause = f"Going back failed too: {cause}"
    rollout = replace(rollout, cause=f"{rollout.cause}\n{cause}".strip())
    listings = catalog.listings | {name: replace(catalog.listings[name], quota=None)}
    return replace(catalog, rollout=rollout, listings=listings)


def _unaimed(catalog: Catalog) -> list[str]:
    """The models whose listings have yet to be given their part of the roll-out. Removals come last."""
    aim, listings = catalog.aim.models, catalog.listings
    changed = [
        name for name, each in aim.items() if name not in listings or listings[name].target != each.number
    ]
    return changed + [name for name, each in listings.items() if name not in aim and each.target]


def _with_targets(catalog: Catalog) -> Catalog:
    if not catalog.rollout.is_under_way or not (names := _unaimed(catalog)):
        return catalog
    listings, aim = dict(catalog.listings), catalog.aim.models
    is_rolling = catalog.rollout.state == ROLLING
    if is_rolling:
        # What a roll-out that this one replaces has left unfinished goes first.
        moving = {name for name, each in listings.items() if each.quota is not None}
        names = [name for name in names if name in moving] if moving else names[:1]
    for name in names:
        listings[name] = aimed_at(listings.get(name, Listing()), aim.get(name), is_proved=is_rolling)
    return replace(catalog, listings=listings)
