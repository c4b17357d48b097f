"""One output never mixes the answers of two models, or of flags that change them."""

import json
import shutil

import pytest

from podline.cluster.batch.ledger import Ledger
from podline.cluster.batch.lines import BatchRequest, Parser, read_lines
from podline.cluster.batch.rows import answer_row, differences
from podline.cluster.cli.main import main
from podline.cluster.config.made_with import AS_GIVEN, made_with
from podline.cluster.config.parsing import parse_config
from podline.cluster.config.serve import ServeConfig
from podline.cluster.control.launch import pools_of
from podline.cluster.offline.client import HttpAnswer
from podline.runner.errors import SetupError
from podline.workers.sources.source import ModelSource
from support.clusters.offline import jsonl, request, rows_of
from support.models import save_tiny_model

WORKED_OUT = """
    model revision load_format trust_remote_code tokenizer tokenizer_revision dtype kv_cache_dtype
    max_model_len runner generation_config tool_parser_plugin reasoning_parser_plugin lora_modules
"""
# These decide where, when and whether a request runs, or what is said around its answer.
CHANGE_NO_ANSWER = """
    served_model_name trust_request_chat_template enable_prompt_tokens_details enable_force_include_usage
    allowed_origins allowed_methods allowed_headers allow_credentials root_path disable_fastapi_docs tenants
    stream_interval enable_prefix_caching enable_chunked_prefill async_scheduling scheduling_policy
    long_prefill_token_threshold enable_lora max_loras max_lora_rank max_logprobs download_dir
    enable_request_id_headers max_num_seqs max_num_batched_tokens block_size gpu_memory_utilization
    kv_cache_memory_bytes num_gpu_blocks_override num_gpu_states_override kv_offloading_size
    kv_offloading_dir kv_offloading_dir_size pipeline_parallel_size tensor_parallel_size data_parallel_size
    enable_expert_parallel hosts_per_stage tpu speculative_config allowed_media_domains
    allowed_local_media_path limit_mm_per_prompt encoder_cache_size enforce_eager bucket_gap kernels
    compile_cache compile_cache_size placement_timeout startup_timeout step_timeout failure_timeout
    kv_transfer_timeout host port grpc_port address api_key require_api_key no_api_key admin_key
    otlp_traces_endpoint replicas prefill decode prefill_threshold ingress_replicas routing
    max_queued_requests recovery_timeout drain_timeout upscale_delay downscale_delay finish_timeout
    models database fresh probe_interval response_retention file_store batch_invariant
"""
# Format 1: an input, and the first row of its output, as 3dc8816 wrote it.
RELEASED_INPUT = b'{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi", "max_tokens": 1}}\n'
RELEASED_ROW = (
    b'{"id":"batch_req_0_0398c0de2cfc8734","custom_id":"a","response":{"status_code":200,'
    b'"request_id":"req_c1cb9c99432f4e2ca00668bc847dac39",'
    b'"body":{"object":"text_completion","choices":[{"index":0,"text":"!"}]}},"error":null}\n'
)


def record(model, **settings):
    config = parse_config({"model": str(model)} | settings)
    return made_with(config, pools_of(config))


def rows_for(source, made):
    with source.open("rb") as file:
        lines = list(read_lines(file))
    parsed = [(line, each) for line in lines if isinstance(each := Parser().parse(line), BatchRequest)]
    return [answer_row(line, each, HttpAnswer(200, b"{}"), made).text for line, each in parsed]


def test_every_flag_is_recorded_or_known_to_change_no_answer():
    classed = [*AS_GIVEN, *WORKED_OUT.split(), *CHANGE_NO_ANSWER.split()]
    assert sorted(classed) == sorted(ServeConfig.model_fields)


