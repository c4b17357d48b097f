"""`podline plan` with a workload, and its search."""

import io
import json
import re
import shlex
import sys

import pytest
import yaml

from benchmarks.tpu.models import CONFIGS
from podline.cluster.planner.constants import calibration_for
from podline.cluster.planner.sizing import ReplicaSizing, estimate_pages
from podline.cluster.planner.step_time import Cost
from podline.cluster.planner.workload import Lengths, ReplicaModel
from podline.cluster.selftest.report import Finding, Report
from podline.cluster.selftest.timing import Peaks, Timing
from podline.cluster.tpu.slices import SliceType
from support.tpu import LLAMA_8B, pools_of, save_config

V6E = SliceType.parse("v6e-1").generation
CONSTANTS, USUAL = calibration_for(V6E).constants, Lengths(1024, 1024)


@pytest.fixture(autouse=True)
def _without_libtpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)


@pytest.fixture
def llama_8b(tmp_path):
    return save_config(tmp_path, LLAMA_8B, max_position_embeddings=8192)


def model_of(folder, **settings):
    spec = pools_of(folder, **settings).generating
    return ReplicaModel.of(
        spec, estimate_pages(spec), calibration_for(SliceType.parse(settings["tpu"]).generation).constants
    )


def test_the_choice_for_llama_70b_on_v6e_16_is_explained_by_its_costs(plan, llama_70b):
    _, report, _ = plan(llama_70b, "--tpu", "v6e-16", "--concurrency", 256, "--price", 2.7, "--json")
    (pool,), (wide, ranks, *others) = report["pools"], report["compared"]
    assert pool["layout"] == ranks["layout"] and (wide["layout"]["tp"], ranks["layout"]["tp"]) == (16, 8)
    assert not any(each["fits"] for each in others)
    ratios = {
        cost: wide["seconds_per_output_token"][cost] / seconds
        for cost, seconds in ranks["seconds_per_output_token"].items()
        if cost != Cost.PADDING
    }
    assert ratios[Cost.ATTENTION] == pytest.approx(2, rel=0.05), "tp=16 holds each KV head twice"
    assert ratios[Cost.LINKS] > 1.3 and ratios[Cost.WEIGHTS] < 0.6
    expected = pool["expected"]
    assert expected["output_tokens_per_second"] == pytest.approx(256 / expected["tpot_seconds"], rel=0.01)
    rate, seconds = expected["output_tokens_per_second"], expected["tpot_seconds"]
    assert expected["output_tokens_per_second_range"] == pytest.approx([rate / 2, rate / 0.73])
    assert expected["tpot_seconds_range"] == pytest.approx([0.73 * seconds, 2 * seconds])
    assert pool["page_size"] >= 128
    assert expected["dollars_per_million_output_tokens"] == pytest.approx(
        16 * 2.7e6 / 3600 / expected["output_tokens_per_second"]
    )
    assert (
        pool["stages"][0]["estimate"]["prefill_tokens_per_second"] < 16 * V6E.flops_per_second / 140e9 / 2.5
    )

    _, text, _ = plan(llama_70b, "--tpu", "v6e-16", "--concurrency", 2)
    assert "-pp 1 -tp 16 -dp 1" in text, "a few requests are bound by reading weights"
    assert "bound by reading weights" in text and "-tp 8 -dp 2" in text
    assert "predictions" in text and "at 0.73 to 2.00 times" in " ".join(text.split())
    assert len(re.findall(r"\([\d,.]+ to [\d,.]+\)", text)) == 5, "two estimates, a rate and two times"


def test_requests_beyond_the_pool_wait_and_add_no_throughput(llama_8b):
    model = model_of(llama_8b, tpu="v6e-1")
    room = model.capacity(USUAL)
    full, over = model.predict(USUAL, room), model.predict(USUAL, 3 * room)
    assert room < 256 and over.requests_per_second == full.requests_per_second
    latency = over.first_token.total() + 1023 * over.next_token.total()
    assert latency * over.requests_per_second == pytest.approx(3 * room, rel=0.01), "Little's law"


def test_stages_cost_a_lone_request_time_and_a_full_replica_little(llama_8b):
    one, two = (model_of(llama_8b, tpu="v6e-4", pipeline_parallel_size=stages) for stages in (1, 2))
    assert 1 < two.predict(USUAL, 1).next_token.total() / one.predict(USUAL, 1).next_token.total() < 1.4
    assert 1.7 < two.predict(USUAL, 256).requests_per_second / one.predict(USUAL, 128).requests_per_second < 2


