"""Keeps one model's replicas as its listing wants them, and moves them from old revisions to its target.

- A new replica is ready, and every ingress has a link to it, before an old one stops.
- An old revision closes when it is to lose its last replicas. Those stay while calls can't do without them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction

from podline.cluster.control.listings import closed, without_unused
from podline.cluster.control.scaling import Autoscaler
from podline.cluster.control.view import Death, Member, Order, Standing, Start, Stop, View
from podline.cluster.state.catalog import Catalog, Listing, Outline
from podline.workers.config.replica_spec import Role

# A faulty replica keeps its chips, so that its successor gets others. Past this many, no more are bought.
MOST_FAULTY = 2
_QUARANTINE_SECONDS = 60  # after its pool is whole again. Until then its numbers still count as a vote.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1, 60


class Keeper:
    """`tend` takes one look. The public attributes are what that look has found."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._autoscaler = Autoscaler()
        self._backoffs: dict[str, tuple[float, float]] = {}  # by build: its length, and its end
        self._whole_since: dict[Role, float] = {}
        self._view, self._orders = View(0), list[Order]()
        # In both, the one that would be missed most comes first.
        self.own: list[Member] = []  # of the target
        self.old: list[Member] = []  # that are to be replaced
        self.ready: Counter[Role] = Counter()  # of `own`, those that every ingress has a link to
        self._has_front_ends = False  # Every ingress has the target's.

    def tend(self, catalog: Catalog, members: Sequence[Member], view: View) -> tuple[Listing, list[Order]]:
        """`members` are the model's. The listing is for the catalog after this one."""
        listing, self._view, self._orders = catalog.listings[self._model], view, []
        self._sort(listing.outline, members)
        share = Fraction(1)  # of the model's work, that old revisions are relieved of
        if target := listing.outline:
            listing = self._scale(listing, target)
            share = self._share_reached(listing, target)
            if share and target.number not in listing.open:
                listing = replace(listing, open=(*listing.open, target.number))
            self._tend_own(listing, target, share)
        listing = closed(listing, _relieved(listing, share), catalog.serial + 1, view.now)
        listing = self._tend_old(listing, share)
        if view.all_follow(listing.closed_in):
            if share == 1:
                listing = replace(listing, quota=None, has_started=True)
            running = {each.build for each in members}
            listing = without_unused(listing, running, catalog.settled.models.get(self._model))
        return listing, self._orders

    def note(self, death: Death, now: float) -> None:
        """So that a replica which can't start isn't started without pause."""
        length, end = self._backoffs.get(death.member.build, (0, 0))
        length = min(2 * length, _LONGEST_BACKOFF) if now < end + _LONGEST_BACKOFF else 0
        self._backoffs[death.member.build] = max(length, _FIRST_BACKOFF), now + length

    def own_that_are(self, standing: Standing) -> list[Member]:
        return [each for each in self.own if each.standing == standing]

    def _sort(self, target: Outline | None, members: Sequence[Member]) -> None:
        voters = self._view.voters
        reports = [each.reports[self._model] for each in voters if self._model in each.reports]
        if len(reports) < len(voters):
            reports = []
        linked = frozenset.intersection(*(each.linked for each in reports)) if reports else frozenset()
        self.own, self.old = [], []
        for each in sorted(members, key=lambda m: (m.standing.value, m.id not in linked, -m.load, m.id)):
            if each.standing != Standing.LEAVING:
                is_own = target and each.build == target.build and not each.leave_by
                (self.own if is_own else self.old).append(each)
        self.ready = Counter(each.role for each in self.own_that_are(Standing.READY) if each.id in linked)
        self._has_front_ends = bool(target and reports and all(target.number in r.revisions for r in reports))

    def _scale(self, listing: Listing, target: Outline) -> Listing:
        view, sizes = self._view, listing.wanted[target.build]
        is_busy = any(each.is_busy for each in view.reports_on(self._model))
        sizes = self._autoscaler.follow(sizes, target, self.own + self.old, is_busy, view.now)
        quota = listing.quota and {role: min(n, max(sizes[role], 1)) for role, n in listing.quota.items()}
        return replace(listing, wanted=listing.wanted | {target.build: sizes}, quota=quota)

    def _share_reached(self, listing: Listing, target: Outline) -> Fraction:
        """How much of the model's work the target can take over, which its weakest pool decides."""
        if not self._has_front_ends:
            return Fraction(0)
        wanted, share = listing.wanted[target.build], Fraction(1)
        for role, size in (wanted if listing.quota is None else listing.quota).items():
            # A model that had no need of a replica when its roll-out began may have been woken since.
            if needed := size or min(wanted[role], 1):
                share = min(share, Fraction(self.ready[role], needed))
        return share

    def _tend_own(self, listing: Listing, target: Outline, share: Fraction) -> None:
        is_replacing = any(each.is_working and each.build != target.build for each in self.old)
        # An old revision with the same replicas still needs them all, should the target's front end fail.
        may_shrink = target.number in listing.open or target.build not in listing.open_builds
        for role, wanted in listing.wanted[target.build].items():
            quota = (listing.quota or {}).get(role, 0)
            pool, size = [each for each in self.own if each.role == role], max(wanted, quota)
            sound = [each for each in pool if each.standing != Standing.FAULTY]
            faulty = pool[len(sound) :]
            if may_shrink:
                self._stop(sound[size:])
            if self._has_long_been_whole(role, size):
                self._stop(faulty)
            if is_replacing:  # A pool is only one ahead of the old ones that have gone, to spare chips.
                size -= max(quota - math.floor(share * quota) - 1, 0)
            self._start(target, role, size - len(sound) - max(len(faulty) - MOST_FAULTY, 0))

    def _has_long_been_whole(self, role: Role, size: int) -> bool:
        if self.ready[role] < size:
            self._whole_since.pop(role, None)
            return False
        return self._view.now > self._whole_since.setdefault(role, self._view.now) + _QUARANTINE_SECONDS

    def _tend_old(self, listing: Listing, share: Fraction) -> Listing:
        view, target = self._view, listing.outline
        held = {build for each in view.reports_on(self._model) for build in each.holds}
        may_be_held = held if view.all_follow(listing.closed_in) else listing.finishing
        finishing = {b: end for b, end in listing.finishing.items() if view.now < end and b in may_be_held}
        pools: dict[tuple[str, Role], list[Member]] = defaultdict(list)
        for member in self.old:
            pools[member.build, member.role].append(member)
        outlines = (listing.revisions[number] for number in (*listing.revisions, *listing.open))
        for build, outline in {each.build: each for each in outlines}.items():
            for role, wanted in listing.wanted[build].items():
                pool = pools.pop((build, role), [])
                if target and build == target.build:  # Their nodes are going, and each awaits a successor.
                    self._keep(pool, max(wanted - self.ready[role], 0))
                elif build in listing.open_builds:
                    size = max(
                        wanted, outline.pools[role].least
                    )  # A target that never opened may want fewer.
                    self._keep(pool, max(math.ceil(size * (1 - share)), 1))
                    if size or build in held:
                        self._keep_serving(outline, role, pool)
                else:
                    self._keep(pool, len(pool) if build in finishing else 0)
                    if build in finishing and build in held:
                        self._keep_serving(outline, role, pool)
        for unlisted in pools.values():
            self._stop(unlisted)
        return replace(listing, finishing=finishing)

    def _keep(self, pool: list[Member], count: int) -> None:
        """Stops the others, and those whose nodes can't wait any longer."""
        overdue = [each for each in pool[:count] if each.leave_by and self._view.now > each.leave_by]
        self._stop(pool[count:] + overdue)

    def _keep_serving(self, outline: Outline, role: Role, pool: list[Member]) -> None:
        """An old pool gets a new replica only if its calls would otherwise have none."""
        is_down = all(each.standing == Standing.FAULTY for each in pool)
        if is_down and role != Role.PREFILL and len(pool) <= MOST_FAULTY:
            self._start(outline, role, 1)

    def _start(self, outline: Outline, role: Role, count: int) -> None:
        if self._view.now >= self._backoffs.get(outline.build, (0, 0))[1]:
            self._orders += [Start(self._model, outline.number, role)] * count

    def _stop(self, members: Iterable[Member]) -> None:
        self._orders += map(Stop, members)


def _relieved(listing: Listing, share: Fraction) -> list[int]:
    """The open revisions that the target can stand in for. One with the same replicas needs only one."""
    old = [number for number in listing.open if number != listing.target]
    if share == 1:
        return old
    target = listing.outline
    return [number for number in old if share and target and listing.revisions[number].build == target.build]
