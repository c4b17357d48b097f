"""Stands in for the replicas' processes: they wait for chips, start, fail to, and leave."""

import math
from dataclasses import replace

from podline.cluster.control.view import Death, Member, Standing
from podline.cluster.state.records import WAITING, Record, State
from podline.workers.protocol.replica_messages import Loss
from simulation.revisions import CANNOT_START, DIES, HANGS, MISCOMPUTES
from simulation.world import PERIOD, Process


class Actor(Process):
    """It builds one epoch after another, and between two of them it has no chips."""

    def __init__(self, fleet, revision, role):
        super().__init__(fleet.cluster.world)
        self._fleet, self._cluster, self.revision = fleet, fleet.cluster, revision
        name = f"{revision.name}-{revision.number}-{role}-{next(self._cluster.numbers)}"
        self.member = Member(name, revision.name, revision.build, role)
        self._record = Record(name, role, model=revision.name, build=revision.build)
        self.replica = self.leave_by = None
        self.chips, self._epochs, self.is_faulty, self.is_leaving = 0, 0, False, False
        self.later(self.world.dice.uniform(0, PERIOD), self._place)
        self.later(PERIOD, self._beat)

    def leave(self):
        was_ready, self.is_leaving = self.member.standing == Standing.READY, True
        self.member = replace(self.member, standing=Standing.LEAVING, load=0)
        if was_ready and self.replica:
            self.replica.drain(self.revision.config.drain_timeout)
        else:
            self.kill()

    def kill(self):
        self.is_dead, self.chips = True, 0
        if self.replica:
            self.replica.end(Loss.CRASH, object())
        self._cluster.replicas.pop(self.member.id, None)

    def note_end(self, loss):
        self._record, self.replica = replace(self.replica.record, load=0), None
        if self.is_dead or self.is_leaving or loss is None:
            self.kill()
        elif self.is_faulty:
            self._publish(is_faulty=True, detail=MISCOMPUTES)
        else:
            self.chips = 0
            self.later(self.world.dice.uniform(0, PERIOD), self._place)

    def _place(self):
        if (needed := self.revision.recipe.chips[self.member.role].total) <= self._fleet.free_chips:
            self.chips = needed
            self._publish(state=State.STARTING, detail=HANGS)
            self.later(self._cluster.restart_seconds * self.world.dice.uniform(0.3, 1), self._come_up)
        else:
            self._publish(state=State.STARTING, detail=f"{WAITING} Too few are free.")
            self.later(PERIOD, self._place)

    def _come_up(self):
        if (flaw := self.revision.flaw) == CANNOT_START:
            self.chips = 0
            self._publish(state=State.FAILED, fault=flaw)
        elif flaw == DIES:
            self.kill()
        elif flaw == MISCOMPUTES:
            self._publish(state=State.FAILED, is_faulty=True, detail=flaw)
        elif flaw != HANGS:
            member, self._epochs = self.member, self._epochs + 1
            self.replica = self._cluster.start_epoch(self.revision, member.id, member.role, self._epochs - 1)

    def _beat(self):
        if not self.replica:
            self._publish(beat=self._record.beat + 1)
        self.later(PERIOD, self._beat)

    def _publish(self, **changes):
        self.world.records[self._record.id] = self._record = replace(self._record, **changes)


class Fleet:
    def __init__(self, cluster, chips=math.inf):
        self.cluster, self.chips, self.actors = cluster, chips, {}

    @property
    def free_chips(self):
        return self.chips - sum(each.chips for each in self.actors.values())

    def start(self, revision, role):
        actor = Actor(self, revision, role)
        self.actors[actor.member.id] = actor

    def forget_orders(self):
        """A new controller can't tell which replicas the last one has told to leave."""
        for actor in self.actors.values():
            actor.member = replace(actor.member, standing=Standing.STARTING)

    def look(self):
        records, deaths = self.cluster.world.records, []
        for name, actor in list(self.actors.items()):
            record, was_stopped = records.get(name), actor.member.standing == Standing.LEAVING
            if actor.is_dead or (record and record.fault):
                self.actors.pop(name).kill()
                if actor.is_leaving:
                    records.pop(name, None)
                if not was_stopped:
                    fault = record and record.fault
                    deaths.append(Death(actor.member, fault or DIES, could_not_start=bool(fault)))
            elif record and not was_stopped:
                facts = {"detail": record.detail, "load": record.load, "leave_by": actor.leave_by}
                actor.member = replace(actor.member, standing=Standing.of(record), **facts)
        return [each.member for each in self.actors.values()], deaths
