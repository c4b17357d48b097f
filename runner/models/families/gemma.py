"""Gemma, which from Gemma 2 on has norms on both sides of everything.

Gemma 3 has five sliding layers to each full one. In Gemma 4, full layers have wider heads, and late layers
may read earlier ones' KV.
"""

from dataclasses import replace
from typing import Any

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Experts, Json, MlpConfig, ModelConfig, Wiring
from podline.runner.models.families.common import (
    FULL,
    SLIDING,
    alike,
    attention,
    decoder,
    layer_types,
    mlp,
    of_layer_type,
    refuse,
    size,
    windows,
    without_encoder,
)
from podline.runner.vision.config import Gemma4Vision

_NORMS_ON_BOTH_SIDES = Wiring(
    before_mlp="pre_feedforward_layernorm",
    after_mixer="post_attention_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def gemma(raw: Json) -> ModelConfig:
    refuse(raw, "use_bidirectional_attention")
    gain = size(raw, "hidden_size") ** 0.5
    return alike(raw, attention(raw, raw["attention_bias"]), mlp(raw), norm_offset=1.0, embedding_gain=gain)


def gemma2(raw: Json) -> ModelConfig:
    refuse(raw, "use_bidirectional_attention")
    scores = {"scale": raw["query_pre_attn_scalar"] ** -0.5, "cap": raw["attn_logit_softcapping"]}
    mixers = (attention(raw, raw["attention_bias"], window=window, **scores) for window in windows(raw))
    return _decoder(raw, [BlockConfig(mixer, _mlp(raw)) for mixer in mixers], norm_offset=1.0)


def vaultgemma(raw: Json) -> ModelConfig:
    return replace(gemma2(raw), wiring=Wiring(before_mlp="pre_feedforward_layernorm"))


def gemma3(raw: Json) -> ModelConfig:
    refuse(raw, "attn_logit_softcapping", "use_bidirectional_attention")

    def block(kind: str) -> BlockConfig:
        own = of_layer_type(raw, kind)
        window = raw["sliding_window"] if kind == SLIDING else None
        scale = raw["query_pre_attn_scalar"] ** -0.5
        return BlockConfig(
            attention(own, raw["attention_bias"], scale=scale, window=window, qk_norm=True), _mlp(raw)
        )

    return _decoder(raw, list(map(block, layer_types(raw))), norm_offset=1.0)


def text_of_gemma3(raw: Json) -> ModelConfig:
    # Here transformers leaves it out, and vLLM doesn't.
    refuse(raw["text_config"], "final_logit_softcapping")
    return without_encoder(raw, gemma3(raw["text_config"]))


def gemma4(raw: Json) -> ModelConfig:
    if not (sees_whole_images := raw.get("use_bidirectional_attention") == "vision"):
        refuse(raw, "use_bidirectional_attention")
    if raw["hidden_size_per_layer_input"] and raw["vocab_size_per_layer_input"] != raw["vocab_size"]:
        refuse(raw, "vocab_size_per_layer_input")
    kinds = layer_types(raw)
    first_sharing = len(kinds) - raw["num_kv_shared_layers"]
    sources = {kind: layer for layer, kind in enumerate(kinds[:first_sharing])}
    if set(sources) != set(kinds):
        raise SetupError("The model's num_kv_shared_layers leaves a type of layer with no KV to read.")

    def block(layer: int, kind: str) -> BlockConfig:
        shares = layer >= first_sharing
        own = {**of_layer_type(raw, kind), **_own_sizes(raw, layer)}
        mixer = attention(
            own,
            raw["attention_bias"],
            scale=1.0,
            window=raw["sliding_window"] if kind == SLIDING else None,
            qk_norm=True,
            value_norm=True,
            sees_whole_images=sees_whole_images and kind == SLIDING,
            values_from_keys=kind == FULL and bool(raw.get("attention_k_eq_v")),
            kv_source=sources[kind] if shares else None,
        )
        width = size(raw, "intermediate_size") * (2 if shares and raw.get("use_double_wide_mlp") else 1)
        if not raw["enable_moe_block"]:
            return BlockConfig(mixer, replace(_mlp(raw), size=width))
        counts = size(raw, "num_experts"), size(raw, "top_k_experts")
        experts = Experts(*counts, normalize=True, shared_size=width, router="router.proj", apart=True)
        return BlockConfig(
            mixer, replace(_mlp(raw), size=size(raw, "moe_intermediate_size"), experts=experts)
        )

    sharing = "|".join(map(str, range(first_sharing, len(kinds))))
    return _decoder(
        raw,
        [block(layer, kind) for layer, kind in enumerate(kinds)],
        block_gains=True,
        block_input_size=raw["hidden_size_per_layer_input"] or 0,
        spare_tensors=(rf".*\.layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*",),
    )


def gemma4_with_images(raw: Json) -> ModelConfig:
    model, vision = gemma4(raw["text_config"]), raw["vision_config"] and Gemma4Vision.parse(raw)
    unused = "audio_tower|embed_audio" + "|vision_tower|embed_vision" * (not vision)
    return replace(
        model,
        tied_embeddings=raw["tie_word_embeddings"],
        prefix="model.language_model",
        spare_tensors=(*model.spare_tensors, rf"model\.({unused})\..*"),
        vision=vision or None,
        image_input_token=raw["text_config"]["pad_token_id"] or 0,
    )


def _own_sizes(raw: Json, layer: int) -> Json:
    own: Json = next(
        (sizes for key, sizes in (raw.get("per_layer_config") or {}).items() if int(key) == layer), {}
    )
    for key in own.keys() - {"head_dim", "num_key_value_heads"}:
        raise SetupError(f"A model with {key} in its per_layer_config is not supported.")
    return {**own, "per_layer_config": None}


def _mlp(raw: Json) -> MlpConfig:
    return mlp(raw, activation_key="hidden_activation")


def _decoder(raw: Json, blocks: list[BlockConfig], **differences: Any) -> ModelConfig:
    return decoder(
        raw,
        blocks,
        stretches=False,
        wiring=_NORMS_ON_BOTH_SIDES,
        embedding_gain=size(raw, "hidden_size") ** 0.5,
        logit_cap=raw.get("final_logit_softcapping"),
        **differences,
    )
