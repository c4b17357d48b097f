"""What an administrator does to one model: updates of its weights, and pauses."""

from dataclasses import replace

from podline.cluster.state.desired import DesiredState, PauseMode, Tuning
from podline.workers.protocol.admin_tasks import AdapterTask, WeightsTask
from simulation.world import PERIOD

ADAPTERS = [1, 2]
_TASKS = {str(each): AdapterTask(str(each), None, "", id=each) for each in ADAPTERS}


class Admin:
    def __init__(self, cluster, first):
        self._cluster, self._world, self._name = cluster, cluster.world, first.name
        self.desired = DesiredState(serial=1, base=first.base, adapters=_TASKS)
        self.is_holding = self.has_forced_an_update = self.has_lost_a_replica_in_an_update = False
        self.updated_at = 0.0

    def prepare(self, base):
        """All first weights come with the same adapters."""
        if base != self.desired.base:
            self.amend(other_bases={base: Tuning(None, _TASKS, {})} | self.desired.other_bases)

    def settle_on(self, base):
        if base != self.desired.base:
            self.desired = self.desired.on(base)
            self.amend()

    def update_weights(self, is_forced):
        """It is forced past an ingress that has stalled for so long that it is thought to be gone."""
        if not (self.is_holding or self.desired.pause or self.desired.proposals):
            self.is_holding = True
            self._world.after(2 * PERIOD, self._commit_weights, is_forced, self._world.now)

    def note_loss(self, version):
        """Of a replica, which may have been the last that had the old weights."""
        is_changing = self.desired.turns_in_force or (
            self.desired.turns and version < self.desired.weights_version
        )
        self.has_lost_a_replica_in_an_update |= bool(is_changing)

    def pause(self, seconds, with_update):
        """It may end before every request is back, and then has no update."""
        if not (self.is_holding or self.desired.pause):
            self.amend(pause=PauseMode.KEEP)
            self._world.after(seconds, self._resume, with_update)

    @property
    def served(self):
        return [each for each in self._cluster.served if each.admin is self]

    def _commit_weights(self, is_forced, start):
        pauses = [each.dispatcher.pause for each in self.served]
        if is_forced or all(each.mode == PauseMode.WAIT and each.is_complete for each in pauses):
            self.has_forced_an_update |= self._swap() and is_forced
            self.is_holding = False
        elif self._world.now > start + 6:
            self.is_holding = False
        else:
            self._world.after(PERIOD, self._commit_weights, is_forced, start)

    def _resume(self, with_update):
        if with_update and all(
            each.replicas.desired is self.desired and each.dispatcher.pause.is_complete
            for each in self.served
        ):
            self._cluster.events["update in a pause"] += self._swap()
        self.amend(pause=None)

    def _swap(self):
        if is_allowed := not (self._cluster.catalog.is_replacing(self._name) or self.desired.proposals):
            self.amend(weights=WeightsTask(None, self.desired.weights_version + 1, id=99))
        return is_allowed

    def amend(self, **changes):
        self.desired = replace(self.desired, serial=self.desired.serial + 1, **changes)
        self.updated_at = self._world.now
