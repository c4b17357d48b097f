import itertools

import pytest

from podline.workers.config.replica_spec import Role
from podline.workers.protocol.kv_tiers import Tier, hit_counter
from podline.workers.protocol.replica_messages import Loss
from simulation.fixed import FixedCluster
from simulation.scenarios import FAULTS, POISONS, Scenario, plain_layout
from simulation.seeds import QUICK_SEEDS, has_rollouts
from simulation.trainer import VICTIMS


def started(replicas, ingresses=1, slots=8, **flags):
    cluster = FixedCluster(0, {Role.BOTH: replicas}, ingresses, plain_layout(slots, **flags))
    cluster.restart_seconds = 20
    cluster.world.run_until(3)
    return cluster


def send(cluster, count, length, **options):
    return [
        cluster.send(cluster.ingresses[n % len(cluster.ingresses)], [cluster.prompt(20, length, **options)])
        for n in range(count)
    ]


def run(cluster, seconds):
    cluster.world.run_until(cluster.world.now + seconds)


def outcomes(requests):
    return {request.outcome for request in requests}


def test_seeds_pass_and_between_them_meet_every_fault():
    events = set()
    for seed in itertools.filterfalse(has_rollouts, QUICK_SEEDS):
        print("seed", seed)
        events |= (+Scenario(seed).run()).keys()
    assert events >= {fault.__name__ for fault in FAULTS} | {"answered", "refused", "poisonous", "abandoned"}
    assert events >= {"update in a pause", "preemptions", "kv_transfers", "requests_moved_with_pages"}
    assert events >= {f"{victim} dies in an update" for victim in VICTIMS} | {"update in turn"}
    assert events >= {hit_counter(tier) for tier in (Tier.HOST, Tier.DIR, Tier.PEER)}


def test_a_large_call_and_a_long_prompt_do_not_displace_the_others_for_ever():
    assert Scenario(5627).run()["preemptions"]


def test_poisonous_choices_stay_together_when_only_one_has_a_token_of_the_old_weights():
    Scenario(9525).run()  # It asserts that they cost at most three restarts.


@pytest.mark.slow
def test_a_prompt_that_lacks_pages_keeps_no_room_for_images_from_the_one_that_has_them():
    assert Scenario(2264).run()["answered"]


def test_a_seed_replays():
    def arrivals():
        (scenario := Scenario(7)).run()
        return [each.first_token_at for request in scenario.cluster.requests for each in request.sequences]

    assert any(first := arrivals()) and first == arrivals()


def test_new_requests_go_on_while_those_from_a_crash_are_moved():
    cluster = started(4, slots=64)
    moved = [cluster.send(cluster.ingresses[0], [cluster.prompt(600, 60)]) for _ in range(160)]
    run(cluster, 4)
    cluster.replicas["both-0"].end(Loss.CRASH, object())
    run(cluster, 0.6)
    [new] = send(cluster, 1, 1)
    run(cluster, 0.5)
    to_compute = sum(each.scheduler.status().waiting_tokens for each in cluster.epochs[1:])
    assert new.outcome == "answered" and to_compute > 5000
    cluster.settle()
    assert outcomes(moved) == {"answered"}


@pytest.mark.parametrize("kind", POISONS)
@pytest.mark.parametrize(("replicas", "ingresses", "choices"), [(50, 2, 1), (2, 2, 4), (1, 1, 1)])
def test_a_poisonous_request_costs_three_restarts_and_the_others_finish(kind, replicas, ingresses, choices):
    cluster = started(replicas, ingresses)
    cluster.restart_seconds = 2
    others = send(cluster, 4 * replicas, 80)
    poisonous = send(cluster, 1, 80, poison=POISONS[kind](1), choices=choices)
    cluster.settle()
    run(cluster, 3)
    assert (outcomes(poisonous), outcomes(others)) == ({"poisonous"}, {"answered"})
    assert sum(replica.record.epoch for replica in cluster.replicas.values()) == 3


def test_a_poison_that_strikes_later_each_time_is_found_too():
    cluster = started(10)
    cluster.restart_seconds, others = 1, send(cluster, 30, 200)
    poisonous = send(cluster, 1, 500, poison=lambda role, position, made: position in (2, 5, 100) and made)
    cluster.settle()
    assert (outcomes(poisonous), outcomes(others)) == ({"poisonous"}, {"answered"})


@pytest.mark.slow
def test_a_drained_replicas_requests_all_take_their_pages_along():
    cluster = started(50, ingresses=2, slots=256)
    requests = send(cluster, 10_000, 40)
    run(cluster, 1)
    running = len(cluster.replicas["both-0"].requests)
    cluster.replicas["both-0"].drain(0, to_move=9)
    cluster.settle()
    assert (
        outcomes(requests) == {"answered"} and cluster.counters["requests_moved_with_pages"] == running > 100
    )


def test_an_ingress_routes_by_what_another_one_has_had_cached():
    cluster = started(20, ingresses=2)
    for ingress, length in zip(cluster.ingresses, (1, 500), strict=True):
        cluster.send(ingress, [cluster.prompt(20, length, shared_tokens=640)])
        run(cluster, 5)
    (busy,) = (replica for replica in cluster.replicas.values() if replica.requests)
    assert [each for each in cluster.replicas.values() if each.keys(Tier.DEVICE)] == [busy]
    assert not cluster.counters[hit_counter(Tier.PEER)]


def test_a_replica_that_joins_takes_its_share_of_the_queue():
    cluster = started(1)
    send(cluster, 1000, 100)
    cluster.add_replica(Role.BOTH)
    run(cluster, 1.1)
    assert [len(replica.requests) for replica in cluster.replicas.values()] == [10, 10]


def test_an_ingress_with_a_long_queue_leaves_another_its_share():
    cluster = started(1, ingresses=2)
    for _ in range(500):
        cluster.send(cluster.ingresses[0], [cluster.prompt(20, 10)])
    run(cluster, 2)
    late = cluster.send(cluster.ingresses[1], [cluster.prompt(20, 1)])
    run(cluster, 1)
    assert late.outcome == "answered"


@pytest.mark.parametrize(("slots", "prompts", "tokens", "choices"), [(8, 1024, 20, 4), (256, 200, 4000, 1)])
def test_a_small_request_does_not_wait_for_all_of_a_large_one(slots, prompts, tokens, choices):
    cluster = started(1, slots=slots, max_model_len=4096)
    batch = [cluster.prompt(tokens, 2, choices=choices) for _ in range(prompts)]
    large = cluster.send(cluster.ingresses[0], batch)
    [small] = send(cluster, 1, 1)
    run(cluster, 3)
    assert (small.outcome, large.outcome) == ("answered", None)


def test_an_ingress_that_stalls_accuses_no_replica_that_had_been_slow_before():
    cluster = started(1)
    cluster.replicas["both-0"].stall(4)
    run(cluster, 2.4)
    cluster.ingresses[0].stall(10)
    run(cluster, 12)
    assert not cluster.served[0].replicas.losses


def test_an_ingress_that_stalls_accuses_no_replica():
    cluster = started(5)
    requests = send(cluster, 40, 400)
    cluster.ingresses[0].stall(10)
    cluster.settle()
    assert outcomes(requests) == {"answered"} and not cluster.served[0].replicas.losses
