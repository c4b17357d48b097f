"""Drafters change no answer, whatever else is switched on."""

import functools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from support import spelled_reasoning
from support.clusters import checks
from support.clusters.client import events, stage_pid, together
from support.clusters.streams import held_in_mid_answer, run_streams
from support.heads.eagle import FITTED_PROMPTS, as_speculators
from support.models import EOS, assert_greedy, random_prompt

SETUPS = {
    "ngram, two stages, two ranks": ("ngram", {"pipeline_parallel_size": 2, "data_parallel_size": 2}),
    "ngram, two stages, synchronous": ("ngram", {"pipeline_parallel_size": 2, "async_scheduling": False}),
    "eagle3, prefill and decode": ("eagle3", {"prefill": "pp=1", "decode": "pp=2", "prefill_threshold": 8}),
    "dflash, prefill and decode": ("dflash", {"prefill": "tp=2", "decode": "pp=2", "prefill_threshold": 8}),
}
# With so few tokens to choose from, n-grams recur.
REPETITIVE = {"allowed_token_ids": [70, 71, 72], "max_tokens": 100}
THINKING = {"reasoning_parser": "spelled", "reasoning_parser_plugin": spelled_reasoning.__file__}


@pytest.fixture(scope="module")
def plain(start_cluster):
    with start_cluster(**THINKING) as cluster:
        yield cluster


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * ("eagle3" not in name)) for name in SETUPS],
)
def drafting(request, start_cluster, tiny_eagle):
    method, layout = SETUPS[request.param]
    model = request.getfixturevalue("tiny_dflash").folder if method == "dflash" else tiny_eagle
    own = {"prompt_lookup_min": 1} if method == "ngram" else {"model": str(model)}
    with start_cluster(
        speculative_config={"method": method, "num_speculative_tokens": 3, **own},
        **layout | THINKING,
        admin_key="admin",
    ) as cluster:
        yield cluster
        cluster.assert_clean()


def accepted(cluster):
    return cluster.metric("vllm:spec_decode_num_accepted_tokens_total")


def test_grammars_as_the_very_first_traffic(drafting, tiny_model):
    checks.check_grammars_stay_with_their_requests(drafting, tiny_model)


def test_drafts_are_accepted_and_counted_by_position(drafting, tiny_model):
    before = accepted(drafting)
    for prompt in FITTED_PROMPTS[:3]:
        assert_greedy(tiny_model, prompt, drafting.tokens(prompt, max_tokens=40))
    drafting.tokens([4], **REPETITIVE)
    assert accepted(drafting) > before + 10
    series = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    by_position = [drafting.metric(series, position=str(position)) for position in range(3)]
    assert sum(by_position) == accepted(drafting) and by_position[0] >= by_position[1] >= by_position[2] > 0


def test_a_random_mix_equals_the_same_without_drafts(drafting, plain):
    checks.check_a_random_mix(drafting, seed=30, count=16, baseline=plain)


def test_what_ends_or_changes_inside_a_window(drafting, plain):
    prompt = FITTED_PROMPTS[1]
    free = plain.tokens(prompt, max_tokens=30)
    cases = [{"max_tokens": count} for count in range(5, 9)]
    cases += [{"max_tokens": 30, "stop_token_ids": [token]} for token in free[8:12]]
    cases += [
        REPETITIVE | {"temperature": 0.5, "seed": 1, "logprobs": 2},
        REPETITIVE | {"frequency_penalty": 0.1, "presence_penalty": 1, "repetition_penalty": 1.2},
        REPETITIVE | {"bad_words": ["fff", "gh"], "temperature": 0.5, "seed": 2},
        {"structured_outputs": {"regex": "(abc){20}"}, "max_tokens": 70, "ignore_eos": False},
        {"echo": True, "logprobs": 1, "max_tokens": 0},
    ]
    answers = together([functools.partial(drafting.choices, prompt, **case) for case in cases])
    for case, answer in zip(cases, answers, strict=True):
        expected = plain.choices(prompt, **case)
        for choice in (answer[0], expected[0]) if "echo" in case else ():
            del choice["logprobs"]["token_logprobs"][0]
        checks.assert_same_choices(answer, expected)


