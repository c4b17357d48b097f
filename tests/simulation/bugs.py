"""Plants one bug after another, and shows that the seeds of `make test` catch each.

A bug is planted as its file is imported, in a process of its own. So this module imports nothing of ours.
"""

import argparse
import multiprocessing
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Bug(NamedTuple):
    path: str
    right: str
    wrong: str

    def source(self):
        text = (ROOT / self.path).read_text()
        assert text.count(self.right) == 1, f"{self.path} should have `{self.right}` once"
        return text.replace(self.right, self.wrong)


BUGS = {
    "a request that moves may go on with other weights": Bug(
        "cluster/routing/placer.py",
        "request.group.weights_version",
        "None",
    ),
    "a replica is sent requests while it recalls others": Bug(
        "cluster/routing/placer.py", " and not replica.is_pausing)", ")"
    ),
    "a decode replica's place stays reserved when a prefill is given up": Bug(
        "cluster/routing/placer.py",
        "self._replicas.review(prefiller)\n            self._end_reservation(request)",
        "self._replicas.review(prefiller)",
    ),
    "a request that a replica declines is forgotten there": Bug(
        "cluster/routing/dispatcher.py",
        "case Declined() if replica is request.replica:",
        "case Declined() if replica is request.lender:",
    ),
    "cached pages outlast the weights that made them": Bug(
        "workers/scheduler/scheduler.py", "rank.cache.forget_all()", "pass"
    ),
    "a state that moves is thought to hold the accepted drafts": Bug(
        "workers/scheduler/scheduler.py",
        "rows.accepted[slot] * self._spec.last.cache_groups.has_states",
        "0",
    ),
    "a slot's next request gets a token that was in flight for the last": Bug(
        "workers/scheduler/answers.py",
        "is_live = rows.since[slots] <= step\n",
        "is_live = rows.since[slots] <= step + 2\n",
    ),
    "masks are made before a row's last token is known": Bug(
        "workers/scheduler/steps.py", "(rows.in_flight[masked] > 1).any()", "False"
    ),
    "a row's pages leave no room for its drafter": Bug(
        "workers/scheduler/planner.py", "1 + self._drafts + self._ahead", "1 + self._drafts"
    ),
    "a window or a state is let go of one token early": Bug(
        "workers/scheduler/kv/cache.py",
        "self._pass(table, group, reach.first_read(first) // self._size)",
        "self._pass(table, group, reach.first_read(first + 1) // self._size)",
    ),
    "a snapshot is read in the step that writes it": Bug(
        "workers/scheduler/kv/cache.py", "self.unwritten.add(block_hash)", "pass"
    ),
    "host memory keeps a page whose copy has failed": Bug(
        "workers/scheduler/kv/host_tier.py", "if copied.error is None:", "if True:"
    ),
    "a request moves to a revision whose limits are lower": Bug(
        "cluster/config/revision.py", "all(ours >= theirs for", "any(ours >= theirs for"
    ),
    "an old revision's replicas stop under calls that need them": Bug(
        "cluster/control/keeper.py", "len(pool) if build in finishing else 0", "0"
    ),
    "an old pool shrinks ahead of the new one": Bug(
        "cluster/control/keeper.py", "math.ceil(size * (1 - share))", "math.ceil(size * (1 - share)) - 1"
    ),
    "a roll-out starts all new replicas at once": Bug(
        "cluster/control/keeper.py", "if is_replacing:", "if False:"
    ),
    "a call does not wake a model": Bug("cluster/control/scaling.py", "int(is_busy)", "0"),
}


def plant(bug):
    source, get_code = bug.source(), SourceFileLoader.get_code

    def get_planted_code(loader, name):
        if Path(loader.path).resolve() == ROOT / bug.path:
            return compile(source, loader.path, "exec")
        return get_code(loader, name)

    assert not any(name.startswith("podline") for name in sys.modules)
    SourceFileLoader.get_code = get_planted_code


def hunt(name):
    """The first seed that fails, and how."""
    plant(BUGS[name])
    from simulation.seeds import QUICK_SEEDS, has_rollouts, scenario_of

    is_of_rollouts = BUGS[name].path.startswith(("cluster/config", "cluster/control"))
    for seed in sorted(QUICK_SEEDS, key=lambda each: has_rollouts(each) != is_of_rollouts):
        try:
            scenario_of(seed).run()
        except Exception as error:
            return f"seed {seed}: {error!r}"
    return None


def hunt_all(processes):
    # It is slow to import, and the processes inherit it from here.
    import transformers.configuration_utils  # noqa: F401

    missed = 0
    with multiprocessing.Pool(processes, maxtasksperchild=1) as pool:
        for name, failure in zip(BUGS, pool.imap(hunt, BUGS), strict=True):
            print(f"{'Caught' if failure else 'MISSED'}: {name}\n    {failure or ''}", flush=True)
            missed += not failure
    print(f"{len(BUGS) - missed} of {len(BUGS)} bugs were caught.")
    return missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, help="default: one for each core")
    sys.exit(hunt_all(parser.parse_args().processes))
