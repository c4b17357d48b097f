"""The controller's whole logic, as a function from a look at the cluster to the next catalog and orders.

A roll-out takes the models one after another, so spare chips for one replica are enough. If one of them
doesn't get ready, all go back to the config that took last.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from podline.cluster.control.keeper import MOST_FAULTY, Keeper
from podline.cluster.control.listings import aimed_at, closed
from podline.cluster.control.shortage import choose_victim
from podline.cluster.control.view import Member, Order, Standing, Stop, View
from podline.cluster.state.catalog import Catalog, Config, Listing, Outline, Rollout, RolloutState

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


@dataclass
class _Watch:
    """How long one model's part of a roll-out has stood still."""

    moved_at: float
    fed_at: float  # when it last had no want of chips
    most_ready: int = 0
    deaths: int = 0


class Steering:
    def __init__(self) -> None:
        self._keepers: dict[str, Keeper] = {}
        self._watches: dict[tuple[str, int | None], _Watch] = {}  # by model and target
        self._view, self._orders = View(0), list[Order]()

    def step(self, catalog: Catalog, view: View) -> tuple[Catalog, list[Order]]:
        """The orders hold only once that catalog is in the registry."""
        self._view, self._orders = view, []
        if not catalog.rollout.is_under_way:
            self._watches.clear()
            return self._tend(catalog), self._orders
        return self._review(self._tend(_with_targets(catalog))), self._orders

    def _tend(self, catalog: Catalog) -> Catalog:
        view, members = self._view, defaultdict[str, list[Member]](list)
        self._keepers = {name: self._keepers.get(name) or Keeper(name) for name in catalog.listings}
        for member in view.members:
            if member.model in self._keepers:
                members[member.model].append(member)
            elif member.standing != Standing.LEAVING:
                self._orders.append(Stop(member))
        for death in view.deaths:
            if keeper := self._keepers.get(death.member.model):
                keeper.note(death, view.now)
        listings = {}
        for name, keeper in self._keepers.items():
            listing, orders = keeper.tend(catalog, members[name], view)
            self._orders += orders
            if listing.revisions:
                listings[name] = listing
        return replace(catalog, listings=listings)

    def _review(self, catalog: Catalog) -> Catalog:
        """Undoes a roll-out that has failed, finds chips for one that lacks them, and says how it stands."""
        moving, now = catalog.moving, self._view.now
        keys = [(name, each.target) for name, each in moving.items()]
        self._watches = {key: self._watches.get(key) or _Watch(now, now) for key in keys}
        progress, state = [], catalog.rollout.state
        for name, listing in moving.items():
            target = catalog.listings[name].outline  # It may just have made way for another.
            if target and catalog.rollout.state == state:
                catalog = self._review_one(catalog, name, target)
                progress.append(self._describe(name, listing))
        # Whichever ingress gets the next request then knows of every model that is to stay.
        is_followed = catalog.rollout.is_reached or self._view.all_follow(catalog.serial)
        is_reached = is_followed and not (moving or _unaimed(catalog))
        rollout = replace(catalog.rollout, progress="; ".join(progress), is_reached=is_reached)
        return replace(catalog, rollout=rollout)

    def _review_one(self, catalog: Catalog, name: str, target: Outline) -> Catalog:
        view, keeper, watch = self._view, self._keepers[name], self._watches[name, target.number]
        is_waiting, is_freeing = bool(keeper.own_that_are(Standing.WAITING)), self._is_freeing(catalog)
        is_first = catalog.rollout.state == STARTING  # A first start waits for chips for as long as it takes.
        if not is_waiting or is_freeing:
            watch.fed_at = view.now
        if keeper.ready.total() > watch.most_ready or (is_waiting and (is_freeing or is_first)):
            watch.moved_at, watch.most_ready = view.now, max(keeper.ready.total(), watch.most_ready)
        if cause := self._fault_in(name, target, watch):
            return _give_up(catalog, name, cause)
        may_get_more = view.can_grow and not catalog.rollout.in_place
        if view.now <= watch.fed_at + (target.placement_timeout if may_get_more else _FREED_SECONDS):
            return catalog
        if not is_first and (eased := self._make_way(catalog, name, target)):
            watch.fed_at = watch.moved_at = view.now
            return eased
        if faulty := keeper.own_that_are(Standing.FAULTY):
            return _give_up(catalog, name, faulty[0].detail)
        return (
            catalog if is_first else _give_up(catalog, name, keeper.own_that_are(Standing.WAITING)[0].detail)
        )

    def _is_freeing(self, catalog: Catalog) -> bool:
        """Whether some replica is on its way out, or soon will be, so that its chips will be free."""
        moving = (self._keepers[name] for name in catalog.moving)
        return (
            any(each.standing == Standing.LEAVING for each in self._view.members)
            or any(isinstance(order, Stop) for order in self._orders)
            or any(each.finishing for each in catalog.listings.values())
            or any(each.old and not each.own_that_are(Standing.WAITING) for each in moving)
        )

    def _fault_in(self, name: str, target: Outline, watch: _Watch) -> str | None:
        view, keeper = self._view, self._keepers[name]
        for ingress in view.voters:
            if error := ingress.errors.get(name, {}).get(target.number):
                return error
        for member, cause, could_not_start in view.deaths:
            if (member.model, member.build) == (name, target.build):
                watch.deaths += member.standing != Standing.READY
                if could_not_start or watch.deaths >= _MOST_DEATHS:
                    return cause
        if len(faulty := keeper.own_that_are(Standing.FAULTY)) > MOST_FAULTY:
            return faulty[0].detail
        if view.now > watch.moved_at + (seconds := target.placement_timeout + target.startup_timeout):
            details = (each.detail for each in keeper.own if each.standing != Standing.READY)
            why = next(details, "not every ingress has reached one.")
            return f"No further replica got ready within {seconds:g} s: {why}"
        return None

    def _make_way(self, catalog: Catalog, name: str, target: Outline) -> Catalog | None:
        """Gives up an old replica for the one that waits, or gives None if nothing would help."""
        listing = catalog.listings[name]
        victim = choose_victim(catalog, self._keepers, name, target, self._view.free_chips)
        if victim is None:
            if any(listing.wanted[target.build].values()):
                return None
            # It needs no replica now, so it goes unproved and doesn't take another model's chips.
            return _with_listing(catalog, name, replace(listing, quota={}))
        member, catalog = victim.member, replace(catalog, rollout=replace(catalog.rollout, in_place=True))
        theirs = catalog.listings[member.model]
        numbers = [number for number in theirs.open if theirs.revisions[number].build == member.build]
        if member.model not in catalog.aim.models:  # It was to go at the roll-out's end.
            theirs = aimed_at(theirs, None, needs_proof=False)
        elif victim.is_last and numbers and not member.leave_by:  # Its calls finish first.
            theirs = closed(theirs, numbers, catalog.serial + 1, self._view.now)
        else:
            self._orders.append(Stop(member))
        return _with_listing(catalog, member.model, theirs)

    def _describe(self, name: str, listing: Listing) -> str:
        keeper = self._keepers[name]
        text = f"{name} has {keeper.ready.total()} of {sum((listing.quota or {}).values())} replicas"
        text += f" of revision {listing.target} ready"
        if keeper.own_that_are(Standing.WAITING):
            text += ", and one waits for chips"
        return text + (f", with {len(keeper.old)} old left" if keeper.old else "")


