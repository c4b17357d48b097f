"""Muse Glimmer's text model: Gemma's norms, gated attention, and no RoPE in the layers that see furthest."""

from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Json, ModelConfig, Wiring
from podline.runner.models.families.common import attention, decoder, layers, mlp, windows


def text_of_muse_glimmer(raw: Json) -> ModelConfig:
    text = raw["text_config"]
    if len(thetas := text["layer_rope_theta"]) != len(layers(text)):
        raise SetupError("The model's layer_rope_theta must give a number for each of its layers.")
    if set(thetas) - {0, text["rope_parameters"].get("rope_theta")}:
        raise SetupError("The model's layer_rope_theta must hold only its rope_theta and 0.")

    def block(theta: float, window: int | None) -> BlockConfig:
        mixer = attention(text, text["attention_bias"], has_rope=bool(theta), window=window)
        mixer = replace(mixer, scale=mixer.scale * text["qk_scale_factor"], unit_heads=True, gate="gate_proj")
        return BlockConfig(mixer, mlp(text, activation_key="hidden_activation"))

    afters = "post_attention_layernorm", "post_feedforward_layernorm"
    return decoder(
        text | {"tie_word_embeddings": raw.get("tie_word_embeddings")},
        map(block, thetas, windows(text)),
        prefix="model.language_model",
        wiring=Wiring(
            "input_layernorm", "pre_feedforward_layernorm", *afters, after_eps=text["post_norm_eps"]
        ),
        norm_offset=1.0,
        last_norm_offset=0.0,
        unit_embedding=True,
        logit_gain=text["output_multiplier"],
        logit_cap=text["final_logit_softcapping"],
        spare_tensors=(r"(model\.)?vision_(adapter|projection)\..*",),
    )
