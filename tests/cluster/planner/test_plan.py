"""`podline plan`, which compiles real stages where there is libtpu."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml

from podline.cluster.config.parsing import parse_config
from podline.cluster.planner.sizing import FrontSizing
from podline.cluster.tpu.slices import SliceType
from podline.runner.budget import scratch_allowance
from support.families import FULL_SIZE
from support.tpu import LLAMA_8B, LLAMA_70B_PARAMETERS, pools_of, save_config

V6E = SliceType.parse("v6e-1").generation
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 256,
}
SMALL_FLAGS = (
    "--tpu",
    "v6e-4",
    "-tp",
    "2",
    "-dp",
    "2",
    "--max-num-seqs",
    "4",
    "--max-num-batched-tokens",
    "16",
)


@pytest.fixture
def small(tmp_path):
    return save_config(tmp_path, LLAMA_8B, **SMALL)


def test_llama_70b_does_not_fit_v6e_4_and_the_refusal_names_what_does(plan, llama_70b, tmp_path):
    code, report, errors = plan(llama_70b, "--tpu", "v6e-4", "--json", "--emit", str(tmp_path / "out"))
    (pool,) = report["pools"]
    chip = pool["stages"][0]["per_chip"]
    assert (code, report["fits"], (tmp_path / "out").exists()) == (1, False, False)
    assert pool["weight_bytes"] == 2 * LLAMA_70B_PARAMETERS
    assert chip["weights"] == pytest.approx(2 * LLAMA_70B_PARAMETERS / 4, rel=0.01)
    assert pool["shortfall_bytes_per_chip"] == chip["weights"] + chip["state"] + chip["kv"] - chip["usable"]
    assert f"by at least {chip['shortfall'] / 2**30:.2f} GiB on each chip" in errors
    assert "--tpu v6e-8 -pp 1 -tp 8" in errors
    assert "--tpu v6e-4 -pp 2 -tp 4" in errors


@pytest.mark.slow
@pytest.mark.libtpu
def test_llama_70b_fits_v6e_16(plan, llama_70b):
    code, report, _ = plan(llama_70b, "--tpu", "v6e-16", "--json")
    (pool,) = report["pools"]
    assert (code, report["fits"], pool["layout"]["tp"]) == (0, True, 8)
    assert pool["weight_bytes"] == 2 * LLAMA_70B_PARAMETERS
    assert pool["stages"][0]["full_length_requests"] >= 1
    allowance = scratch_allowance(pools_of(llama_70b, tpu="v6e-16", data_parallel_size=2).generating.last)
    assert 0 < pool["stages"][0]["per_chip"]["scratch"] < allowance


def test_the_pool_takes_what_weights_and_scratch_leave(plan, small):
    code, report, _ = plan(small, *SMALL_FLAGS, "--json")
    (pool,) = report["pools"]
    (stage,) = pool["stages"]
    chip, page = stage["per_chip"], 2 * 128 * 256 * 2  # layers, tokens, one head's key and value, bytes
    assert code == 0
    assert pool["layout"] == {"tpu": "v6e-4", "pp": 1, "tp": 2, "dp": 2, "hosts_per_stage": 1, "slices": 1}
    assert chip["usable"] == int(0.9 * V6E.hbm_bytes)
    assert chip["scratch"] > 0
    assert 0 <= chip["usable"] - chip["weights"] - chip["state"] - chip["scratch"] - chip["kv"] < page
    assert stage["kv_tokens"] == 2 * pool["page_size"] * (chip["kv"] // page - 1)


def test_the_plan_is_told_to_people_and_written_as_a_deployment(plan, small, tmp_path):
    code, text, _ = plan(small, *SMALL_FLAGS, "--emit", str(tmp_path / "out"))
    assert code == 0
    assert "fits 1 x v6e-4" in text
    assert "decode estimate" in text
    assert "not measurements" in text and "Ingress cores: " in text
    assert "acceleratorType: v6e-4" in (tmp_path / "out/cluster.yaml").read_text()
    assert "data-parallel-size: 2" in (tmp_path / "out/serve.yaml").read_text()


def test_ingress_cores_are_counted_for_the_largest_size_of_the_decode_pool(plan, small):
    pools = "--prefill", "tp=2,dp=2,replicas=3", "--decode", "tp=2,dp=2,replicas=1:5"
    _, report, _ = plan(small, *SMALL_FLAGS, *pools, "--json")
    rate = 5 * report["pools"][1]["stages"][0]["estimate"]["decode_tokens_per_second"]
    assert report["front"] == {"tokens_per_second": rate, "ingress_cores": FrontSizing.of(rate).ingress_cores}


def test_the_docs_table_of_ingress_cores_is_the_planners():
    cores = [FrontSizing.of(rate).ingress_cores for rate in (5_000, 20_000, 100_000, 500_000)]
    row = f"| Ingress cores | {' | '.join(map(str, cores))} |"
    assert row in (Path(__file__).parents[3] / "docs/deployment.md").read_text()


@pytest.mark.libtpu
def test_with_libtpu_scratch_space_is_measured(plan, small):
    _, report, _ = plan(small, *SMALL_FLAGS, "--json")
    assert report["compiled"] and report["pools"][0]["compiled"]


def test_without_libtpu_scratch_space_is_an_allowance_and_the_plan_says_so(plan, llama_70b, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    code, report, _ = plan(llama_70b, "--tpu", "v6e-16", "--json")
    (pool,) = report["pools"]
    assert (code, report["fits"], report["compiled"], pool["compiled"]) == (0, True, False, False)
    assert pool["weight_bytes"] == 2 * LLAMA_70B_PARAMETERS
    allowance = scratch_allowance(pools_of(llama_70b, tpu="v6e-16", data_parallel_size=2).generating.last)
    assert pool["stages"][0]["per_chip"]["scratch"] == allowance
    _, text, _ = plan(llama_70b, "--tpu", "v6e-16")
    assert text.count("Nothing was compiled") == 1 and ", an allowance\n" in text


def test_each_pool_is_planned_and_the_one_that_does_not_fit_is_named(plan, small):
    pools = "--prefill", "tp=2,dp=2", "--decode", "tp=2,dp=2,num-gpu-blocks-override=2000000"
    code, report, errors = plan(small, *SMALL_FLAGS, *pools, "--json")
    assert code == 1
    assert [pool["shortfall_bytes_per_chip"] > 0 for pool in report["pools"]] == [False, True]
    assert "The decode pool" in errors
    assert "a smaller KV pool may be enough" in errors


@pytest.fixture
def several(small, tmp_path):
    """Writes a config of a model that generates and one that embeds, and gives the flags that read it."""
    (folder := tmp_path / "embedder").mkdir()
    embedder = save_config(folder, LLAMA_8B, **SMALL, architectures=["LlamaModel"])

    def write(**of_the_embedder):
        layout = {"tensor-parallel-size": 2, "data-parallel-size": 2}
        chat = {"model": small, "served-model-name": "chat", "replicas": "2:3"} | layout
        embed = {"model": embedder, "served-model-name": "embed", "replicas": "0:2"} | of_the_embedder
        shared = {"tpu": "v6e-4", "max-num-seqs": 4, "max-num-batched-tokens": 16}
        (tmp_path / "models.yaml").write_text(json.dumps(shared | {"models": [chat, embed]}))
        return "--config", tmp_path / "models.yaml"

    return write


def test_each_model_is_planned_as_it_would_be_alone_and_they_are_added_up(plan, small, several, tmp_path):
    code, report, _ = plan(*several(), "--json", "--emit", tmp_path / "out")
    alone = plan(small, *SMALL_FLAGS, "--replicas", "2:3", "--json")[1]
    chat, embed = report["models"]
    assert code == 0 and chat | {"files": []} == alone | {"name": "chat"}
    assert report["needs"]["slices"] == {"v6e-4": {"least": 2, "most": 5, "in_rollout": 6}}
    assert report["front"] == alone["front"]
    (pool,) = embed["pools"]
    assert pool["stages"][0]["estimate"]["decode_tokens_per_second"] is None
    emitted = yaml.safe_load((tmp_path / "out/serve.yaml").read_text())["applications"][0]["args"]
    assert parse_config(emitted).models[1].data_parallel_size == pool["layout"]["dp"] > 1

    _, text, _ = plan(*several(), "--concurrency", "2")
    of_chat, of_embed = text.split("\nembed (")
    assert "decode estimate" in of_chat and "Expected" in of_chat
    assert "prefill estimate" in of_embed and not re.search("decode|output tokens|next token", of_embed)
    assert re.search(r"v6e-4 slices +2 +5 +6\n", text) and text.count("not measurements") == 1


def test_the_model_that_can_not_be_planned_is_named(plan, several, tmp_path):
    too_large = several(tensor_parallel_size=2, num_gpu_blocks_override=2000000)
    code, report, errors = plan(*too_large, "--json", "--emit", tmp_path / "out")
    assert (code, [each["fits"] for each in report["models"]], report["needs"]) == (1, [True, False], None)
    assert re.match(r"podline: embed \(.*\) is too large", errors) and not (tmp_path / "out").exists()
    assert "embed: --data-parallel-size 3" in plan(*several(data_parallel_size=3))[2]
    assert "Plan that model by itself" in plan(*several(), "--request-rate", "1")[2]
    assert "only pools" in plan(tmp_path / "embedder", "--tpu", "v6e-1", "--request-rate", "1")[2]


def test_a_plan_needs_a_slice_type(plan, small):
    code, _, errors = plan(small)
    assert code == 1
    assert "such as --tpu v6e-16" in errors


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_states_snapshots_and_an_mtp_head_are_counted(plan, tmp_path):
    words = (
        save_config(tmp_path, FULL_SIZE["qwen3.5-9b"]),
        "--tpu",
        "v6e-4",
        "-tp",
        "4",
        "--max-num-seqs",
        "16",
    )
    drafting = "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}'
    without, stage = (plan(*words, *more, "--json")[1]["pools"][0]["stages"][0] for more in ((), drafting))
    chip, matrices = stage["per_chip"], 24 * 32 * 128 * 128 * 4 / 4  # layers, heads, float32, chips
    assert (stage["recurrent_states"], stage["snapshots"]) == (16, 2 * 16 + 9)
    assert 1 < chip["recurrent_states"] / 16 / matrices < 1.1
    parts = sum(chip[name] for name in ("weights", "state", "scratch", "kv", "recurrent_states", "snapshots"))
    assert 0.99 * chip["usable"] < parts <= chip["usable"]
    assert stage["weight_bytes"] - without["weight_bytes"] == pytest.approx(2 * 243e6, rel=0.01)
    assert "for 41 prefixes" in plan(*words)[1]


def test_indexer_keys_are_counted(plan, tmp_path):
    model = save_config(tmp_path, FULL_SIZE["deepseek-v3.2"], num_hidden_layers=2)
    _, report, _ = plan(model, "--tpu", "v6e-4", "-tp", "4", "--max-model-len", "8192", "--json")
    chip = report["pools"][0]["stages"][0]["per_chip"]
    assert chip["indexer_keys"] * (512 + 128 + 128) == chip["kv"] * 128 > 0