@pytest.mark.parametrize(("tpu", "fast", "other"), [("v6e-4", "int8", "fp8"), ("tpu7x-8", "fp8", "int8")])
def test_quantized_activations_speed_up_prompts_in_the_type_that_a_chip_has(llama_8b, tpu, fast, other):
    def multiplying(quantization, activations):
        model = model_of(llama_8b, tpu=tpu, quantization=quantization, quantize_activations=activations)
        return model.predict(Lengths(2048, 1), 1).first_token[Cost.MATRIX_UNIT]

    assert multiplying(fast, False) == multiplying(other, True) == pytest.approx(2 * multiplying(fast, True))


def test_the_quick_count_of_pages_is_the_plans_own(tmp_path):
    folder = save_config(tmp_path, CONFIGS["Qwen3-30B-A3B"], num_hidden_layers=8, num_experts=16)
    spec = pools_of(folder, tpu="v6e-8", enable_expert_parallel=True, pipeline_parallel_size=2).generating
    assert estimate_pages(spec) == pytest.approx(ReplicaSizing.of(spec, CONSTANTS, False).pages, rel=0.002)


def test_a_search_meets_its_targets_with_the_fewest_chips_and_writes_the_best(plan, llama_8b, tmp_path):
    words = llama_8b, "--tpu", "v6e-4", "--request-rate", 40, "--ttft", 0.5, "--tpot", 0.012, "--price", 2
    code, report, _ = plan(*words, "--json", "--emit", tmp_path / "out")
    best, *_ = found = report["search"]
    assert code == 0 and not report["compiled"] and {len(each["pools"]) for each in found} == {1, 2}
    assert [each["chips"] for each in found] == sorted(each["chips"] for each in found)
    assert all(each["ttft_seconds"] <= 0.5 and each["tpot_seconds"] <= 0.012 for each in found)
    assert best["dollars_per_million_output_tokens"] == pytest.approx(best["chips"] * 2e6 / 3600 / 40 / 1024)
    for pool, planned in zip(best["pools"], report["pools"], strict=True):
        assert pool["layout"] == planned["layout"]
        assert pool["replicas"] * planned["expected"]["output_tokens_per_second"] >= 40 * 1024

    (application,) = yaml.safe_load((tmp_path / "out/serve.yaml").read_text())["applications"]
    _, typed, _ = plan(llama_8b, *shlex.split(best["flags"]), "--json")
    written = pools_of(**application["args"])
    assert [pool["layout"] for pool in typed["pools"]] == [pool["layout"] for pool in best["pools"]]
    assert [scale.most for scale in written.scales.values()] == [pool["replicas"] for pool in best["pools"]]

    # One replica fewer of the best shared layout misses the target.
    (shared,) = next(each["pools"] for each in found if len(each["pools"]) == 1)
    layout = shared["layout"]
    model = model_of(
        llama_8b, tpu="v6e-4", pipeline_parallel_size=layout["pp"], data_parallel_size=layout["dp"]
    )
    points = (model.predict(USUAL, each) for each in range(1, model.capacity(USUAL)))
    assert (shared["replicas"] - 1) * max(
        each.requests_per_second for each in points if each.next_token.total() <= 0.012
    ) < 40

    _, text, _ = plan(*words)
    assert best["flags"] in text and "|---" in text and "a search never does" in text


def test_a_search_tries_expert_parallelism_unless_a_flag_decides(plan, tmp_path):
    folder = save_config(tmp_path, CONFIGS["Qwen3-30B-A3B"], num_hidden_layers=4, num_experts=16)
    words = folder, "--tpu", "v6e-4", "-pp", 1, "-tp", 1, "-dp", 4, "--request-rate", 20, "--json"
    for flags, spreads in ((), {False, True}), (("--no-enable-expert-parallel",), {False}):
        found = plan(*words, *flags)[1]["search"]
        assert {"--enable-expert-parallel" in each["flags"] for each in found} == spreads
        assert {pool["layout"]["tp"] for each in found for pool in each["pools"]} == {1}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--ttft 1", "needs --request-rate"),
        ("--request-rate 1 --concurrency 4", "not both"),
        ("--request-rate 1 --replicas 4", "Leave out --replicas"),
        ("--request-rate 1 --tpot 0.0001 -tp 4 -pp 1", "the quickest further one 0.00"),
        ("--request-rate 1 --gpu-memory-utilization 0.001", "No layout of up to 32 stages"),
        ("--input-len 8000 --output-len 500", "more than the longest sequence, of 8,192"),
        ("--input-len 0", "above 0"),
        ("--price nan", "above 0"),
        ("--selftest /nowhere.json", "Could not read"),
    ],
)
def test_a_question_that_cannot_be_answered_says_why(plan, llama_8b, words, cause):
    code, _, errors = plan(llama_8b, "--tpu", "v6e-4", *words.split())
    assert code == 1 and cause in errors


