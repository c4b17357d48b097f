"""The config class that transformers lacks for Kimi K3. Its text model has Kimi Linear's."""

from typing import Any, ClassVar

from transformers import KimiLinearConfig, PreTrainedConfig


class KimiK3Config(PreTrainedConfig):
    model_type = "kimi_k3"
    sub_configs_defaults: ClassVar[dict[str, Any]] = {"text_config": KimiLinearConfig}

    text_config: dict[str, Any] | PreTrainedConfig | None = None
    vision_config: dict[str, Any] | None = None
    tie_word_embeddings: bool = False
