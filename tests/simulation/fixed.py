"""A cluster of one revision and no controller. Its replicas are added and retired by hand."""

import functools
from dataclasses import replace
from typing import NamedTuple

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import Scale
from podline.cluster.state.catalog import Catalog, Config, Listing, Outline, Rollout, RolloutState
from podline.workers.config.replica_spec import line_up
from simulation.calls import ONLY
from simulation.cluster import FLAGS, Cluster
from simulation.layouts import Model, checkpoint
from simulation.revisions import DrawnRevision
from simulation.world import FAILURE_TIMEOUT

_OUTLINE = Outline(1, "", "", {}, 0, 0, 0, 0, 0)  # Only a controller reads more than its number and build.
_CONFIG = Config(1, None, {ONLY: _OUTLINE})
_CATALOG = Catalog(
    settled=_CONFIG, rollout=Rollout(_CONFIG, RolloutState.DONE), listings={ONLY: Listing({1: _OUTLINE}, 1)}
)


class Layout(NamedTuple):
    flags: dict  # for each role
    sequences: float  # of the greatest length, that a rank has pages for
    model: Model = Model()


@functools.cache
def _config():
    settings = {"served_model_name": [ONLY], "prefill_threshold": 64, "failure_timeout": FAILURE_TIMEOUT}
    return parse_config({"model": checkpoint("full", 2)[0].model, "load_format": "dummy", **settings})


class FixedCluster(Cluster):
    def __init__(self, seed, sizes, ingresses, layout, **settings):
        super().__init__(seed)
        specs = (
            replace(layout.model.spec(role, **FLAGS | layout.flags[role]), has_peers=True) for role in sizes
        )
        pools = Pools(
            dict(zip(sizes, line_up(*specs), strict=True)), dict.fromkeys(sizes, Scale(least=2, most=2))
        )
        config = _config().model_copy(update=settings)
        self.revision = DrawnRevision(config, pools, model=layout.model, sequences=layout.sequences)
        self.catalog, self.retired = _CATALOG, set()
        self.add_revision(self.revision)
        for role, count in sizes.items():
            for _ in range(count):
                self.add_replica(role)
        for _ in range(ingresses):
            self.add_ingress()

    def add_replica(self, role):
        self.start_epoch(self.revision, f"{role}-{next(self.numbers)}", role, 0)

    def note_end(self, replica, loss):
        if (name := replica.record.id) in self.retired:
            del self.replicas[name]
        else:
            successor = self.revision, name, replica.role, replica.record.epoch + 1
            self.world.after(self.restart_seconds, self.start_epoch, *successor)
