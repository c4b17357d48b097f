"""Many tenants on one cluster: what each gets when all are busy, and what a flood does to a light one."""

import random
from collections import Counter
from typing import NamedTuple

from podline.workers.config.replica_spec import Role
from podline.workers.config.tenant import Tenant
from simulation.fixed import FixedCluster
from simulation.scenarios import plain_layout

_START = 2.5
_PROMPTS, _ANSWERS = (20, 200), (10, 70)
_SECONDS_FOR_A_REQUEST = 2.4  # in a full replica, on average


class Size(NamedTuple):
    replicas: int = 50
    ingresses: int = 4
    tenants: int = 200
    slots: int = 16
    seconds: float = 120
    warm_up: float = 0  # before those, in which the queues fill

    @property
    def capacity(self):
        """In requests a second."""
        return self.replicas * self.slots / _SECONDS_FOR_A_REQUEST


class Traffic:
    def __init__(self, seed, size):
        layout, queue = plain_layout(size.slots), 6 * size.replicas * size.slots // size.ingresses
        self.cluster = FixedCluster(
            seed, {Role.BOTH: size.replicas}, size.ingresses, layout, max_queued_requests=queue
        )
        self.seed, self.world, self.end = seed, self.cluster.world, _START + size.warm_up + size.seconds

    def add(self, tenant, rate, answers=_ANSWERS):
        """Each tenant has dice of its own, so that its requests are the same whatever others send."""
        dice, cluster = random.Random(f"{self.seed} {tenant.name}"), self.cluster

        def ask():
            prompt = cluster.prompt(dice.randint(*_PROMPTS), dice.randint(*answers))
            request = cluster.send(dice.choice(cluster.ingresses), [prompt], tenant=tenant)
            if request.outcome and rate > 100:  # A flood's refusals would fill the memory.
                del cluster.sequences[cluster.requests.pop().sequences[0].id]
            if (time := self.world.now + dice.expovariate(rate)) < self.end:
                self.world.at(time, ask)

        self.world.at(_START + dice.expovariate(rate), ask)

    def tokens_by(self, time):
        self.world.run_until(time)
        tokens = Counter()
        for served in self.cluster.served:
            for name, account in served.dispatcher.shares.accounts.items():
                tokens[name] += account.usage.output_tokens + account.usage.input_tokens / 4
        return tokens


def shares_of_busy_tenants(seed, size):
    """Each one's tokens over its due. All ask for more than twice that, and some for longer answers."""
    traffic = Traffic(seed, size)
    tenants = [Tenant(f"t{number}", weight=(1, 2, 4)[number % 3]) for number in range(size.tenants)]
    weights = sum(each.weight for each in tenants)
    for number, tenant in enumerate(tenants):
        traffic.add(tenant, 2.5 * size.capacity * tenant.weight / weights, (_ANSWERS, (30, 90))[number % 2])
    before, after = traffic.tokens_by(_START + size.warm_up), traffic.tokens_by(traffic.end)
    used = after - before
    return [used[each.name] / used.total() * weights / each.weight for each in tenants]


def waits_of_light_tenants(seed, size, flood):
    """Together they ask for a third of the capacity. Gives their sorted waits, and how many were refused."""
    traffic = Traffic(seed, size)
    for number in range(size.tenants - 1):
        traffic.add(Tenant(f"t{number}"), size.capacity / 3 / (size.tenants - 1))
    if flood:
        traffic.add(Tenant("flood"), flood * size.capacity)
    traffic.world.run_until(traffic.end)
    traffic.cluster.settle()
    light = [each for each in traffic.cluster.requests if each.tenant.name != "flood"]
    answered = [each for each in light if each.outcome == "answered"]
    return sorted(each.sequences[0].first_token_at - each.sent_at for each in answered), len(light) - len(
        answered
    )


def p99(waits):
    return waits[int(0.99 * len(waits))]
