"""Reads a LoRA adapter as PEFT saves it, and checks it against the model."""

import hashlib
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint
from podline.runner.models.audit import adaptable_modules
from podline.runner.models.config import Json, ModelConfig

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

# Each of these changes what an adapter computes.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# Where transformers' classes keep the decoder, which needn't be where their checkpoints do.
_DECODER = re.compile(
    r"(?:model\.(?:language_model\.|text_model\.)?|language_model\.model\.)(?=layers\.|embed_tokens$)"
)


@dataclass(frozen=True)
class Adapter:
    # By the module's name in the checkpoint: [rank, inputs], and [outputs, rank] with the scale applied.
    factors: dict[str, tuple[np.ndarray, np.ndarray]]
    digest: str


def read_adapter(folder: Path, model: ModelConfig, max_rank: int) -> Adapter:
    config, checkpoint = _read_config(folder), Checkpoint(folder, files=[WEIGHTS_FILE])
    shapes, factors, digest = adaptable_modules(model), {}, hashlib.sha256()
    for module, names in _factor_names(checkpoint).items():
        target = model.head if module.endswith("lm_head") else _rename(module, model)
        if target not in shapes:
            raise SetupError(f"It changes {module}, which this model lacks or can't adapt.")
        (outputs, inputs), rank = shapes[target], (*checkpoint.shape(names["A"]), 0)[0]
        if not 0 < rank <= max_rank:
            raise SetupError(f"Its rank in {module} is {rank}, and --max-lora-rank is {max_rank}.")
        checkpoint.require(names["A"], (rank, inputs))
        checkpoint.require(names["B"], (outputs, rank))
        down, up = (checkpoint.read(names[letter]).astype(np.float32) for letter in "AB")
        factors[target] = down, up * np.float32(_scale(config, module, rank))
        if not all(np.isfinite(factor).all() for factor in factors[target]):
            raise SetupError(f"Its weights for {module} hold numbers that aren't finite.")
        for part in (target.encode(), *(factor.tobytes() for factor in factors[target])):
            digest.update(part)
    if not factors:
        raise SetupError(f"{folder / WEIGHTS_FILE} holds no LoRA weights.")
    return Adapter(factors, digest.hexdigest())


def _read_config(folder: Path) -> Json:
    try:
        config: dict[str, Any] = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    except OSError as error:
        raise SetupError(f"Could not read {folder / CONFIG_FILE}: {error.strerror}.") from None
    except (ValueError, TypeError) as error:
        raise SetupError(f"{folder / CONFIG_FILE} is damaged: {error}") from None
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise SetupError(f"It is of the type {kind}, and only LORA is supported.")
    for key in filter(config.get, _UNSUPPORTED):
        raise SetupError(f"It has {key}, which is not supported.")
    return config


def _factor_names(checkpoint: Checkpoint) -> dict[str, dict[str, str]]:
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(checkpoint.names):
        if match := _FACTOR.fullmatch(name):
            names[match[1]][match[2]] = name
        # PEFT saves an embedding or head that it adapts, although it never trains them.
        elif not name.endswith(".base_layer.weight"):
            raise SetupError(f"Its tensor {name} is no LoRA weight.")
    for module in (module for module, pair in names.items() if len(pair) < 2):
        raise SetupError(f"It has only one of the two matrices for {module}.")
    return names


def _rename(module: str, model: ModelConfig) -> str:
    match = _DECODER.match(module)
    return f"{model.prefix}.{module[match.end() :]}" if match else module


def _scale(config: Json, module: str, rank: int) -> float:
    try:
        own = (
            a
            for key, a in (config.get("alpha_pattern") or {}).items()
            if re.fullmatch(rf"(.*\.)?({key})", module)
        )
        return float(next(own, config["lora_alpha"])) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise SetupError(
            f"The lora_alpha or alpha_pattern in its {CONFIG_FILE} is damaged: {error!r}"
        ) from None
