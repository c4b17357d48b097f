"""An answer has the same bits alone, in a crowd, after a kill, and when it is scored as a prompt."""

import functools
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from podline.kernels import native
from support.clusters.client import eventually, stage_pid, together
from support.clusters.streams import held_in_mid_answer
from support.families import TINY_FAMILIES
from support.models import random_prompt, save_tiny_model

pytestmark = pytest.mark.skipif(not native.available(), reason="the native kernels were not built")

SETTINGS = {
    "dtype": "bfloat16",
    "replicas": 2,
    "max_model_len": 160,
    "num_gpu_blocks_override": 20,  # Too few for four long answers.
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1},
}
SAMPLINGS = [{}, {"temperature": 1, "top_p": 0.9}, {"temperature": 0.7, "allowed_token_ids": [5, 6, 7]}]


def drawn_request(dice):
    prompt = random_prompt(dice.randrange(2), dice.choice([0, 40])) + random_prompt(
        dice.randrange(2**30), dice.randint(1, 40)
    )
    options = {"max_tokens": dice.randint(40, 80), "seed": dice.randrange(2**40), "logprobs": 2}
    return prompt, options | dice.choice(SAMPLINGS)


def bits(choice):
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]


def check(cluster, dice):
    mix = [drawn_request(dice) for _ in range(16)]
    alone = [
        bits(cluster.complete(prompt, cache_salt=str(dice.random()), **options)) for prompt, options in mix
    ]
    for (prompt, _), (tokens, logprobs, _) in zip(mix, alone, strict=True):
        scored = cluster.complete(prompt + tokens[:-1], max_tokens=1, prompt_logprobs=0)["prompt_logprobs"]
        assert [entry["logprob"] for row in scored[len(prompt) :] for entry in row.values()] == logprobs[:-1]

    calls = [functools.partial(cluster.complete, prompt, **options) for prompt, options in mix]
    assert list(map(bits, together(calls))) == alone
    eventually(lambda: len(cluster.replicas(state="ready")) == 2)
    victim = dice.choice(cluster.replicas())
    with ThreadPoolExecutor(1) as pool:
        with held_in_mid_answer(cluster, victim["id"]) as await_standstill:
            answers = pool.submit(together, calls)
            await_standstill()
            os.kill(stage_pid(victim, 0), signal.SIGKILL)
        assert list(map(bits, answers.result())) == alone


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3-moe", "qwen3.5"])
def test_drawn_crowds_and_kills_change_no_bit(start_cluster, tmp_path, family):
    """A crowd also decides where a prompt is cut into chunks, and who is preempted."""
    model = save_tiny_model(tmp_path, with_tokenizer=True, **TINY_FAMILIES.get(family, {}))
    with start_cluster(model=str(model), **SETTINGS) as cluster:
        for seed in range(2):
            eventually(lambda: len(cluster.replicas(state="ready")) == 2)
            check(cluster, random.Random(seed))
        for series in "num_preemptions", "spec_decode_num_accepted_tokens", "prefix_cache_hits":
            assert cluster.metric(f"vllm:{series}_total") > 0, series
        assert cluster.metric("podline:requests_migrated_total") > 0
