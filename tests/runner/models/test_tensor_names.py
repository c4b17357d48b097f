"""What the loader asks a checkpoint for, against what transformers would save."""

import copy
import re

import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion

from podline.runner.config import StageConfig
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.models.audit import audit, tensors_of
from podline.runner.models.families import parse_model_config
from support.families import FULL_SIZE, TINY_FAMILIES
from support.models import config_of, save_tiny_model
from support.stages import LIMITS

MANY_TENSORS = ("deepseek-v2", "deepseek-v3", "qwen3-30b-a3b")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in MANY_TENSORS)) for name in FULL_SIZE]
)
def test_names_and_shapes_at_full_size(name):
    raw = FULL_SIZE[name]
    kind = getattr(transformers, raw["architectures"][0])
    with torch.device("meta"):
        reference = kind(kind.config_class(**copy.deepcopy(raw)))
    saved = revert_weight_conversion(reference, reference.state_dict())

    model = parse_model_config(raw)
    spare = [*model.spare_tensors, *[f"{model.head}.weight"] * model.tied_embeddings]
    expected = {
        key: tuple(tensor.shape)
        for key, tensor in saved.items()
        if not any(re.fullmatch(p, key) for p in spare)
    }
    assert tensors_of(StageConfig(model, range(model.layers), LIMITS)) == expected


def test_a_missing_misshapen_or_unexpected_tensor_is_named(tmp_path):
    folder = save_tiny_model(tmp_path, **TINY_FAMILIES["deepseek-v3"])
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.2.mlp.experts.7.up_proj.weight"
    ninth = name.replace("7", "8")
    for changed, named in [
        ({key: tensor for key, tensor in tensors.items() if key != name}, f"lacks the tensor {name}"),
        (tensors | {name: tensors[name][1:]}, f"{name} has the shape"),
        (tensors | {ninth: tensors[name]}, f"such as {ninth}"),
    ]:
        save_file(changed, folder / "model.safetensors")
        with pytest.raises(SetupError, match=named):
            audit(Checkpoint(folder), config_of(folder))
