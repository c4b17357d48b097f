"""The architectures that Podline serves, by the name that a config.json gives."""

from collections.abc import Callable
from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.loading.quantization import SPARE_SCALES, Quantization
from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families import deepseek, gemma3, gemma4, idefics3, llama, mistral, qwen, qwen_vl

FAMILIES: dict[str, Callable[[Json], ModelConfig]] = {
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": mistral.mistral,
    "MixtralForCausalLM": mistral.mixtral,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
    "DeepseekV2ForCausalLM": deepseek.deepseek_v2,
    "DeepseekV3ForCausalLM": deepseek.deepseek_v3,
    "Gemma3ForCausalLM": gemma3.gemma3,
    "Gemma3ForConditionalGeneration": gemma3.text_of_gemma3,
    "Gemma4ForCausalLM": gemma4.gemma4,
    "Gemma4ForConditionalGeneration": gemma4.text_of_gemma4,
    "Idefics3ForConditionalGeneration": idefics3.idefics3,
    "Qwen2_5_VLForConditionalGeneration": qwen_vl.qwen2_5_vl,
}


def parse_model_config(raw: Json) -> ModelConfig:
    architecture = (raw.get("architectures") or [None])[0]
    if architecture not in FAMILIES:
        raise SetupError(
            f"The architecture {architecture} is not supported. These are: {', '.join(FAMILIES)}."
        )
    model = replace(FAMILIES[architecture](raw), architecture=architecture)
    if stored := raw.get("quantization_config"):
        spare = (*model.spare_tensors, SPARE_SCALES)
        return replace(model, quantization=Quantization.parse(stored), spare_tensors=spare)
    return model
