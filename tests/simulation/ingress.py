"""An ingress's process, which follows the catalog and says in its record what it has."""

from dataclasses import replace

from podline.cluster.state.catalog import Catalog, Listing
from podline.cluster.state.records import Record, State
from simulation.revisions import NO_FRONT_END
from simulation.served import Served
from simulation.world import FAILURE_TIMEOUT, PERIOD, Process


class Ingress(Process):
    def __init__(self, cluster, name, is_first=True):
        """A later one takes calls only when it has caught up."""
        super().__init__(cluster.world)
        self.cluster, self.name, self.catalog, self.served = cluster, name, Catalog(), {}
        self.record = Record(name, None, State.READY if is_first else State.STARTING)
        self.is_leaving = False
        self._building, self._errors, self._built_at = set(), set(), self.world.now
        self.later(self.world.dice.uniform(0, PERIOD), self._tick)

    def ask(self, request):
        request.serial, served = self.catalog.serial, self.served.get(request.model)
        if served and (numbers := served.fronts.answering_to(request.model)):
            served.ask(request, numbers)
        else:
            assert self.cluster.may_lack(self, request.model), "an ingress has no front end for a model"
            request.outcome = "unavailable"

    def abandon(self, request):
        if not request.outcome:
            self.served[request.model].leave(request, "abandoned")

    def receive(self, link, message):
        link.served.receive(link, message)

    def _tick(self):
        self.catalog = self.cluster.catalog
        self._build_front_ends()
        for name, served in list(self.served.items()):
            served.fronts.follow(self._listing(name), self.world.now)
            served.tick()
            if served.fronts.are_spent(self.world.now) and len(self.served) > 1:
                self.served.pop(name).close()
        self._publish()
        for served in self.served.values():
            served.read_records()
        if self.is_leaving and all(each.outcome for each in self.cluster.requests if each.ingress is self):
            self._end()
        self.later(PERIOD, self._tick)

    def _listing(self, name):
        return self.catalog.listings.get(name) or Listing()

    def _build_front_ends(self):
        listed = [(name, number) for name, each in self.catalog.listings.items() for number in each.revisions]
        self._errors.intersection_update(listed)
        for name, number in listed:
            is_built = name in self.served and number in self.served[name].replicas.revisions.known
            if not (is_built or (name, number) in self._building | self._errors):
                self._building.add((name, number))
                if seconds := self.cluster.front_end_seconds():
                    self.later(seconds, self._add, name, number)
                else:
                    self._add(name, number)

    def _add(self, name, number):
        self._building.remove((name, number))
        revision, self._built_at = self.cluster.revisions[name, number], self.world.now
        if revision.flaw == NO_FRONT_END:
            self._errors.add((name, number))
            return
        served = self.served[name] = self.served.get(name) or Served(self, revision)
        served.fronts.add(revision, served, self._listing(name), self.world.now)
        served.follow_admin()

    def _publish(self):
        errors = {}
        for name, number in self._errors:
            errors.setdefault(name, {})[number] = NO_FRONT_END
        self.world.records[self.name] = self.record = replace(
            self.record,
            state=State.READY
            if self.record.state == State.READY or self._has_caught_up()
            else State.STARTING,
            beat=self.record.beat + 1,
            reports={name: each.report() for name, each in self.served.items()},
            errors=errors,
            catalog=self.catalog.serial,
        )

    def _has_caught_up(self):
        is_linked = all(
            self.served[each.model].replicas.is_linked(each.id)
            for each in self.world.records.values()
            if each.model in self.served and each.state == State.READY
        )
        return not self._building and (is_linked or self.world.now > self._built_at + FAILURE_TIMEOUT)

    def _end(self):
        for served in self.served.values():
            served.close()
        self.is_dead = True
        self.cluster.ingresses.remove(self)
        del self.world.records[self.name]
