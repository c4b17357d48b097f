"""From flags, or the keys of a file or a Serve config, to a ServeConfig. One error names every fault."""

import argparse
import contextlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from pydantic import ValidationError

from podline.cluster.config.serve import MOST_MODELS, OF_THE_ADDRESS, OF_THE_SERVER, ServeConfig, suggest
from podline.cluster.config.vllm_flags import HARMLESS, REFUSED, SPELLINGS, SYNONYMS, WITHOUT_EFFECT
from podline.runner.errors import SetupError
from podline.workers.host.environment import VLLM_ENVIRONMENT
from podline.workers.host.heap import lasting_objects

if TYPE_CHECKING:
    from podline.workers.engine.arguments import ServeParser

logger = logging.getLogger("ray.serve")

_ONLY_KEYS = "models", "tenants"
FIELDS = {name: each for name, each in ServeConfig.model_fields.items() if name not in _ONLY_KEYS}
_OF_NO_MODEL = OF_THE_SERVER | {"tenants"}
YAML_BASE = 60
_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")  # which may be written as 2k
# An empty variable must not pass for these.
_NEVER_UNSET = (
    "admin_key",
    "address",
    "database",
    "file_store",
    "response_retention",
    "prefill",
    "decode",
    "tpu",
)
_SHORT_FLAGS = {"pipeline_parallel_size": "-pp", "tensor_parallel_size": "-tp", "data_parallel_size": "-dp"}
_JSON_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")
# Beside `models`, these are also the ingresses' and the controller's own.
_TIMES = (
    *("failure_timeout", "placement_timeout", "startup_timeout", "recovery_timeout"),
    *("drain_timeout", "finish_timeout", "upscale_delay", "downscale_delay"),
)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def spellings_of(name: str) -> list[str]:
    return [flag_of(name), *filter(None, [_SHORT_FLAGS.get(name)])]


def takes_json(name: str) -> bool:
    return name in FIELDS and dict[str, Any] in get_args(FIELDS[name].annotation)


def syntax_of(name: str) -> dict[str, Any]:
    """For `add_argument`. Values stay text, and the config gives them their types."""
    annotation = FIELDS[name].annotation
    if annotation is bool:  # BooleanOptionalAction takes every flag that begins with --no- for a negation.
        return {"action": "store_true" if name.startswith("no_") else argparse.BooleanOptionalAction}
    if get_origin(annotation) is list:
        return {"nargs": "+", "action": "extend", "metavar": "VALUE"}
    if get_origin(annotation) is Literal:
        return {"metavar": "|".join(get_args(annotation))}
    return {"metavar": "JSON" if takes_json(name) else "N" if "int" in str(annotation) else "VALUE"}


@cache
def serve_parser() -> "ServeParser":
    for variable in (name for name in VLLM_ENVIRONMENT if name.startswith("VLLM_")):
        os.environ.setdefault(variable, VLLM_ENVIRONMENT[variable])
    logging.getLogger("torch.utils.cpp_extension").disabled = True  # It would warn that there is no CUDA.
    with lasting_objects():
        from podline.workers.engine.arguments import OwnFlag, ServeParser  # It takes ten seconds.

    return ServeParser({name: OwnFlag([flag_of(name)], syntax_of(name)) for name in FIELDS})


@dataclass
class Settings:
    """What was given, by the flags' names with underscores, and what is wrong with it so far."""

    values: dict[str, Any] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    def __or__(self, stronger: "Settings") -> "Settings":
        return Settings(self.values | stronger.values, self.faults + stronger.faults)

    def in_our_terms(self) -> "Settings":
        """For one source, so that a flag wins over a file whichever name each uses."""
        values = {
            name: _in_our_form(name, value) for name, value in self.values.items() if name not in SYNONYMS
        }
        faults = list(self.faults)
        for name in (name for name in self.values if name in SYNONYMS):
            ours, convert = SYNONYMS[name]
            given, meant = values.get(ours), convert(self.values[name])
            if isinstance(given, dict) and given.keys().isdisjoint(meant):
                values[ours] = given | meant
            elif given is None:
                values[ours] = meant
            else:
                faults.append(
                    f"{flag_of(name)} and {flag_of(ours)} set the same thing. Give only one of them."
                )
        return Settings(values, faults)


def read_flags(words: Sequence[str]) -> Settings:
    return _parse(words).in_our_terms()


