"""A cluster whose replicas the real `Steering` keeps, in a shell like the controller's."""

from dataclasses import replace

from podline.cluster.control import steering
from podline.cluster.control.fleet import Pulses
from podline.cluster.control.view import Start, View
from podline.cluster.state.catalog import Catalog, Config, Outline, RolloutState
from podline.cluster.state.records import State
from podline.workers.protocol.codec import Codec
from simulation.cluster import Cluster
from simulation.fleet import Fleet
from simulation.promises import CALLED_OFF, Promises
from simulation.world import FAILURE_TIMEOUT, PERIOD, Process

_CODEC = Codec[Catalog](Catalog)


class SteeredCluster(Cluster):
    def __init__(self, seed, ingresses, can_grow=True):
        super().__init__(seed)
        self.fleet, self.promises = Fleet(self), Promises(self)
        self.controller = Controller(self, can_grow)
        self.on_move = lambda: None  # It is called whenever a roll-out starts or stops a replica.
        for _ in range(ingresses):
            self.add_ingress()

    def note_end(self, replica, loss):
        self.fleet.actors[replica.record.id].note_end(loss)

    def front_end_seconds(self):
        return self.world.dice.choice([0.1, 0.1, 1, 2.5]) if self.catalog.rollout.goal.number > 1 else 0

    def may_strand(self, request):
        return self.promises.may_strand(request)

    def may_lack(self, ingress, name):
        return self.promises.may_lack(ingress, name)

    def revisions_of(self, config):
        return {name: self.revisions[name, each.number] for name, each in config.models.items()}

    def wishes_of(self, config):
        return {name: each.wish for name, each in self.revisions_of(config).items()}


class Controller(Process):
    def __init__(self, cluster, can_grow):
        super().__init__(cluster.world)
        self._cluster, self._can_grow, self._configs = cluster, can_grow, {}
        self._steering, self._ingresses = steering.Steering(), Pulses()
        self.later(self.world.dice.uniform(0, PERIOD), self._take_a_turn)

    def restart(self, seconds):
        """Its successor has only the catalog and the records."""
        self._steering, self._ingresses = steering.Steering(), Pulses()
        self._cluster.fleet.forget_orders()
        self.stall(seconds)

    def apply(self, wishes, previous=None):
        """It takes the place of a roll-out that is under way."""
        cluster, catalog = self._cluster, self._cluster.catalog
        number, old = catalog.rollout.goal.number + 1, cluster.revisions_of(catalog.settled)
        new = {name: wish.revision(name, number, old.get(name)) for name, wish in wishes.items()}
        for name, revision in new.items():
            cluster.add_revision(revision)
            if name not in old:
                cluster.admins[name].settle_on(revision.base)
        outlines = {name: Outline.of(each.recipe) for name, each in new.items()}
        self._configs[number] = goal = Config(number, previous or catalog.settled.number, outlines)
        self._write(steering.begin(catalog, goal))

    def undo(self):
        cluster, catalog = self._cluster, self._cluster.catalog
        if catalog.rollout.state == RolloutState.ROLLING:
            self._write(steering.undo(catalog, CALLED_OFF))
        elif not catalog.rollout.is_under_way and (config := self._configs.get(catalog.settled.previous)):
            cluster.events["undo of a settled config"] += 1
            self.apply(cluster.wishes_of(config), config.previous)

    def _take_a_turn(self):
        cluster, view = self._cluster, self._look()
        changed, orders = self._steering.step(cluster.catalog, view)
        self._write(changed)
        for order in orders:
            if isinstance(order, Start):
                assert order.revision in changed.listings[order.model].revisions, "an unlisted one starts"
                cluster.fleet.start(cluster.revisions[order.model, order.revision], order.role)
            else:
                cluster.fleet.actors[order.member.id].leave()
        cluster.promises.check(view)
        if orders and changed.rollout.is_under_way:
            cluster.on_move()
        if changed.rollout.is_under_way and changed.rollout.is_reached:
            self.later(self.world.dice.choice([0.1, 0.1, 1]), self._finish)
        self.later(PERIOD, self._take_a_turn)

    def _look(self):
        fleet, now = self._cluster.fleet, self.world.now
        ingresses = [r for r in self.world.records.values() if not r.role and r.state == State.READY]
        self._ingresses.hear({each.id: each.beat for each in ingresses}, now)
        living = [each for each in ingresses if self._ingresses.silence_of(each.id) <= FAILURE_TIMEOUT]
        return View(now, *fleet.look(), living, "", {"": fleet.free_chips}, self._can_grow)

    def _finish(self):
        cluster, rollout = self._cluster, self._cluster.catalog.rollout
        if rollout.is_under_way and rollout.is_reached:
            self._write(steering.finish(cluster.catalog))
            for name, outline in cluster.catalog.settled.models.items():
                cluster.admins[name].settle_on(outline.base)

    def _write(self, catalog):
        if catalog != (before := self._cluster.catalog):
            catalog = replace(catalog, serial=before.serial + 1)
            self._cluster.catalog = _CODEC.decode(_CODEC.encode(catalog))
            assert self._cluster.catalog == catalog, "a catalog comes back from the registry changed"
            self._cluster.promises.note_change(before, catalog)
