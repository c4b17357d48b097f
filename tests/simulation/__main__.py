"""Runs many seeds, or measures what a crash or a tenant does to other requests."""

import argparse
import multiprocessing
import sys
import traceback
from collections import Counter

from simulation.scenarios import first_token_waits
from simulation.seeds import has_rollouts, scenario_of
from simulation.tenants import Size, p99, shares_of_busy_tenants, waits_of_light_tenants


def run_seed(seed):
    size = 0
    try:
        size = len((scenario := scenario_of(seed)).cluster.replicas)
        return size, scenario.run(), None
    except Exception:
        replay = f"Replay it with: make simulate ARGS='--first {seed} --seeds 1'"
        return size, Counter(), traceback.format_exc() + replay


def run_seeds(seeds, processes):
    events, largest = Counter(), 0
    with multiprocessing.Pool(processes) as pool:
        for size, counts, failure in pool.imap(run_seed, seeds, chunksize=10):
            if failure:
                sys.exit(failure)
            events, largest = events + counts, max(largest, size)
    print(f"{len(seeds)} seeds passed, with up to {largest} replicas.")
    print(", ".join(f"{name} {count:.0f}" for name, count in sorted(events.items())))


def compare_waits(seeds, processes):
    with multiprocessing.Pool(processes) as pool:
        runs = [
            pool.starmap(first_token_waits, [(seed, 50, crashes) for seed in seeds]) for crashes in (0, 1)
        ]
    waits = [sorted(wait for run in each for wait in run) for each in runs]
    calm, crashed = (each[int(0.99 * len(each))] for each in waits)
    print(f"p99 wait for a first token: {calm:.3f} s, or {crashed:.3f} s after a crash")
    print(f"which is {crashed / calm - 1:+.1%}")


def compare_tenants(seeds, processes):
    size, short = Size(warm_up=10), Size(seconds=40)
    with multiprocessing.Pool(processes) as pool:
        for seed in seeds:
            shares = pool.apply_async(shares_of_busy_tenants, (seed, size))
            runs = pool.starmap(waits_of_light_tenants, [(seed, short, flood) for flood in (10, 0)])
            (flooded, refused), (calm, _) = runs
            least, most, before, after = min(shares.get()), max(shares.get()), p99(calm), p99(flooded)
            print(f"Seed {seed}: busy tenants get {least:.1%} to {most:.1%} of their due.")
            print(f"  Light ones' p99 wait for a first token: {before:.3f} s, or {after:.3f} s in a flood,")
            print(f"  which is {after / before - 1:+.1%}. It refuses {refused} of their {len(calm)} calls.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--crash", action="store_true", help="time first tokens with one replica of 50 lost")
    parser.add_argument("--tenants", action="store_true", help="measure the shares and waits of 200 tenants")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    parser.add_argument("--rollouts", action="store_true", help="leave out the seeds that have no roll-outs")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    chosen = list(filter(has_rollouts, seeds)) if arguments.rollouts else seeds
    run = compare_waits if arguments.crash else compare_tenants if arguments.tenants else run_seeds
    run(chosen, arguments.processes)