def _read_if_plainly_ours(words: Sequence[str]) -> tuple[dict[str, Any], list[str]] | None:
    """Most command lines need nothing of vLLM's parser, whose import would add a quarter to a start."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("model_tag", nargs="?")
    known = [*parser.add_argument("--config").option_strings]
    for name in FIELDS:
        known += parser.add_argument(*spellings_of(name), dest=name, **syntax_of(name)).option_strings
    if all(word.partition("=")[0] in known for word in words if word.startswith("-")):
        with contextlib.suppress(argparse.ArgumentError):
            values, unknown = parser.parse_known_args(words)
            if not unknown and all(vars(values).get(name, "0").isdecimal() for name in _SIZES):
                return vars(values), []
    return None


def _parse(words: Sequence[str]) -> Settings:
    values, unknown = _read_if_plainly_ours(words) or serve_parser().read(words)
    flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
    known = [flag_of(name) for name in (*FIELDS, *SYNONYMS, *WITHOUT_EFFECT)]
    faults = [f"There is no flag {flag}.{suggest(flag, known)}" for flag in flags]
    if unknown and not unknown[0].startswith("-"):
        faults.append(f"There is an unexpected argument {unknown[0]!r}.")
    model = values.pop("model_tag", None)
    if model is not None and values.setdefault("model", model) != model and not flags:
        faults.append("The model is given twice: as an argument, and by --model.")
    return Settings(values, faults)


def read_keys(keys: Mapping[str, Any]) -> Settings:
    """Keys are flags without their hyphens. Those that are plainly ours need no import of vLLM."""
    settings, words, seen = Settings(), [], set()
    for key, value in keys.items():
        head, dot, rest = str(key).strip().partition(".")
        name, flag = head.replace("-", "_"), flag_of(head) + dot + rest
        if flag in seen:
            settings.faults.append(f"The option {key!r} is given twice.")
        elif name == "models" and not dot:
            settings.values[name] = _read_models(value)
        elif (name == "tenants" and not dot) or (
            name in FIELDS
            and not dot
            and not (name in _SIZES and isinstance(value, str) and not value.isdigit())
        ):
            settings.values[name] = value
        elif serve_parser().name_of(flag_of(head)) in (None, "config"):
            known = (each.replace("_", "-") for each in ServeConfig.model_fields)
            settings.faults.append(f"There is no option {key!r}.{suggest(flag[2:], known)}")
        else:
            words += _as_words(flag, value)
        seen.add(flag)
    return (settings | _parse(words) if words else settings).in_our_terms()


def _read_models(entries: Any) -> list[Settings]:
    if not (isinstance(entries, list) and entries and all(isinstance(each, Mapping) for each in entries)):
        raise SetupError("`models` must be a list of one or more entries, each with keys such as `model:`.")
    if len(entries) > MOST_MODELS:
        raise SetupError(f"`models` has {len(entries)} entries, and the most is {MOST_MODELS}.")
    return list(map(read_keys, entries))


def _as_words(flag: str, value: Any) -> list[str]:
    if not serve_parser().is_switch(flag):
        if isinstance(value, list) and "." not in flag:
            return [flag, *map(str, value)]
        return [f"{flag}={value if isinstance(value, str) else json.dumps(value)}"]
    if not isinstance(value, bool):
        raise SetupError(f"{flag[2:]} must be true or false, not {value!r}.")
    opposite = flag.replace("--no-", "--") if flag.startswith("--no-") else f"--no-{flag[2:]}"
    return [flag] if value else [opposite] * serve_parser().is_switch(opposite)


def refuse_misread_ranges(settings: Mapping[str, Any]) -> None:
    """Ray reads `replicas: 1:4` in a Serve config as 64 replicas, by YAML's base 60.

    Only the number arrives here, so one that may have been a range has to come as text.
    """
    for key, value in settings.items():
        name = str(key).replace("_", "-")
        if name in ("prefill", "decode") and isinstance(value, Mapping):
            refuse_misread_ranges(value)
        elif name == "models" and isinstance(value, list):
            for entry in (each for each in value if isinstance(each, Mapping)):
                refuse_misread_ranges(entry)
        elif name in ("replicas", "ingress-replicas") and isinstance(value, int) and value >= YAML_BASE:
            least, most = divmod(value, YAML_BASE)
            raise SetupError(
                f"{name} is {value}, which is also how YAML reads the range {least}:{most}. "
                f'Write "{least}:{most}" or "{value}", with the quotes.'
            )


def parse_config(keys: Mapping[str, Any], say: Callable[[str], None] = logger.warning) -> ServeConfig:
    return build_config(read_keys(keys), say)


def build_config(settings: Settings, say: Callable[[str], None]) -> ServeConfig:
    if "models" not in settings.values:
        return _build_one(settings, say)
    shared = dict(settings.values)
    entries, models, faults = shared.pop("models"), [], list(settings.faults)
    defaults = {name: value for name, value in shared.items() if name not in _OF_NO_MODEL}
    said = cache(say)  # What it says of a default, it would say for every model.
    for number, entry in enumerate(entries, 1):
        try:
            models.append(_build_one(_with_defaults(entry, defaults), said))
        except SetupError as error:
            faults += (f"In entry {number} of `models`: {line}" for line in str(error).splitlines())
    if faults:
        raise SetupError("\n".join(faults))
    own = {name: value for name, value in shared.items() if name in _OF_NO_MODEL or name in _TIMES}
    return _build_one(Settings(own | {"model": models[0].model, "models": models}), say)


def _with_defaults(entry: Settings, defaults: dict[str, Any]) -> Settings:
    """An entry's own pools take the place of the default ones, however either is written."""
    shared = sorted(entry.values.keys() & {"models", *_OF_NO_MODEL, *OF_THE_ADDRESS})
    faults = [
        f"{flag_of(name)[2:]} holds for the whole server, and belongs beside `models`." for name in shared
    ]
    replaced = {"prefill", "decode"} if "replicas" in entry.values else set()
    if entry.values.get("prefill") or entry.values.get("decode"):
        replaced = {"replicas"}
    values = {name: value for name, value in defaults.items() if name not in replaced} | entry.values
    return Settings(
        {name: value for name, value in values.items() if name not in shared}, entry.faults + faults
    )


