"""Divides a model's layers into cache groups, each with its own page table.

A page id belongs to one group at a time, and holds that page of each of the group's layers. So groups
of equal size can share the same arrays, and what a sliding group frees is of use to any other. For that,
heads of different sizes are all stored as heads of the smallest.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

from podline.runner.models.config import KVShape, ModelConfig

_SLACK = 1.1  # A group may be this much larger than the smallest, where that saves a page table.


class CachedLayer(NamedTuple):
    group: int
    shape: KVShape
    folds: int = 1  # how many stored heads one of its own takes

    def stored_shape(self, shards: int) -> KVShape:
        """On one device."""
        heads = len(self.shape.heads_of(0, shards))
        return self.shape._replace(heads=heads * self.folds, width=self.shape.width // self.folds)


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int | None, ...]  # each group's; the widest first
    layers: dict[int, CachedLayer]  # those that store KV. A draft model's comes after the target's last

    @classmethod
    def of(cls, model: ModelConfig, shards: int, draft: ModelConfig | None = None) -> Self:
        by_window: dict[int | None, dict[int, CachedLayer]] = defaultdict(dict)
        narrowest = min(block.attention.kv_shape.width for block in model.blocks)
        for layer, block in enumerate(model.blocks):
            if block.attention.kv_source is None:
                shape = block.attention.kv_shape
                folds = 1 if shape.width % narrowest else shape.width // narrowest
                by_window[block.attention.window][layer] = CachedLayer(0, shape, folds)

        def numbers(cached: CachedLayer) -> int:
            stored = cached.stored_shape(shards)
            return stored.heads * stored.numbers_per_head

        room = _SLACK * min(sum(map(numbers, alike.values())) for alike in by_window.values())
        windows: list[int | None] = []
        layers = {}
        for window in sorted(by_window, key=lambda window: -(window or float("inf"))):
            alike = by_window[window]
            mean = sum(map(numbers, alike.values())) / len(alike)
            count = math.ceil(len(alike) / max(room // mean, 1))
            # In turn, so that every stage has about as many layers of each group.
            for turn, (layer, cached) in enumerate(alike.items()):
                layers[layer] = cached._replace(group=len(windows) + turn % count)
            windows += [window] * count
        if draft:
            layers[model.layers] = CachedLayer(0, draft.blocks[0].attention.kv_shape)
        return cls(tuple(windows), dict(sorted(layers.items())))
