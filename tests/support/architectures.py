"""A tiny checkpoint of every architecture, and its logits in transformers and in Podline."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from podline.runner.config import Limits
from support.families import TINY_FAMILIES, WINDOW
from support.images import Shown, picture, save_tiny_image_model
from support.models import TINY, VOCABULARY, config_of, random_prompt, randomize, save_tiny_model
from support.stages import Ring

_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
_TEXT = TINY_FAMILIES | {
    "llama": {},
    "mistral": {"family": "Mistral", "sliding_window": WINDOW},
    "qwen2": {"family": "Qwen2", **_WINDOWS},
    "qwen3": {"family": "Qwen3", **_WINDOWS},
}
_IMAGE = {"idefics3": "Idefics3", "qwen2.5-vl": "Qwen2_5_VL"}
_WRAPPED = {"gemma3-wrapped": "gemma3", "gemma4-wrapped": "gemma4"}
ARCHITECTURES = [*_TEXT, *_IMAGE, *_WRAPPED]
# For sweeps: a dense model and one with experts and latents in `make test`, and the rest in `make test-slow`.
SWEPT = [
    name if name in ("llama", "deepseek-v3") else pytest.param(name, marks=pytest.mark.slow)
    for name in ARCHITECTURES
]
_LIMITS = Limits(slots=1, step_tokens=128, max_model_len=128, max_logprobs=VOCABULARY)
_PROMPT = [token for token in random_prompt(0, 44) if token > 20]  # none that stands for an image


def save_architecture(folder, name):
    if name in _TEXT:
        return save_tiny_model(folder, **_TEXT[name])
    if name in _IMAGE:
        return save_tiny_image_model(folder, _IMAGE[name])
    text = TINY | _TEXT[_WRAPPED[name]]
    family = text.pop("family").removesuffix("Text")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = {"vision_config": sizes | {"image_size": 16, "patch_size": 1}} if family == "Gemma3" else {}
    config = getattr(transformers, f"{family}Config")(text_config=text, **vision)
    torch.manual_seed(0)
    randomize(getattr(transformers, f"{family}ForConditionalGeneration")(config)).save_pretrained(folder)
    return folder


def load_reference(folder):
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    auto = (
        transformers.AutoModelForImageTextToText
        if "Conditional" in architecture
        else transformers.AutoModelForCausalLM
    )
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").requires_grad_(
        False
    )


class Question:
    """One prompt for the checkpoints of an architecture, with an image if it takes one."""

    def __init__(self, original):
        self._shown = (
            Shown(original, "Look at", picture(0, 48, 40), "and say") if config_of(original).vision else None
        )

    def reference_logits(self, folder):
        if self._shown:
            return self._shown.logits(model=load_reference(folder))[-1]
        return load_reference(folder)(torch.tensor([_PROMPT])).logits[0, -1].numpy()

    def logits(self, folder, stages=1):
        if not self._shown:
            return Ring(folder, stages, limits=_LIMITS).generate(_PROMPT, 1, chunk=128)[1][0]
        ring = Ring(folder, stages, limits=replace(_LIMITS, image_tokens=64))
        return ring.generate(self._shown.prompt, 1, chunk=128, images=self._shown.plan_entries())[1][0]

    def assert_follows_transformers(self, folder, stages=1):
        np.testing.assert_allclose(self.logits(folder, stages), self.reference_logits(folder), atol=1e-3)
