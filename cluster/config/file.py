"""Reads a --config file, whose keys are the flags."""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from podline.cluster.config.parsing import FIELDS, Settings, read_keys, takes_json
from podline.runner.errors import SetupError

_NUMERIC_OPTIONS = {"override_generation_config", "hf_overrides"}  # In these, "0.5" too is a number.


def read_config_file(path: Path) -> Settings:
    return read_config_text(content_of(path), str(path))


def content_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"Could not read {path}: {error.strerror}.") from None


def read_config_text(content: bytes, path: str) -> Settings:
    """Values stay text until the config gives them their types. To YAML, `1:4` is 64 and `0123` is 83."""
    try:
        settings = yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise SetupError(f"{path} is not UTF-8 or UTF-16 text: {error.reason}.") from None
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        raise SetupError(f"{path}, line {error.problem_mark.line + 1}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict | None):
        raise SetupError(f"{path} must hold `key: value` lines.")
    return read_keys(_resolve_keys(settings or {}))


def _resolve_keys(keys: dict[Any, Any]) -> dict[Any, Any]:
    return {key: _resolve(str(key).strip().replace("-", "_"), value) for key, value in keys.items()}


def _resolve(name: str, value: Any) -> Any:
    """An option that takes JSON, or is vLLM's alone, has no types to go by, so there the spelling decides."""
    if name == "models" and isinstance(value, list):
        return [_resolve_keys(entry) if isinstance(entry, dict) else entry for entry in value]
    if name == "tenants" or (name in FIELDS and not takes_json(name)):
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