def test_a_selftest_replaces_the_constants_that_it_measures(plan, llama_8b, tmp_path):
    peaks, report, file = Peaks.of(V6E), Report(io.StringIO()), tmp_path / "selftest.json"
    reading = Timing("matmul, 1 x 4096 x 57344", 1.0, round(0.4 * V6E.bytes_per_second), 0).against(peaks)
    links = Finding("links along model", None, "", {"link_share": 0.9, "hop_seconds": 2e-6})
    report.add("host", [Finding("roofline", None, str(peaks)), reading, links])
    file.write_text(json.dumps(report.as_json()), encoding="utf-16")  # as PowerShell would save it

    words = llama_8b, "-tp", 4, "--concurrency", 1, "--json"
    fitted, measured = (
        plan(*words, "--tpu", "v6e-4", *more)[1]["pools"][0] for more in ((), ("--selftest", file))
    )
    changed = measured["prediction"]["constants"].items() - fitted["prediction"]["constants"].items()
    assert dict(changed) == pytest.approx({"hbm_share": 0.4, "link_share": 0.9, "hop_seconds": 2e-6})
    assert measured["expected"]["tpot_seconds"] > 1.3 * fitted["expected"]["tpot_seconds"]
    assert "did not run on v5e" in plan(*words, "--tpu", "v5e-4", "--selftest", file)[2]
    file.write_text("[1]")
    assert (
        "is not what `podline selftest --json` writes"
        in plan(*words, "--tpu", "v6e-4", "--selftest", file)[2]
    )


def test_a_request_does_not_wait_for_its_own_prompt_twice(llama_8b):
    model = model_of(llama_8b, tpu="v6e-4", tensor_parallel_size=4)
    few, many = (model.predict(Lengths(6000, count), 1) for count in (8, 800))
    assert few.next_token.total() == pytest.approx(many.next_token.total(), rel=0.05)


def test_two_pools_are_no_faster_than_their_prefill_or_their_links(plan, llama_8b):
    pools = "--tpu", "v6e-4", "-tp", 4, "--decode", "replicas=1", "--input-len", 2000, "--output-len", 2
    rates = []
    for replicas in 1, 400:
        _, report, _ = plan(llama_8b, *pools, "--prefill", f"replicas={replicas}", "--price", 1, "--json")
        prefill, decode = (pool["expected"] for pool in report["pools"])
        rates.append(decode["output_tokens_per_second"])
        assert rates[-1] <= replicas * prefill["output_tokens_per_second"] * 1.001
        dollars = 4 * (replicas + 1) * 1e6 / 3600 / rates[-1]
        assert decode["dollars_per_million_output_tokens"] == pytest.approx(dollars)
    assert rates[1] / 2 * 2000 * 128 * 1024 == pytest.approx(CONSTANTS.transfer_bytes_per_second, rel=0.01)


@pytest.mark.slow
def test_auto_keeps_the_longest_context_and_a_slow_prefill_pool_is_plotted(plan, tmp_path):
    folder = save_config(tmp_path, LLAMA_8B, max_position_embeddings=131072)
    lengths = "--input-len", 128, "--output-len", 128
    _, report, _ = plan(folder, "--tpu", "v6e-8", "--max-model-len", "auto", *lengths, "--json")
    assert report["pools"][0]["max_model_len"] == 131072
    workload = "--input-len", 8192, "--output-len", 8, "--request-rate", 1, "--tpot", 0.008
    status, text, _ = plan(folder, "--tpu", "v6e-4", "-tp", 4, "-pp", 1, "--max-model-len", 16384, *workload)
    assert status == 0 and "--prefill replicas=1" in text
