"""What a batch costs live requests, by the simulation's clock."""

import itertools
import random
import statistics

import pytest
from simulation.alone import Alone
from simulation.layouts import Model
from simulation.traffic import plain_work, text

from podline.workers.config.tenant import BATCH_PRIORITY

_topics = itertools.count()


def replica_with(lines, **flags):
    replica = Alone(Model().spec(max_model_len=4096, max_num_seqs=16, **flags), pages=4096)
    replica.lines = [ask(replica, 300, 200, priority=BATCH_PRIORITY) for _ in range(lines)]
    return replica


def ask(replica, tokens, length, **options):
    return replica.ask(plain_work(text(topic := next(_topics), tokens), length, call=topic, **options))


def waits_of_live_requests(replica, count=100):
    dice, world, waits = random.Random(0), replica.world, []
    for _ in range(count):
        world.run_until(world.now + dice.uniform(0.01, 0.2))
        live, start = ask(replica, 100, 4), world.now
        while not live.tokens:
            world.run_until(world.now + 0.0005)
        waits.append(world.now - start)
    return waits


@pytest.mark.parametrize("flags", [{}, {"pipeline_parallel_size": 2}, {"data_parallel_size": 2}], ids=str)
def test_a_batch_adds_little_to_first_tokens_and_still_gets_on(flags):
    alone, beside = replica_with(0, **flags), replica_with(300, **flags)
    before, after = (statistics.mean(waits_of_live_requests(each)[1:]) for each in (alone, beside))
    made = sum(len(each.tokens) for each in beside.lines)
    assert after < 1.2 * before and 0 < made < 300 * 200


def test_a_batch_has_a_quiet_replica_to_itself():
    def steps_to_finish(priority):
        replica = replica_with(0)
        waits_of_live_requests(replica, 3)
        replica.world.run_until(replica.world.now + 2)
        for _ in range(40):
            ask(replica, 300, 20, priority=priority)
        replica.run_until(lambda: not replica.open)
        return len(replica.plans)

    assert steps_to_finish(BATCH_PRIORITY) == steps_to_finish(0)


def test_a_live_prompt_takes_a_batchs_slot_and_shares_no_step_with_it():
    replica = replica_with(40)
    replica.run_until(lambda: replica.scheduler.status().running == 16)
    assert replica.scheduler.status().batched == 40 and not replica.scheduler.status().waiting_tokens
    live = ask(replica, 100, 1)
    replica.run_until(lambda: live.outcome)
    assert live.steps_to_first_output <= 3 and len(replica.plans[live.first_output_in - 1].rows.slots) == 1
    replica.settle()
