"""Gemma 4's dense text models. Full layers have wider heads, and late layers may read earlier ones' KV."""

from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.models.config import BlockConfig, Json, ModelConfig
from podline.runner.models.families.common import FULL, SLIDING, attention, mlp, refuse, size
from podline.runner.models.families.gemma3 import gemma_decoder, gemma_layer_types

_DEFAULTS = {
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}


def gemma4(raw: Json) -> ModelConfig:
    raw = {**_DEFAULTS, **raw}
    refuse(raw, "enable_moe_block")
    if raw.get("use_bidirectional_attention") != "vision":  # which leaves text as it is
        refuse(raw, "use_bidirectional_attention")
    kinds = [*gemma_layer_types(raw)[:-1], FULL]
    first_sharing = len(kinds) - raw.get("num_kv_shared_layers", 0)
    sources = {kind: layer for layer, kind in enumerate(kinds[:first_sharing])}
    if set(sources) != set(kinds):
        raise SetupError("The model's num_kv_shared_layers leaves a type of layer with no KV to read.")

    def block(layer: int, kind: str) -> BlockConfig:
        shares = layer >= first_sharing
        own = {**raw, **_own_sizes(raw, layer, kind), "rope_scaling": raw["rope_parameters"][kind]}
        mixer = attention(
            own,
            scale=1.0,
            window=raw["sliding_window"] if kind == SLIDING else None,
            qk_norm=True,
            value_norm=True,
            values_from_keys=kind == FULL and bool(raw.get("attention_k_eq_v")),
            kv_source=sources[kind] if shares else None,
        )
        width = size(raw, "intermediate_size") * (2 if shares and raw.get("use_double_wide_mlp") else 1)
        return BlockConfig(mixer, replace(mlp(raw), size=width))

    sharing = "|".join(map(str, range(first_sharing, len(kinds))))
    return gemma_decoder(
        raw,
        [block(layer, kind) for layer, kind in enumerate(kinds)],
        block_gains=True,
        block_input_size=raw["hidden_size_per_layer_input"] or 0,
        spare_tensors=(rf".*\.layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*",),
    )


def text_of_gemma4(raw: Json) -> ModelConfig:
    model = gemma4(raw.get("text_config") or {})
    spare = (*model.spare_tensors, r"model\.(vision_tower|audio_tower|embed_vision|embed_audio)\..*")
    return replace(model, prefix="model.language_model", spare_tensors=spare)


def _own_sizes(raw: Json, layer: int, kind: str) -> Json:
    """transformers saves them layer by layer, and the published configs give them for all full layers."""
    if "per_layer_config" in raw:
        return next((sizes for key, sizes in raw["per_layer_config"].items() if int(key) == layer), {})
    if kind == SLIDING:
        return {}
    kv_heads = raw.get("attention_k_eq_v") and raw.get("num_global_key_value_heads")
    return {"head_dim": raw["global_head_dim"]} | ({"num_key_value_heads": kv_heads} if kv_heads else {})
