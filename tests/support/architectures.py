"""A tiny checkpoint of every architecture, and its logits in transformers and in Podline."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from podline.runner.config import Limits
from support.families import LONG_TAIL, TINY_FAMILIES, WINDOW
from support.images import Shown, picture, save_tiny_image_model
from support.models import (
    TINY,
    VOCABULARY,
    config_of,
    load_reference,
    random_prompt,
    randomize,
    save_tiny_model,
    save_tokenizer,
)
from support.stages import Ring

_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
_TEXT = (
    TINY_FAMILIES
    | LONG_TAIL
    | {
        "llama": {},
        "mistral": {"family": "Mistral", "sliding_window": WINDOW},
        "qwen2": {"family": "Qwen2", **_WINDOWS},
        "qwen3": {"family": "Qwen3", **_WINDOWS},
    }
)
_IMAGE = {
    "idefics3": "Idefics3",
    "qwen2.5-vl": "Qwen2_5_VL",
    "qwen3-vl": "Qwen3VL",
    "qwen3-vl-moe": "Qwen3VLMoe",
    "qwen3.5-vision": "Qwen3_5",
    "qwen3.5-moe-vision": "Qwen3_5Moe",
    "gemma4-vision": "Gemma4",
}
_SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
# Those whose encoder is left out, or that have none: the family, its text, and the encoder's config.
_WRAPPED = {
    "gemma3-wrapped": ("Gemma3", _TEXT["gemma3"], _SMALL | {"image_size": 16, "patch_size": 1}),
    "gemma4-wrapped": ("Gemma4", _TEXT["gemma4"], None),
    "mistral3": (
        "Mistral3",
        _TEXT["mistral"] | {"model_type": "mistral"},
        _SMALL | {"model_type": "pixtral"},
    ),
    "ministral3-wrapped": (
        "Mistral3",
        _TEXT["ministral3"] | {"model_type": "ministral3"},
        _SMALL | {"model_type": "pixtral"},
    ),
    "llama4-wrapped": (
        "Llama4",
        _TEXT["llama4"],
        _SMALL
        | {"image_size": 28}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 8),
    ),
    "minimax-m3-wrapped": ("MiniMaxM3VL", _TEXT["minimax-m3"], _SMALL),
    "muse-glimmer": (
        "MuseGlimmer",
        {
            "sliding_window": WINDOW,
            "post_norm_eps": 0.01,
            "final_logit_softcapping": 5.0,
            "output_multiplier": 0.7,
        },
        _SMALL,
    ),
    "kimi-k2.5": ("Kimi_K25", _TEXT["deepseek-v3"] | {"n_group": 1, "topk_group": 1}, _SMALL),
}
ARCHITECTURES = [*_TEXT, *_IMAGE, *_WRAPPED]
# For sweeps: a dense model in `make test`, and the rest in `make test-slow`.
SWEPT = [name if name == "llama" else pytest.param(name, marks=pytest.mark.slow) for name in ARCHITECTURES]
_LIMITS = Limits(slots=1, step_tokens=128, max_model_len=128, max_logprobs=VOCABULARY)
_PROMPT = [token for token in random_prompt(0, 44) if token > 20]  # none that stands for an image


def save_architecture(folder, name, with_tokenizer=False):
    if name in _TEXT:
        return save_tiny_model(folder, with_tokenizer=with_tokenizer, **_TEXT[name])
    if name in _IMAGE:
        return save_tiny_image_model(folder, _IMAGE[name])
    family, text, vision = _WRAPPED[name]
    text = {key: value for key, value in (TINY | text).items() if key != "family"}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision and dict(vision))
    torch.manual_seed(0)
    randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    if with_tokenizer:
        save_tokenizer(folder)
    return folder


class Question:
    """One prompt for the checkpoints of an architecture, with an image if it takes one."""

    def __init__(self, original):
        self._shown = (
            Shown(original, "Look at", picture(0, 48, 40), "and say") if config_of(original).vision else None
        )

    def reference_logits(self, folder):
        model = load_reference(folder, attn_implementation="eager")
        if self._shown:
            return self._shown.logits(model=model)[-1]
        return model(torch.tensor([_PROMPT])).logits[0, -1].numpy()

    def logits(self, folder, stages=1):
        if not self._shown:
            return Ring(folder, stages, limits=_LIMITS).generate(_PROMPT, 1, chunk=128)[1][0]
        ring = Ring(folder, stages, limits=replace(_LIMITS, image_tokens=80))
        return ring.generate(self._shown.prompt, 1, chunk=128, images=self._shown.plan_entries())[1][0]

    def assert_follows_transformers(self, folder, stages=1):
        np.testing.assert_allclose(self.logits(folder, stages), self.reference_logits(folder), atol=1e-3)
