"""Reads a LoRA adapter as PEFT saves it, and checks it against the model."""

import hashlib
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import Checkpoint, row_blocks
from podline.runner.models.audit import adaptable_modules
from podline.runner.models.config import Json, ModelConfig

WEIGHTS_FILE = "adapter_model.safetensors"

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# PEFT saves the embedding and the head too, if it adapts one of them or their size has changed.
_VOCABULARY = ("embed_tokens", "embed_in", "wte", "lm_head", "embed_out")
_COPY = re.compile(rf"(?:base_model\.model\.)?(.+\.base_layer|.*(?:{'|'.join(_VOCABULARY)}))\.weight")
# Where transformers' classes keep the decoder, which needn't be where their checkpoints do.
_DECODER = re.compile(
    r"(?:model\.(?:language_model\.|text_model\.)?|language_model\.(?:model\.)?|)(?=layers\.|embed_tokens$)"
)

CONFIG_FILE = "adapter_config.json"
_USED = {
    "alpha_pattern",
    "ensure_weight_tying",
    "exclude_modules",
    "init_lora_weights",
    "layers_to_transform",
    "lora_alpha",
    "peft_type",
    "r",
    "rank_pattern",
    "target_modules",
    "use_rslora",
}
_WITHOUT_EFFECT = {
    "auto_mapping",
    "base_model_name_or_path",
    "bias",  # Biases that were trained are among the tensors, and are refused there.
    "eva_config",
    # These four outlast a conversion to plain LoRA. Without one, init_lora_weights is refused.
    "astra_config",
    "corda_config",
    "loftq_config",
    "lora_ga_config",
    "fan_in_fan_out",  # PEFT corrects it for a linear layer.
    "inference_mode",
    "layers_pattern",  # the name before a layer's number, which is the only number in ours
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
    "transformers_version",
}
# The others, such as PiSSA and OLoRA, take the adapter's first values out of the base model.
_LEAVE_THE_BASE = (True, False, "gaussian", "Gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class AdapterConfig:
    """An adapter_config.json. Each key is used, known to change nothing, or refused by name."""

    raw: Json

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.parse((folder / CONFIG_FILE).read_bytes(), folder / CONFIG_FILE)
        except OSError as error:
            raise SetupError(f"Could not read {folder / CONFIG_FILE}: {error.strerror}.") from None

    @classmethod
    def parse(cls, text: bytes | str, place: Path | str) -> Self:
        try:
            raw: dict[str, Any] = dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise SetupError(f"{place} is damaged: {error}") from None
        if (kind := raw.get("peft_type", "LORA")) != "LORA":
            raise SetupError(f"Its peft_type is {kind}, and only LORA is supported.")
        if (start := raw.get("init_lora_weights", True)) not in _LEAVE_THE_BASE:
            raise SetupError(
                f"Its init_lora_weights is {start!r}, which changes the base model. Convert it to plain LoRA "
                "with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...), or merge it."
            )
        if others := sorted(key for key in raw.keys() - _USED - _WITHOUT_EFFECT if raw[key]):
            raise SetupError(f"It has {' and '.join(others)}, which is not supported.")
        return cls(raw)

    def scale(self, module: str, rank: int) -> float:
        """Of a module's product. It raises where PEFT would drop the module's tensors, or refuse them."""
        try:
            if key := self._leaves_out(module):
                raise SetupError(f"It has weights for {module}, which its {key} leaves out.")
            if (stated := self._for(module, "r", "rank_pattern", rank)) != rank:
                raise SetupError(f"Its rank in {module} is {rank}, but its r or rank_pattern says {stated}.")
            if self.raw.get("ensure_weight_tying") and module.endswith(_VOCABULARY):
                raise SetupError(f"It has ensure_weight_tying and changes {module}, which is not supported.")
            alpha = float(self._for(module, "lora_alpha", "alpha_pattern", 8))
        except (TypeError, ValueError, AttributeError, re.error) as error:
            raise SetupError(
                f"The lora_alpha or a pattern in its {CONFIG_FILE} is damaged: {error!r}"
            ) from None
        return alpha / (math.sqrt(rank) if self.raw.get("use_rslora") else rank)

    def _for(self, module: str, key: str, pattern_key: str, default: int) -> Any:
        patterns = self.raw.get(pattern_key) or {}
        own = (value for name, value in patterns.items() if re.fullmatch(rf"(.*\.)?({name})", module))
        return next(own, self.raw.get(key, default))

    def _leaves_out(self, module: str) -> str | None:
        targets, layers = self.raw.get("target_modules"), self.raw.get("layers_to_transform")
        if _matches(self.raw.get("exclude_modules") or (), module):
            return "exclude_modules"
        if targets not in (None, "all-linear") and not _matches(targets, module):
            return "target_modules"
        if layers in (None, []) or isinstance(targets, str) or module in (targets or ()):
            return None
        layer = re.search(r"\.(\d+)\.", module)
        listed = layer and int(layer[1]) in ([layers] if isinstance(layers, int) else layers)
        return None if listed else "layers_to_transform"


def _matches(names: Any, module: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


@dataclass(frozen=True)
class Adapter:
    # By the module's name in the checkpoint: [rank, inputs], and [outputs, rank] with the scale applied.
    factors: dict[str, tuple[np.ndarray, np.ndarray]]
    digest: str


def read_adapter(config: AdapterConfig, checkpoint: Checkpoint, model: ModelConfig, max_rank: int) -> Adapter:
    shapes, factors, digest = adaptable_modules(model), {}, hashlib.sha256()
    # PEFT names modules as transformers' class does, which may not be as the checkpoint does.
    by_key = {model.naming.key(f"{name}."): name for name in shapes}
    for module, names in _factor_names(checkpoint).items():
        if (target := by_key.get(model.naming.key(f"{_rename(module, model)}."))) is None:
            raise SetupError(f"It changes {module}, which this model lacks or can't adapt.")
        (outputs, inputs), rank = shapes[target], (*checkpoint.shape(names["A"]), 0)[0]
        if not 0 < rank <= max_rank:
            raise SetupError(f"Its rank in {module} is {rank}, and --max-lora-rank is {max_rank}.")
        checkpoint.require(names["A"], (rank, inputs))
        checkpoint.require(names["B"], (outputs, rank))
        down, up = (_floats(checkpoint, names[letter]) for letter in "AB")
        factors[target] = down, up * np.float32(config.scale(module, rank))
        if not all(np.isfinite(factor).all() for factor in factors[target]):
            raise SetupError(f"Its weights for {module} hold numbers that aren't finite.")
        for part in (target.encode(), *(factor.tobytes() for factor in factors[target])):
            digest.update(part)
    if not factors:
        raise SetupError(f"{checkpoint.reader.place}/{WEIGHTS_FILE} holds no LoRA weights.")
    return Adapter(factors, digest.hexdigest())


def base_copies(adapter: Checkpoint, model: ModelConfig) -> dict[str, str]:
    """The tensors that an adapter holds of its base model, each with its name there."""
    copies = filter(None, map(_COPY.fullmatch, sorted(adapter.names)))
    return {copy[0]: f"{_rename(copy[1].removesuffix('.base_layer'), model)}.weight" for copy in copies}


def differing_copy(adapter: Checkpoint, base: Checkpoint, model: ModelConfig) -> str | None:
    """The first of those that differs from the base's by more than rounding to 16 bits. They go unused."""
    base = base.with_naming(model.naming)
    base = base.with_tied(*model.tied_tensors) if model.tied_tensors else base

    def is_same(name: str, original: str) -> bool:
        adapter.require(name, adapter.shape(name))
        return adapter.shape(name) == base.shape(original) and all(
            np.allclose(_floats(adapter, name, rows), _floats(base, original, rows), rtol=2**-7, atol=1e-7)
            for rows in row_blocks(adapter.shape(name))
        )

    return next(
        (name for name, original in base_copies(adapter, model).items() if not is_same(name, original)), None
    )


def _floats(checkpoint: Checkpoint, name: str, rows: tuple[slice, ...] = ()) -> np.ndarray:
    return checkpoint.read(name, rows).astype(np.float32)


def _factor_names(checkpoint: Checkpoint) -> dict[str, dict[str, str]]:
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(checkpoint.names):
        if match := _FACTOR.fullmatch(name):
            names[match[1]][match[2]] = name
        elif not _COPY.fullmatch(name):
            raise SetupError(f"Its tensor {name} is no LoRA weight.")
    for module in (module for module, pair in names.items() if len(pair) < 2):
        raise SetupError(f"It has only one of the two matrices for {module}.")
    return names


def _rename(module: str, model: ModelConfig) -> str:
    if module.endswith("lm_head"):
        return model.head
    if model.encoder:
        return f"{model.prefix}.{module.removeprefix(f'{model.prefix}.')}"
    match = _DECODER.match(module)
    return f"{model.prefix}.{module[match.end() :]}" if match else module
