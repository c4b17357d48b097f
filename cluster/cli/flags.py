"""Makes command-line flags of the config's fields, and reads the same keys from a YAML file."""

import argparse
import contextlib
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import yaml

from podline.cluster.config.serve import Scale, ServeConfig, normalize_keys, parse_config, suggest
from podline.runner.errors import SetupError

_SHORT_FLAGS = {"pipeline_parallel_size": "-pp", "tensor_parallel_size": "-tp", "data_parallel_size": "-dp"}
_NUMERIC_OPTIONS = {"override_generation_config", "hf_overrides"}  # In these, "0.5" too is a number.


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message} (see {self.prog} --help)")


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=argparse.SUPPRESS, help="A Hugging Face name or a folder."
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file with these flags as keys. Flags win.")
    for name, field in ServeConfig.model_fields.items():
        if name == "model":
            continue
        kinds = (field.annotation, *get_args(field.annotation))
        details: dict[str, Any] = {"metavar": "N" if int in kinds else "VALUE"}
        if field.annotation is bool:
            details = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is list:
            details |= {"nargs": "+", "action": "extend"}
        elif dict[str, Any] in kinds:
            details = {"type": json.loads, "metavar": "JSON"}
        elif get_origin(field.annotation) is Literal:
            details = {"metavar": "|".join(get_args(field.annotation))}
        shown = field.default not in (None, [], False) and not isinstance(field.default, Scale)
        spellings = [f"--{name.replace('_', '-')}", *filter(None, [_SHORT_FLAGS.get(name)])]
        description = f"{field.description} Default: {field.default}." if shown else field.description
        parser.add_argument(*spellings, default=argparse.SUPPRESS, help=description, **details)


def parse_flags(parser: argparse.ArgumentParser, words: Iterable[str]) -> argparse.Namespace:
    """As in vLLM, a flag may be spelled with underscores."""
    parts = (word.partition("=") for word in words)
    spelled = [
        (key.replace("_", "-") if key.startswith("--") else key) + sign + rest for key, sign, rest in parts
    ]
    arguments, unknown = parser.parse_known_args(spelled)
    if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
        known = (f"--{name.replace('_', '-')}" for name in ServeConfig.model_fields)
        raise SetupError(f"The flag {flag} is not supported.{suggest(flag, known)}")
    if unknown:
        parser.error(f"unexpected argument {unknown[0]!r}")
    return arguments


def config_from(arguments: argparse.Namespace) -> ServeConfig:
    from_file = read_config_file(Path(arguments.config)) if arguments.config else {}
    flags = {name: value for name, value in vars(arguments).items() if name in ServeConfig.model_fields}
    return parse_config(from_file | flags)


def read_config_file(path: Path) -> dict[str, Any]:
    """Values stay text until the config gives them their types. To YAML, `1:4` is 64 and `0123` is 83."""
    try:
        settings = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise SetupError(f"Could not read {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise SetupError(f"{path} is not UTF-8 or UTF-16 text: {error.reason}.") from None
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        raise SetupError(f"{path}, line {error.problem_mark.line + 1}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict | None):
        raise SetupError(f"{path} must hold `key: value` lines.")
    return {name: _resolve(name, value) for name, value in normalize_keys(settings or {}).items()}


def _resolve(name: str, value: Any) -> Any:
    """An option that takes JSON has no types to go by, so there the spelling decides."""
    if dict[str, Any] not in get_args(ServeConfig.model_fields[name].annotation):
        return _map_scalars(value, str)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    quoting_counts = name not in _NUMERIC_OPTIONS
    return _map_scalars(value, lambda text: text if quoting_counts and type(text) is str else _literal(text))


def _map_scalars(value: Any, convert: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {str(key): _map_scalars(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_scalars(item, convert) for item in value]
    return convert(value) if isinstance(value, str) else value


def _literal(text: str) -> Any:
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return yaml.SafeLoader.bool_values.get(text.lower(), str(text))


class _Unquoted(str):
    """Text that may be meant as a number or a truth value."""


class _Loader(yaml.SafeLoader):
    def check_printable(self, text: str) -> None:
        super().check_printable(text)
        if space := re.search(r"^ *\xa0|^[\w -]+:\xa0", text.removeprefix("\ufeff"), re.MULTILINE):
            mark = yaml.Mark(self.name, 0, space.string.count("\n", 0, space.start()), 0, None, 0)
            problem = "a no-break space stands where YAML needs a plain one"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        text = self.construct_scalar(node)
        return text if node.style else _Unquoted(text)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


for _kind in ("str", "int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_text)
