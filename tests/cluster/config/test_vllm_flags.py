"""vLLM's command lines, with one word changed."""

import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from podline.cluster.cli.flags import config_from
from podline.cluster.config.parsing import FIELDS, flag_of, parse_config, serve_parser
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import Scale
from podline.cluster.config.vllm_flags import REFUSED, SYNONYMS, WITHOUT_EFFECT
from podline.runner.errors import SetupError
from support.flag_tables import flag_tables
from support.models import REAL_MODEL
from support.tpu import LLAMA_8B, save_config

PAGE = Path(__file__).parents[3] / "docs/vllm.md"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


def read(line):
    said = []
    return config_from(shlex.split(line), said.append), said


def test_every_flag_of_vllm_is_in_exactly_one_class():
    theirs = serve_parser().vllm_defaults.keys() - {"model_tag", "config"}
    assert Counter([*(FIELDS.keys() & theirs), *SYNONYMS, *WITHOUT_EFFECT, *REFUSED]) == Counter(theirs)


def test_the_docs_have_the_tables():
    assert flag_tables() in PAGE.read_text(), "Run `make docs`."


@pytest.mark.parametrize(
    ("line", "meaning", "idle"),
    [
        ("--model m --download-dir /models --seed 42", {"download_dir": "/models", "seed": 42}, ""),
        (
            "m --trust-remote-code --max-model-len 2k --disable-log-stats",
            {"trust_remote_code": True, "max_model_len": 2000},
            "--disable-log-stats",
        ),
        (
            "m --max-model-len auto --no-enable-log-requests --uvicorn-log-level warning",
            {"max_model_len": "auto"},
            "--enable-log-requests, --uvicorn-log-level",
        ),
        (
            "m --max-model-len=-1 --max_num_batched_tokens 1K",
            {"max_model_len": "auto", "max_num_batched_tokens": 1024},
            "",
        ),
        (
            "m --speculative-config.method ngram --speculative_config.num_speculative_tokens=3",
            {"speculative_config": NGRAM},
            "",
        ),
        (
            "m --spec-method ngram --spec-tokens 3",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": "3"}},
            "",
        ),
        (
            "m --load-format safetensors --tokenizer-mode auto --distributed-executor-backend ray",
            {"load_format": "safetensors"},
            "--distributed-executor-backend",
        ),
        (
            "m --load-format dummy -q int8 -ep -asc 2",
            {
                "load_format": "dummy",
                "quantization": "int8",
                "enable_expert_parallel": True,
                "ingress_replicas": Scale(least=2, most=2),
            },
            "",
        ),
        (
            "m --root-path /llm --api-key a b --api-key c.d",
            {"root_path": "/llm", "api_key": ["a", "b", "c.d"]},
            "",
        ),
        ("""m --allowed-origins '["https://a.example"]'""", {"allowed_origins": ["https://a.example"]}, ""),
        (
            "m --disable-prefix-caching --dtype float",
            {"enable_prefix_caching": False, "dtype": "float32"},
            "",
        ),
        (
            "m --speculative-config.method ngram --speculative-config.num-speculative-tokens 3",
            {"speculative_config": NGRAM},
            "",
        ),
        ("m --download-dir None --speculative-config None --quantization ''", {}, ""),
        ("m --language-model-only", {"limit_mm_per_prompt": {"image": 0}}, ""),
        (
            "m -O3 --cpu-offload-gb 0 --convert none",
            {},
            "--optimization-level, --cpu-offload-gb, --convert",
        ),
    ],
)
def test_a_line_means_what_it_does_to_vllm(line, meaning, idle):
    config, said = read(line)
    assert config.model_dump() == parse_config({"model": "m"} | meaning).model_dump()
    assert said == [f"These flags have no effect here: {idle}"] * bool(idle)


def test_one_message_names_every_flag_at_fault_and_what_to_do():
    line = "m --attention-backend FLASHINFER --cpu-offload-gb 4 --max-modle-len 512 --port 0 --convert embed"
    with pytest.raises(SetupError) as refusal:
        read(line)
    lines = str(refusal.value).splitlines()
    assert lines[:4] == [
        "There is no flag --max-modle-len. The nearest is --max-model-len.",
        *(
            f"{flag_of(name)} is not supported. {REFUSED[name]}"
            for name in ("attention_backend", "cpu_offload_gb", "convert")
        ),
    ]
    assert len(lines) == 5 and lines[4].startswith("--port: ")


def test_a_flag_wins_over_a_file_under_either_name_and_two_names_in_one_line_are_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("shutdown-timeout: 300")
    assert read(f"m --config {tmp_path}/config.yaml")[0].drain_timeout == 300
    assert read(f"m --config {tmp_path}/config.yaml --drain-timeout 5")[0].drain_timeout == 5
    with pytest.raises(SetupError, match="--shutdown-timeout and --drain-timeout set the same thing"):
        read("m --shutdown-timeout 1 --drain-timeout 5")


def test_a_serve_config_takes_the_same_keys():
    said = []
    keys = {"model": "m", "max-model-len": "2K", "disable_log_stats": True, "spec-method": "ngram"}
    config = parse_config(keys, said.append)
    assert (config.max_model_len, config.speculative_config) == (2048, {"method": "ngram"})
    assert said == ["These flags have no effect here: --disable-log-stats"]
    with pytest.raises(SetupError, match=r"--ssl-keyfile is not supported\. Put a proxy"):
        parse_config({"model": "m", "ssl-keyfile": "key.pem"})


def test_downloads_go_to_the_download_dir(tmp_path):
    source = Pools.of(read(f"--model {REAL_MODEL} --download-dir {tmp_path}")[0]).generating.source
    assert source.folder().is_relative_to(tmp_path) and source.missing_files() == ["model.safetensors"]


def test_auto_is_the_longest_sequence_that_fits(tmp_path):
    def length(**settings):
        config = parse_config({"model": save_config(tmp_path, LLAMA_8B), "max_model_len": "auto"} | settings)
        return Pools.of(config).generating.limits.max_model_len

    assert length(tpu="v6e-8") == 131072
    assert 65536 <= length(tpu="v6e-1") < 131072
    assert length(tpu="v6e-8", num_gpu_blocks_override=101, block_size=16) == 1536


@pytest.mark.parametrize(("words", "shown"), [("--version", "podline 0."), ("serve --help", "--load-format")])
def test_help_and_version_import_nothing_that_is_slow(words, shown):
    command = [sys.executable, "-X", "importtime", "-m", "podline.cluster.cli", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert shown in done.stdout and "pydantic" in imported
    assert not imported & {"vllm", "torch", "jax", "ray", "transformers"}
