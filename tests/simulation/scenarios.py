"""What a seed draws: a cluster of one model, its traffic and its faults."""

import random

from podline.workers.config.replica_spec import Role
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.replica_messages import Loss
from simulation.admin import ADAPTERS
from simulation.calls import ONLY, Prompt
from simulation.fixed import FixedCluster, Layout
from simulation.layouts import Model
from simulation.traffic import drawn_work
from simulation.trainer import Trainer
from simulation.world import FAILURE_TIMEOUT

_START, _SECONDS = 2.5, 6
# Most faults need few replicas to show, and a small cluster runs a hundred times as quickly.
_SIZES = {(1, 4): 930, (5, 12): 63, (13, 50): 6, (51, 200): 1}
_TENANTS = Tenant("busy"), Tenant("light"), Tenant("weighty", weight=4)

POISONS = {
    "in its prompt": lambda tokens: lambda role, position, made_here: True,
    "at a position": lambda tokens: lambda role, position, _: role != Role.PREFILL and position >= tokens,
    "after some tokens": lambda tokens: (
        lambda role, _, made_here: role != Role.PREFILL and made_here >= tokens
    ),
}


def plain_layout(slots, **flags):
    """Each slot has pages for a sequence of the greatest length."""
    return Layout({Role.BOTH: {"max_num_seqs": slots, **flags}}, slots)


def drawn_layout(dice, roles):
    """The pools of a cluster differ in their stages and ranks."""
    page = dice.choice([16, 32, 64])
    common = {
        "block_size": page,
        "max_model_len": 480,
        "max_num_seqs": dice.choice([1, 2, 4, 8]),
        "max_loras": dice.choice([1, 2]),
        "kv_offloading_size": dice.random() < 0.4,
        "kv_offloading_dir": "/pages" if dice.random() < 0.2 else None,
    }
    flags = {
        role: {
            "max_num_batched_tokens": dice.choice([128, 512]),
            "pipeline_parallel_size": dice.choice([1, 1, 1, 2]),
            "data_parallel_size": dice.choice([1, 1, 1, 2]),
            "async_scheduling": dice.random() < 0.8,
            **common,
        }
        for role in roles
    }
    return Layout(flags, dice.choice([1, 1.5, 4]), Model.drawn(dice, page))


