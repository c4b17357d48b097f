"""Each key and tensor of an adapter: the logits follow PEFT, or it is refused by name."""

import dataclasses
import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from podline.cluster.config.serve import LoraModule
from podline.cluster.config.vetting import vet_adapter
from podline.runner.config import LoraConfig
from podline.runner.errors import SetupError
from podline.runner.lora.adapter import CONFIG_FILE, WEIGHTS_FILE
from podline.workers.sources.adapter_files import fetch_adapter
from support.adapters import load, save_adapter
from support.models import random_prompt
from support.stages import Ring
from support.tpu import pools_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT, BASE = random_prompt(0, 12), "base_model.model"
STARTS = [
    False,
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
    "pissa",
    "pissa_niter_4",
    "olora",
    "corda",
    "loftq",
]
# For PEFT's keys that are no switch. An upgrade that brings a new one has it set to true here.
OTHER_VALUES = {
    "alpha_pattern": [{"q_proj": 1}, {"layers.1.*": 20}],
    "auto_mapping": [{"base_model_class": "LlamaForCausalLM"}],
    "base_model_name_or_path": ["org/model"],
    "bias": ["all", "lora_only"],
    "astra_config": [{"verbose": True}],
    "corda_config": [{"corda_method": "ipm"}],
    "loftq_config": [{"loftq_bits": 4}],
    "lora_ga_config": [{"direction": "ArB2r"}],
    "eva_config": [{"rho": 2.0}],
    "exclude_modules": [["q_proj"], ".*1.*", ["k_proj"]],
    "init_lora_weights": STARTS,
    "layers_pattern": [],  # PEFT takes it only with layers_to_transform.
    "layers_to_transform": [[0], 1, [0, 1, 2]],
    "lora_alpha": [3],
    "lora_dropout": [0.5],
    "megatron_config": [],  # PEFT would import Megatron.
    "megatron_core": ["other"],
    "peft_type": ["IA3"],
    "peft_version": ["0.1.0"],
    "qalora_group_size": [8],
    "r": [2],
    "rank_pattern": [{"q_proj": 2}],
    "revision": ["main"],
    "runtime_config": [],  # It is never saved.
    "target_modules": [["q_proj"], ".*0.*_proj", ["q_proj", "v_proj", "o_proj"]],
    "task_type": ["FEATURE_EXTRACTION"],
}


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    return save_adapter(tiny_model, tmp_path_factory.mktemp("adapter"), 4, ["q_proj", "v_proj"])


@pytest.fixture(scope="module")
def refusal_of(tiny_model):
    """Why an adapter is refused. If it isn't, its logits are compared with PEFT's."""
    spec, ring = (
        pools_of(str(tiny_model), enable_lora=True).generating,
        Ring(tiny_model, lora=LoraConfig(1, 16)),
    )

    def check(folder):
        try:
            task = vet_adapter(LoraModule(name="odd", path=str(folder)), spec)
        except SetupError as error:
            return str(error)
        ring.stages[0].adapters.add(task.id, fetch_adapter(task.source, spec))
        with torch.no_grad():
            expected = peft.PeftModel.from_pretrained(load(tiny_model), folder)(
                torch.tensor([PROMPT])
            ).logits[0, -1]
        np.testing.assert_allclose(ring.generate(PROMPT, 1, adapter=task.id)[1][0], expected, atol=5e-4)
        return None

    return check


@pytest.mark.parametrize(
    "key", [*(field.name for field in dataclasses.fields(peft.LoraConfig)), "of_a_later_peft"]
)
def test_each_key(original, refusal_of, tmp_path, key):
    folder, config = (
        shutil.copytree(original, tmp_path / "odd"),
        json.loads((original / CONFIG_FILE).read_text()),
    )
    for value in OTHER_VALUES.get(key, [not config.get(key)]):
        (folder / CONFIG_FILE).write_text(json.dumps(config | {key: value}))
        assert key in (refusal_of(folder) or key), value


def test_one_that_changes_its_base_is_told_how_to_convert(original, refusal_of, tmp_path):
    folder, config = (
        shutil.copytree(original, tmp_path / "odd"),
        json.loads((original / CONFIG_FILE).read_text()),
    )
    (folder / CONFIG_FILE).write_text(json.dumps(config | {"init_lora_weights": "pissa"}))
    assert "path_initial_model_for_weight_conversion" in refusal_of(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.embed_tokens.weight",
        "lm_head.weight",
        "lm_head.base_layer.weight",
        "model.layers.0.self_attn.q_proj.base_layer.weight",
    ],
)
def test_a_tensor_of_the_base_is_taken_only_if_it_is_the_bases(
    original, tiny_model, refusal_of, tmp_path, name
):
    folder, own = shutil.copytree(original, tmp_path / "odd"), load_file(original / WEIGHTS_FILE)
    base, stored = (
        load_file(tiny_model / "model.safetensors")[name.replace(".base_layer", "")],
        f"{BASE}.{name}",
    )
    one_row_off = torch.cat([base[:-1], base[-1:] + 0.01])
    for tensor in (one_row_off, torch.cat([base, base[:1]]), base):
        save_file(own | {stored: tensor}, folder / WEIGHTS_FILE)
        assert refusal_of(folder) is None if tensor is base else f"{stored} differs" in refusal_of(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.base_layer.bias",
        "model.layers.0.self_attn.q_proj.lora_B.bias",
        "model.layers.0.self_attn.q_proj.lora_magnitude_vector",
        "model.norm.weight",
    ],
)
def test_any_other_tensor_is_named(original, refusal_of, tmp_path, name):
    folder = shutil.copytree(original, tmp_path / "odd")
    save_file(load_file(original / WEIGHTS_FILE) | {f"{BASE}.{name}": torch.ones(64)}, folder / WEIGHTS_FILE)
    assert name in refusal_of(folder)
