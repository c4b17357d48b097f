"""The architectures that Podline serves, and which of them a config.json means."""

import re
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

from podline.runner.errors import SetupError
from podline.runner.loading.quantization import parse_quantization
from podline.runner.loading.renames import RENAMES
from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families import (
    cohere,
    deepseek,
    deepseek_v4,
    ernie,
    gemma,
    glm,
    gpt,
    gpt_oss,
    granite,
    hunyuan,
    kimi,
    lfm,
    llama,
    llama4,
    mimo,
    minimax,
    mistral,
    muse,
    nemotron_h,
    olmo,
    qwen,
    qwen_hybrid,
)
from podline.runner.models.hf_config import load_config
from podline.runner.pooling import families as encoders


class Family(NamedTuple):
    model_type: str  # transformers' name, whose config class fills in what a config.json leaves out
    parse: Callable[[Json], ModelConfig]


FAMILIES = {
    "ArceeForCausalLM": Family("arcee", llama.arcee),
    "Cohere2ForCausalLM": Family("cohere2", cohere.cohere2),
    "CohereForCausalLM": Family("cohere", cohere.cohere),
    "CwmForCausalLM": Family("cwm", llama.cwm),
    "DeepseekV2ForCausalLM": Family("deepseek_v2", deepseek.deepseek_v2),
    "DeepseekV32ForCausalLM": Family("deepseek_v32", deepseek.deepseek_v32),
    "DeepseekV3ForCausalLM": Family("deepseek_v3", deepseek.deepseek_v3),
    "DeepseekV4ForCausalLM": Family("deepseek_v4", deepseek_v4.deepseek_v4),
    "Ernie4_5_MoeForCausalLM": Family("ernie4_5_moe", ernie.ernie4_5_moe),
    "Ernie4_5ForCausalLM": Family("ernie4_5", ernie.ernie4_5),
    "Exaone4ForCausalLM": Family("exaone4", olmo.exaone4),
    "ExaoneMoeForCausalLM": Family("exaone_moe", olmo.exaone_moe),
    "FlexOlmoForCausalLM": Family("flex_olmo", olmo.flex_olmo),
    "Gemma2ForCausalLM": Family("gemma2", gemma.gemma2),
    "Gemma3ForCausalLM": Family("gemma3_text", gemma.gemma3),
    "Gemma3ForConditionalGeneration": Family("gemma3", gemma.text_of_gemma3),
    "Gemma4ForCausalLM": Family("gemma4_text", gemma.gemma4),
    "Gemma4ForConditionalGeneration": Family("gemma4", gemma.gemma4_with_images),
    "GemmaForCausalLM": Family("gemma", gemma.gemma),
    "Glm4ForCausalLM": Family("glm4", glm.glm4),
    "Glm4MoeForCausalLM": Family("glm4_moe", glm.glm4_moe),
    "Glm4MoeLiteForCausalLM": Family("glm4_moe_lite", glm.glm4_moe_lite),
    "GlmForCausalLM": Family("glm", glm.glm),
    "GlmMoeDsaForCausalLM": Family("glm_moe_dsa", glm.glm_moe_dsa),
    "GPT2LMHeadModel": Family("gpt2", gpt.gpt2),
    "GPTBigCodeForCausalLM": Family("gpt_bigcode", gpt.gpt_bigcode),
    "GPTNeoXForCausalLM": Family("gpt_neox", gpt.gpt_neox),
    "GptOssForCausalLM": Family("gpt_oss", gpt_oss.gpt_oss),
    "GraniteForCausalLM": Family("granite", granite.granite),
    "GraniteMoeForCausalLM": Family("granitemoe", granite.granite_moe),
    "GraniteSWAForCausalLM": Family("granite_swa", granite.granite_swa),
    "HyperCLOVAXForCausalLM": Family("hyperclovax", granite.hyperclovax),
    "HYV3ForCausalLM": Family("hy_v3", hunyuan.hy_v3),
    "Idefics3ForConditionalGeneration": Family("idefics3", llama.idefics3),
    "Jais2ForCausalLM": Family("jais2", gpt.jais2),
    "KimiK25ForConditionalGeneration": Family("kimi_k25", deepseek.text_of_kimi_k25),
    "KimiK3ForConditionalGeneration": Family("kimi_k3", kimi.text_of_kimi_k3),
    "KimiLinearForCausalLM": Family("kimi_linear", kimi.kimi_linear),
    "Lfm2ForCausalLM": Family("lfm2", lfm.lfm2),
    "Lfm2MoeForCausalLM": Family("lfm2_moe", lfm.lfm2_moe),
    "Llama4ForCausalLM": Family("llama4_text", llama4.llama4),
    "Llama4ForConditionalGeneration": Family("llama4", llama4.text_of_llama4),
    "LlamaForCausalLM": Family("llama", llama.llama),
    "MellumForCausalLM": Family("mellum", qwen.mellum),
    "MiMoV2FlashForCausalLM": Family("mimo_v2_flash", mimo.mimo_v2_flash),
    "MiniMaxM2ForCausalLM": Family("minimax_m2", minimax.minimax_m2),
    "MiniMaxM3SparseForCausalLM": Family("minimax_m3_vl_text", minimax.minimax_m3),
    "MiniMaxM3SparseForConditionalGeneration": Family("minimax_m3_vl", minimax.text_of_minimax_m3),
    "Ministral3ForCausalLM": Family("ministral3", mistral.ministral3),
    "Mistral3ForConditionalGeneration": Family("mistral3", mistral.text_of_mistral3),
    "MistralForCausalLM": Family("mistral", mistral.mistral),
    "MixtralForCausalLM": Family("mixtral", mistral.mixtral),
    "MuseGlimmerForConditionalGeneration": Family("muse_glimmer", muse.text_of_muse_glimmer),
    "NemotronForCausalLM": Family("nemotron", gpt.nemotron),
    "NemotronHForCausalLM": Family("nemotron_h", nemotron_h.nemotron_h),
    "Olmo2ForCausalLM": Family("olmo2", olmo.olmo2),
    "Olmo3ForCausalLM": Family("olmo3", olmo.olmo3),
    "OlmoeForCausalLM": Family("olmoe", olmo.olmoe),
    "Phi3ForCausalLM": Family("phi3", llama.phi3),
    "Qwen2_5_VLForConditionalGeneration": Family("qwen2_5_vl", qwen.qwen2_5_vl),
    "Qwen2ForCausalLM": Family("qwen2", qwen.qwen2),
    "Qwen2MoeForCausalLM": Family("qwen2_moe", qwen.qwen2_moe),
    "Qwen3_5ForCausalLM": Family("qwen3_5_text", qwen_hybrid.qwen3_5_text),
    "Qwen3_5ForConditionalGeneration": Family("qwen3_5", qwen_hybrid.qwen3_5),
    "Qwen3_5MoeForCausalLM": Family("qwen3_5_moe_text", qwen_hybrid.qwen3_5_moe_text),
    "Qwen3_5MoeForConditionalGeneration": Family("qwen3_5_moe", qwen_hybrid.qwen3_5_moe),
    "Qwen3ForCausalLM": Family("qwen3", qwen.qwen3),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", qwen.qwen3_moe),
    "Qwen3NextForCausalLM": Family("qwen3_next", qwen_hybrid.qwen3_next),
    "Qwen3VLForConditionalGeneration": Family("qwen3_vl", qwen.qwen3_vl),
    "Qwen3VLMoeForConditionalGeneration": Family("qwen3_vl_moe", qwen.qwen3_vl_moe),
    "SeedOssForCausalLM": Family("seed_oss", llama.seed_oss),
    "SmolLM3ForCausalLM": Family("smollm3", llama.smollm3),
    "StableLmForCausalLM": Family("stablelm", gpt.stablelm),
    "Starcoder2ForCausalLM": Family("starcoder2", gpt.starcoder2),
    "VaultGemmaForCausalLM": Family("vaultgemma", gemma.vaultgemma),
}
ENCODERS = {
    "BertModel": Family("bert", encoders.bert),
    "RobertaModel": Family("roberta", encoders.roberta),
    "XLMRobertaModel": Family("xlm-roberta", encoders.roberta),
    "DistilBertModel": Family("distilbert", encoders.distilbert),
    "MPNetModel": Family("mpnet", encoders.mpnet),
    "ModernBertModel": Family("modernbert", encoders.modernbert),
}
# Where transformers' classes, or older configs, have other names than vLLM's.
_ALIASES = {
    "Kimi_K25ForConditionalGeneration": "KimiK25ForConditionalGeneration",
    **dict.fromkeys(("MiniMaxM3ForCausalLM", "MiniMaxM3VLForCausalLM"), "MiniMaxM3SparseForCausalLM"),
}
CLASSIFIER = "ForSequenceClassification"
_POOLING_SUFFIXES = "Model", CLASSIFIER
_WITH_TEXT_PART = "ForConditionalGeneration"
_ALL = FAMILIES | ENCODERS
_BY_TYPE = {family.model_type: name for name, family in _ALL.items()}
_ROLE = re.compile(r"(For[A-Z]\w*|(LMHead)?Model)$")
# Their classes in transformers compute what the family of their architecture does.
_TWIN_TYPES = ("camembert", "kimi_k2", "ministral")
# By model_type: what the decoder lacks for families that users often ask for.
_MISSING = {
    "bloom": "ALiBi",
    "falcon_h1": "Mamba-2 and attention side by side in one layer",
    "granitemoehybrid": "Mamba-2 whose one group of heads is divided among shards",
    "mamba2": "a decoder with no attention at all",
    "zamba2": "blocks that share their weights",
    **dict.fromkeys(("glm5_next", "glm5_next_text"), "an indexer that pools its keys"),
    **dict.fromkeys(
        ("mistral_large4", "mistral_large4_text"), "learnt RoPE frequencies, and latents that layers share"
    ),
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), "gated residual streams, and embeddings of n-grams"),
}
_IMAGE_TENSORS = r"(model\.)?(visual|vision_tower|embed_vision)\..*"


