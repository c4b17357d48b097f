"""Which kind of scenario a seed draws."""

from simulation.rollouts import RolloutScenario
from simulation.scenarios import Scenario

QUICK_SEEDS = range(90)  # those of `make test`


def has_rollouts(seed):
    return seed % 90 >= 60


def scenario_of(seed):
    return RolloutScenario(seed) if has_rollouts(seed) else Scenario(seed)
