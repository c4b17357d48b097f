"""A prefill pool of two sharded stages feeds a decode pool of one stage with two ranks."""

import contextlib
import functools
import itertools
import os
import signal
import time

import pytest

from support.clusters import checks
from support.clusters.client import eventually, stage_pid, together
from support.clusters.local import frozen
from support.clusters.streams import run_streams
from support.models import assert_greedy, random_prompt

PAGE_BYTES = 3 * 2 * 16 * 32 * 4  # layers, KV heads, tokens, key and value, float32
SEEDS = itertools.count(5000)


@pytest.fixture(scope="module")
def running(start_cluster):
    pools = {"prefill": "pp=2,tp=2,num-gpu-blocks-override=80", "decode": "dp=2"}
    with start_cluster(
        **pools, failure_timeout=8, kv_transfer_timeout=5, enable_prompt_tokens_details=True
    ) as cluster:
        yield cluster


@pytest.fixture
def cluster(running, request):
    eventually(lambda: len(running.replicas(state="ready")) == 2)
    epochs = [replica["epoch"] for replica in running.replicas()]
    yield running
    running.assert_clean()
    if "lost" not in request.node.name:
        assert [replica["epoch"] for replica in running.replicas()] == epochs


def fresh_prompt(length):
    return random_prompt(next(SEEDS), length)


def pid_of(cluster, role, stage=0):
    return stage_pid(cluster.replicas(role=role)[0], stage)


def scheduler_of(cluster, role):
    return cluster.supervisors[cluster.replicas(role=role)[0]["id"]]._link_server.engine.scheduler


