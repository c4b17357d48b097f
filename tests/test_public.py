"""All that docs/api.md calls public, as it was released. Entries here are added, and never changed."""

import importlib
import inspect
import json
import shlex
from importlib.metadata import entry_points

import pytest
import yaml

from podline.cluster.cli.flags import config_from, parse_command
from podline.cluster.config.parsing import parse_config
from podline.cluster.config.serve import Scale

NAMES = {
    "podline.cluster.application.build_app": "settings",
    "podline.cluster.grpc_api.add_servicer": "servicer server",
    "podline.cluster.training.update_weights": (
        "url weights admin_key revision folder names transpose timeout hold_timeout model"
    ),
    "podline.cluster.training.UpdateFailed": "message status",
}
MESSAGES = "GenerateRequest GenerateResponse"
# Each key with a value that is not its default.
KEYS = yaml.safe_load("""
served-model-name: [one, two]
tokenizer: org/tokenizer
chat-template: template.jinja
default-chat-template-kwargs: {think: false}
generation-config: vllm
override-generation-config: {temperature: 0.5}
hf-overrides: {rope_theta: 500}
enable-auto-tool-choice: true
tool-call-parser: hermes
tool-strict-level: parameter
reasoning-parser: qwen3
reasoning-config: {reasoning_end_str: Enough.</think>}
structured-outputs-config: {backend: xgrammar}
enable-prompt-tokens-details: true
enable-force-include-usage: true
enable-request-id-headers: true
return-tokens-as-token-ids: true
allowed-origins: ["https://one.example", "https://two.example"]
stream-interval: 2
enable-prefix-caching: false
enable-chunked-prefill: false
async-scheduling: false
scheduling-policy: priority
long-prefill-token-threshold: 64
enable-lora: true
max-loras: 2
max-lora-rank: 32
max-logprobs: 5
logprobs-mode: raw_logits
revision: v1
dtype: float32
kv-cache-dtype: int8
quantization: int8
seed: 7
max-model-len: 128
max-num-seqs: 8
max-num-batched-tokens: 256
block-size: 32
gpu-memory-utilization: 0.5
kv-cache-memory-bytes: 1000000
num-gpu-blocks-override: 100
pipeline-parallel-size: 2
tensor-parallel-size: 4
data-parallel-size: 3
enable-expert-parallel: true
hosts-per-stage: 2
tpu: v6e-16
speculative-config: {method: ngram, num_speculative_tokens: 3}
allowed-media-domains: [one.example, two.example]
allowed-local-media-path: /pictures
limit-mm-per-prompt: {image: 2}
mm-processor-kwargs: {max_pixels: 1000}
encoder-cache-size: 512
enforce-eager: true
bucket-gap: 128
kernels: plain
compile-cache: /cache
placement-timeout: 1.5
startup-timeout: 2.5
step-timeout: 3.5
failure-timeout: 4.5
kv-transfer-timeout: 5.5
host: 0.0.0.0
port: 8001
grpc-port: 9000
address: auto
api-key: [first, second]
admin-key: third
prefill-threshold: 8
ingress-replicas: 2
routing: round-robin
max-queued-requests: 9
recovery-timeout: 6.5
drain-timeout: 7.5
upscale-delay: 8.5
downscale-delay: 9.5
finish-timeout: 10.5
probe-interval: 11.5
database: sqlite:///state.db
fresh: true
""")
POOL = (
    "replicas=1:2,pp=2,tp=4,dp=3,hosts=5,tpu=v6e-8,"
    "max-num-seqs=6,max-num-batched-tokens=7,num-gpu-blocks-override=8"
)


def parsed(line):
    return parse_command(shlex.split(line))


def config_in(line):
    return config_from(parsed(line).flags, print)


def as_flag(key, value):
    if isinstance(value, bool):
        return [f"--{key}" if value else f"--no-{key}"]
    items = value if isinstance(value, list) else [value]
    return [f"--{key}", *(json.dumps(item) if isinstance(item, dict) else str(item) for item in items)]


@pytest.fixture(params=["serve", "plan", "file", "underscores", "build_app"])
def config_of(request, tmp_path):
    """The config that some settings give, in each of the ways that they can be written."""

    def read(settings):
        if request.param == "underscores":
            settings = {key.replace("-", "_"): value for key, value in settings.items()}
        if request.param == "build_app":
            return parse_config({"model": "org/model"} | settings)
        if request.param in ("file", "underscores"):
            (tmp_path / "config.yaml").write_text(yaml.safe_dump({"model": "org/model"} | settings))
            return config_in(f"serve --config {tmp_path / 'config.yaml'}")
        flags = shlex.join(word for pair in settings.items() for word in as_flag(*pair))
        return config_in(f"{request.param} org/model {flags}")

    return read


@pytest.mark.parametrize("path", NAMES)
def test_a_name_is_where_it_was_with_its_arguments(path):
    module, _, name = path.rpartition(".")
    arguments, released = (
        inspect.signature(getattr(importlib.import_module(module), name)),
        NAMES[path].split(),
    )
    assert list(arguments.parameters)[: len(released)] == released


def test_the_grpc_messages_are_where_they_were():
    module = importlib.import_module("podline.cluster.generate_pb2")
    assert all(
        getattr(module, name).DESCRIPTOR.full_name == f"podline.v1.{name}" for name in MESSAGES.split()
    )
    methods = module.DESCRIPTOR.services_by_name["Podline"].methods_by_name
    assert {"Generate", "GenerateStream"} <= set(methods)


def test_the_command_is_installed():
    (script,) = set(entry_points(group="console_scripts", name="podline"))
    assert script.load()(["status", "--nonsense"]) == 1


def test_every_flag_and_key_keeps_its_value(config_of):
    config = config_of(KEYS)
    assert config.model == "org/model"
    expected = KEYS | {"ingress-replicas": Scale(least=2, most=2)}
    assert {key: getattr(config, key.replace("-", "_")) for key in KEYS} == expected


def test_the_flags_and_keys_with_a_syntax_of_their_own(config_of):
    config = config_of({"replicas": "2:4", "enable-lora": True, "lora-modules": ["a=/a", "b=org/b"]})
    assert config.replicas.model_dump() == {"least": 2, "most": 4}
    assert [(module.name, module.path) for module in config.lora_modules] == [("a", "/a"), ("b", "org/b")]
    config = config_of({"prefill": POOL, "decode": POOL})
    for pool in (config.prefill, config.decode):
        assert list(pool.model_dump().values())[:9] == [{"least": 1, "most": 2}, 2, 4, 3, 5, "v6e-8", 6, 7, 8]


def test_the_short_flags_and_the_other_commands():
    config = config_in("serve m -pp 2 -tp 4 -dp 3")
    assert (config.pipeline_parallel_size, config.tensor_parallel_size, config.data_parallel_size) == (
        2,
        4,
        3,
    )
    plan, status = parsed("plan m --json --emit out"), parsed("status http://host:1 --api-key key")
    assert (plan.json, str(plan.emit), status.url, status.api_key) == (True, "out", "http://host:1", "key")
    apply = parsed("apply next.yaml --url http://host:1 --dry-run")
    assert (str(apply.file), apply.url, apply.dry_run, parsed("undo --url u").url) == (
        "next.yaml",
        "http://host:1",
        True,
        "u",
    )
    assert parsed("selftest").command == "selftest"
