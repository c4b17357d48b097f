"""Makes command-line flags of the config's fields, and reads the same keys from a YAML file."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import yaml

from podline.cluster.config import Scale, ServeConfig, normalize_keys, parse_config, suggest
from podline.runner.errors import SetupError

_SHORT_FLAGS = {"pipeline_parallel_size": "-pp", "tensor_parallel_size": "-tp", "data_parallel_size": "-dp"}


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
        elif field.annotation == list[str]:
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
    from_file = normalize_keys(read_config_file(Path(arguments.config))) if arguments.config else {}
    flags = {name: value for name, value in vars(arguments).items() if name in ServeConfig.model_fields}
    return parse_config(from_file | flags)


class _Loader(yaml.SafeLoader):
    """Keeps a scalar that YAML would misread as text: to YAML, `1:4` is 64 and `0123` is 83."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        try:
            return json.loads(node.value)
        except ValueError:
            return node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.YAMLError(f"the key {repeated!r} is given twice")
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # As bytes, so that a byte order mark chooses the encoding.
            settings = yaml.load(file, _Loader)
    except OSError as error:
        raise SetupError(f"Could not read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict | None):
        raise SetupError(f"{path} must hold `key: value` lines.")
    return settings or {}