class Scenario:
    def __init__(self, seed, replicas=None):
        self.dice = dice = random.Random(seed)
        replicas = replicas or dice.randint(*dice.choices(list(_SIZES), _SIZES.values())[0])
        sizes = {Role.BOTH: replicas}
        if replicas > 1 and dice.random() < 0.4:
            prefillers = dice.randint(1, replicas // 2)
            sizes = {Role.PREFILL: prefillers, Role.DECODE: replicas - prefillers}
        self.cluster = cluster = FixedCluster(
            seed,
            sizes,
            ingresses=dice.choice([1, 1, 2, 3, 4]),
            layout=drawn_layout(dice, sizes),
            max_queued_requests=dice.choice([4, 64, 1024]),
            routing=dice.choice(["prefix", "prefix", "round-robin"]),
        )
        cluster.restart_seconds = dice.uniform(0.5, 4)
        cluster.network.error_rate = dice.choice([0, 0, 0.05])
        self.roles, self.events = list(sizes), cluster.events
        # Requests come in bursts, so that replicas are full for a time although there are few in all.
        bursts = [_START + dice.uniform(0, _SECONDS - 1) for _ in range(dice.randint(1, 4))]
        for start in bursts:
            spread = dice.choice([0.01, 1, 3])
            for _ in range(dice.randint(1, 6 + min(cluster.most_slots, 10 + replicas))):
                cluster.world.at(start + dice.uniform(0, spread), self.ask)
        # A run that has only some kinds of fault takes each of them further.
        kinds = dice.sample(FAULTS, dice.randint(1, 4))
        for _ in range(dice.randint(2, 7 + replicas // 10)):
            cluster.world.at(
                dice.choice(bursts) + min(dice.expovariate(1.5), 2), self.strike, dice.choice(kinds)
            )

        if seed % 4 == 1:
            trainer = Trainer(cluster, self.ask)
            for start in bursts:
                cluster.world.at(start + trainer.dice.random(), trainer.update)

    def run(self):
        self.cluster.world.run_until(_START + _SECONDS + 4)
        self.cluster.settle()
        return self.count_events()

    def count_events(self):
        self.events.update(request.outcome for request in self.cluster.requests)
        for served in self.cluster.served:
            self.events.update(served.dispatcher.counters)
        return self.events + self.cluster.counters

    def ask(self, name=ONLY, poison=None, lengths=(1, 4, 12, 30)):
        dice, cluster = self.dice, self.cluster
        ingress, length = dice.choice(cluster.entrances), dice.choice(lengths)

        def draw_prompt():
            choices, adapters = dice.choice([1, 1, 1, 1, 3]), ADAPTERS * (dice.random() < 0.3)
            if poison:
                return cluster.prompt(dice.choice([20, 100]), 60, choices=choices, poison=poison)
            tokens = cluster.text(dice.randrange(2), dice.choice([0, 64, 320]), dice.choice([1, 20, 100]))
            return Prompt(drawn_work(dice, cluster.models[name], tokens, length, adapters), choices)

        prompts = [draw_prompt() for _ in range(1 if poison or dice.random() < 0.95 else 5)]
        request = cluster.send(ingress, prompts, dice.choice([0] * 9 + [-1]), name, self._next_tenant())
        if dice.random() < 0.1:
            cluster.world.after(dice.uniform(0, 2), ingress.run, ingress.abandon, (request,), True)

    def _next_tenant(self):
        """One tenant sends most requests, and in every third run all of them. Some runs have batches."""
        number, seed = len(self.cluster.requests), self.cluster.seed
        tenant = _TENANTS[(number % 4 == 3) * (1 + number // 4 % 2) * bool(seed % 3)]
        return tenant.in_a_batch() if seed % 7 == 6 and number % 3 else tenant

    def strike_after(self, seconds, fault):
        self.cluster.world.after(seconds, self.strike, fault)

    def strike(self, fault):
        living = [replica for replica in self.cluster.replicas.values() if not replica.is_dead]
        busy = [replica for replica in living if replica.requests or replica.leases]
        if living:
            self.events[fault.__name__] += 1
            self.afflict(self.dice.choice(busy or living), fault)

    def afflict(self, replica, fault):
        fault(self, replica)

    def link_of(self, replica):
        return self.dice.sample(list(replica.links), min(len(replica.links), 1))


def crash(scenario, replica):
    replica.end(Loss.CRASH, object())


def freeze(scenario, replica):
    replica.stall(scenario.dice.uniform(0, 2 * FAILURE_TIMEOUT))


def slow_link(scenario, replica):
    for link in scenario.link_of(replica):
        link.slow_down(scenario.dice.uniform(0, 1.5 * FAILURE_TIMEOUT), scenario.dice.uniform(0, 3))


def cut_link(scenario, replica):
    for link in scenario.link_of(replica):
        link.cut()


def reset_link(scenario, replica):
    for link in scenario.link_of(replica):
        link.broken_by = object()
        link.to_ingress(None)
        replica.drop(link)


def drain(scenario, replica):
    replica.drain(scenario.dice.choice([0, 0, 0.2, 2]) * scenario.dice.random())


def preempt_group(scenario, replica):
    """Some go with a notice, some with their connections reset, and some without a trace."""
    dice, replicas, cause = scenario.dice, list(scenario.cluster.replicas.values()), object()
    loss = dice.choice([Loss.DRAIN, Loss.CRASH, None])
    for victim in dice.sample(replicas, dice.randint(1, len(replicas))):
        scenario.cluster.world.after(dice.uniform(0, 0.1), victim.end, loss, cause)


def scale_up(scenario, replica):
    scenario.cluster.add_replica(scenario.dice.choice(scenario.roles))


def scale_down(scenario, replica):
    cluster = scenario.cluster
    staying = [
        name
        for name, each in cluster.replicas.items()
        if each.role == replica.role and name not in cluster.retired
    ]
    if len(staying) > 1:
        cluster.retired.add(replica.record.id)
        drain(scenario, replica)


def update_weights(scenario, replica):
    replica.admin.update_weights(is_forced=scenario.dice.random() < 0.3)


def pause(scenario, replica):
    replica.admin.pause(scenario.dice.choice([0.3, 0.6, 2, 5]), with_update=scenario.dice.random() < 0.7)


def poison(scenario, replica):
    kind = scenario.dice.choice(list(POISONS.values()))
    scenario.ask(replica.revision.name, kind(scenario.dice.choice([0, 1, 5, 30])))


def stall_ingress(scenario, replica):
    scenario.dice.choice(scenario.cluster.ingresses).stall(scenario.dice.uniform(0, 3 * FAILURE_TIMEOUT))


def end_lease(scenario, replica):
    for each in scenario.cluster.replicas.values():
        each.run(each.end_lease, (), False)


# Some faults do harm only when one comes close upon another, which chance alone seldom brings about.


def crash_during_update(scenario, replica):
    """Idle replicas have the new weights by then, and a busy one still has the old."""
    scenario.ask(replica.revision.name, lengths=[100])
    replica.admin.update_weights(is_forced=True)
    scenario.strike_after(scenario.dice.uniform(1.5, 3), scenario.dice.choice([crash, drain, reset_link]))


def resume_before_recalled(scenario, replica):
    for link in replica.links:
        link.slow_down(scenario.dice.uniform(0.5, 1), 2)
    replica.admin.pause(0.6, with_update=False)
    for _ in range(3):
        scenario.cluster.world.after(scenario.dice.uniform(0, 1.5), scenario.ask, replica.revision.name)


def replace_replica(scenario, replica):
    """As in a rolling update, so that its requests have somewhere to take their pages."""
    scenario.cluster.add_replica(replica.role)
    for _ in range(2):
        scenario.ask(lengths=[50])
    scenario.strike_after(1, scale_down)


FAULTS = [
    *(crash, freeze, slow_link, cut_link, reset_link, drain, preempt_group),
    *(scale_up, scale_down, update_weights, pause, poison, stall_ingress, end_lease),
    *(crash_during_update, resume_before_recalled, replace_replica),
]


def first_token_waits(seed, replicas, crashes, seconds=30, slots=32, share=0.8):
    """Of the requests that arrive in the `seconds` after the moment of a crash, under steady traffic."""
    cluster, dice = FixedCluster(seed, {Role.BOTH: replicas}, 2, plain_layout(slots)), random.Random(seed)
    cluster.restart_seconds, world, moment = 10 * seconds, cluster.world, _START + 12
    rate, time = share * replicas * slots / (100 * 0.065), _START

    def ask(ingress, tokens, length):
        cluster.send(ingress, [cluster.prompt(tokens, length)])

    while (time := time + dice.expovariate(rate)) < moment + seconds:
        world.at(time, ask, dice.choice(cluster.ingresses), dice.randint(100, 1000), dice.randint(20, 180))
    if crashes:
        world.at(moment, next(iter(cluster.replicas.values())).end, Loss.CRASH, object())
    world.run_until(moment + seconds)
    cluster.settle()
    assert all(request.outcome == "answered" for request in cluster.requests)
    later = [request for request in cluster.requests if request.sent_at > moment]
    return sorted(request.sequences[0].first_token_at - request.sent_at for request in later)
