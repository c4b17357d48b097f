"""Revisions of the stand-in model, numbered and told apart by the server's own code."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from podline.cluster.config.pools import Pools, has_peers
from podline.cluster.config.revision import Recipe, Revision
from podline.cluster.config.serve import ServeConfig
from podline.workers.config.replica_spec import line_up
from simulation.layouts import Model, checkpoint

# What can be wrong with a revision. Each is also what a roll-out has to give as its cause.
CANNOT_START, DIES, HANGS = "It can't load its weights.", "Its process has died.", "It is still compiling."
MISCOMPUTES, NO_FRONT_END = "Its probes are wrong.", "It has no such parser."
FLAWS = CANNOT_START, DIES, HANGS, MISCOMPUTES, NO_FRONT_END


class Wish(NamedTuple):
    """One model's part of a config."""

    model: Model
    settings: dict
    sequences: float  # of the greatest length, that a rank has pages for
    flaw: str | None = None

    def changed(self, **settings):
        return self._replace(settings=self.settings | settings)

    def revision(self, name, number, earlier=None):
        """It is the earlier one if nothing has changed."""
        if earlier and earlier.wish == self:
            return earlier
        folder = checkpoint(self.model.layers, self.model.window, self.model.weights)[0].model
        config = ServeConfig(model=folder, load_format="dummy", served_model_name=[name], **self.settings)
        wanted = config.pools()
        specs = (
            replace(self.model.spec(role, **dict(options)), has_peers=has_peers(options, scale))
            for role, (options, scale) in wanted.items()
        )
        scales = {role: scale for role, (_, scale) in wanted.items()}
        pools = Pools(dict(zip(wanted, line_up(*specs), strict=True)), scales)
        recipe = Recipe.of(config, pools).numbered(number)
        facts = self.model, self.sequences, self, recipe
        return DrawnRevision(config, pools, number, recipe.build, recipe.base, *facts)


@dataclass(frozen=True, eq=False)
class DrawnRevision(Revision):
    model: Model = field(default_factory=Model)
    sequences: float = 1
    wish: Wish | None = None
    recipe: Recipe | None = None

    @property
    def name(self):
        return self.config.names[0]

    @property
    def flaw(self):
        return self.wish and self.wish.flaw

    @property
    def longest(self):
        return self.pools.generating.limits.max_model_len

    def can_run(self, other):
        """The checks go by this, since `covers` is among what they check."""
        return self.model == other.model and self.longest >= other.longest