def test_drafts_that_run_into_a_dead_end_keep_the_tokens_before_it(drafting, plain):
    """It comes within a window of accepted drafts or at its start. An answer that ends first is whole."""
    letter = plain.tokens("Q", structured_outputs={"regex": "Q"}, max_tokens=1)
    for count in range(9, 13):
        options = {"structured_outputs": {"regex": f"Q{{{count}}}Z"}, "allowed_token_ids": letter}
        for client in (drafting, plain):
            assert client.tokens("QQQQ", max_tokens=count, **options) == letter * count
            *_, last = events(client.stream("QQQQ", max_tokens=count + 1, **options))
            assert "allowed_token_ids" in last["error"]["message"]


def check_thinking_budgets(cluster, plain, tiny_model, disturb):
    """Each answer is the free one up to its budget, the end marker, and what freely follows those."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    end, asks = tokenizer.encode("</think>"), []
    for number, budget in enumerate([0, 1, 6, 11, 17, 22, 31, 60]):
        options = {"thinking_token_budget": budget, "max_tokens": 80, "logit_bias": {str(EOS): -100}}
        if number % 2:
            options |= {"structured_outputs": {"regex": "(abc){3}"}, "ignore_eos": False}
        else:  # The same few tokens follow each other, so n-grams are accepted.
            options["logit_bias"] |= {"70": 100, "71": 100}
        asks.append((random_prompt(number, 130) + tokenizer.encode("<think>"), options))

    decoders = [name for name in cluster.supervisors if "prefill" not in name]
    with ThreadPoolExecutor(1) as pool, held_in_mid_answer(cluster, *decoders) as await_standstill:
        calls = [functools.partial(cluster.tokens, prompt, **options) for prompt, options in asks]
        answers = pool.submit(together, calls)
        await_standstill()
        disturb()
    for (prompt, options), answer in zip(asks, answers.result(), strict=True):
        budget = options["thinking_token_budget"]
        free = plain.tokens(prompt, **options | {"thinking_token_budget": None, "max_tokens": budget + 1})
        thought = free[:budget] + end
        rest = options | {"thinking_token_budget": None, "max_tokens": 80 - len(thought)}
        assert answer == thought + plain.tokens(prompt + thought, **rest) == plain.tokens(prompt, **options)
        if "structured_outputs" in options:
            assert tokenizer.decode(answer[len(thought) : -1]) == "abcabcabc"


def test_thinking_budgets_in_a_small_cache_and_through_a_pause(drafting, plain, tiny_model):
    def pause():
        assert drafting.admin.post("/pause?mode=keep").ok
        assert drafting.admin.post("/resume").ok

    check_thinking_budgets(drafting, plain, tiny_model, pause)


@pytest.mark.slow
def test_thinking_budgets_survive_a_kill(start_cluster, plain, tiny_model):
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with start_cluster(speculative_config=config, **THINKING) as cluster:
        kill = functools.partial(os.kill, stage_pid(cluster.replicas()[0], 0), signal.SIGKILL)
        check_thinking_budgets(cluster, plain, tiny_model, kill)
        assert cluster.metric("podline:requests_migrated_total") > 0 and accepted(cluster) > 0


def test_drafts_that_reach_the_greatest_length(drafting, plain):
    for length in (489, 490, 491):
        options = REPETITIVE | {"max_tokens": 512 - length}
        prompt = random_prompt(1, length)
        assert drafting.tokens(prompt, **options) == plain.tokens(prompt, **options)


@pytest.mark.slow
def test_streams_with_the_speculators_format_survive_a_kill(start_cluster, plain, tiny_eagle, tmp_path):
    config = {
        "method": "eagle3",
        "num_speculative_tokens": 2,
        "model": str(as_speculators(tiny_eagle, tmp_path)),
    }
    with start_cluster(speculative_config=config) as cluster:
        kill = functools.partial(os.kill, stage_pid(cluster.replicas()[0], 0), signal.SIGKILL)
        assert run_streams(cluster, kill, held=["both-0"]) == run_streams(plain)
        assert cluster.metric("podline:requests_migrated_total") > 0
