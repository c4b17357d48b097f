"""Divides a model's layers into cache groups, each with its own page table.

A page id belongs to one group at a time, and holds that page of each of the group's layers. So groups
of equal size can share the same arrays, and what a sliding group frees is of use to any other. For that,
heads of different sizes are all stored as heads of the smallest.

That holds within one kind of cache. Compressed entries of each rate, and recurrent states, have pages of
another size, and so ids and arrays of their own.

A layer that has several specs counts here, and wherever pages travel, as that many layers in a row.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from podline.runner.kv.spec import (
    CacheSpec,
    Choices,
    Kept,
    Paged,
    Reach,
    Recurrent,
    heads_on,
    numbers_on_device,
)

_SLACK = 1.1  # A group may be this much larger than the smallest, where that saves a page table.


class CachedLayer(NamedTuple):
    group: int
    spec: Kept
    folds: int = 1  # how many stored heads one of its own takes

    def stored(self, heads: int) -> Kept:
        """This many of its heads, as an array holds them for any group."""
        if isinstance(self.spec, Recurrent):
            return replace(self.spec, heads=heads)
        return replace(self.spec, heads=heads * self.folds, width=self.spec.width // self.folds, window=None)

    def on_device(self, shards: int) -> Kept:
        return self.stored(len(heads_on(0, shards, self.spec.heads)))


@dataclass(frozen=True)
class CacheGroups:
    reaches: tuple[Reach, ...]  # each group's; by rate, the widest first, and the recurrent one last
    layers: dict[int, CachedLayer]  # those that keep anything. A draft model's come after the target's last

    @classmethod
    def of(
        cls, specs: Sequence[CacheSpec], shards: int, drafts: Sequence[Paged] = (), choices: int = 0
    ) -> Self:
        """`choices` counts a token's among experts, if those are kept. They come before the drafts."""
        by_reach: dict[Reach, dict[int, Paged]] = defaultdict(dict)
        for layer, spec in enumerate(specs):
            if isinstance(spec, Paged):
                by_reach[spec.reach][layer] = spec
        numbers = {
            reach: sum(numbers_on_device(spec, shards) for spec in alike.values())
            for reach, alike in by_reach.items()
        }
        reaches: list[Reach] = []
        layers = {}
        for reach in sorted(by_reach, key=lambda reach: (reach.rate, -(reach.window or math.inf))):
            alike, in_pool = by_reach[reach], [each for each in by_reach if each.kind == reach.kind]
            widths = (
                spec.fold_width for each in in_pool for spec in by_reach[each].values() if spec.has_heads
            )
            narrowest = min(widths, default=1)
            fitting = _SLACK * min(numbers[each] for each in in_pool) // (numbers[reach] / len(alike))
            count = math.ceil(len(alike) / max(fitting, 1))
            # In turn, so that every stage has about as many layers of each group.
            for turn, (layer, spec) in enumerate(alike.items()):
                folds = spec.width // narrowest if spec.has_heads and spec.width % narrowest == 0 else 1
                layers[layer] = CachedLayer(len(reaches) + turn % count, spec, folds)
            reaches += [reach] * count
        if choices:
            reaches += [Reach()] * (not any(reach.keeps_all for reach in reaches))
            group, rate = next((group, reach.rate) for group, reach in enumerate(reaches) if reach.keeps_all)
            layers[len(specs)] = CachedLayer(
                group, Choices(1, rate * choices, rate=rate, single=True, exact=True)
            )
        layers |= {
            layer: CachedLayer(0, spec) for layer, spec in enumerate(drafts, len(specs) + bool(choices))
        }
        if states := {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, Recurrent)}:
            layers |= {layer: CachedLayer(len(reaches), spec) for layer, spec in states.items()}
            reaches.append(Reach(recurrent=True))
        return cls(tuple(reaches), dict(sorted(layers.items())))

    @property
    def has_states(self) -> bool:
        return self.reaches[-1].recurrent

    @cached_property
    def pools(self) -> dict[Reach, list[Reach]]:
        """The groups that share each pool of pages, by its kind. States are not among them."""
        paged = [reach for reach in self.reaches if not reach.recurrent]
        return {reach.kind: [each for each in paged if each.kind == reach.kind] for reach in paged}

    def kind_of(self, layer: int) -> tuple[Reach, Kept]:
        """Layers of one kind can share an array on their way."""
        return self.reaches[self.layers[layer].group], self.layers[layer].spec

    def alike(self, layers: range) -> list[int]:
        """Those of the first one's kind."""
        kind = self.kind_of(layers.start)
        return [layer for layer in self.layers if layer in layers and self.kind_of(layer) == kind]

    def numbers(self, shards: int, recurrent: bool) -> int:
        """On one device, over all layers: those of a state, or of a token."""
        specs = (layer.spec for layer in self.layers.values())
        return sum(numbers_on_device(spec, shards) for spec in specs if spec.reach.recurrent == recurrent)

    def numbers_in(self, kind: Reach, shards: int) -> int:
        """On one device, for each token of a page of this kind: those of its largest group."""
        by_group = Counter[int]()
        for group, spec, _ in self.layers.values():
            by_group[group] += numbers_on_device(spec, shards) * (spec.reach.kind == kind)
        return max(by_group.values())
