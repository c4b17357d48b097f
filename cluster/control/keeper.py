"""Keeps one model's replicas as its listing wants them, and moves them from old revisions to its target.

- A new replica is ready, and every ingress has a link to it, before an old one stops.
- An old revision closes when it is to lose its last replicas. Those stay while calls can't do without them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from podline.cluster.control.scaling import Autoscaler, carried_over
from podline.cluster.control.view import Death, Member, Order, Standing, Start, Stop, View
from podline.cluster.state.catalog import Listing, Outline, Sizes
from podline.workers.config.replica_spec import Role

# A faulty replica keeps its chips, so that its successor gets others. Past this many, no more are bought.
MOST_FAULTY = 2
_QUARANTINE_SECONDS = 60  # after its pool is whole again. Until then its numbers still count as a vote.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1, 60


def aimed_at(listing: Listing, target: Outline | None, is_proved: bool) -> Listing:
    """With `is_proved`, even a pool that may be empty has to show one ready replica of a new build."""
    if target is None:
        return replace(listing, target=None, quota={})
    current = listing.wanted[listing.outline.build] if listing.outline else {}
    sizes = carried_over(listing.wanted.get(target.build, current), target)
    least = int(is_proved and target.build not in listing.wanted)
    return replace(
        listing,
        revisions=listing.revisions | {target.number: target},
        target=target.number,
        wanted=listing.wanted | {target.build: sizes},
        quota={role: max(size, least) for role, size in sizes.items()},
        finishing={build: end for build, end in listing.finishing.items() if build != target.build},
    )


def closed(listing: Listing, numbers: Iterable[int], serial: int, now: float) -> Listing:
    """`serial` is that of the catalog that will say so."""
    if not (numbers := set(numbers).intersection(listing.open)):
        return listing
    still_open = tuple(number for number in listing.open if number not in numbers)
    staying = {listing.revisions[number].build for number in (*still_open, listing.target) if number}
    outlines = (listing.revisions[number] for number in sorted(numbers))
    finishing = {each.build: now + each.finish_timeout for each in outlines if each.build not in staying}
    return replace(listing, open=still_open, closed_in=serial, finishing=listing.finishing | finishing)


def by_worth(members: Iterable[Member]) -> list[Member]:
    return sorted(members, key=lambda each: (each.standing.value, -each.load, each.id))


class Keeper:
    """`tend` takes one look. Its other attributes are what that look has found."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._autoscaler = Autoscaler()
        self._backoffs: dict[str, tuple[float, float]] = {}  # by build: its length, and its end
        self._whole_since: dict[Role, float] = {}
        self.own: list[Member] = []  # of the target
        self.old: list[Member] = []  # that are to be replaced
        self.ready: Counter[Role] = Counter()  # of `own`, those that every ingress has a link to

    def tend(
        self, listing: Listing, members: Sequence[Member], view: View, serial: int, orders: list[Order]
    ) -> Listing:
        """`members` are the model's. `serial` is that of the catalog that the result will be in."""
        target, voters = listing.outline, [each.reports.get(self._model) for each in view.voters]
        staying = [each for each in members if each.standing != Standing.LEAVING]
        self.own = [each for each in staying if target and each.build == target.build and not each.leave_by]
        self.old = [each for each in staying if each not in self.own]
        self.ready = Counter(
            each.role
            for each in self.own
            if each.standing == Standing.READY and all(v and each.id in v.linked for v in voters or [None])
        )
        share = 1.0
        if target:
            listing = self._scale(listing, target, staying, view)
            share = self._share_reached(listing, target)
            self._tend_own(listing, target, view, orders)
            if not (voters and all(each and target.number in each.revisions for each in voters)):
                share = 0
            elif share and target.number not in listing.open:
                listing = replace(listing, open=(*listing.open, target.number))
        listing = self._close_old(listing, share, serial, view.now)
        listing = self._tend_old(listing, share, view, orders)
        is_followed = view.all_follow(listing.closed_in)
        if share == 1 and is_followed and listing.open == ((target.number,) if target else ()):
            listing = replace(listing, quota=None, has_started=True)
        return _without_unused(listing, members) if is_followed else listing

    def note(self, death: Death, now: float) -> None:
        """So that a replica which can't start isn't started without pause."""
        length, end = self._backoffs.get(death.member.build, (0, 0))
        length = min(2 * length, _LONGEST_BACKOFF) if now < end + _LONGEST_BACKOFF else 0
        self._backoffs[death.member.build] = max(length, _FIRST_BACKOFF), now + length

    def _scale(self, listing: Listing, target: Outline, members: Sequence[Member], view: View) -> Listing:
        is_busy = any(each.is_busy for each in view.reports_on(self._model))
        sizes = self._autoscaler.follow(listing.wanted[target.build], target, members, is_busy, view.now)
        quota = listing.quota and {role: min(n, max(sizes[role], 1)) for role, n in listing.quota.items()}
        return replace(listing, wanted=listing.wanted | {target.build: sizes}, quota=quota)

    def _share_reached(self, listing: Listing, target: Outline) -> float:
        """How much of the model's work the target's replicas can take over."""
        sizes = listing.wanted[target.build] if listing.quota is None else listing.quota
        # A model that had no need of a replica when its roll-out began may have been woken since.
        needs = ((role, max(n, min(listing.wanted[target.build][role], 1))) for role, n in sizes.items())
        return min((min(self.ready[role] / need, 1) for role, need in needs if need), default=1)

    def _tend_own(self, listing: Listing, target: Outline, view: View, orders: list[Order]) -> None:
        is_replacing = any(
            each.standing == Standing.READY and each.build != target.build for each in self.old
        )
        for role, wanted in listing.wanted[target.build].items():
            quota = (listing.quota or {}).get(role, 0)
            pool, size = by_worth(each for each in self.own if each.role == role), max(wanted, quota)
            faulty = [each for each in pool if each.standing == Standing.FAULTY]
            sound = pool[: len(pool) - len(faulty)]
            orders += map(Stop, sound[size:])
            if self.ready[role] < size:
                self._whole_since.pop(role, None)
            elif view.now > self._whole_since.setdefault(role, view.now) + _QUARANTINE_SECONDS:
                orders += map(Stop, faulty)
            if is_replacing and quota:  # One at a time, which takes spare chips for only one.
                size = min(size, self.ready[role] + 1 + size - quota)
            missing = size - len(sound) - max(len(faulty) - MOST_FAULTY, 0)
            self._start(target, role, missing, view.now, orders)

    def _start(self, outline: Outline, role: Role, count: int, now: float, orders: list[Order]) -> None:
        if now >= self._backoffs.get(outline.build, (0, 0))[1]:
            orders += [Start(self._model, outline.number, role)] * count

    def _close_old(self, listing: Listing, share: float, serial: int, now: float) -> Listing:
        target = listing.outline

        def is_relieved(number: int) -> bool:
            shares_replicas = target and listing.revisions[number].build == target.build
            return number != listing.target and (share == 1 or bool(shares_replicas and share))

        return closed(listing, filter(is_relieved, listing.open), serial, now)

    def _tend_old(self, listing: Listing, share: float, view: View, orders: list[Order]) -> Listing:
        pools: dict[tuple[str, Role], list[Member]] = defaultdict(list)
        for member in by_worth(self.old):
            pools[member.build, member.role].append(member)
        open_ = {listing.revisions[number].build for number in listing.open}
        held = {build for each in view.reports_on(self._model) for build in each.holds}
        finishing = {
            build: end
            for build, end in listing.finishing.items()
            if view.now < end and (build in held or not view.all_follow(listing.closed_in))
        }
        for outline in {each.build: each for each in listing.revisions.values()}.values():
            for role, wanted in listing.wanted[outline.build].items():
                pool = pools.pop((outline.build, role), [])
                if listing.outline and outline.build == listing.outline.build:  # Their nodes are going.
                    kept, is_needed = max(wanted - self.ready[role], 0), False
                elif outline.build in open_:
                    kept = max(math.ceil(wanted * (1 - share)), 1)
                    is_needed = bool(wanted) or outline.build in held
                else:
                    kept, is_needed = (
                        len(pool) * (outline.build in finishing),
                        outline.build in held & {*finishing},
                    )
                overdue = [each for each in pool[:kept] if each.leave_by and view.now > each.leave_by]
                orders += map(Stop, pool[kept:] + overdue)
                if (
                    is_needed
                    and role != Role.PREFILL
                    and all(each.standing == Standing.FAULTY for each in pool)
                ):
                    self._start(outline, role, len(pool) <= MOST_FAULTY, view.now, orders)
        orders += (Stop(member) for pool in pools.values() for member in pool)
        return replace(listing, finishing=finishing)


def _without_unused(listing: Listing, members: Sequence[Member]) -> Listing:
    """An old revision stays listed while it has replicas, since ingresses link only to those that are."""
    used = {number for number in (*listing.open, listing.target) if number}
    builds = {each.build for each in members}.union(listing.finishing)
    builds -= {listing.revisions[number].build for number in used}
    revisions = {n: each for n, each in listing.revisions.items() if n in used or each.build in builds}
    if len(revisions) == len(listing.revisions):
        return listing
    wanted: dict[str, Sizes] = {each.build: listing.wanted[each.build] for each in revisions.values()}
    return replace(listing, revisions=revisions, wanted=wanted)
