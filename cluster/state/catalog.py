"""Which models a server has, in which revisions, and how a roll-out stands. Only the controller writes it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

from podline.cluster.config.revision import Chips, Recipe
from podline.workers.config.replica_spec import Role
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.link import Endpoint

REPLACING = "A roll-out is replacing this model's weights. Try again when it has ended."

Sizes = dict[Role, int]  # replicas in each pool


class PoolOutline(NamedTuple):
    least: int
    most: int
    chips: Chips = Chips("", 1)


@dataclass(frozen=True)
class Outline:
    """As much of a revision as it takes to steer its replicas. Times are its flags'."""

    number: int
    build: str
    base: str
    pools: dict[Role, PoolOutline]
    upscale_delay: float
    downscale_delay: float
    placement_timeout: float
    startup_timeout: float
    finish_timeout: float

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        config = recipe.config
        pools = {
            role: PoolOutline(scale.least, scale.most, recipe.chips[role])
            for role, (_, scale) in config.pools().items()
        }
        delays = config.upscale_delay, config.downscale_delay
        timeouts = config.placement_timeout, config.startup_timeout, config.finish_timeout
        return cls(recipe.number, recipe.build, recipe.base, pools, *delays, *timeouts)

    @property
    def least_chips(self) -> int:
        return sum(pool.least * pool.chips.total for pool in self.pools.values())


@dataclass(frozen=True)
class Listing:
    """One model. Outside a roll-out it has one revision, which is its target and is open."""

    revisions: dict[int, Outline] = field(default_factory=dict)  # that have replicas, or are to get some
    target: int | None = None  # None while the model is being removed
    # Those that take new calls, the latest last. With none, calls await the target.
    open: tuple[int, ...] = ()
    closed_in: int = 0  # the serial of the catalog that last closed one
    wanted: dict[str, Sizes] = field(default_factory=dict)  # by build. That of an old one is as it last was.
    quota: Sizes | None = None  # what the target has yet to reach. Its pools may grow beyond that meanwhile.
    finishing: dict[str, float] = field(default_factory=dict)  # closed builds, and when their time is up
    has_started: bool = False

    @property
    def outline(self) -> Outline | None:
        return None if self.target is None else self.revisions[self.target]

    @property
    def open_builds(self) -> set[str]:
        return {self.revisions[number].build for number in self.open}


@dataclass(frozen=True)
class Config:
    """What was applied once. It has the numbers of those before it for the models that it left alone."""

    number: int = 0
    previous: int | None = None  # where an undo leads
    models: dict[str, Outline] = field(default_factory=dict)
    tenants: tuple[Tenant, ...] = ()


class StoredConfig(NamedTuple):
    """A config with all of its revisions, as the database keeps it."""

    number: int
    previous: int | None
    recipes: list[Recipe]
    tenants: tuple[Tenant, ...] = ()

    def outlined(self) -> Config:
        models = {each.name: Outline.of(each) for each in self.recipes}
        return Config(self.number, self.previous, models, self.tenants)


class RolloutState(StrEnum):
    STARTING = "starting"  # the server's first config, with nothing to go back to
    ROLLING = "rolling"
    UNDOING = "undoing"
    DONE = "done"
    UNDONE = "undone"


@dataclass(frozen=True)
class Rollout:
    goal: Config = field(default_factory=Config)
    state: RolloutState = RolloutState.STARTING
    changes: tuple[str, ...] = ()  # in words, for people
    progress: str = ""
    is_reached: bool = False  # The replicas are as it wants them, and the database has yet to hear of it.
    cause: str = ""  # of its failure
    in_place: bool = False  # No spare chips have come, so old replicas make way for new ones.
    launch: str = ""  # the digest of the command or the Serve config that brought it, if one did

    @property
    def is_under_way(self) -> bool:
        return self.state not in (RolloutState.DONE, RolloutState.UNDONE)


@dataclass(frozen=True)
class Catalog:
    serial: int = 0
    controller: Endpoint | None = None  # Any other stands by.
    owner: str = ""  # by which the database knows this run of the server
    token: str = ""  # of the last launch that the controller has taken up
    refusal: str = ""  # why it did not begin to roll that one out
    launch: str = ""  # the digest of the launch that gets `settled` back after a crash
    is_stored: bool = False  # `settled` has served, and so belongs in the database.
    is_restored: bool = False  # This run began with what the database had.
    database_fault: str = ""
    settled: Config = field(default_factory=Config)  # the last one that took
    rollout: Rollout = field(default_factory=Rollout)  # the latest
    listings: dict[str, Listing] = field(default_factory=dict)

    @property
    def aim(self) -> Config:
        return self.rollout.goal if self.rollout.state == RolloutState.ROLLING else self.settled

    @property
    def moving(self) -> dict[str, Listing]:
        """The models that have yet to reach their targets."""
        return {name: each for name, each in self.listings.items() if each.quota is not None}

    def is_replacing(self, model: str) -> bool:
        """Whether a roll-out is giving the model other first weights, or is adding or removing it."""
        one, other = (each.models.get(model) for each in (self.settled, self.rollout.goal))
        return not one or (self.rollout.is_under_way and not (other and one.base == other.base))
