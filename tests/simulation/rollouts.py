"""What a seed with roll-outs draws: several models, changes to them, and traffic and faults meanwhile."""

import math
import random

from podline.workers.protocol.replica_messages import Loss
from simulation import scenarios
from simulation.changes import CHANGES, Changes
from simulation.promises import EVERY_MODEL, chips_of
from simulation.steered import SteeredCluster
from simulation.world import PERIOD

_ROLLOUT_SECONDS, _TIDYING_SECONDS = 400, 200
_MOST_CALLS = 24


class RolloutScenario(scenarios.Scenario):
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.cluster = cluster = SteeredCluster(seed, dice.choice([1, 1, 2, 3]), can_grow=dice.random() < 0.5)
        self.events, self.faulty = cluster.events, 0
        cluster.restart_seconds = dice.uniform(0.5, 2.5)
        spare, wishes = dice.choice([math.inf] * 4 + [0, 0, 1, 2]), {}
        self._changes = Changes(dice, can_prove=spare == math.inf)
        for _ in range(dice.choice([1, 1, 2, 2, 3])):
            self._changes.add_model(wishes, None)
        cluster.controller.apply(wishes)
        cluster.fleet.chips = chips_of(cluster.revisions.values()) + spare
        self._faults = dice.sample(FAULTS, dice.randint(1, 3)) if dice.random() < 0.55 else []
        self._faults += dice.sample(UPSETS, dice.randint(0, 2))
        self._strikes = dice.randint(2, 6) if self._faults else 0

    def run(self):
        cluster, dice = self.cluster, self.dice
        self._await_rollout()
        cluster.on_move = self._stir
        for _ in range(dice.randint(1, 3)):
            self._stir()
            self._run_for(dice.choice([0.2, 1, 1, 5]))
            self._change()
            while dice.random() < 0.3:
                self._run_for(dice.uniform(0, dice.choice([3, 8, 20])), while_rolling=True)
                self._interrupt()
            self._await_rollout()
            if dice.random() < 0.2:
                cluster.controller.undo()
                self._await_rollout()
        cluster.on_move = lambda: None
        self._run_for(3)
        self._end()
        return self.count_events()

    def afflict(self, replica, fault):
        if fault not in UPSETS:
            self.cluster.promises.troubled.add(EVERY_MODEL if fault in _OF_ALL else replica.revision.name)
        fault(self, replica)

    def _change(self):
        cluster, dice = self.cluster, self.dice
        wishes = cluster.wishes_of(cluster.catalog.aim)
        if any(each.flaw for each in wishes.values()):
            wishes = cluster.wishes_of(cluster.catalog.settled)
        # A flaw comes last, since another change might make a model one that goes unproved.
        changes = dice.choices([*CHANGES, Changes.spoil], k=dice.choice([1, 1, 2, 3]))
        for change in sorted(changes, key=lambda each: each is Changes.spoil):
            self.events[change.__name__] += 1
            change(self._changes, wishes, dice.choice(list(wishes)))
        cluster.controller.apply(wishes)
        self._stir()

    def _interrupt(self):
        if self.cluster.catalog.rollout.is_under_way:
            is_undo = self.dice.random() < 0.5
            self.events["called off" if is_undo else "replaced"] += 1
            (self.cluster.controller.undo if is_undo else self._change)()

    def _stir(self):
        """Calls and faults come when replicas start and stop, which is when they can go wrong."""
        cluster, dice = self.cluster, self.dice
        for _ in range(dice.choice([0, 1, 2, 3]) * (len(cluster.requests) < _MOST_CALLS)):
            cluster.world.after(dice.uniform(0, 2.5), self._ask_any)
        if self._strikes and dice.random() < 0.5:
            self._strikes -= 1
            self.strike_after(dice.uniform(0, 2.5), dice.choice(self._faults))

    def _ask_any(self):
        catalog = self.cluster.catalog
        self.ask(
            self.dice.choice([*catalog.aim.models, *catalog.listings, *list(catalog.moving) * 3]),
            lengths=(1, 4, 12, 30, 30, 90),
        )

    def _run_for(self, seconds, while_rolling=False):
        world, end = self.cluster.world, self.cluster.world.now + seconds
        while world.now < end and (self.cluster.catalog.rollout.is_under_way or not while_rolling):
            world.run_until(min(world.now + PERIOD, end))

    def _await_rollout(self):
        self._run_for(_ROLLOUT_SECONDS, while_rolling=True)
        rollout = self.cluster.catalog.rollout
        assert not rollout.is_under_way, f"a roll-out never ends: {rollout.progress}"

    def _end(self):
        """Slices join, so that every pool can be whole. Models that are then asleep must wake."""
        cluster = self.cluster
        cluster.fleet.chips += 1000
        cluster.await_requests()
        deadline = cluster.world.now + _TIDYING_SECONDS
        while leftover := cluster.promises.find_leftover():
            assert cluster.world.now < deadline, f"{leftover} are not the settled config's"
            self._run_for(1)
        cluster.await_requests()
        awake = {each.member.model for each in cluster.fleet.actors.values()}
        asleep = [name for name in cluster.catalog.settled.models if name not in awake]
        calls = [cluster.send(cluster.entrances[0], [cluster.prompt(100, 2)], name=name) for name in asleep]
        cluster.settle()
        assert all(each.outcome == "answered" for each in calls), "a model does not wake"
        self.events["woken"] += len(calls)


def kill_process(scenario, replica):
    scenario.cluster.fleet.actors[replica.record.id].kill()


def fail_probes(scenario, replica):
    """With more than two in a pool, the controller would rightly stop buying others."""
    if scenario.faulty < 2:
        scenario.faulty += 1
        scenario.cluster.fleet.actors[replica.record.id].is_faulty = True
        replica.end(Loss.DRAIN, object())


def drain_node(scenario, replica):
    actor, seconds = scenario.cluster.fleet.actors[replica.record.id], scenario.dice.choice([0.5, 3, 10])
    actor.leave_by = scenario.cluster.world.now + seconds
    actor.later(seconds + 5, actor.kill)


def restart_controller(scenario, replica):
    scenario.cluster.controller.restart(scenario.dice.uniform(0, 4))


def add_ingress(scenario, replica):
    scenario.cluster.add_ingress(is_first=False)


def remove_ingress(scenario, replica):
    if len(entrances := scenario.cluster.entrances) > 1:
        scenario.dice.choice(entrances).is_leaving = True


def flood(scenario, replica):
    for _ in range(12):
        scenario.ask(replica.revision.name, lengths=[4, 12])


_BY_HAND = scenarios.scale_up, scenarios.scale_down, scenarios.replace_replica
_OF_ALL = scenarios.preempt_group, scenarios.stall_ingress
FAULTS = [each for each in scenarios.FAULTS if each not in _BY_HAND] + [
    kill_process,
    fail_probes,
    drain_node,
] * 2
UPSETS = [restart_controller, add_ingress, remove_ingress, flood]  # These excuse nothing.
