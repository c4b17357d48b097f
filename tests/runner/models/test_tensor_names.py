"""What the loader asks a checkpoint for, against what transformers would save."""

import copy
import functools
import re
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

from podline.runner.config import StageConfig
from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.loading.files import Files
from podline.runner.loading.naming import WantedNames
from podline.runner.models.audit import audit, tensors_of
from podline.runner.models.families import parse_model_config
from support import kimi_k3
from support.families import FULL_SIZE, INT4_EXPERTS, MXFP4, TINY_FAMILIES
from support.four_bits import FORMATS
from support.models import config_of, save_tiny_model
from support.stages import LIMITS
from support.tpu import LLAMA_8B

DTYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}
QUICK = ("mixtral-8x7b", "gemma-3-27b", "gemma-4-e2b", "gemma-4-26b", "mistral-small-3.2")


def as_saved(raw):
    """Tensors without numbers, under the names that transformers gives them in a file."""
    if raw["architectures"][0].startswith("KimiK3"):
        shapes = kimi_k3.shapes(raw["text_config"])
        return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    kind = getattr(transformers, raw["architectures"][0].replace("KimiK25", "Kimi_K25"))
    with torch.device("meta"):
        reference = kind(kind.config_class(**copy.deepcopy(raw)))
    return revert_weight_conversion(reference, reference.state_dict())


def assert_asks_for_exactly(tensors, raw, folder):
    """The audit names what is missing, misshapen or unused. Only what no logit depends on may be spare."""
    model, checkpoint = parse_model_config(raw), Checkpoint(folder, files=["any"], reader=Headers(tensors))
    audit(checkpoint, model)
    asked = tensors_of(
        StageConfig(model, range(model.layers), replace(LIMITS, image_tokens=1, page_size=128))
    )
    wanted = WantedNames([*asked, *(model.tied_tensors or ())], model.naming)
    left_out = [name for name in tensors if name not in wanted]
    spare = r"g_idx|weight_shape|input_(global_)?scale" + r"|vision_|projector|patch_merge" * (
        not model.vision
    )
    assert [name for name in left_out if not re.search(spare, name)] == []


class Headers(Files):
    def __init__(self, tensors):
        super().__init__("a header")
        self._tensors = tensors

    def header(self, name):
        return {
            name: {"shape": tensor.shape, "dtype": DTYPES[tensor.dtype], "data_offsets": [0]}
            for name, tensor in self._tensors.items()
        }, 0


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FULL_SIZE]
)
def test_names_and_shapes_at_full_size(name, tmp_path):
    assert_asks_for_exactly(as_saved(FULL_SIZE[name]), FULL_SIZE[name], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "gpt-oss"])
def test_names_and_shapes_of_4_bit_checkpoints_at_full_size(name, tmp_path):
    settings, pack = FORMATS[name](128)
    tensors, like = as_saved(LLAMA_8B), functools.cache(lambda shape: pack(torch.randn(shape))[0])
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        tensors |= {key.replace("weight", part): each for part, each in like(tensors.pop(key).shape).items()}
    assert_asks_for_exactly(tensors, LLAMA_8B | {"quantization_config": settings}, tmp_path)


@pytest.mark.slow
def test_names_and_shapes_of_kimi_k25_as_published(tmp_path):
    raw, tensors = FULL_SIZE["kimi-k2.5"], as_saved(FULL_SIZE["kimi-k2.5"])
    like = functools.cache(lambda shape: FORMATS["compressed int4"](32)[1](torch.randn(shape))[0])
    for key in [key for key in tensors if ".mlp.experts." in key]:
        tensors |= {key.replace("weight", part): each for part, each in like(tensors.pop(key).shape).items()}
    assert_asks_for_exactly(tensors, raw | {"text_config": raw["text_config"] | INT4_EXPERTS}, tmp_path)


def test_names_and_shapes_of_gpt_oss_as_published(tmp_path):
    """transformers' class for these experts holds their bytes, which it saves in blocks with a scale each."""
    raw, tensors = FULL_SIZE["gpt-oss-120b"], as_saved(FULL_SIZE["gpt-oss-120b"])
    with torch.device("meta"):
        experts = Mxfp4GptOssExperts(transformers.GptOssConfig())
    for key in [key for key in tensors if key.endswith("_proj")]:
        del tensors[key]
        blocks = getattr(experts, key.rpartition(".")[2]).unflatten(-1, (-1, 16))
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": blocks[..., 0]}
    assert_asks_for_exactly(tensors, raw | MXFP4, tmp_path)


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
