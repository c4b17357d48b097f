"""Whether a checkpoint embeds or scores, and how: by its config, sentence-transformers' files and flags."""

from dataclasses import replace
from typing import Any, get_args

from podline.runner.errors import SetupError
from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families import CLASSIFIER, POOLING_SUFFIXES
from podline.runner.pooling.config import SCORE_ACTIVATIONS, Dense, InputForm, Layer, Logits, Mode, Pooling
from podline.workers.config.options import EngineOptions
from podline.workers.config.sentence_transformers import Saved, torch_class
from podline.workers.sources.source import MODULES_FILE, ModelSource

_TYPE_KEYS = ("pooling_type", "seq_pooling_type")
_POOLER_KEYS = (*_TYPE_KEYS, "use_activation")
_OTHER_HEADS = (r"(.*\.)?lm_head\..*", r"(classifier|score)\..*")


def with_pooling(model: ModelConfig, raw: Json, options: EngineOptions, source: ModelSource) -> ModelConfig:
    """A model that generates is left as it is."""
    has_no_head = model.architecture.endswith(POOLING_SUFFIXES)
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
        if (labels := pooling.width(model.hidden_size)) != 1:
            raise SetupError(
                f"Only a classifier with one label can score, and this one has {labels}. For Qwen3-Reranker, "
                'add "classifier_from_token": ["no", "yes"] to --hf-overrides.'
            )
        pooling = replace(pooling, score_activation=_score_activation(raw, saved))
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
            raise SetupError(f"{flag} is for models that generate, and this one embeds or scores.")
    if not model.takes_whole_prompts:
        return options
    if options.tiers or options.long_prefill_token_threshold:
        flag = "KV offloading" if options.tiers else "--long-prefill-token-threshold"
        raise SetupError(f"This model reads each text whole and caches nothing, so it can't go with {flag}.")
    return options.model_copy(update={"enable_prefix_caching": False, "enable_chunked_prefill": False})


def _by_architecture(model: ModelConfig, raw: Json, source: ModelSource) -> Pooling:
    modes: tuple[Mode, ...] = ("CLS" if model.encoder else "LAST",)
    if not model.architecture.endswith(CLASSIFIER):
        return Pooling(modes)
    skips_padding = not (model.encoder or raw.get("classifier_from_token"))  # as transformers' classes do
    padding = (raw.get("text_config") or raw).get("pad_token_id") if skips_padding else None
    layers, inputs = _classifier(model, raw, source), InputForm(padding_token=padding)
    return Pooling(modes, layers, score_activation="Sigmoid", inputs=inputs)


def _classifier(model: ModelConfig, raw: Json, source: ModelSource) -> tuple[Layer, ...]:
    if words := raw.get("classifier_from_token"):
        return (Logits(model.head, _token_ids(words, source)),)
    labels = raw.get("num_labels") or len(raw.get("id2label") or "01")
    if not model.encoder:
        return (Dense("score", labels, has_bias=False),)
    is_bert = model.prefix == "bert"
    first, last = (
        ("bert.pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    )
    return Dense(first, model.hidden_size, activation="Tanh"), Dense(last, labels)


def _token_ids(words: Any, source: ModelSource) -> tuple[int, int]:
    vocabulary = source.read_json("tokenizer.json").get("model", {}).get("vocab", {})
    match words:
        case [str(no), str(yes)] if no in vocabulary and yes in vocabulary:
            return vocabulary[no], vocabulary[yes]
    raise SetupError(f"classifier_from_token must be two tokens of the model's vocabulary, not {words!r}.")


def _score_activation(raw: Json, saved: Saved) -> str:
    """From the newest place in which sentence-transformers says so, to the oldest."""
    named = (
        saved.settings.activation_fn
        or (raw.get("sentence_transformers") or {}).get("activation_fn")
        or raw.get("sbert_ce_default_activation_function")
    )
    if not named:
        return "Identity" if raw.get("problem_type") == "regression" else "Sigmoid"
    return torch_class(str(named), SCORE_ACTIVATIONS)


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
