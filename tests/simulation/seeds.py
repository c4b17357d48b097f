"""Which kind of scenario a seed draws."""

from simulation.rollouts import RolloutScenario
from simulation.scenarios import Scenario

# Those of `make test`. In few seeds does an answer outlast its model's weights, so three of them are added.
QUICK_SEEDS = [*range(90), 162, 267, 331]


def has_rollouts(seed):
    return seed % 90 >= 60


def scenario_of(seed):
    return RolloutScenario(seed) if has_rollouts(seed) else Scenario(seed)