def family_of(raw: Json) -> Family:
    return _ALL[_family_name(raw)]


def _stated(raw: Json) -> str:
    names = raw.get("architectures") or [""]
    name = str(names[0] if isinstance(names, list) else names)
    return _ALIASES.get(name, name)


def _family_name(raw: Json) -> str:
    """As in transformers, model_type decides. The architecture does only if that type can't be meant."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES  # A stage does without it.

    stated, model_type = _stated(raw), str(raw.get("model_type"))
    if missing := _MISSING.get(model_type):
        raise SetupError(f"The architecture {stated or model_type} is not supported: it needs {missing}.")
    by_name, by_type = _by_architecture(stated), _BY_TYPE.get(model_type)
    if by_name and not by_type and model_type in CONFIG_MAPPING_NAMES and model_type not in _TWIN_TYPES:
        raise SetupError(
            f"The model_type {model_type} is not supported. If the model is a {stated}, as its config.json "
            f"also says, set the model_type {_ALL[by_name].model_type} with --hf-overrides."
        )
    if by_type and by_name and by_type.endswith(_WITH_TEXT_PART) and "text_config" not in raw:
        return by_name
    # Tools rename a family's classes, as FSDP does. A class with code of its own may compute anything.
    is_kin = any(_ROLE.sub("", name).lower() in stated.lower() for name in _ALL) and "auto_map" not in raw
    if name := (by_type if by_name or is_kin or not stated else None) or by_name:
        return name
    kin = [name for name in _ALL if name[:3].lower() == stated[:3].lower()]
    raise SetupError(
        f"The architecture {stated or model_type} is not supported. These are: {', '.join(_ALL)}."
        + "".join(f" The nearest is {name}." for name in get_close_matches(stated, kin, n=1, cutoff=0))
    )


def _by_architecture(stated: str) -> str | None:
    if not _pooling_role(stated):
        return stated if stated in FAMILIES else None
    names = (_ROLE.sub(role, stated) for role in ("Model", "ForCausalLM", "LMHeadModel", _WITH_TEXT_PART))
    return next((name for name in names if name in _ALL), None)


def _pooling_role(stated: str) -> str | None:
    return None if stated.endswith("LMHeadModel") else next(filter(stated.endswith, _POOLING_SUFFIXES), None)


def parse_model_config(raw: Json) -> ModelConfig:
    name, stated = _family_name(raw), _stated(raw)
    model = _ALL[name].parse(load_config(raw, _ALL[name].model_type).to_dict())
    naming = replace(
        model.naming, renames=(*model.naming.renames, *RENAMES.get(name, ()), *RENAMES["legacy"])
    )
    role = _pooling_role(stated)
    model = replace(model, architecture=_ROLE.sub(role, name) if role else name, naming=naming)
    if stated.endswith("ForCausalLM"):  # transformers' class of that name loads only the text part.
        model = replace(model, vision=None)
    if not model.vision:
        model = replace(model, spare_tensors=(*model.spare_tensors, _IMAGE_TENSORS))
    elif not raw.get("vision_config"):
        raise SetupError("The model's config.json has no vision_config.")
    if stored := raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config"):
        quantization = model.quantization or parse_quantization(stored)
        spare = *model.spare_tensors, *quantization.spare_tensors
        return replace(model, quantization=quantization, spare_tensors=spare)
    return model
