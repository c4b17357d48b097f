"""The defaults for sampling: a generation_config.json, with --override-generation-config over it.

Every key of transformers' GenerationConfig is here: honoured, without effect, or refused.
"""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt, ValidationError

from podline.runner.batching.plan import MAX_BAD_WORD_TOKENS
from podline.runner.errors import SetupError
from podline.runner.models.config import Json, ModelConfig
from podline.runner.models.families import family_of
from podline.runner.models.hf_config import load_config, with_overrides
from podline.workers.config.options import EngineOptions
from podline.workers.sources.source import ModelSource

_FILE, _FLAG = "generation_config.json", "--override-generation-config"
_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class GenerationDefaults(BaseModel, frozen=True, allow_inf_nan=False):
    """The keys that are honoured. The penalties for presence and frequency, and the last, are vLLM's own."""

    do_sample: bool = True
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_new_tokens: PositiveInt | None = None
    min_new_tokens: NonNegativeInt = 0
    eos_token_id: Annotated[list[NonNegativeInt], _OneOrMore] = []
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1)]], _OneOrMore] = []
    suppress_tokens: list[NonNegativeInt] = []
    bad_words_ids: list[Annotated[list[NonNegativeInt], Field(min_length=1)]] = []
    skip_special_tokens: bool | None = None

    @property
    def banned(self) -> list[list[int]]:
        """Runs of tokens that no answer has. As in transformers, an end token is no bad word."""
        words = [word for word in self.bad_words_ids if len(word) > 1 or word[0] not in self.eos_token_id]
        return [[token] for token in self.suppress_tokens] + words


# These say how transformers computes an answer or reports it, and not which one.
WITHOUT_EFFECT = frozenset(
    """
    _commit_hash _from_model_config transformers_version bos_token_id pad_token_id decoder_start_token_id
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile low_memory
    continuous_batching_config prefill_chunk_size renormalize_logits remove_invalid_values
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind
    target_lookbehind speculation_type
    """.split()  # noqa: SIM905
)
# Here a flag or a request decides these. A model's own file may have them, as many do.
DECIDED_ELSEWHERE = {
    "max_length": "Use --max-model-len, or the key max_new_tokens.",
    "length_penalty": "Give it in a request with use_beam_search.",
    "early_stopping": "Beam search here runs until max_tokens.",
}
# Each with its value that asks for nothing. That value, an empty list and null are let through.
REFUSED: dict[str, Any] = {
    "min_length": 0,
    "max_time": None,
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "token_healing": False,
    "guidance_scale": 1,
    "watermarking_config": None,
    "assistant_ensemble_weight": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "diversity_penalty": 0,
    "constraints": None,
    "force_words_ids": None,
}


def read_generation_defaults(
    options: EngineOptions, source: ModelSource, model: ModelConfig
) -> GenerationDefaults:
    overrides = options.override_generation_config or {}
    _check_overrides(overrides)
    if model.pooling:
        return GenerationDefaults()
    saved = _saved(options, source)
    if overrides.get("temperature") is not None:
        saved.pop("do_sample", None)
    keys = {key: value for key, value in (saved | overrides).items() if value is not None}

    def fault(key: str, problem: str) -> SetupError:
        if key in overrides:
            return SetupError(f"{_FLAG}: {key} {problem}.")
        return SetupError(
            f"In {_FILE}, {key} {problem}. To do without it, give {_FLAG} '{{\"{key}\": null}}'."
        )

    for key, value in keys.items():
        if key in REFUSED and value not in (REFUSED[key], []):
            raise fault(key, f"is {value!r:.80}, which is not supported")
    try:
        defaults = GenerationDefaults.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        raise fault(str(first["loc"][0]), f"is wrong: {first['msg']}, not {first['input']!r:.80}") from None
    bad_tokens = [token for word in defaults.bad_words_ids for token in word]
    named = {"suppress_tokens": defaults.suppress_tokens, "bad_words_ids": bad_tokens}
    ends = {"eos_token_id": defaults.eos_token_id} if "eos_token_id" in overrides else {}
    for key, tokens in (named | ends).items():
        if max(tokens, default=0) >= model.vocab_size:
            raise fault(key, f"has the token {max(tokens)}, and the model has {model.vocab_size}")
    if sum(map(len, named.values())) > MAX_BAD_WORD_TOKENS:
        key = max(named, key=lambda each: len(named[each]))
        raise fault(key, f"bans too many tokens. The most is {MAX_BAD_WORD_TOKENS} in all")
    return defaults


def _check_overrides(overrides: Json) -> None:
    for key, value in overrides.items():
        if key in DECIDED_ELSEWHERE:
            if value is not None:
                raise SetupError(f"{_FLAG}: {key} is not supported. {DECIDED_ELSEWHERE[key]}")
        elif key not in {*GenerationDefaults.model_fields, *WITHOUT_EFFECT, *REFUSED}:
            raise SetupError(
                f"{_FLAG} has no key {key!r}. It takes {', '.join(GenerationDefaults.model_fields)}."
            )
    if overrides.get("do_sample") is False and overrides.get("temperature"):
        raise SetupError(f"{_FLAG}: do_sample is false, so temperature must be 0 or left out.")


def _saved(options: EngineOptions, source: ModelSource) -> dict[str, Any]:
    """The model's end tokens hold whichever file the other keys come from, unless that one has its own."""
    own = source.read_json(_FILE) if source.has(_FILE) else {}
    changes = options.hf_overrides or {}
    if not source.has(_FILE) or "eos_token_id" in {*changes, *(changes.get("text_config") or ())}:
        model_type = family_of({**(raw := source.read_config()), **changes}).model_type
        loaded = load_config(with_overrides(raw, changes, model_type), model_type)
        ends = [getattr(each, "eos_token_id", None) for each in (loaded, loaded.get_text_config())]
        own["eos_token_id"] = next((each for each in ends if each is not None), None)
    if options.generation_config == "auto":
        return own
    keys = {"eos_token_id": own.get("eos_token_id")}
    if options.generation_config == "vllm":
        return keys
    path = Path(options.generation_config).expanduser() / _FILE
    try:
        return keys | json.loads(path.read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(
            f"--generation-config is auto, vllm or a folder, and {path} can't be read: {error}"
        ) from None