def _give_up(catalog: Catalog, name: str, cause: str) -> Catalog:
    """With nothing to go back to, the model's keeper goes on trying, and the others serve meanwhile."""
    rollout, cause = catalog.rollout, f"{name}: {cause}" if len(catalog.listings) > 1 else cause
    if rollout.state == ROLLING:
        return undo(catalog, cause)
    if rollout.state == UNDOING:
        cause = f"Going back failed too: {cause}"
    catalog = replace(catalog, rollout=replace(rollout, cause=f"{rollout.cause}\n{cause}".strip()))
    return _with_listing(catalog, name, replace(catalog.listings[name], quota=None))


def _with_listing(catalog: Catalog, name: str, listing: Listing) -> Catalog:
    return replace(catalog, listings=catalog.listings | {name: listing})


def _unaimed(catalog: Catalog) -> list[str]:
    """The models whose listings have yet to be given their part of the roll-out, in the order of their turns.

    Those that shrink come first, since others may need their chips. Removals come last.
    """
    aim, listings = catalog.aim.models, catalog.listings
    now = {name: each.outline for name, each in listings.items() if each.outline}
    changed = [name for name, each in aim.items() if name not in now or now[name].number != each.number]
    changed.sort(key=lambda name: name not in now or aim[name].least_chips >= now[name].least_chips)
    return changed + [name for name in now if name not in aim]


def _with_targets(catalog: Catalog) -> Catalog:
    """A first start and an undo take all models at once."""
    names, is_rolling = _unaimed(catalog), catalog.rollout.state == ROLLING
    if is_rolling:
        # What a roll-out that this one replaces has left unfinished goes first.
        moving = catalog.moving
        names = [name for name in names if name in moving] if moving else names[:1]
    for name in names:
        listing, target = catalog.listings.get(name, Listing()), catalog.aim.models.get(name)
        catalog = _with_listing(catalog, name, aimed_at(listing, target, needs_proof=is_rolling))
    return catalog