def test_only_what_changes_answers_changes_the_record(tiny_model, tmp_path):
    plain, copy = record(tiny_model), shutil.copytree(tiny_model, tmp_path / "copy")
    layout = {"pipeline_parallel_size": 2, "tensor_parallel_size": 2, "max_num_seqs": 3, "replicas": 2}
    spelled_out = {"dtype": "bfloat16", "max_model_len": int(plain["--max-model-len"]), "runner": "generate"}
    drafts = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
    assert record(copy, **layout, **spelled_out, **drafts) == plain
    (template := tmp_path / "template").write_text("{{ one }}")
    for settings, name in [
        ({"dtype": "float32"}, "--dtype"),
        ({"quantization": "int8"}, "--quantization"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"max_model_len": 64}, "--max-model-len"),
        ({"seed": 0}, "--seed"),
        ({"load_format": "dummy"}, "the model's weights"),
        ({"generation_config": "vllm"}, "--generation-config"),
        ({"override_generation_config": {"temperature": 0}}, "--override-generation-config"),
        ({"chat_template": str(template)}, "--chat-template"),
    ]:
        assert [each.partition(" (")[0] for each in differences(plain, record(copy, **settings))] == [name]
    first = record(copy, chat_template=str(template))
    template.write_text("{{ other }}")
    (copy / "generation_config.json").write_text('{"temperature": 0.1}')
    assert len(differences(first, record(copy, chat_template=str(template)))) == 2


def test_later_releases_know_the_same_files_by_the_same_digests(tmp_path):
    """If this fails, outputs that users have stored would no longer resume."""
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / name).write_text(name)
    assert ModelSource.find(str(tmp_path)).identity == "451cbe4cd2dd5f5837197bc9bdae336a3be87469"


def test_a_row_records_only_the_adapter_that_made_it(tmp_path):
    (source := tmp_path / "in").write_bytes(jsonl([request("a", model="sql"), request("b")]))
    made = {"weights": "1", "--lora-modules sql": "2", "--lora-modules poems": "3"}
    with source.open("rb") as file:
        (ledger := Ledger(file, "in")).take_in(rows_for(source, made), "out")
        assert not differences(ledger.made_with, made | {"--lora-modules poems": "4"})
        assert differences(ledger.made_with, made | {"--lora-modules sql": "4"})
        joined = [rows_for(source, made)[0], rows_for(source, {"weights": "5"})[1]]
        with pytest.raises(SetupError, match="line 2 was made with another model"):
            Ledger(file, "in").take_in(joined, "out")


def test_of_several_models_a_row_records_only_its_own(tiny_model, tmp_path):
    def several(**second):
        return record(tiny_model, models=[{"served_model_name": "a"}, {"served_model_name": "b"} | second])

    (source := tmp_path / "in").write_bytes(jsonl([request("1", model="a"), request("2", model="b")]))
    first, second = (json.loads(row)["made_with"] for row in rows_for(source, several()))
    assert not differences(first, several(seed=1)) and not differences(second, several(max_num_seqs=2))
    assert [each.partition(" (")[0] for each in differences(second, several(seed=1))] == ["the model b"]
    assert differences(first, record(tiny_model))


@pytest.mark.parametrize("is_finished", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_another_model_is_refused_and_the_output_left_as_it_is(tiny_model, tmp_path, capsys, is_finished):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_bytes(jsonl([request("a"), request("b")]))
    rows = b"".join(rows_for(source, record(tiny_model)))
    target.write_bytes(before := rows if is_finished else rows[:-20])
    other = save_tiny_model(tmp_path / "other", with_tokenizer=True, seed=1)
    assert main(["run-batch", str(other), "-i", str(source), "-o", str(target), "--seed", "3"]) == 1
    said = capsys.readouterr().err
    assert "the model's weights (then '" in said and "--seed (then the default, now '3')" in said
    assert target.read_bytes() == before


def test_an_output_of_the_first_format_resumes(run, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_bytes(RELEASED_INPUT + jsonl([request("b", stream=True)]))
    target.write_bytes(RELEASED_ROW)
    assert run(source, target)[1].endswith("all 2 rows: 1 succeeded, 1 failed.")
    assert target.read_bytes().startswith(RELEASED_ROW) and rows_of(RELEASED_ROW)[0]["custom_id"] == "a"
    source.write_bytes(source.read_bytes() + jsonl([request("c")]))
    with source.open("rb") as file:  # Rows with a record may follow those without.
        later = rows_for(source, made := {"weights": "1"})[-1]
        (ledger := Ledger(file, "in")).take_in([*target.read_bytes().splitlines(), later], "out")
    assert (ledger.done, ledger.made_with, json.loads(later)["made_with"]) == (3, made, made)