def _build_one(settings: Settings, say: Callable[[str], None]) -> ServeConfig:
    faults, idle = list(settings.faults), []
    values = {name: value for name, value in settings.values.items() if name in ServeConfig.model_fields}
    for name, value in settings.values.items():
        if name in WITHOUT_EFFECT or (name in REFUSED and _asks_for_nothing(name, value)):
            idle.append(flag_of(name))
        elif name not in values:
            faults.append(f"{flag_of(name)} is not supported. {REFUSED.get(name, '')}".strip())
    try:
        config = ServeConfig(**values)
    except ValidationError as error:
        faults += dict(_describe(error)).values()
    if faults:
        raise SetupError("\n".join(faults))
    if idle:
        say(f"These flags have no effect here: {', '.join(idle)}")
    return config


def _in_our_form(name: str, value: Any) -> Any:
    if name not in FIELDS:
        return value
    if value in ("None", "") and FIELDS[name].default is None and name not in _NEVER_UNSET:
        return None  # as in vLLM
    if get_origin(FIELDS[name].annotation) is list and isinstance(value, str):
        value = [value]
    with contextlib.suppress(ValueError):  # The config then says what is wrong with it.
        if takes_json(name) and isinstance(value, str):
            value = json.loads(value)
        if name == "speculative_config" and isinstance(value, dict):
            return {str(key).replace("-", "_"): setting for key, setting in value.items()}
        if takes_json(name):
            return value
        if name in _JSON_LISTS and isinstance(value, list):
            return [each for item in value for each in _json_list(item)]
    return SPELLINGS.get(name, {}).get(value, value) if isinstance(value, str | int) else value


def _json_list(item: Any) -> list[Any]:
    """vLLM takes these lists as JSON, and Podline also as separate words."""
    return json.loads(item) if isinstance(item, str) and item.lstrip().startswith("[") else [item]


def _asks_for_nothing(name: str, value: Any) -> bool:
    default = serve_parser().vllm_defaults[name]
    return (
        str(value) == str(default) or (value is False and default is None) or (name, str(value)) in HARMLESS
    )


def _place_in_tenants(index: Any = None, key: Any = None) -> str:
    entry = "`tenants`" if index is None else f"In entry {index + 1} of `tenants`"
    return entry if key is None else f"{entry}, {key.replace('_', '-')}"


def _describe(error: ValidationError) -> Iterator[tuple[str, str]]:
    """Each with its flag, since a value that suits none of a flag's types is faulted once for each."""
    for fault in reversed(error.errors()):
        message = fault["msg"].removeprefix("Value error, ")
        where = " ".join(map(str, fault["loc"][: 1 if fault["loc"][:1] == ("max_model_len",) else None]))
        if where == "model" and fault["type"] == "missing":
            yield where, "No model is given."
            continue
        if fault["loc"][:1] == ("tenants",):  # A key may stand anywhere in an entry by mistake.
            yield where, f"{_place_in_tenants(*fault['loc'][1:3])}: {message}"
            continue
        if fault["type"] != "value_error" and not re.search("key|database", where):  # Those are secrets.
            message += f", not {fault['input']!r}"
        yield where, f"{flag_of(where)}: {message}" if where else message
