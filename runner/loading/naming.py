"""Matches the names by which families ask for tensors with those under which they are stored.

Families ask by the names of published checkpoints, and for each expert apart. A checkpoint may have older
names, or those of transformers' own classes, and may stack all of a layer's experts in one tensor.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

# What a class puts before its base model's names. A checkpoint has as many of them as its class did.
_WRAPPERS = re.compile(r"^((model|bert|distilbert|mpnet|roberta|language_model|transformer|gpt_neox)\.)+")
_USUAL_WRAPPERS = ("", "model.", "model.language_model.", "language_model.model.", "language_model.")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_STACK = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)(_\w+)?")
_IN_A_STACK = {
    "weight": "",
    "bias": "_bias",
    "blocks": "_blocks",
    "scales": "_scales",
    "weight_scale_inv": "_scale_inv",
}
_OUT_OF_A_STACK = {ending: part for part, ending in _IN_A_STACK.items()}
_HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


class Spelling(NamedTuple):
    """The tensor is the `part`-th of `parts` of what is stored, or with `expert` of its line of a stack."""

    stored: str
    expert: int | None = None
    part: int = 0
    parts: int = 1
    is_transposed: bool = False


@dataclass(frozen=True)
class Naming:
    """`renames` are transformers' for one family, as patterns and their replacements, in its order."""

    renames: tuple[tuple[str, str], ...] = ()
    transposed: tuple[str, ...] = ()  # the endings of the matrices that are stored with their inputs first
    joined: tuple[
        tuple[str, ...], ...
    ] = ()  # a module of transformers' class, and those that it holds as one

    @cached_property
    def _compiled(self) -> list[tuple[re.Pattern[str], str]]:
        return [(re.compile(pattern), replacement) for pattern, replacement in self.renames]

    def key(self, name: str) -> str:
        """The same for all names of one tensor."""
        for pattern, replacement in self._compiled:
            name = pattern.sub(replacement, name, count=1)
        return _WRAPPERS.sub("", name)

    def matrix_key(self, module: str) -> str:
        """The same for all names of one module, and for all experts whose weights make one stack."""
        return self.key(f"{_stack_of(module) or module}.")  # Renames end in a dot, as a tensor's module does.


class StoredNames:
    """Finds a family's names among those of a checkpoint."""

    def __init__(self, names: Collection[str], naming: Naming) -> None:
        self._names, self._naming = names, naming

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {self._naming.key(name): name for name in self._names}

    def find(self, name: str) -> Spelling | None:
        for spelling in _spellings(name, self._naming):
            spelling = spelling._replace(is_transposed=name.endswith(self._naming.transposed))
            if spelling.stored in self._names:
                return spelling
            if stored := self._by_key.get(self._naming.key(spelling.stored)):
                return spelling._replace(stored=stored)
        return None

    def __contains__(self, name: object) -> bool:
        return self.find(str(name)) is not None

    def parts_of(self, module: str) -> list[str]:
        """The endings of its tensors' names. This looks at every name."""
        start = self._naming.key(f"{module}.")
        return [key.removeprefix(start) for key in self._by_key if key.startswith(start)]


class WantedNames:
    """Contains every stored name under which one of a family's `names` may be."""

    def __init__(self, names: Iterable[str], naming: Naming) -> None:
        self._keys = {naming.key(spelling.stored) for name in names for spelling in _spellings(name, naming)}
        self._naming = naming

    def __contains__(self, stored: object) -> bool:
        return self._naming.key(str(stored)) in self._keys


def module_and_part(stored: str) -> tuple[str, str]:
    """Such as a projection's name and `weight`. A stack of experts counts as one module."""
    if stack := _STACK.fullmatch(stored):
        return stack[1], _OUT_OF_A_STACK.get(stack[2] or "", "")
    module, _, part = stored.rpartition(".")
    return module, part


def as_first_expert(module: str) -> str:
    """A layer's experts run as one matrix, so one stands for hundreds."""
    return _EXPERT.sub(r"\1.0.\3", module)


def in_any_class(module: str) -> list[str]:
    """The names that a list in a config may have for a module."""
    return [module, *(wrapper + _WRAPPERS.sub("", module) for wrapper in _USUAL_WRAPPERS)]


def _spellings(name: str, naming: Naming) -> Iterator[Spelling]:
    yield Spelling(name)
    module, _, part = name.rpartition(".")
    parent, _, own = module.rpartition(".")
    for whole, *parts in naming.joined:
        if own in parts:
            yield Spelling(f"{parent}.{whole}.{part}", None, parts.index(own), len(parts))
    if part in _IN_A_STACK and (expert := _EXPERT.fullmatch(module)):
        half = _HALVES.get(expert[3])
        yield Spelling(
            f"{_stack_of(module)}{_IN_A_STACK[part]}", int(expert[2]), half or 0, 1 + (half is not None)
        )
        if expert[3] == "up_proj":  # Experts without gates have a stack of these alone.
            yield Spelling(f"{expert[1]}.up_proj{_IN_A_STACK[part]}", int(expert[2]))


def _stack_of(module: str) -> str | None:
    if not (expert := _EXPERT.fullmatch(module)):
        return None
    return f"{expert[1]}.{'down_proj' if expert[3] in ('down_proj', 'w2') else 'gate_up_proj'}"
