"""What is fixed about a drafter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from podline.runner.errors import SetupError
from podline.runner.loading.naming import Naming
from podline.runner.models.config import BlockConfig, Json, ModelConfig
from podline.runner.models.families import parse_model_config
from podline.runner.models.families.common import SLIDING, size
from podline.runner.models.hf_config import load_config

_UNSUPPORTED = (
    "norm_before_fc",
    "fc_norm",
    "norm_output",
    "parallel_decoding",
    "use_mtp_layernorm",
    "attention_bias",
)
_ASSUMED = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")
_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
_NOT_IN_DFLASH = (
    "attention_sink_bias",
    "add_swa_attention_sink_bias",
    "attention_value_scale",
    "projector_type",
)
_MUSE = "muse_glimmer_assistant"
_MUSE_RENAMES = (r"^encoder\.output_norm_enc\.", "hidden_norm."), (r"^encoder\.", "")


@dataclass(frozen=True)
class NgramConfig:
    shortest: int
    longest: int


@dataclass(frozen=True)
class DraftModelConfig:
    """A drafter with a checkpoint of its own."""

    model: ModelConfig
    draft_vocab_size: int
    aux_layers: tuple[int, ...]  # the target's layers whose inputs the draft reads


@dataclass(frozen=True)
class EagleConfig(DraftModelConfig):
    norm_before_residual: bool


@dataclass(frozen=True)
class DFlashConfig(DraftModelConfig):
    mask_token: int
    guesses_at_anchor: bool  # Each place of a block guesses the next token, and not its own.

    def block_size(self, drafts: int) -> int:
        return drafts + (not self.guesses_at_anchor)


def parse_eagle_config(raw: Json, target: ModelConfig) -> EagleConfig:
    """Takes the original form of an Eagle3 config.json, and that of the speculators library."""
    speculators = "transformer_layer_config" in raw
    settings = {**raw.get("transformer_layer_config", {}), **raw, **(raw.get("eagle_config") or {})}
    layer = raw.get("transformer_layer_config", raw)
    _check_kind(raw, "eagle3")
    for key in filter(settings.get, _UNSUPPORTED):
        raise SetupError(f"A draft model with {key} is not supported.")
    for key in (key for key in _ASSUMED if not settings.get(key, True)):
        raise SetupError(f"A draft model without {key} is not supported.")
    model = parse_model_config(
        {
            "max_position_embeddings": target.context_length,
            **layer,
            "architectures": None,
            "model_type": "qwen3" if layer.get("model_type") == "qwen3" else "llama",
            "tie_word_embeddings": False,
            "quantization_config": settings.get("quantization_config"),
        }
    )
    if model.layers != 1:
        raise SetupError(f"An Eagle3 draft model has one layer, and this one has {model.layers}.")
    # It uses the page tables of the target's layers that see furthest, and so can see no further.
    model = model.with_attentions(lambda attention: replace(attention, window=target.widest_window))
    # The ids under eagle_config are SGLang's, and name the layers whose outputs the draft reads.
    outputs = (raw.get("eagle_config") or {}).get(_AUX_LAYERS) or ()
    usual = 2, target.layers // 2, target.layers - 3
    aux_layers = raw.get(_AUX_LAYERS) or layer.get(_AUX_LAYERS) or [each + 1 for each in outputs] or usual
    _check_fit(model, aux_layers, target)
    return EagleConfig(
        model,
        draft_vocab_size=settings.get("draft_vocab_size") or model.vocab_size,
        aux_layers=tuple(sorted(aux_layers)),
        norm_before_residual=settings.get("norm_before_residual", speculators),
    )


def parse_dflash_config(raw: Json, target: ModelConfig, drafts: int) -> DFlashConfig:
    """Takes the original form of a DFlash config.json, the speculators library's, and Muse Glimmer's."""
    _check_kind(raw, "dflash")
    if raw.get("model_type") == _MUSE:
        raw = load_config(raw, _MUSE).to_dict()
        window = raw["sliding_window"] and raw["sliding_window"] + 1  # Its own doesn't count the token.
        raw = {**raw, "is_causal": False, "swa_window_size": window}
    layer = raw.get("transformer_layer_config", raw)
    settings = {**layer, **raw, **(raw.get("dflash_config") or {})}
    for key in filter(settings.get, _NOT_IN_DFLASH):
        raise SetupError(f"A draft model with {key} is not supported.")
    for key in (key for key in ("use_aux_hidden_state", "is_neox_style") if not settings.get(key, True)):
        raise SetupError(f"A draft model without {key} is not supported.")
    model = _dflash_layers(layer, settings, target)
    outputs = settings.get("target_layer_ids") or ()
    aux_layers = raw.get("aux_hidden_state_layer_ids") or [each + 1 for each in outputs]
    if not aux_layers or sorted(aux_layers) != aux_layers:
        raise SetupError("The draft model's config.json must list its target_layer_ids, in rising order.")
    _check_fit(model, aux_layers, target)
    if (layers := settings.get("num_target_layers", target.layers)) != target.layers:
        raise SetupError(
            f"The draft model is for a target of {layers} layers, and this one has {target.layers}."
        )
    if not (isinstance(mask := settings.get("mask_token_id"), int) and 0 <= mask < target.vocab_size):
        raise SetupError(f"The draft model's mask_token_id must be one of the target's tokens, not {mask!r}.")
    vocabulary, at_anchor = (
        size(settings, "draft_vocab_size", model.vocab_size),
        settings.get("sample_from_anchor"),
    )
    config = DFlashConfig(model, vocabulary, tuple(aux_layers), mask, bool(at_anchor))
    if (extra := config.block_size(drafts) - size(settings, "block_size", drafts + 1)) > 0:
        raise SetupError(f"The draft model guesses at most {drafts - extra} tokens, and not {drafts}.")
    return config


def _dflash_layers(layer: Json, settings: Json, target: ModelConfig) -> ModelConfig:
    """They are Qwen3's, whatever the target is. As in vLLM, by default only sliding ones are causal."""
    sizes = {"max_position_embeddings": target.context_length, "vocab_size": target.vocab_size}
    fixed = {"architectures": None, "model_type": "qwen3", "tie_word_embeddings": False, "is_causal": True}
    model = parse_model_config({**sizes, **layer, **fixed, "layer_types": None, "use_sliding_window": False})
    kinds = settings.get("layer_types") or [None] * model.layers
    if len(kinds) != model.layers:
        raise SetupError("The draft model's layer_types must name each of its layers.")
    causal = settings.get("is_causal", settings.get("causal"))
    if "transformer_layer_config" in settings:
        causal = not settings.get("sliding_window_non_causal", True)

    def described(kind: str | None) -> BlockConfig:
        slides = kind == SLIDING or (settings.get("use_swa") and SLIDING not in kinds)
        own = size(settings, "swa_window_size", settings.get("sliding_window")) if slides else None
        window = min(filter(None, (own, target.widest_window)), default=None)
        sees_ahead = not (kind == SLIDING if causal is None else causal)
        return replace(
            model.blocks[0], attention=replace(model.attentions[0], window=window, sees_ahead=sees_ahead)
        )

    return replace(model, blocks=tuple(map(described, kinds)), naming=Naming(_MUSE_RENAMES))


def _check_kind(raw: Json, method: str) -> None:
    names = raw.get("architectures") or ()
    is_dflash = "dflash_config" in raw or raw.get("model_type") == _MUSE or "DFlashDraftModel" in names
    kind = raw.get("speculators_model_type") or ("dflash" if is_dflash else "eagle3")
    # These add layers of their own to DFlash.
    kind = next((name for name in names if any(map(str(name).count, ("DFlash2", "DSpark", "XPress")))), kind)
    if kind != method:
        raise SetupError(f"The draft model is of the kind {kind!r}, and not {method}.")


def _check_fit(model: ModelConfig, aux_layers: Sequence[int], target: ModelConfig) -> None:
    for name in ("hidden_size", "vocab_size"):
        if (ours := getattr(model, name)) != (theirs := getattr(target, name)):
            raise SetupError(f"The draft model doesn't match the target: its {name} is {ours}, not {theirs}.")
    if not all(0 <= layer < target.layers for layer in aux_layers):
        raise SetupError(
            f"The draft model reads layers {list(aux_layers)}, and the target has {target.layers}."
        )
