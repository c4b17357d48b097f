"""Turns what `LLM`'s methods are given into fields of a request, and refuses what no route can honour."""

import dataclasses
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from podline.cluster.offline.params import PoolingParams, SamplingParams

Fields = dict[str, Any]

# Of vLLM's own options, those that it works out from the others, or that only say how results stream.
_INTERNAL = {"output_kind", "output_text_buffer_length", "skip_clone", "stream_interval"}
_TOKENIZATION = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int] | None
    fields: Fields

    @property
    def content(self) -> str | list[int] | None:
        return self.text if self.token_ids is None else self.token_ids


def read_prompts(prompts: Any) -> list[Prompt]:
    prompts = _plain(prompts)
    is_one = not isinstance(prompts, Sequence) or isinstance(prompts, str | bytes) or _are_ids(prompts)
    return [_read_prompt(_plain(each)) for each in ([prompts] if is_one else prompts)]


def read_conversations(messages: Any) -> list[Sequence[Any]]:
    if isinstance(messages, list | tuple):
        if all(isinstance(each, list | tuple) for each in messages):
            return list(messages)
        if all(isinstance(each, Mapping) for each in messages):
            return [messages]
    raise TypeError("messages must be a list of messages, each a dict, or a list of such lists.")


def read_pairs(queries: Any, documents: Any) -> list[tuple[Any, Any]]:
    """One query goes with every document, and several each with their own."""
    firsts, seconds = (
        side if isinstance(side, list | tuple) else [side] for side in map(_plain, (queries, documents))
    )
    for each in (*firsts, *seconds):
        if not (isinstance(each, str) or (isinstance(each, Mapping) and "content" in each)):
            raise TypeError(f"What is scored must be text, or a dict with `content`, and not {each!r:.80}.")
    if len(firsts) not in (1, len(seconds)):
        raise ValueError(f"data_1 has {len(firsts)} items, and needs 1 or the {len(seconds)} of data_2.")
    return [(firsts[place % len(firsts)], second) for place, second in enumerate(seconds)]


def one_for_each(value: Any, count: int, name: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"There are {count} prompts, and {name} has {len(value)} items.")
    return value


def sampling_fields(params: Any) -> Fields:
    """All are given, even the defaults, since a route would otherwise take the model's."""
    fields = _fields_of(params, SamplingParams, "sampling_params")
    # vLLM sets this itself for prompt logprobs, and so do the routes.
    skips_cache = getattr(params, "skip_reading_prefix_cache", None)
    if skips_cache is not None and skips_cache != (fields["prompt_logprobs"] is not None):
        raise unsupported("skip_reading_prefix_cache", "sampling_params")
    if fields["stop"] and not fields["detokenize"]:
        raise ValueError("stop strings need detokenize=True.")
    for name in ("logprobs", "prompt_logprobs"):
        fields[name] = 1 if fields[name] is True else fields[name]
    if fields["logprob_token_ids"] and fields["logprobs"] is None:
        fields["logprobs"] = 0
    return {name: value for name, value in fields.items() if value is not None or name == "max_tokens"}


def pooling_fields(params: Any, *tasks: str) -> Fields:
    if params is None:
        return {}
    if (task := getattr(params, "task", None)) not in (None, *tasks):
        raise ValueError(f"pooling_params has the task {task!r}, and not {' or '.join(map(repr, tasks))}.")
    if getattr(params, "skip_reading_prefix_cache", None):
        raise unsupported("skip_reading_prefix_cache", "pooling_params")
    fields = _fields_of(params, PoolingParams, "pooling_params")
    return {name: value for name, value in fields.items() if value is not None}


def tokenization_fields(given: Mapping[str, Any] | None, *also_known: str) -> Fields:
    _allow_only((*_TOKENIZATION, *also_known), given or {}, "tokenization_kwargs")
    return {name: value for name, value in (given or {}).items() if value is not None}


def read_flags(flags: Mapping[str, Any]) -> Fields:
    """As in vLLM, None leaves a flag at its default."""
    given = {name: value for name, value in flags.items() if value is not None}
    if "dtype" in given:
        given["dtype"] = str(given["dtype"]).removeprefix("torch.")
    for name, value in given.items():
        try:
            given[name] = msgspec.json.decode(encode(value))
        except TypeError as error:
            raise TypeError(f"{name} must be text, a number, a list or a dict. {error}") from None
    return given


def encode(value: Any) -> bytes:
    return _ENCODER.encode(value)


def unsupported(name: str, where: str) -> ValueError:
    return ValueError(f"{name} in {where} is not supported.")


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):  # such as a message from the openai package
        return value.model_dump(mode="json", exclude_none=True)
    raise TypeError(f"A {type(value).__name__} can't be sent to the model's server.")


_ENCODER = msgspec.json.Encoder(enc_hook=_as_json)


def _plain(value: Any) -> Any:
    """An array or a tensor, as a list."""
    return value.tolist() if hasattr(value, "tolist") else value


def _are_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], numbers.Integral)


def _read_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        return Prompt(prompt, None, {})
    if _are_ids(prompt):
        return Prompt(None, list(prompt), {})
    if not isinstance(prompt, Mapping):
        raise TypeError(f"A prompt must be text, token ids or a dict, and not {prompt!r:.80}.")
    if prompt.get("multi_modal_data"):
        raise ValueError("multi_modal_data is not supported. Give images to chat(), as image_url parts.")
    _allow_only(("prompt", "prompt_token_ids", "cache_salt"), prompt, "a prompt")
    text, ids, salt = prompt.get("prompt"), _plain(prompt.get("prompt_token_ids")), prompt.get("cache_salt")
    if not (isinstance(text, str) if ids is None else _are_ids(ids)):
        raise TypeError("A prompt's dict needs text as `prompt`, or a list of `prompt_token_ids`.")
    return Prompt(text, ids and list(ids), {} if salt is None else {"cache_salt": salt})


def _allow_only(known: Collection[str], given: Mapping[str, Any], where: str) -> None:
    for name, value in given.items():
        if name not in known and value is not None:
            raise unsupported(name, where)


def _fields_of(params: Any, ours: type, where: str) -> Fields:
    """vLLM's class has more fields than ours, and those must be left at their defaults."""
    names = [field.name for field in dataclasses.fields(ours)]
    if not isinstance(params, ours):
        if not (isinstance(params, msgspec.Struct) and all(hasattr(params, name) for name in names)):
            raise TypeError(f"{where} must be {ours.__name__}, and not {type(params).__name__}.")
        checked_apart, defaults = {"skip_reading_prefix_cache", "task"}, type(params)()
        for name in sorted(set(params.__struct_fields__) - {*names, *_INTERNAL, *checked_apart}):
            value, default = getattr(params, name), getattr(defaults, name)
            if name[0] != "_" and value is not default and (default is None or value != default):
                raise unsupported(name, where)
    return {name: _without_private_fields(getattr(params, name)) for name in names}


def _without_private_fields(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.name[0] != "_"}
