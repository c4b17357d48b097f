"""A trainer's updates with arrays, in the steps of cluster/ingress/updates.py, and who dies during them."""

import itertools
import random

from podline.cluster.routing.changeover import plan_turns
from podline.cluster.state.desired import PauseMode
from podline.workers.protocol.admin_tasks import Arrays, WeightsTask
from podline.workers.protocol.replica_messages import Loss
from simulation.calls import ONLY
from simulation.world import FAILURE_TIMEOUT, PERIOD

VICTIMS = "trainer", "stage", "ingress"
_PATIENCE = 6


class Trainer:
    def __init__(self, cluster, ask):
        self._cluster, self._world, self._admin, self._ask = cluster, cluster.world, cluster.admins[ONLY], ask
        self.dice, self._ids = random.Random(-cluster.seed), itertools.count(2000)
        self._world.after(1, self._resend_what_is_lost)

    def update(self, victims=(*VICTIMS, None)):
        self._go_on(self._steps(), self.dice.choice(victims), self.dice.randrange(12))

    def _resend_what_is_lost(self):
        if any(each.replicas.lost_weights for each in self._admin.served):
            self.update([None])
        self._world.after(2, self._resend_what_is_lost)

    def _go_on(self, steps, victim, turns_left):
        """A dead trainer matters only until it has asked for the update. A dead ingress's lock lapses."""
        if (has_asked := next(steps, None)) is None:
            return
        if victim:
            self._ask()
        if victim and not turns_left:
            self._cluster.events[f"{victim} dies in an update"] += 1
            if victim == "stage":
                self.dice.choice(list(self._cluster.replicas.values())).end(Loss.CRASH, object())
            elif victim == "ingress" or not has_asked:
                self._world.after(3 * FAILURE_TIMEOUT, steps.close)
                return
            victim = None
        self._world.after(PERIOD, self._go_on, steps, victim, turns_left - 1)

    def _steps(self):
        admin, view = self._admin, self.dice.choice(self._admin.served).replicas

        def ready():
            return [each for each in view.connected.values() if each.is_ready]

        if not ready():
            return
        receiver = self._cluster.replicas.get(self.dice.choice(ready()).record.id)
        yield False
        if not receiver or receiver.is_dead or admin.desired.proposals or admin.is_holding:
            return
        last = admin.desired.weights or WeightsTask(None, 0)
        weights = WeightsTask(None, last.version + 1, "", Arrays("", last.files_version), id=next(self._ids))
        admin.amend(proposals={weights: float("inf")})
        receiver.publish(holds=receiver.record.holds | {weights.id})
        try:
            if (
                yield from self._until(
                    lambda: ready() and all(weights.id in each.record.holds for each in ready())
                )
            ):
                turns = not admin.desired.pause and plan_turns(ready(), weights)
                yield from self._in_turn(turns, ready) if turns else self._at_once(weights)
        finally:
            admin.is_holding = False
            admin.amend(proposals={})

    def _in_turn(self, turns, ready):
        admin, weights = self._admin, turns.task

        def first():
            return [each.status for each in ready() if each.record.id in turns.first]

        def followed():
            return all(each.replicas.desired is admin.desired for each in admin.served)

        admin.amend(turns=turns)
        yield from self._until(followed)
        if (yield from self._until(lambda: not any(each.holds_requests for each in first()))):
            admin.amend(weights=weights)
            yield from self._until(lambda: all(each.weights_version == weights.version for each in first()))
            admin.amend(turns=turns._replace(is_open=True))
            yield from self._until(followed)
            yield from self._until(lambda: not any(each.dispatcher.placer.pins for each in admin.served))
            self._cluster.events["update in turn"] += 1

    def _at_once(self, weights):
        admin, pauses = self._admin, [each.dispatcher.pause for each in self._admin.served]
        admin.is_holding = not admin.desired.pause
        mode = admin.desired.pause or PauseMode.WAIT
        if (yield from self._until(lambda: all(each.mode == mode and each.is_complete for each in pauses))):
            admin.amend(weights=weights)
            yield True

    def _until(self, condition):
        deadline = self._world.now + _PATIENCE
        while not condition():
            if self._world.now > deadline:
                return False
            yield True
        return True
