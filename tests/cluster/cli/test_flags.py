"""Flags and config files, as people type them."""

import pickle
import subprocess
import sys

import pytest

from podline.cluster.cli.flags import config_from
from podline.cluster.config import parsing
from podline.cluster.config.pools import Pools
from podline.cluster.config.serve import LoraModule, PoolOptions, Scale
from podline.runner.errors import SetupError
from support.architectures import ARCHITECTURES, save_architecture

CLEAN = """\
model: org/model
port: 8001
max-model-len: 4096
gpu-memory-utilization: 0.85
enable-prefix-caching: false
replicas: 1:4
served-model-name:
  - llama
  - chat
override-generation-config:
  temperature: 0.5
"""
FLAGS = (
    "org/model --port 8001 --max-model-len 4096 --gpu-memory-utilization 0.85 --no-enable-prefix-caching "
    '--replicas 1:4 --served-model-name llama chat --override-generation-config {"temperature":0.5}'
)


def from_flags(line):
    return config_from(line.split(), print)


@pytest.fixture
def from_file(tmp_path):
    def read(content, flags=""):
        (path := tmp_path / "config.yaml").write_bytes(content.encode() if type(content) is str else content)
        return from_flags(f"--config {path} {flags}")

    return read


def test_flags_give_typed_values():
    config = from_flags(FLAGS)
    assert (config.model, config.port, config.max_model_len) == ("org/model", 8001, 4096)
    assert (config.gpu_memory_utilization, config.enable_prefix_caching) == (0.85, False)
    assert config.replicas == Scale(least=1, most=4)
    assert config.served_model_name == ["llama", "chat"]
    assert config.override_generation_config == {"temperature": 0.5}


def as_text(values):
    return {name: str(value) for name, value in values.items()}


def test_our_own_flags_are_read_without_vllm_as_they_are_with_it():
    lines = [
        FLAGS.split(),
        ["--model=m", "-pp", "2", "--api-key", "a", "--api-key", "b", "c", "--config", "f"],
    ]
    for name in parsing.FIELDS:
        is_switch = parsing.FIELDS[name].annotation is bool
        lines.append(["m", parsing.flag_of(name), *["12"] * (not is_switch)])
    for words in lines:
        ours, theirs = parsing._read_if_plainly_ours(words), parsing.serve_parser().read(words)
        assert as_text(ours[0]) == as_text(theirs.values)
    for words in ("m --max-model-len 2k", "m --max_num_seqs 2", "m --por 1", "m --port", "m n", "m -q int8"):
        assert parsing._read_if_plainly_ours(words.split()) is None


def test_flags_have_vllms_other_spellings():
    assert from_flags("m --max_model_len=64 -pp 2 -tp 4") == from_flags(
        "m --max-model-len 64 --pipeline-parallel-size 2 --tensor-parallel-size 4"
    )


SPELLINGS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "comments": "---\n# Модель\xa0№ 1\n" + CLEAN.replace("\n", "  # why: because\n"),
    "underscores": CLEAN.replace("max-model-len", "max_model_len").replace("-generation-", "_generation_"),
    "quoted numbers": CLEAN.replace("4096", '"4096"').replace("0.85", "'0.85'").replace("0.5", '"0.5"'),
    "short numbers": CLEAN.replace("0.85", ".85").replace("0.5", "5e-1"),
    "sizes": CLEAN.replace("4096", "4K"),
    "dotted": CLEAN.replace("config:\n  temperature", "config.temperature"),
    "negated": CLEAN.replace("enable-prefix-caching: false", "no-enable-prefix-caching: true"),
    "vllm's other keys": CLEAN
    + "disable-log-stats: true\ncpu-offload-gb: 0\ncompilation-config: {mode: 0}\n",
    "capitals": CLEAN.replace("false", "False"),
    "json as text": CLEAN.replace("\n  temperature: 0.5", """ '{"temperature": 0.5}'"""),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_means_what_its_flags_mean(from_file, spelling):
    assert from_file(SPELLINGS[spelling]) == from_flags(FLAGS)


def test_flags_win_over_the_file(from_file):
    config = from_file(CLEAN, "other/model --max_model_len 128")
    assert (config.model, config.max_model_len, config.port) == ("other/model", 128, 8001)


@pytest.mark.parametrize("text", ["1234567", "0123", "12e4567", "1.10", "no", "2025-01-31"])
def test_text_that_looks_like_something_else_stays_text(from_file, text):
    config = from_file(f"model: m\nrevision: {text}\napi-key: {text}\nserved-model-name: [{text}]")
    assert (config.revision, config.api_key, config.served_model_name) == (text, [text], [text])


def test_quotes_count_in_a_templates_variables(from_file):
    config = from_file("model: m\ndefault-chat-template-kwargs: {think: false, year: '2025', depth: 2, a: b}")
    assert config.default_chat_template_kwargs == {"think": False, "year": "2025", "depth": 2, "a": "b"}


