"""The names under which one tensor may be stored.

Families ask by the names of published checkpoints. transformers can also save a model under those of its
own classes.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_RENAMINGS = (
    (
        r"^language_model\.model\.|^model\.(?=layers\.|embed_tokens|norm\.|per_layer_)",
        "model.language_model.",
    ),
    (r"^language_model\.(?=lm_head\.)", ""),
    (r"^(?=visual\.)", "model."),
    (r"^model\.", ""),  # saved without its output head
)
_EXPERT = re.compile(r"(.*\.mlp\.experts)\.(\d+)\.(gate_proj|w1|up_proj|w3|down_proj|w2)\.weight")


class Spelling(NamedTuple):
    """With `expert`, the tensor is in that expert's line of a stack, as the `part`-th of `parts`."""

    stored: str
    expert: int | None = None
    part: int = 0
    parts: int = 1


def spellings(name: str) -> Iterator[Spelling]:
    """The likeliest first."""
    for own in dict.fromkeys([name, name.replace(".block_sparse_moe.", ".mlp.")]):
        for renamed in _renamed(own):
            yield Spelling(renamed)
    if expert := _EXPERT.fullmatch(own):
        is_down, is_up = expert[3] in ("down_proj", "w2"), expert[3] in ("up_proj", "w3")
        for stack in _renamed(f"{expert[1]}.{'down_proj' if is_down else 'gate_up_proj'}"):
            yield Spelling(stack, int(expert[2]), int(is_up), 1 if is_down else 2)


def _renamed(name: str) -> Iterator[str]:
    yield name
    for pattern, replacement in _RENAMINGS:
        if (other := re.sub(pattern, replacement, name)) != name:
            yield other