class Change:
    """How much the series have risen since this was made."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._before = self._read()

    def _read(self):
        self._cluster.assert_clean()
        metric = self._cluster.metric
        return {
            "pages": metric("podline:kv_transfer_bytes_total") / PAGE_BYTES,
            "fallbacks": metric("podline:kv_transfer_fallbacks_total")
            + metric("podline:prefills_skipped_total"),
            "computed": metric("vllm:prompt_tokens_by_source_total", source="local_compute"),
        }

    def __getitem__(self, name):
        return self._read()[name] - self._before[name]


@pytest.mark.parametrize(("length", "pages"), [(32, 0), (33, 2), (34, 3), (48, 3), (345, 22)])
def test_long_prompts_travel_as_pages(cluster, tiny_model, length, pages):
    change = Change(cluster)
    checks.check_greedy_and_logprobs(cluster, tiny_model, fresh_prompt(length))
    assert change["pages"] == pages
    assert change["computed"] <= (1 if pages else length)


def test_only_the_pages_that_the_decode_side_lacks_travel(cluster, tiny_model):
    stem = fresh_prompt(100)
    cluster.tokens(stem)
    change = Change(cluster)
    prompt = stem + fresh_prompt(60)
    assert_greedy(tiny_model, prompt, cluster.tokens(prompt))
    assert change["pages"] == 10 - 6
    assert_greedy(tiny_model, prompt, cluster.tokens(prompt))
    assert change["pages"] == 10 - 6


def cached_tokens(cluster, prompt):
    usage = cluster.post("/v1/completions", prompt=prompt, max_tokens=1).json()["usage"]
    assert usage["prompt_tokens"] == len(prompt)
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_usage_counts_as_cached_only_what_a_prefix_cache_had(cluster):
    stem = fresh_prompt(100)
    assert [cached_tokens(cluster, prompt) for prompt in (stem, stem + fresh_prompt(60), stem)] == [0, 96, 96]


def test_a_request_that_scores_its_prompt_stays_on_one_replica(cluster, tiny_model):
    change, prompt = Change(cluster), fresh_prompt(120)
    for _ in range(2):
        checks.assert_prompt_scores(tiny_model, prompt, cluster.complete(prompt, prompt_logprobs=1), best=1)
    assert change["pages"] == 0


def test_several_choices(cluster):
    change = Change(cluster)
    choices = cluster.choices(fresh_prompt(70), n=3, temperature=1)
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    assert change["pages"] >= 5


def test_a_random_mix_shuffles_the_pages_and_changes_no_answer(cluster):
    change = Change(cluster)
    checks.check_a_random_mix(cluster, seed=20)
    assert change["pages"] > 0


def test_a_full_decode_cache(cluster, tiny_model):
    """Each rank has room for one of these at a time."""
    prompts = [fresh_prompt(330) for _ in range(6)]
    outputs = together([functools.partial(cluster.tokens, prompt, max_tokens=40) for prompt in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_greedy(tiny_model, prompt, output)


def test_an_abort_while_the_prompt_runs(cluster):
    with frozen(pid_of(cluster, "prefill")):
        with cluster.abandon(fresh_prompt(100)):
            eventually(lambda: cluster.replicas(role="prefill", running=1))
        eventually(lambda: not cluster.model.dispatcher.requests)


def test_an_abort_while_pages_travel(cluster):
    with frozen(pid_of(cluster, "decode")):
        with cluster.abandon(fresh_prompt(100)):
            eventually(
                lambda: any(
                    lease.offered for lease in list(scheduler_of(cluster, "prefill").leases.open.values())
                )
            )
        eventually(lambda: not scheduler_of(cluster, "prefill").leases.open, 3)


def test_an_abort_while_the_lease_waits_for_its_turn(cluster):
    """Only one prompt this long fits the window."""
    with frozen(pid_of(cluster, "decode")):
        with cluster.abandon(fresh_prompt(300)), cluster.abandon(fresh_prompt(300)):
            leases = scheduler_of(cluster, "prefill").leases.open
            eventually(lambda: sorted(lease.offered for lease in list(leases.values())) == [False, True])
        eventually(lambda: not leases, 3)


def test_an_abort_while_it_generates(cluster):
    with cluster.stream(fresh_prompt(100), max_tokens=400) as response:
        next(response.iter_lines())


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_a_prefill_actor_is_lost_during_a_transfer(cluster, tiny_model, number):
    """The decode stage is held still until the pages are on offer."""
    change, prompt = Change(cluster), fresh_prompt(200)
    sender, receiver = pid_of(cluster, "prefill", 1), pid_of(cluster, "decode")
    leases = scheduler_of(cluster, "prefill").leases.open

    def strike():
        eventually(lambda: any(lease.offered for lease in list(leases.values())))
        os.kill(sender, number)
        time.sleep(0.2)  # A signal takes a moment to reach every thread.
        os.kill(receiver, signal.SIGCONT)

    os.kill(receiver, signal.SIGSTOP)
    output, _ = together([lambda: cluster.tokens(prompt), strike])
    with contextlib.suppress(ProcessLookupError):
        os.kill(sender, signal.SIGCONT)
    assert_greedy(tiny_model, prompt, output)
    assert (change["fallbacks"], change["pages"]) == (1, 0)


def test_pages_of_another_kind_are_refused_before_they_move(cluster, tiny_model):
    leases, change, prompt = scheduler_of(cluster, "prefill").leases, Change(cluster), fresh_prompt(80)
    geometry = leases.geometry
    leases.geometry = geometry._replace(dtype="bfloat16")
    try:
        assert_greedy(tiny_model, prompt, cluster.tokens(prompt))
        assert (change["fallbacks"], change["pages"]) == (1, 0)
        assert cached_tokens(cluster, fresh_prompt(80)) == 0
    finally:
        leases.geometry = geometry


@pytest.mark.parametrize(
    ("role", "name"),
    [
        ("decode", "SIGKILL"),
        pytest.param("prefill", "SIGKILL", marks=pytest.mark.slow),
        pytest.param("decode", "SIGSTOP", marks=pytest.mark.slow),
    ],
)
def test_streams_survive_a_lost_stage_in_either_pool(cluster, role, name):
    victim, seed = pid_of(cluster, role), next(SEEDS) * 100
    held = [each["id"] for each in cluster.replicas(role="decode")]
    disturbed = run_streams(cluster, lambda: os.kill(victim, signal.Signals[name]), seed, held)
    assert disturbed == run_streams(cluster, prompt_seed=seed)
