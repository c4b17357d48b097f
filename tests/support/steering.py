"""The real steering, with replicas and an ingress that do what a test says and nothing else."""

import itertools
from dataclasses import replace

from podline.cluster.config.revision import Chips
from podline.cluster.control import steering
from podline.cluster.control.view import Death, Member, Standing, Start, View
from podline.cluster.state.catalog import Catalog, Config, Outline, PoolOutline
from podline.cluster.state.records import Record, Report, State, SyncStatus
from podline.workers.config.replica_spec import Role

UPSCALE, DOWNSCALE, PLACEMENT, STARTUP, FINISH = 10, 300, 100, 200, 3600


def outline(number, build, least=1, most=None, chips=1, roles=(Role.BOTH,)):
    pools = dict.fromkeys(roles, PoolOutline(least, most or least, Chips("", chips)))
    return Outline(number, build, "weights", pools, UPSCALE, DOWNSCALE, PLACEMENT, STARTUP, FINISH)


class Server:
    def __init__(self, **models):
        self.steering, self.catalog, self.now = steering.Steering(), Catalog(), 1000.0
        self.members, self._deaths, self._ids = [], [], itertools.count()
        # What the ingress says:
        self.is_busy, self.holds, self.unlinked, self.errors = False, frozenset(), set(), {}
        self.apply(**models)

    def started(self):
        self.get_ready()
        self.wait()
        assert not self.catalog.rollout.is_under_way
        return self

    def apply(self, **models):
        goal = Config(self.catalog.rollout.goal.number + 1, None, models)
        self.catalog = steering.begin(self.catalog, goal)
        self.wait()

    def wait(self, seconds=0):
        """It looks often enough for the steering to have done all that it can."""
        self.now += seconds
        for _ in range(8):
            self._look()

    def builds(self, *standings):
        """Of the replicas, as a word."""
        return "".join(sorted(m.build for m in self.members if not standings or m.standing in standings))

    def change(self, build, count=None, only=None, **changes):
        chosen = [each for each in self.members if each.build == build and only in (None, each.standing)]
        self.members = [replace(m, **changes) if m in chosen[:count] else m for m in self.members]
        self.wait()

    def get_ready(self, role=None):
        self.members = [
            replace(each, standing=Standing.READY)
            if each.standing in (Standing.STARTING, Standing.WAITING) and role in (None, each.role)
            else each
            for each in self.members
        ]
        self.wait()

    def kill(self, build, cause="It has died.", could_not_start=False):
        member = next(each for each in self.members if each.build == build)
        self.members.remove(member)
        self._deaths.append(Death(member, cause, could_not_start))
        self.wait()

    def _look(self):
        view = View(self.now, self.members, self._deaths, [self._ingress()])
        catalog, orders = self.steering.step(self.catalog, view)
        if catalog.rollout.is_under_way and catalog.rollout.is_reached:
            catalog = steering.finish(catalog)
        self.catalog, self._deaths = replace(catalog, serial=catalog.serial + 1), []
        for order in orders:
            if isinstance(order, Start):
                build = catalog.listings[order.model].revisions[order.revision].build
                self.members.append(Member(str(next(self._ids)), order.model, build, order.role))
            else:
                self.members.remove(order.member)

    def _ingress(self):
        status = SyncStatus(0, False, frozenset(), False, {})
        linked = frozenset(
            each.id for each in self.members if self.unlinked.isdisjoint((each.build, each.id))
        )
        reports = {
            name: Report(
                status,
                is_busy=self.is_busy,
                revisions=frozenset(listing.revisions.keys() - self.errors.get(name, {}).keys()),
                linked=linked,
                holds=self.holds,
            )
            for name, listing in self.catalog.listings.items()
        }
        facts = {"reports": reports, "errors": self.errors, "catalog": self.catalog.serial}
        return Record("ingress", None, State.READY, **facts)
