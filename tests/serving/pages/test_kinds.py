"""Every kind of page takes one path: to host memory, to a folder, to a peer, and along with a request."""

import functools
import shutil
import time

import pytest
import torch

from support.clusters.client import events, together
from support.clusters.pages import (
    ask,
    check_the_tiers_give_the_same_answer,
    counts,
    empty_the_devices,
    fresh_prompt,
    only_on,
    push_off_the_devices,
    settle,
)
from support.clusters.streams import run_streams
from support.families import TINY_FAMILIES
from support.heads.mtp import with_mtp_head
from support.images import Shown, picture, save_tiny_image_model
from support.models import assert_greedy, load_reference, random_prompt, save_tiny_model
from support.rounding import PAGE_TIES, with_int8_pages

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}}
SMALL = {"max_num_batched_tokens": 16, "max_model_len": 448}
# A family, what both of its servers have, the layout of the first, and that of the one after a restart.
KINDS = {
    "states and a drafter's pages": (
        "qwen3.5",
        MTP,
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
    ),
    "windows in 8 bits": (
        "gemma3",
        {"kv_cache_dtype": "int8", "num_gpu_blocks_override": 80},
        {"pipeline_parallel_size": 2},
        {"tensor_parallel_size": 2},
    ),
    "latents and an indexer's keys": (
        "deepseek-v3.2",
        NGRAM,
        {"tensor_parallel_size": 2, "data_parallel_size": 2, "hosts_per_stage": 2},
        {},
    ),
    **{
        family: (family, NGRAM | more, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2})
        for family, more in [
            ("deepseek-v4", {}),
            ("kimi-k3", {}),
            ("nemotron-3", {}),
            ("minimax-m3", {}),
            ("mimo-v2", {"num_gpu_blocks_override": 80}),
            ("glm-5.2", {}),
            ("llama4", {"num_gpu_blocks_override": 80}),
        ]
    },
}
HOST_GIB = {"nemotron-3": 0.15}  # Its states are larger, and the host must hold all that the test makes.


def same_answer(got, expected):
    logprobs = (each["logprobs"]["token_logprobs"] for each in (got, expected))
    return got["token_ids"] == expected["token_ids"] and next(logprobs) == pytest.approx(
        next(logprobs), abs=0.05
    )


def test_latents_and_an_indexers_keys_come_back_in_8_bits(start_cluster, tmp_path):
    """The quick server of test_pairs.py does this for states, and that of test_gpt_oss.py for windows."""
    model = save_tiny_model(tmp_path / "model", with_tokenizer=True, **TINY_FAMILIES["deepseek-v3.2"])
    settings = {"kv_offloading_size": 0.05, "kv_offloading_dir": str(tmp_path), "kv_cache_dtype": "int8"}
    with start_cluster(model=str(model), enforce_eager=True, **settings, **SMALL) as cluster:
        prompt = random_prompt(0, 50)
        choice = check_the_tiers_give_the_same_answer(cluster, prompt)
    output, oracle = choice["token_ids"], with_int8_pages(load_reference(model))
    expected = oracle(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.amax(-1).tolist(), abs=PAGE_TIES)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_tiers_peers_moves_and_a_restart_in_another_layout(start_cluster, tmp_path, kind):
    family, both, first, second = KINDS[kind]
    model = save_tiny_model(tmp_path / "model", with_tokenizer=True, **TINY_FAMILIES[family])
    model = with_mtp_head(model) if both is MTP else model
    settings = {"model": str(model), "kv_offloading_dir": str(tmp_path), **SMALL, **both}
    reference, prompt = None if "kv_cache_dtype" in both else model, fresh_prompt(400)

    with start_cluster(
        replicas=2, kv_offloading_size=HOST_GIB.get(family, 0.05), **settings, **first
    ) as cluster:
        with only_on(cluster, "both-0"):
            cold, _ = ask(cluster, prompt, reference)
            push_off_the_devices(cluster, prompts=12)
            settle(cluster)
            warm, hits = ask(cluster, prompt, reference)
            assert hits == {"host": 384} and same_answer(warm, cold)
        for lender_has_it_on_devices in True, False:
            other = fresh_prompt(400)
            with only_on(cluster, "both-0"):
                expected, _ = ask(cluster, other)
                push_off_the_devices(cluster, prompts=0 if lender_has_it_on_devices else 12)
                settle(cluster)
            with only_on(cluster, "both-1", peers_lend=True):
                lent, hits = ask(cluster, other, reference)
            assert hits == {"peer": 384} and same_answer(lent, expected)
        undisturbed = run_streams(cluster)
        drain = functools.partial(cluster.supervisors["both-0"].drain, 0)
        moved = run_streams(cluster, drain, held=["both-0"])
        cluster.assert_clean()
        assert moved == undisturbed and cluster.metric("podline:requests_moved_with_pages_total") > 0
        assert counts(cluster)["failures"] == 0

    with start_cluster(**settings, **second) as cluster:
        restored, hits = ask(cluster, prompt, reference)
        assert hits == {"dir": 384} and same_answer(restored, cold)
        cluster.assert_clean()


