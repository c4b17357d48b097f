"""The real scheduler in a loop like the driver's, over stand-in stages and on the world's clock."""

from functools import partial

import numpy as np

from podline.runner.batching.plan import Masks, StepPlan
from podline.workers.protocol.admin_tasks import AppliedState, Discard, SwapWeights, WeightsTask
from podline.workers.protocol.kv_tiers import Tier, page_key
from podline.workers.protocol.kv_transfer import Geometry
from podline.workers.protocol.replica_messages import Lend, Prefill, Submit
from podline.workers.protocol.stage_messages import Holder, HostId
from podline.workers.scheduler.request import Request
from podline.workers.scheduler.scheduler import Heard, Scheduler, Stepped
from podline.workers.scheduler.setup import Setup
from simulation.copies import Copies, Folder
from simulation.model import Grammars
from simulation.stages import Stages
from simulation.world import Process

STEP_SECONDS, TOKEN_SECONDS = 0.05, 1e-4
_WEIGHTS_TASKS = 1000  # Their ids begin here, beyond those of adapters.


class Engine(Process):
    """Subclasses say where its messages go. `pages` and `host_pages` are those of each rank."""

    def __init__(self, world, network, address, spec, pages, host_pages=0, has_slow_encoder=False, weights=0):
        super().__init__(world)
        self.network, self.address, self.spec, config = network, address, spec, spec.last
        host_slots = dict.fromkeys(config.cache_groups.reaches, host_pages)
        self.stages = Stages(spec, pages, world.dice, weights)
        self.copies = Copies(self, host_slots)
        self.grammars = Grammars(
            config.window, lambda done: self.later(world.dice.random() / 10, self.put, done)
        )
        geometry = Geometry("", spec.weights_version, "", "", "", spec.limits.page_size, config.layer_runs)
        holders = [
            Holder(HostId(number, 0), address, rank, rank, stage.cache_layers, 0, 1)
            for number, stage in enumerate(spec.stages)
            for rank in range(config.dp)
        ]
        folder = partial(Folder, self) if spec.options.kv_offloading_dir else None
        self.scheduler = Scheduler(
            Setup(spec, pages, self.grammars, geometry, holders, host_slots, folder, has_slow_encoder)
        )
        self.applied = AppliedState()
        self.busy_until = 0.0
        self._free_at = [0.0] * len(spec.stages)
        self._ends = {}  # of steps
        self._plan = None
        self._inbox, self._turn_at = [], None

    def send(self, client, message):
        raise NotImplementedError

    def put(self, event):
        """Events that come close together share a turn."""
        self._inbox.append(event)
        self._turn_within(0.001)

    def hear(self, client, message):
        is_request = isinstance(message, Submit | Prefill | Lend)
        self.put(Request(self.spec, client, message) if is_request else Heard(client, message))

    def apply(self, adapters, version):
        weights = WeightsTask(None, version, id=_WEIGHTS_TASKS + version)
        applied = AppliedState(frozenset({*adapters, weights.id}), frozenset(adapters), weights)
        if applied != self.applied:
            self.stages.adapters |= applied.adapters
            self.applied = applied
            self.put(applied)

    def after_turn(self):
        pass

    def finish_step(self, plan, result):
        self.put(Stepped([result]))

    def _turn_within(self, seconds):
        if self._turn_at is None or self._turn_at > self.world.now + seconds:
            self._turn_at = self.world.now + seconds
            self.later(seconds, self._turn, self._turn_at)

    def _turn(self, due_at):
        if due_at != self._turn_at:
            return
        events, self._inbox, self._turn_at = self._inbox, [], None
        orders, messages, _ = self.scheduler.step(
            [each for each in events if each is not None], self.world.now
        )
        for order in orders:
            self._carry_out(order)
        if not self.stages.unsampled:
            self._wipe_empty_pages()
        for client, message in messages:
            self.send(client, message)
        self.after_turn()
        # The end of a step brings a turn soon enough, and an idle scheduler needs one only for its leases.
        if not self._ends and (self.scheduler.patience < STEP_SECONDS * 2 or self.scheduler.leases.open):
            self._turn_within(self.scheduler.patience)

    def _carry_out(self, order):
        assert isinstance(order, Masks) == bool(self.stages.unsampled), "masks don't follow their plan"
        match order:
            case StepPlan():
                self._plan = order
                self.stages.forward(order)
                if not order.masked:
                    self._launch(self.stages.sample())
            case Masks():
                self._launch(self.stages.sample(order))
            case SwapWeights(task_id):
                self.stages.version = task_id - _WEIGHTS_TASKS
            case Discard(task_id):
                self.stages.adapters.discard(task_id)
            case _:
                self.copies.handle(order)

    def _launch(self, result):
        """The step passes one stage after another. The first waits for the Frontier."""
        plan, now = self._plan, self.world.now
        seconds = (STEP_SECONDS + TOKEN_SECONDS * int(np.sum(plan.rows.counts))) / len(self._free_at)
        time = max(now, self._ends.get(plan.frontier_step, 0))
        for stage, free_at in enumerate(self._free_at):
            self._free_at[stage] = time = max(time, free_at) + seconds
        self.busy_until = self._ends[plan.step] = time
        self.later(time - now, self._finish, plan, result)

    def _finish(self, plan, result):
        del self._ends[plan.step]
        self.finish_step(plan, result)

    def _wipe_empty_pages(self):
        """Reading a freed page then fails at once, and not only after another has written to it."""
        for rank, by_group in zip(self.scheduler.ranks, self.stages.pages, strict=True):
            for pool, pages in dict(zip(rank.cache._pool_of, by_group, strict=True)).items():
                for page in pages.keys() & pool._empty[-64:]:  # Those that were freed last.
                    del pages[page]

    def keys(self, tier):
        """Of the pages that it has cached, as ingresses know them."""
        pools = [pool for rank in self.scheduler.ranks for pool in rank.cache.pools]
        if tier == Tier.HOST:
            pools = self._host_pools()
        return {page_key(block_hash) for pool in pools for group, block_hash in pool.named if group == 0}

    def _host_pools(self):
        host = self.scheduler.tiers._host
        return [pool for by_reach in host._pools for pool in by_reach.values()] if host else []

    def check_cached_pages(self):
        """Few cached pages are ever read, so an idle replica looks at them all."""
        for number, by_reach in enumerate(host._pools if (host := self.scheduler.tiers._host) else ()):
            for reach, pool in by_reach.items():
                slots = (self.copies.memory[number, reach, ids[0] - 1] for ids in pool.named.values())
                assert all(all(slot.values()) for slot in slots), "host memory has cached a spoilt page"
        for rank, by_group in zip(self.scheduler.ranks, self.stages.pages, strict=True):
            named = (each for pool in rank.cache.pools for each in pool.named.items())
            assert all(ids[0] in by_group[group] for (group, _), ids in named), "an empty page is cached"

    def find_leak(self):
        """Of a replica that has nothing to do."""
        scheduler, ranks, loads = self.scheduler, self.scheduler.ranks, self.scheduler.loads
        held = {
            "requests": scheduler.requests or any(rank.requests or rank.prompts for rank in ranks),
            "steps": scheduler.steps.in_flight,
            "slots": any(
                len(rank.rows.free) < self.spec.limits.slots or rank.rows.decoding for rank in ranks
            ),
            "counts of rows": any(rank._adapters or rank._calls or rank._priorities for rank in ranks),
            "stop tokens": any(rank.rows.stoppers.sum() != 1 for rank in ranks),
            "pages": any(any(pool._users) or pool.usage for rank in ranks for pool in rank.cache.pools),
            "slots of host memory": any(pool.usage for pool in self._host_pools()),
            "images": any(rank.images._held for rank in ranks),
            "grammars": self.grammars.outputs or any(rank.rows.with_masks for rank in ranks),
            "leases": scheduler.leases.open,
            "loads": loads.open or loads._awaited or loads._fetchers or scheduler.tiers._searches,
            "stores": any(offloader.stores for offloader in scheduler.tiers.offloaders),
            "copies": self.copies.fetched,
            "offers": any(sender is self for sender, _ in self.network.offers.values()),
            "adapters": self.stages.adapters - self.applied.adapters,
        }
        return next((name for name, value in held.items() if value), None)
