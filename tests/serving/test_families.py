"""Experts, latents, windows and states under vLLM's scheduler, from one layout of stages to another."""

import functools

import pytest

from support.architectures import save_architecture
from support.clusters import checks
from support.clusters.client import together
from support.families import TINY_FAMILIES, WINDOW
from support.images import messages, picture
from support.models import assert_greedy, config_of, random_prompt

PAGE = 16
QUICK = "gemma4"  # It has the most: windows, shared KV, and pages of two shapes.
FAMILIES = [
    *TINY_FAMILIES,
    "mistral3",
    "kimi-k2.5",
    "qwen3-vl",
    "qwen3-vl-moe",
    "gpt2",
    "cohere2",
    "llama4-wrapped",
]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name != QUICK)) for name in FAMILIES],
)
def served(request, start_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = save_architecture(folder, request.param, with_tokenizer=True)
    pools = {"prefill": "pp=2,tp=2", "decode": "pp=1", "prefill_threshold": 8}
    drafter = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    settings = {"max_model_len": 320, "num_gpu_blocks_override": 44, "speculative_config": drafter}
    with start_cluster(model=str(model), **pools, **settings) as cluster:
        yield cluster, model
        cluster.assert_clean()
        assert cluster.metric("podline:kv_transfer_fallbacks_total") == 0


def test_prompts_that_end_on_either_side_of_a_page_of_the_window(served):
    cluster, model = served
    lengths = [WINDOW + 4 * PAGE + offset for offset in (-2, -1, 0, 1)] + [10, 5 * PAGE, 200]
    for length in lengths:
        checks.check_greedy_and_logprobs(cluster, model, random_prompt(length, length))
    cluster.assert_clean()
    assert cluster.metric("podline:kv_transfers_total") == len(lengths)


def test_a_follow_up_turn_is_not_computed_on_the_decode_side(served):
    """There the window's pages from before the turn's end may be gone, whatever the ingress remembers."""
    cluster, model = served
    computed = functools.partial(cluster.metric, "vllm:prompt_tokens_by_source_total", source="local_compute")
    for length in (140, 150):
        history = random_prompt(900 + length, length)
        history += [*cluster.tokens(history, max_tokens=2 * PAGE + 1 - length % PAGE), 5, 6]
        before = computed()
        assert_greedy(model, history, cluster.tokens(history))
        assert computed() - before <= 8


def test_a_crowd_with_shared_prefixes(served):
    cluster, model = served
    stem = random_prompt(1, 100)
    prompts = [stem[: 20 * (i % 6)] + random_prompt(i, 3 + 7 * i) for i in range(12)]
    outputs = together([functools.partial(cluster.tokens, prompt, max_tokens=60) for prompt in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_greedy(model, prompt, output)
    checks.assert_prompt_scores(model, stem, cluster.complete(stem, prompt_logprobs=2), best=2)


def test_an_image_is_refused_where_no_encoder_runs(served):
    cluster, model = served
    if config_of(model).vision:
        pytest.skip("it takes images")
    response = cluster.post("/v1/chat/completions", messages=messages("What is", picture(0)))
    assert response.status_code == 400 and "takes only text" in response.text


def test_a_sliding_group_stops_growing_at_its_window(served):
    cluster, model = served
    (replica,) = cluster.replicas(role="decode")
    engine = cluster.supervisors[replica["id"]]._link_server.engine
    scheduler, held = engine.scheduler, []
    step = scheduler.step

    def counting(*arguments):
        actions = step(*arguments)
        tables = (request.table for request in scheduler.requests.values() if request.table)
        held.extend([sum(map(bool, ids)) for ids in table.ids] for table in tables)
        return actions

    scheduler.step = counting
    try:
        assert_greedy(model, [5], cluster.tokens([5], max_tokens=300))
    finally:
        del scheduler.step
    reaches = cluster.pools.generating.last.cache_groups.reaches
    for reach, most in zip(reaches, map(max, zip(*held, strict=True)), strict=True):
        assert most <= WINDOW // PAGE + 2 if not reach.keeps_all else most >= 300 // PAGE
