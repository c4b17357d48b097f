"""The specs of replicas, worked out from flags and a config.json as a server's are."""

import functools
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from podline.runner.spec.config import parse_eagle_config
from podline.runner.vision.config import Idefics3Vision, VisionConfig
from podline.workers.config.options import EngineOptions
from podline.workers.config.replica_spec import Role, resolve_spec
from simulation.model import VOCABULARY

FULL, WINDOW, STATE = "full_attention", "sliding_attention", "linear_attention"
LAYERS = {
    "full": [FULL] * 4,
    "window": [WINDOW] * 4,
    "full and window": [WINDOW, FULL] * 2,
    "full and three windows": [WINDOW] * 3 + [FULL],
    "full and state": [STATE, FULL] * 2,
}
IMAGE_TOKENS = 8  # the most of one image
_ENCODERS = {
    "one piece": VisionConfig(1, 8, 8, 1, 1, 1),
    "whole": VisionConfig(1, 8, 8, 1, 1, 1),  # An image's tokens see each other.
    "tiles": Idefics3Vision(1, 8, 8, 1, 1, 1, tile_size=2, norm_eps=1),
}
_SIZES = {"num_hidden_layers": 4, "hidden_size": 16, "intermediate_size": 16, "vocab_size": VOCABULARY}
_HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
_FOLDERS = tempfile.TemporaryDirectory()


class Model(NamedTuple):
    """What all replicas of a revision have in common."""

    layers: str = "full"
    window: int = 24
    drafts: int = 0
    drafter_has_layer: bool = False
    images: str | None = None
    pooling: str | None = None
    weights: int = 0  # Each number stands for other files, which give other answers.

    @classmethod
    def drawn(cls, dice, page_size):
        return cls(
            layers=dice.choice(["full", "full and state", *LAYERS]),
            window=dice.choice([2, page_size, page_size + 1, 3 * page_size - 1]),
            drafts=dice.choice([0, 0, 1, 3]),
            drafter_has_layer=dice.random() < 0.5,
            images=dice.choice([None] * 6 + list(_ENCODERS)),
        )

    def spec(self, role=Role.BOTH, **flags):
        """Flags go unchecked here, so that pages can be smaller than a server's."""
        if self.drafts:
            flags["speculative_config"] = {"method": "ngram", "num_speculative_tokens": self.drafts}
        if self.pooling:
            flags |= {"runner": "pooling", "pooler_config": {"pooling_type": self.pooling}}
        options, source = checkpoint(self.layers, self.window, self.weights)
        spec = resolve_spec(options.model_copy(update=flags), source, role)
        return replace(spec, stages=tuple(map(self._adapt, spec.stages)))

    def _adapt(self, stage):
        if self.drafts and self.drafter_has_layer:
            head = _SIZES | _HEADS | {"num_hidden_layers": 1, "eagle_aux_hidden_state_layer_ids": [0]}
            stage = replace(stage, drafter=parse_eagle_config(head, stage.model))
        if not self.images:
            return stage
        limits = replace(stage.limits, image_tokens=2 * IMAGE_TOKENS)
        if self.images == "whole":
            least = IMAGE_TOKENS + 2 + limits.slots * stage.window
            limits = replace(
                limits, whole_image_tokens=IMAGE_TOKENS, step_tokens=max(limits.step_tokens, least)
            )
        return replace(stage, model=replace(stage.model, vision=_ENCODERS[self.images]), limits=limits)


@functools.cache
def checkpoint(layers, window, weights=0):
    config = _SIZES | _HEADS | {"layer_types": LAYERS[layers], "max_position_embeddings": 8192 + weights}
    if STATE in LAYERS[layers]:
        config |= {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]}
    else:
        config |= {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
        config |= {"use_sliding_window": True, "sliding_window": window}
    folder = tempfile.mkdtemp(dir=_FOLDERS.name)
    Path(folder, "config.json").write_text(json.dumps(config))
    options = EngineOptions(model=folder, load_format="dummy")
    return options, options.find(folder)
