"""What every cluster has: replicas, ingresses and their clients, and the checks at the end."""

import itertools
from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np

from podline.cluster.replica.link_server import INGRESS_PATIENCE
from podline.cluster.state.catalog import Catalog
from podline.cluster.state.records import State
from podline.workers.config.tenant import BATCH_PRIORITY, DEFAULT
from simulation.admin import Admin
from simulation.calls import ONLY, Prompt, Request, Sequence
from simulation.copies import Network
from simulation.ingress import Ingress
from simulation.replica import Replica
from simulation.traffic import plain_work, text
from simulation.world import FAILURE_TIMEOUT, PERIOD, World

_SETTLING_SECONDS = 600
FLAGS = {
    "failure_timeout": FAILURE_TIMEOUT,
    "kv_transfer_timeout": 3 * FAILURE_TIMEOUT,
    "max_model_len": 1200,
    "max_num_batched_tokens": 1024,
    "block_size": 64,
    "enable_lora": True,
    "max_logprobs": 2,
}


class Cluster:
    """Subclasses say who keeps the replicas."""

    def __init__(self, seed):
        self.world, self.network, self.catalog = World(seed), Network(), Catalog()
        self.seed = seed
        self.revisions, self.models, self.admins = {}, {}, {}  # The first are by name and number.
        self.replicas, self.epochs, self.ingresses = {}, [], []
        self.requests, self.sequences = [], {}
        self.most_slots, self.restart_seconds, self.has_poison = 0, 2.0, False
        self.events, self.numbers, self._ingress_numbers = Counter(), itertools.count(), itertools.count()

    def note_end(self, replica, loss):
        raise NotImplementedError

    def front_end_seconds(self):
        return 0

    def may_strand(self, request):
        """Whether it may fail because no replica of its revision is left."""
        return False

    def may_lack(self, ingress, name):
        """Whether the ingress may be without an open revision of that model."""
        return False

    @property
    def counters(self):
        """Of all replicas, with those that have ended."""
        return sum((Counter(each.scheduler.status().counters) for each in self.epochs), Counter())

    @property
    def served(self):
        return [served for ingress in self.ingresses for served in ingress.served.values()]

    @property
    def entrances(self):
        return [each for each in self.ingresses if each.record.state == State.READY and not each.is_leaving]

    def add_revision(self, revision):
        self.revisions[revision.name, revision.number], self.models[revision.name] = revision, revision.model
        self.admins.setdefault(revision.name, Admin(self, revision)).prepare(revision.base)

    def add_ingress(self, is_first=True):
        self.ingresses.append(Ingress(self, f"ingress-{next(self._ingress_numbers)}", is_first))

    def start_epoch(self, revision, name, role, epoch):
        self.replicas[name] = replica = Replica(self, revision, name, role, epoch)
        self.epochs.append(replica)
        self.most_slots += replica.slots * (epoch == 0)
        return replica

    def send(self, ingress, prompts, priority=0, name=ONLY, tenant=DEFAULT):
        priority = BATCH_PRIORITY if tenant.is_in_a_batch else priority
        request = Request(name, ingress, self.world.now, priority, tenant)
        for prompt in prompts:
            self.has_poison |= bool(prompt.poison)
            for choice in range(prompt.choices):
                sampling = replace(prompt.work.sampling, seed=choice)
                changes = {"sampling": sampling, "priority": priority, "call": len(self.requests)}
                changes |= {"tenant": tenant.name}
                work = msgspec.structs.replace(prompt.work, **changes)
                request.sequences.append(Sequence(str(next(self.numbers)), prompt, work, request))
        self.sequences |= {each.id: each for each in request.sequences}
        self.requests.append(request)
        ingress.run(ingress.ask, (request,), True)
        return request

    def text(self, topic, shared_tokens, own_tokens):
        return np.concatenate([text(topic, shared_tokens), text(100 + next(self.numbers), own_tokens)])

    def prompt(self, tokens, length, shared_tokens=0, **options):
        return Prompt(plain_work(self.text(0, shared_tokens, tokens), length), **options)

    def await_requests(self):
        world, start = self.world, self.world.now
        while not all(request.outcome for request in self.requests):
            assert world.now < start + _SETTLING_SECONDS, "a request never ends"
            world.run_until(world.now + 1)

    def settle(self):
        self.await_requests()
        deadline = (world := self.world).now + (INGRESS_PATIENCE + 3) * FAILURE_TIMEOUT
        while leak := self._find_leak():
            assert world.now < deadline, f"{leak} have leaked"
            world.run_until(world.now + PERIOD)
        for replica in self.replicas.values():
            if not replica.is_dead:
                replica.check_cached_pages()

    def _find_leak(self):
        for served in self.served:
            if leak := served.find_leak():
                return f"{served.ingress.name}'s {leak}"
        for name, replica in self.replicas.items():
            if not replica.is_dead and (
                leak := replica.find_leak() or (replica.seat.claims and "seat claims")
            ):
                return f"{name}'s {leak}"
        return None