@pytest.mark.slow
def test_another_kv_dtype_and_overwritten_weights_never_hit(start_cluster, tiny_model, tmp_path):
    model, prompt = shutil.copytree(tiny_model, tmp_path / "model"), fresh_prompt(100)

    def hits(reference=None, **options):
        with start_cluster(model=str(model), kv_offloading_dir=str(tmp_path), **SMALL, **options) as cluster:
            _, found = ask(cluster, prompt, reference)
            settle(cluster)
            cluster.assert_clean()
            return found

    assert hits(kv_cache_dtype="int8") == {}
    assert hits(kv_cache_dtype="fp8") == {}, "although its files would have the same size"
    assert hits(kv_cache_dtype="int8") == {"dir": 96}
    save_tiny_model(model, seed=3)
    assert hits(kv_cache_dtype="int8") == {}


@pytest.mark.slow
def test_another_image_never_hits(start_cluster, tmp_path):
    model = save_tiny_image_model(tmp_path / "model", "Qwen2_5_VL")
    text = "What does this picture show, if one looks at it for long enough? " * 3

    def hits(cluster, seed):
        shown, before = Shown(model, picture(seed), text), counts(cluster)["host"]
        options = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
        (choice,) = cluster.post("/v1/chat/completions", messages=shown.messages, **options).json()["choices"]
        shown.assert_greedy(choice["token_ids"])
        found = counts(cluster)["host"] - before
        for _ in range(4):
            cluster.tokens(list(range(5 + next(fillers), 200)), max_tokens=1)
        return found

    fillers = iter(range(100))
    with start_cluster(model=str(model), kv_offloading_size=0.05) as cluster:
        assert [hits(cluster, seed) > 0 for seed in (1, 2, 1)] == [False, False, True]
        cluster.assert_clean()


@pytest.mark.slow
def test_an_object_store_stays_within_its_size_and_stalls_no_one_when_it_hangs(
    start_cluster, object_store, tiny_model
):
    size, prefix = 1 << 20, "bucket/pages/"
    settings = {"kv_offloading_dir": f"gs://{prefix}", "kv_offloading_dir_size": size / 2**30}

    def stored():
        return sum(len(each) for name, each in list(object_store.objects.items()) if name.startswith(prefix))

    with start_cluster(**settings, **SMALL) as cluster:
        for _ in range(16):
            cluster.tokens(prompt := fresh_prompt(200), max_tokens=1)
            assert stored() <= size
        settle(cluster)  # A page that is evicted while a sweep holds writes back is never written.
        push_off_the_devices(cluster)
        settle(cluster)
        assert stored() > size / 2 and ask(cluster, prompt, tiny_model)[1] == {"dir": 192}

        object_store.awake.clear()
        try:
            for _ in range(6):
                assert ask(cluster, fresh_prompt(200), tiny_model)[1] == {}
            cluster.assert_clean()
        finally:
            object_store.awake.set()
        time.sleep(6)  # Writes pause after one has failed.
        cluster.tokens(prompt := fresh_prompt(200), max_tokens=1)
        settle(cluster)
        push_off_the_devices(cluster)
        assert ask(cluster, prompt, tiny_model)[1] == {"dir": 192}


@pytest.mark.slow
def test_long_sequences_move_and_come_back_in_many_segments(start_cluster, tmp_path):
    model = save_tiny_model(tmp_path, with_tokenizer=True, max_position_embeddings=8704)
    limits = {"max_num_batched_tokens": 256, "num_gpu_blocks_override": 1200, "kv_offloading_size": 0.1}
    prompts = [fresh_prompt(length) for length in (8200, 4200, 4300)]
    with start_cluster(model=str(model), replicas=2, **limits) as cluster:
        with only_on(cluster, "both-0"):
            cold = [cluster.tokens(prompt, max_tokens=300) for prompt in prompts]
            settle(cluster)
            empty_the_devices(cluster, "both-0")
            streams = [events(cluster.stream(prompt, max_tokens=300)) for prompt in prompts]
            firsts = list(map(next, streams))
        cluster.supervisors["both-0"].drain(0)
        for first, rest, expected in zip(firsts, streams, cold, strict=True):
            assert [token for each in (first, *rest) for token in each["choices"][0]["token_ids"]] == expected
        assert counts(cluster) == {"host": 8192 + 4192 + 4288, "dir": 0, "peer": 0, "failures": 0}
        assert cluster.metric("podline:requests_moved_with_pages_total") == len(prompts)
        cluster.assert_clean()


@pytest.mark.slow
def test_a_prompt_that_is_preempted_out_of_its_step_leaves_no_unwritten_pages(start_cluster, tiny_model):
    """A chunk with low priority is scheduled first, and then loses its pages to a running answer."""
    settings = {
        "scheduling_policy": "priority",
        "async_scheduling": False,
        "long_prefill_token_threshold": 16,
    }
    with start_cluster(kv_offloading_size=0.05, **settings) as cluster:
        for turn in range(6):
            prompt = fresh_prompt(400)
            low = functools.partial(cluster.tokens, prompt, priority=5)
            urgent = [
                functools.partial(cluster.tokens, fresh_prompt(70 + turn), max_tokens=60) for _ in range(3)
            ]
            assert_greedy(tiny_model, prompt, together([low, *urgent])[0])
            empty_the_devices(cluster, "both-0")
            assert "host" in ask(cluster, prompt, tiny_model)[1]
        assert cluster.metric("vllm:num_preemptions_total") > 0