def test_an_adapter_is_a_pair_json_or_a_mapping(from_file):
    config = from_flags('m --enable-lora --lora-modules a=/x=1 {"name":"b","path":"org/b"}')
    assert config.lora_modules == [LoraModule(name="a", path="/x=1"), LoraModule(name="b", path="org/b")]
    assert config == from_file("model: m\nenable-lora: true\nlora-modules: [a=/x=1, {name: b, path: org/b}]")


def test_a_pool_is_a_line_or_a_mapping(from_file):
    config = from_file("model: m\nprefill: pp=2, max-num-seqs=8\ndecode:\n  replicas: 1:4\n  tp: 2")
    assert config == from_flags("m --prefill pp=2,max_num_seqs=8 --decode replicas=1:4,tp=2")
    assert config.prefill == PoolOptions(pp=2, max_num_seqs=8)
    assert config.decode == PoolOptions(replicas=Scale(least=1, most=4), tp=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: m\nmax-model-length: 1", "no option 'max-model-length'. The nearest is max-model-len"),
        ("model: m\nprefill: {replica: 1}\ndecode: tp=1", "no option 'replica'. The nearest is replicas"),
        ("model: m\nport: 1\nport: 2", "line 3: port is given twice"),
        ("model: m\nmax-model-len: 1\nmax_model_len: 2", "'max_model_len' is given twice"),
        ("model: m\nmax-model-len: true", "--max-model-len: .*'true'"),
        ("model: m\nport:", "--port: .*integer"),
        ("model: m\nhf-overrides: nonsense", "--hf-overrides: .*dictionary"),
        ("model: m\nport:\xa08001", "line 2: a no-break space"),
        ("model: m\nprefill:\n\tpp: 2", r"line 3: found character '\\t'"),
        ("```yaml\nmodel: m\n```", "line 1: found character '`'"),
        ("model: m  # café".encode("latin-1"), "is not UTF-8"),
        ("- model", "must hold `key: value` lines"),
        ("", "No model is given"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(from_file, content, message):
    with pytest.raises(SetupError, match=message):
        from_file(content)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cpu-offload-gb 4", "--cpu-offload-gb is not supported"),
        ("--enable_prompt_embeds", "--enable-prompt-embeds is not supported"),
        ("--speculative-config.method", "needs a value"),
        ("--allowed-origins [broken", "--allowed-origins: .*not valid JSON"),
        ("--model other", "given twice"),
        ("--max-model 64", "The nearest is --max-model-len"),
        ("--port 70000", "--port: .*65535, not '70000'"),
        ("--max-num-seqs 0", "--max-num-seqs: .*greater than 0"),
        ("--gpu-memory-utilization nan", "--gpu-memory-utilization: .*finite"),
        ("--dtype float16", "--dtype: .*'bfloat16'"),
        ("--replicas 4:1", "--replicas: expected MIN <= MAX"),
        ("--replicas many", "--replicas: expected N or MIN:MAX"),
        ("--prefill pp=2", "--prefill and --decode go together"),
        ("--prefill 2 --decode tp=1", "--prefill: expected key=value"),
        ("--hf-overrides {", "--hf-overrides"),
        ("--config /nowhere.yaml", "Could not read /nowhere.yaml"),
        ("--lora-modules a=/a", "needs --enable-lora"),
        ("--enable-lora --lora-modules /a", "expected NAME=PATH or JSON"),
        ("--enable-lora --lora-modules a=/a a=/b", "two adapters named 'a'"),
        ('--enable-lora --lora-modules {"name":"a","folder":"/a"}', "no option 'folder'"),
        ("--api-key k --admin-key k", "must differ from every --api-key"),
        ("second", "unexpected argument 'second'"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, message):
    with pytest.raises(SetupError, match=message):
        from_flags(f"m {flags}")


@pytest.mark.parametrize("option", ["api-key", "admin-key"])
@pytest.mark.parametrize("value", ["'hunter2", "hunter2: x", "{hunter2: x}"])
def test_no_message_repeats_a_key(from_file, option, value):
    with pytest.raises(SetupError) as refusal:
        from_file(f"model: m\n{option}: {value}")
    assert "hunter2" not in str(refusal.value)


def test_keys_stay_with_the_ingress():
    config = from_flags("m --api-key hunter2 --admin-key hunter22")
    assert b"hunter2" not in repr(config).encode() + pickle.dumps(config.pools())


@pytest.mark.slow
def test_the_command_reads_every_family_without_torch_as_it_would_with_it(tmp_path):
    folders = [save_architecture(tmp_path / name, name) for name in ARCHITECTURES]
    script = (
        "import sys, pickle; from podline.cluster.cli.main import do_without_torch; do_without_torch(); "
        "from podline.cluster.config.parsing import parse_config; "
        "from podline.cluster.config.pools import Pools; "
        "pools = [Pools.of(parse_config({'model': model})) for model in sys.argv[1:]]; "
        "sys.stdout.buffer.write(pickle.dumps([(each, each.notes) for each in pools]))"
    )
    without = pickle.loads(subprocess.check_output([sys.executable, "-c", script, *folders], timeout=300))
    pools = [Pools.of(from_flags(str(folder))) for folder in folders]
    assert without == [(each, each.notes) for each in pools]
