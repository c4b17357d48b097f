"""A probe gets through on every rank, shows in no figure, and holds nothing up."""

import math

import pytest
from simulation.alone import Alone, Ask
from simulation.layouts import Model
from simulation.traffic import plain_work, text

from podline.runner.batching.plan import Sampling
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.replica_messages import CacheNews, CacheReset, ResetCache
from podline.workers.protocol.work import Finish
from podline.workers.scheduler.request import PROBER
from podline.workers.scheduler.scheduler import Leave, Probe

FIRST = 1000  # beyond the numbers of other requests


def probe(replica, patient_until=math.inf, work=None):
    work, spec = work or plain_work(text(9, 40), 12), replica.spec
    numbers = range(FIRST, FIRST + spec.last.dp)
    asks = {n: Ask(n, PROBER, work, spec.limits.max_model_len, len(replica.plans)) for n in numbers}
    replica.open |= asks
    replica.put(Probe(FIRST, work, 0, patient_until))
    return list(asks.values())


@pytest.mark.parametrize("layers", ["full and window", "full and state"])
def test_it_runs_on_every_rank_and_shows_nowhere(layers):
    spec = Model(layers, drafts=3).spec(max_model_len=96, data_parallel_size=2, kv_offloading_size=1)
    replica = Alone(spec, pages=30, host_pages=30)
    idle, asks = replica.scheduler.status(), probe(replica)
    for _ in range(2):
        replica.run_steps(1)
        assert all(rank.rows.requests for rank in replica.scheduler.ranks)
        status = replica.scheduler.status()
        assert not any(status.counters.values()) and vars(status) | {"counters": {}} == vars(idle)
    replica.settle()
    assert [ask.outcome for ask in asks] == [Finish.LENGTH] * 2
    assert replica.events == {Finish.LENGTH: 2}
    assert not any(news.gained for _, news in replica.heard if isinstance(news, CacheNews))


def test_a_prefill_replica_answers_it():
    replica = Alone(Model().spec(Role.PREFILL, max_model_len=96), pages=30)
    scored = plain_work(text(9, 40), sampling=Sampling(score_prompt=True), prompt_logprobs=1)
    (ask,) = probe(replica, work=scored)
    replica.settle()
    assert len(ask.start.scores.values) == 39


@pytest.mark.parametrize(("patient_until", "preemptions"), [(math.inf, 0), (1.0, 1)])
def test_on_a_full_replica_it_is_next_and_preempts_only_when_overdue(patient_until, preemptions):
    replica = Alone(Model().spec(max_model_len=256, max_num_seqs=2), pages=60)
    users = [replica.ask(plain_work(text(n, 8), 200, call=n)) for n in range(4)]
    replica.run_steps(2)
    (ask,) = probe(replica, patient_until)
    replica.settle()
    assert {each.outcome for each in (ask, *users)} == {Finish.LENGTH}
    assert replica.events["preemptions"] == preemptions
    assert ask.first_output_in <= min(each.first_output_in for each in users[2:])
    assert (ask.first_output_in < 100) == bool(preemptions)


@pytest.mark.parametrize("event", ["reset", "swap", "leave"])
def test_it_is_dropped_for_what_it_would_hold_up(event):
    replica = Alone(Model().spec(max_model_len=96), pages=30)
    (ask,) = probe(replica)
    replica.run_steps(2)
    match event:
        case "reset":
            replica.hear(0, ResetCache(7, running_too=False, tiers_too=True))
        case "swap":
            replica.apply([], 1)
        case "leave":
            replica.put(Leave())
    replica.settle()
    assert ask.outcome == "declined"
    assert ((0, CacheReset(7, True)) in replica.heard) == (event == "reset")
    assert replica.scheduler.weights_version == (event == "swap")
