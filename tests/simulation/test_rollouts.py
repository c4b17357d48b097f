import pytest

from simulation.changes import CHANGES
from simulation.rollouts import UPSETS, RolloutScenario, drain_node, fail_probes, kill_process
from simulation.seeds import QUICK_SEEDS, has_rollouts


def test_seeds_pass_and_between_them_meet_every_change():
    events = set()
    for seed in filter(has_rollouts, QUICK_SEEDS):
        print("seed", seed)
        events |= (+RolloutScenario(seed).run()).keys()
    assert events >= {each.__name__ for each in (*CHANGES, *UPSETS, drain_node, fail_probes, kill_process)}
    assert events >= {"done", "undone", "called off", "replaced", "undo of a settled config", "in place"}
    assert events >= {"answered", "woken", "requests_migrated", "requests_moved_with_pages"}


@pytest.mark.parametrize("seed", [1330, 5114, 5372, 8182])
def test_a_seed_that_has_found_a_bug_in_the_steering_passes(seed):
    assert RolloutScenario(seed).run()["done"]
