"""What a roll-out promises, checked from outside at every turn of the controller."""

import math
from collections import Counter, defaultdict
from fractions import Fraction

from podline.cluster.control.view import Standing
from podline.cluster.state.catalog import Listing, RolloutState
from podline.cluster.state.records import State
from podline.workers.config.replica_spec import Role

CALLED_OFF = "It was called off."
EVERY_MODEL = "*"


def chips_of(revisions):
    """The most that they can take outside a roll-out."""
    return sum(
        each.recipe.chips[role].total * scale.most
        for each in revisions
        for role, scale in each.pools.scales.items()
    )


class Promises:
    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world
        self.troubled = set()  # the models that a fault has struck. The others are held to more.
        self._changed = set()  # the models that a roll-out has had to do with
        self._largest = Counter()  # by model and kind of pool: the most replicas that any revision wanted
        self._crowded = set()  # the models whose roll-out has had more than two builds, or a growing load
        self._worth, self._healthy = (
            {},
            set(),
        )  # at the last turn: by model, and pairs of an ingress and a model
        self._deadlines = defaultdict(
            list
        )  # by model: when the calls of a closed revision have had their time
        self._withdrawn = defaultdict(list)  # by model: targets that were given up before they had opened
        self._unheard = defaultdict(lambda: -math.inf)  # by ingress: when it was last taken for gone

    def may_strand(self, request):
        own, now = request.revision, self._world.now
        return (
            self._unheard[request.ingress.name] >= request.sent_at - 1
            or any(
                each.can_run(own)
                and request.sent_at - 1 < closed_at
                and now >= closed_at + each.config.finish_timeout
                for each, closed_at in self._deadlines[own.name]
            )
            or any(
                each.can_run(own) and request.serial < serial and own.number not in still_open
                for each, serial, still_open in self._withdrawn[own.name]
            )
        )

    def may_lack(self, ingress, name):
        """It may if the model is being added or removed, or if it gets a second target while none is open."""
        catalog = ingress.catalog
        listing, settled = catalog.listings.get(name) or Listing(), catalog.settled.models.get(name)
        is_due = listing.open or (listing.has_started and settled and listing.target == settled.number)
        return not is_due or self._unheard[ingress.name] > self._world.now - 5

    def note_change(self, before, after):
        revisions = self._cluster.revisions
        for name, old in before.listings.items():
            new = after.listings.get(name) or Listing()
            for number in set(old.open) - set(new.open):
                self._deadlines[name].append((revisions[name, number], self._world.now))
            if not new.target:  # If it comes back, it starts from nothing.
                self._worth.pop(name, None)
                self._healthy = {(ingress, model) for ingress, model in self._healthy if model != name}
            if old.target and old.target != new.target:
                self._changed.add(name)
                if old.target not in old.open:
                    self._withdrawn[name].append((revisions[name, old.target], after.serial, old.open))
        self._changed |= (after.listings.keys() - before.listings.keys()) if before.listings else set()
        self._cluster.events["in place"] += after.rollout.in_place > before.rollout.in_place
        if before.rollout.is_under_way and not after.rollout.is_under_way:
            self._check_end(after)

    def check(self, view):
        cluster, heard = self._cluster, {each.id for each in view.ingresses}
        for ingress in cluster.entrances + [each for each in cluster.ingresses if each.is_leaving]:
            if ingress.name not in heard:
                self._unheard[ingress.name] = view.now
        has_spares = cluster.fleet.chips == math.inf
        for name, listing in cluster.catalog.listings.items():
            is_spared = self.troubled.isdisjoint((name, EVERY_MODEL)) and (
                has_spares or name not in self._changed
            )
            if is_spared and listing.has_started and listing.target and listing.open:
                staying = (each.member for each in cluster.fleet.actors.values() if not each.is_leaving)
                members = [each for each in staying if each.model == name]
                self._check_worth(name, listing, members)
                self._check_surge(name, listing, members)
                self._check_health(name, listing)
                self._check_old_calls(name, listing)

    def _check_worth(self, name, listing, members):
        """One replica of a pool of three is worth a third.

        Both turns go by today's sizes, since an undo can make a pool larger without stopping anything.
        """
        least = {}
        for outline in listing.revisions.values():
            size = next(pool.least for role, pool in outline.pools.items() if role != Role.PREFILL)
            least[outline.build] = min(size, least.get(outline.build, size))
        ready = [each for each in members if each.standing == Standing.READY and each.role != Role.PREFILL]
        if all(least.values()):
            worth = sum(Fraction(1, least[each.build]) for each in ready)
            before = sum(Fraction(1, least.get(build, size)) for build, size in self._worth.get(name, ()))
            assert worth >= min(before, 1), f"{name} has lost replicas that it needs"
            self._worth[name] = [(each.build, least[each.build]) for each in ready]
        else:
            self._worth.pop(name, None)

    def _check_surge(self, name, listing, members):
        """Replicas that only finish their calls don't count. Nor is a pool held back whose load grows."""
        builds = {listing.revisions[number].build for number in (*listing.open, listing.target)}
        wanted, quota = listing.wanted[listing.outline.build], listing.quota
        if quota is None:
            self._crowded.discard(name)
            del self._largest[name, True], self._largest[name, False]
        elif len(builds) > 2 or any(wanted[role] > size for role, size in quota.items()):
            self._crowded.add(name)
        for build in builds:
            for role, size in listing.wanted[build].items():
                key = name, role == Role.PREFILL
                self._largest[key] = max(self._largest[key], size, 1)
        staying = (
            each for each in members if each.build in builds and each.standing.value < Standing.FAULTY.value
        )
        for key, count in Counter((name, each.role == Role.PREFILL) for each in staying).items():
            assert count <= self._largest[key] + 1 or name in self._crowded, f"{name} takes too many chips"

    def _check_health(self, name, listing):
        for ingress in self._cluster.entrances:
            is_healthy = name in ingress.served and ingress.served[name].replicas.healthy
            has_been = (ingress, name) in self._healthy and ingress.catalog.listings.get(name, Listing()).open
            assert is_healthy or not has_been, f"{name} is unhealthy at {ingress.name}"
            if is_healthy:
                self._healthy.add((ingress, name))

    def _check_old_calls(self, name, listing):
        """An answer that has begun, and that the target can't go on with, keeps a replica that can."""
        cluster = self._cluster
        target, staying = cluster.revisions[name, listing.target], cluster.fleet.actors.values()
        for call in (call for each in cluster.served if each.replicas.name == name for call in each.calls):
            own, has_begun = call.revision, any(each.tokens for each in call.sequences)
            if has_begun and own.number not in listing.open and not target.can_run(own):
                is_kept = any(each.revision.can_run(own) and not each.is_leaving for each in staying)
                assert is_kept or self.may_strand(call), f"{name} has lost the replicas of a running call"

    def _check_end(self, catalog):
        cluster, rollout = self._cluster, catalog.rollout
        goal = cluster.revisions_of(rollout.goal).values()
        flaws = [each.flaw for each in goal if each.flaw]
        cluster.events[rollout.state.value] += 1
        assert bool(rollout.cause) == (rollout.state == RolloutState.UNDONE) or self.troubled, rollout.cause
        if flaws:
            assert rollout.state == RolloutState.UNDONE, "a bad revision has been settled on"
        if self.troubled:
            return
        old_one_fits = chips_of(cluster.revisions_of(catalog.settled).values()) <= cluster.fleet.chips
        assert not (old_one_fits and "Going back failed" in rollout.cause), rollout.cause
        causes = [CALLED_OFF, *flaws] + ["waiting for hosts"] * (chips_of(goal) > cluster.fleet.chips)
        assert not rollout.cause or any(each in rollout.cause for each in causes), (
            f"a roll-out was undone for no good cause: {rollout.cause}"
        )

    def find_leftover(self):
        """Of a cluster that has had no call for a while."""
        cluster, catalog = self._cluster, self._cluster.catalog
        settled = catalog.settled.models
        listed = {
            name: (*each.revisions, *each.open, *each.finishing) for name, each in catalog.listings.items()
        }
        if listed != {name: (each.number, each.number) for name, each in settled.items()}:
            return f"the listings {listed}"
        members = [each.member for each in cluster.fleet.actors.values()]
        found = Counter((each.model, each.build, each.role, each.standing, each.leave_by) for each in members)
        wanted = {
            (name, outline.build, role, Standing.READY, None): pool.least
            for name, outline in settled.items()
            for role, pool in outline.pools.items()
        }
        if found != Counter(wanted):
            return f"the replicas {members}"
        for ingress in cluster.ingresses:
            fronts = {name: [*each.replicas.revisions.known] for name, each in ingress.served.items()}
            if fronts != {name: [each.number] for name, each in settled.items()}:
                return f"{ingress.name}'s front ends {fronts}"
            if ingress.record.state != State.READY or not all(
                s.replicas.healthy for s in ingress.served.values()
            ):
                return f"faults of {ingress.name}"
        return None
