"""Mistakes that end start-up before Ray is started, with the cause and no traceback."""

import json
import shutil
import signal
import socket

import pytest
from safetensors.numpy import load_file, save_file

from podline.cluster.cli.main import main
from podline.runner.errors import SetupError
from podline.workers.host.address import free_port


@pytest.fixture
def refusal(capsys):
    def serve(*words):
        handlers = {
            number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        }
        try:
            assert main(["serve", "--port", str(free_port()), *map(str, words)]) == 1
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        said = capsys.readouterr()
        assert "Starting Ray" not in said.out and "Traceback" not in said.err
        return said.err

    return serve


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--enable-prompt-embeds", "--enable-prompt-embeds is not supported"),
        ("--dtype float16", "bfloat16"),
        ("-pp 4", "more than the model's 3 layers"),
        ("-tp 3", "These sizes can: 1, 2, 4"),
        ("-tp 2 --hosts-per-stage 4", "among 4 hosts"),
        ("--max-model-len 513", "512 positions"),
        ("--num-gpu-blocks-override 8", "too few pages"),
        ("--prefill replicas=1", "--decode"),
        (
            '--speculative-config {"method":"medusa","num_speculative_tokens":2}',
            "'eagle3', 'dflash' or 'mtp'",
        ),
    ],
)
def test_bad_flags(refusal, tiny_model, flags, cause):
    assert cause in refusal(tiny_model, *flags.split())


def test_an_adapter_that_is_none(refusal, tiny_model):
    said = refusal(tiny_model, "--enable-lora", "--lora-modules", f"sql={tiny_model}")
    assert "'sql'" in said and "adapter_config.json" in said


def test_an_unknown_model(refusal, tmp_path):
    assert "no folder" in refusal(tmp_path / "nothing")
    assert "neither a folder nor a model" in refusal("not/a/model")


def test_a_taken_port(refusal, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(tiny_model, "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["OPTForCausalLM"]}, "OPTForCausalLM is not supported"),
        ({"architectures": ["FalconH1ForCausalLM"], "model_type": "falcon_h1"}, "it needs Mamba-2"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 97}, "has the shape"),
        ({"num_hidden_layers": 2}, "model.layers.2"),
    ],
)
def test_a_config_that_cannot_be_served(refusal, model, change, cause):
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | change))
    assert cause in refusal(model, "--max-model-len", 128)


def test_a_damaged_checkpoint(refusal, model):
    weights = model / "model.safetensors"
    tensors = load_file(weights)
    del tensors["model.norm.weight"]
    save_file(tensors, weights)
    assert "lacks the tensor model.norm.weight" in refusal(model)
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors is damaged" in refusal(model)
    weights.unlink()
    assert "model.safetensors is missing" in refusal(model)


def test_too_little_memory(start_cluster):
    with pytest.raises(SetupError, match="Too little memory"), start_cluster(gpu_memory_utilization=1e-6):
        pass
