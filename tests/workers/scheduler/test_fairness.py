"""Who waits for whom, counted in steps. Flags are the defaults, unless a test names others."""

import itertools
import sys

import pytest
from simulation.alone import Alone
from simulation.layouts import Model
from simulation.traffic import plain_work, text

from podline.workers.protocol.work import PoolingOptions

_topics = itertools.count()


def replica_of(pooling=None, pages=4096, **flags):
    return Alone(Model(pooling=pooling).spec(max_model_len=4096, **flags), pages)


def ask(replica, tokens, length=1, is_owed=False, **options):
    pooling = PoolingOptions(use_activation=False) if replica.spec.last.model.pooling else None
    options.setdefault("call", topic := next(_topics))
    return replica.ask(plain_work(text(topic, tokens), length, pooling=pooling, **options), is_owed=is_owed)


def steps_to_first_output(replica, tokens=12, **options):
    short = ask(replica, tokens, **options)
    replica.run_until(lambda: short.outcome)
    return short.steps_to_first_output


@pytest.mark.parametrize("pooling", [None, "LAST"])
@pytest.mark.parametrize("lengths", [[4000], [1500] * 4], ids=str)
def test_a_short_prompt_does_not_wait_for_long_ones(lengths, pooling):
    for moment in range(sum(lengths) // 512 + 1):
        replica = replica_of(pooling)
        long = [ask(replica, tokens) for tokens in lengths]
        replica.run_steps(moment)
        assert not all(each.outcome for each in long)
        assert steps_to_first_output(replica) <= 3


def test_long_prompts_of_one_length_do_not_all_end_last():
    replica = replica_of()
    long = [ask(replica, 1500) for _ in range(4)]
    replica.settle()
    assert [each.first_output_in for each in long] == [3, 6, 9, 12]


@pytest.mark.parametrize("pooling", ["LAST", "MEAN"])
def test_a_short_text_is_embedded_before_a_hundred_longer_ones(pooling):
    replica = replica_of(pooling)
    others = [ask(replica, 500, call=-1) for _ in range(100)]
    for _ in range(3):
        assert steps_to_first_output(replica) <= 3
    assert not all(each.outcome for each in others)


@pytest.mark.parametrize("moment", [0, 1, 5, 25])
def test_a_request_does_not_wait_for_the_choices_of_another(moment):
    replica, work = replica_of(), plain_work(text(0, 12), 20, call=-1)
    choices = [replica.ask(work) for _ in range(192)]
    replica.run_steps(moment)
    assert steps_to_first_output(replica) <= 3
    replica.settle()
    assert sum(each.preemptions for each in choices) <= 1


@pytest.mark.parametrize(
    ("flags", "short"),
    [
        pytest.param({}, {"tokens": 100}, id="tokens"),
        pytest.param({"pooling": "LAST"}, {"tokens": 100}, id="tokens of embeddings"),
        pytest.param({"pooling": "MEAN"}, {"tokens": 100}, id="a whole step for an embedding"),
        pytest.param({"enable_chunked_prefill": False}, {"tokens": 90, "length": 5}, id="a whole step"),
        pytest.param({"max_num_seqs": 4}, {"tokens": 12, "length": 5}, id="slots"),
        pytest.param({"pages": 260}, {"tokens": 100, "length": 5}, id="pages"),
        pytest.param({"enable_lora": True}, {"tokens": 100, "length": 5, "adapter": 2}, id="adapters"),
    ],
)
def test_a_long_prompt_does_not_starve_in_a_flood_of_short_ones(flags, short):
    """It waits for two steps in flight and for older prompts, and then has a quarter of each step."""
    replica, long = replica_of(**flags), None
    replica.apply([1, 2], 0)
    while not (long and long.outcome):
        while len(replica.open) < (24 if "max_num_seqs" in flags else 100):
            ask(replica, **short)
        if len(replica.plans) == 3:
            long = ask(
                replica, 4090 if "enable_chunked_prefill" in flags else 4000, adapter=int("adapter" in short)
            )
        replica.run_steps(1)
        assert len(replica.plans) < 100
    assert long.steps_to_first_output <= 2 + 100 * 100 // 512 + 4000 // 128


@pytest.mark.parametrize("flags", [{"max_num_seqs": 4}, {"pages": 260}], ids=["slots", "pages"])
@pytest.mark.parametrize(("tenant", "is_owed"), [("light", True), ("light", False), ("flood", True)])
def test_only_a_tenant_that_is_owed_its_share_takes_room_from_one_that_crowds(flags, tenant, is_owed):
    replica = replica_of(**flags)
    flood = [ask(replica, 960, 60, tenant="flood") for _ in range(6)]
    replica.run_until(lambda: sum(bool(each.tokens) for each in flood) == 4)
    steps, goes_ahead = (
        steps_to_first_output(replica, 300, tenant=tenant, is_owed=is_owed),
        tenant == "light" and is_owed,
    )
    assert steps <= 3 if goes_ahead else steps > 20
    replica.settle()
    assert sum(each.preemptions for each in flood) == goes_ahead


def test_an_owed_tenants_long_prompt_gets_half_of_each_step_and_stalls_no_short_one():
    replica = replica_of(max_num_batched_tokens=256)
    flood = [ask(replica, 32, tenant="flood") for _ in range(200)]
    assert steps_to_first_output(replica, 1920, tenant="light", is_owed=True) <= 1920 // 128
    assert sum(bool(each.outcome) for each in flood) >= 20


def test_a_prompt_that_needs_most_pages_does_not_starve_among_owed_tenants():
    replica, tenants = replica_of(pages=260), itertools.count()

    def keep_asking():
        ask(replica, 100, 10, tenant=str(next(tenants)), is_owed=True)
        replica.run_steps(1)

    for _ in range(5):
        keep_asking()
    long = [ask(replica, 4000, tenant="long") for _ in range(2)]
    for _ in range(200):
        keep_asking()
    assert long[0].outcome


@pytest.mark.parametrize(
    "flags", [{"max_num_seqs": 4}, {"pages": 260}, {"enable_lora": True}], ids=["slots", "pages", "adapters"]
)
def test_an_urgent_request_preempts_and_an_equal_one_waits(flags):
    replica, has_adapters = replica_of(**flags), "enable_lora" in flags
    replica.apply([1, 2], 0)
    lesser = [ask(replica, 960, 60, priority=100, adapter=1 * has_adapters) for _ in range(4)]
    replica.run_until(lambda: all(each.tokens for each in lesser))
    equal = ask(replica, 300, priority=100, adapter=2 * has_adapters)
    replica.run_steps(5)
    assert not equal.outcome
    assert steps_to_first_output(replica, 300, priority=-100, adapter=2 * has_adapters) <= 3
    replica.settle()
    assert sum(each.preemptions for each in lesser) == (4 if has_adapters else 1)


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_rows_that_decode_are_spread_evenly_over_the_stages(stages):
    replica = replica_of(pipeline_parallel_size=stages)
    asks = [ask(replica, 5, 30) for _ in range(24)]
    replica.run_until(lambda: all(len(each.tokens) > 2 for each in asks))
    for _ in range(10 * stages):
        replica.run_steps(1)
        assert len(replica.plans[-1].rows.slots) == 24 // stages
        assert len(replica.scheduler.steps.in_flight) >= stages


def test_one_prompt_fills_every_stage():
    replica = replica_of(pipeline_parallel_size=4)
    ask(replica, 800)
    replica.settle()
    assert [plan.rows.counts.tolist() for plan in replica.plans] == [[200]] * 4


@pytest.mark.parametrize("model", [Model(), Model("full and state", drafts=2)], ids=["plain", "drafts"])
def test_a_quiet_step_runs_as_much_python_for_many_rows_as_for_few(model):
    def fewest_lines(rows):
        replica = Alone(model.spec(max_model_len=256, max_num_seqs=128, block_size=128), 4096)
        asks = [ask(replica, 2, 100) for _ in range(rows)]
        replica.run_until(lambda: all(len(each.tokens) > 2 for each in asks))
        lines = []

        def count(frame, event, _):
            if "/workers/scheduler/" in frame.f_code.co_filename and frame.f_code.co_filename != __file__:
                lines[-1] += event == "line"
                return count
            return None

        for _ in range(8):
            lines.append(0)
            sys.settrace(count)
            try:
                replica.run_steps(1)
            finally:
                sys.settrace(None)
        return min(filter(None, lines))

    assert fewest_lines(4) == fewest_lines(64) > 50
