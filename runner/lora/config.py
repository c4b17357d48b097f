"""An adapter_config.json. Each key is used, known to change nothing, or refused by name."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from podline.runner.errors import SetupError
from podline.runner.models.config import Json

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
_VOCABULARY = ("embed_tokens", "lm_head")


@dataclass(frozen=True)
class AdapterConfig:
    raw: Json

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            raw: dict[str, Any] = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
        except OSError as error:
            raise SetupError(f"Could not read {folder / CONFIG_FILE}: {error.strerror}.") from None
        except (ValueError, TypeError) as error:
            raise SetupError(f"{folder / CONFIG_FILE} is damaged: {error}") from None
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
