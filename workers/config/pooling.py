"""Whether a checkpoint pools, and how: by its config, sentence-transformers' files and flags."""

from dataclasses import replace
from typing import Any, get_args

from podline.runner.errors import SetupError
from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families import CLASSIFIER, FAMILIES
from podline.runner.models.families.common import size
from podline.runner.pooling.config import SCORE_ACTIVATIONS, Dense, InputForm, Logits, Mode, Pooling
from podline.workers.config.options import EngineOptions
from podline.workers.config.sentence_transformers import Saved, torch_class
from podline.workers.sources.source import MODULES_FILE, ModelSource

_TYPE_KEYS = ("pooling_type", "seq_pooling_type")
_POOLER_KEYS = (*_TYPE_KEYS, "use_activation")
_OTHER_HEADS = (r"(.*\.)?lm_head\..*", r"((pre_)?classifier|score)\..*")


def with_pooling(model: ModelConfig, raw: Json, options: EngineOptions, source: ModelSource) -> ModelConfig:
    """A model that generates is left as it is."""
    has_no_head = model.architecture not in FAMILIES
    if options.runner == "generate" and has_no_head:
        raise SetupError(
            f"--runner generate needs a model that generates, and a {model.architecture} does not."
        )
    must_pool = options.runner == "pooling" or has_no_head
    may_pool = must_pool or (options.runner != "generate" and source.has(MODULES_FILE))
    saved = Saved.read(source) if may_pool else None
    by_modules = saved.pooling(model) if saved else None
    if not (saved and (must_pool or by_modules)):
        if options.pooler_config:
            raise SetupError("--pooler-config needs an embedding or reranking model, or --runner pooling.")
        return model
    scores_by_tokens = model.architecture.endswith(CLASSIFIER) and raw.get("classifier_from_token")
    pooling = by_modules if by_modules and not scores_by_tokens else _by_architecture(model, raw, source)
    if pooling.score_activation:
        activation = _score_activation(raw, saved, pooling.width(model.hidden_size))
        pooling = replace(pooling, score_activation=activation)
    joins_pairs = not raw.get("use_sep_token", bool(model.encoder or saved.has_saved(raw)))
    pooling = replace(pooling, inputs=saved.input_form(replace(pooling.inputs, joins_pairs=joins_pairs)))
    return replace(
        model,
        pooling=_overridden(pooling, options.pooler_config or {}),
        context_length=min(saved.longest_text(raw) or model.context_length, model.context_length),
        spare_tensors=(*model.spare_tensors, *_OTHER_HEADS[: 2 if by_modules else 1]),
    )


def saved_config_changes(options: EngineOptions, source: ModelSource) -> Json:
    has_modules = options.runner != "generate" and source.has(MODULES_FILE)
    return Saved.read(source).config_changes if has_modules else {}


def adapt_options(options: EngineOptions, model: ModelConfig, has_two_pools: bool) -> EngineOptions:
    """Refuses what only generation has, and switches off what would cut up a prompt that must be whole."""
    if not model.pooling:
        return options
    for flag, is_given in ("--prefill", has_two_pools), ("--speculative-config", options.speculative_config):
        if is_given:
            raise SetupError(
                f"{flag} is for models that generate, and this one embeds, scores or classifies."
            )
    if not model.takes_whole_prompts:
        return options
    if options.tiers or options.long_prefill_token_threshold:
        flag = "KV offloading" if options.tiers else "--long-prefill-token-threshold"
        raise SetupError(f"This model reads each text whole and caches nothing, so it can't go with {flag}.")
    return options.model_copy(update={"enable_prefix_caching": False, "enable_chunked_prefill": False})


def _by_architecture(model: ModelConfig, raw: Json, source: ModelSource) -> Pooling:
    if not model.architecture.endswith(CLASSIFIER):
        return Pooling(("CLS" if model.encoder else "LAST",))
    if words := raw.get("classifier_from_token"):
        logits = Logits(model.head, _token_ids(words, source))
        return Pooling(("CLS" if model.encoder else "LAST",), (logits,), score_activation="Sigmoid")
    if raw.get("is_original_qwen3_reranker"):
        raise SetupError('Qwen3-Reranker needs "classifier_from_token": ["no", "yes"] in --hf-overrides.')
    labels = size(raw, "num_labels", len(raw.get("id2label") or "01"))
    if model.encoder:
        head = model.encoder.classifier
        return Pooling((head.mode,), (*head.layers, Dense(head.labels, labels)), score_activation="Sigmoid")
    # As transformers' classes do, it reads the last token that isn't padding.
    inputs = InputForm(padding_token=(raw.get("text_config") or raw).get("pad_token_id"))
    layers = (Dense("score", labels, has_bias=False),)
    return Pooling(("LAST",), layers, score_activation="Sigmoid", inputs=inputs)


def _token_ids(words: Any, source: ModelSource) -> tuple[int, int]:
    vocabulary = source.read_json("tokenizer.json").get("model", {}).get("vocab", {})
    match words:
        case [str(no), str(yes)] if no in vocabulary and yes in vocabulary:
            return vocabulary[no], vocabulary[yes]
    raise SetupError(f"classifier_from_token must be two tokens of the model's vocabulary, not {words!r}.")


def _score_activation(raw: Json, saved: Saved, labels: int) -> str:
    """From the newest place in which sentence-transformers says so to the oldest, and then as a pipeline."""
    named = (
        saved.settings.activation_fn
        or (raw.get("sentence_transformers") or {}).get("activation_fn")
        or raw.get("sbert_ce_default_activation_function")
    )
    if named:
        return torch_class(str(named), SCORE_ACTIVATIONS)
    if (problem := raw.get("problem_type")) == "regression":
        return "Identity"
    return "Sigmoid" if labels == 1 or problem == "multi_label_classification" else "Softmax"


def _overridden(pooling: Pooling, given: Json) -> Pooling:
    if others := [key for key in given if key not in _POOLER_KEYS]:
        raise SetupError(f"--pooler-config has no key {others[0]!r}. It takes {', '.join(_POOLER_KEYS)}.")
    modes = [given[key] for key in _TYPE_KEYS if given.get(key) is not None]
    if modes[1:] and modes[0] != modes[1]:
        raise SetupError(f"In --pooler-config, {' and '.join(_TYPE_KEYS)} are one setting, and they differ.")
    use_activation = given.get("use_activation", pooling.use_activation)
    if any(mode not in get_args(Mode) for mode in modes) or not isinstance(use_activation, bool):
        raise SetupError(
            f"In --pooler-config, pooling_type is one of {', '.join(get_args(Mode))}, "
            "and use_activation true or false."
        )
    return replace(pooling, modes=tuple(modes[:1]) or pooling.modes, use_activation=use_activation)
