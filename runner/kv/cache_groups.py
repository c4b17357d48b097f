"""Divides a model's layers into cache groups, each with its own page table.

A page id belongs to one group at a time, and holds that page of each of the group's layers. So groups
of equal size can share the same arrays, and what a sliding group frees is of use to any other.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

from podline.runner.models.config import KVShape, ModelConfig


class CachedLayer(NamedTuple):
    group: int
    shape: KVShape


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int | None, ...]  # each group's; the widest first
    layers: dict[int, CachedLayer]  # those that store KV. A draft model's comes after the target's last

    @classmethod
    def of(cls, model: ModelConfig, draft: ModelConfig | None = None) -> Self:
        by_window: dict[int | None, list[int]] = defaultdict(list)
        for layer, block in enumerate(model.blocks):
            if block.attention.kv_source is None:
                by_window[block.attention.window].append(layer)
        size = min(map(len, by_window.values()))
        windows: list[int | None] = []
        layers = {}
        for window in sorted(by_window, key=lambda window: -(window or float("inf"))):
            count = round(len(by_window[window]) / size)
            # In turn, so that every stage has about as many layers of each group.
            for turn, layer in enumerate(by_window[window]):
                layers[layer] = CachedLayer(
                    len(windows) + turn % count, model.blocks[layer].attention.kv_shape
                )
            windows += [window] * count
        if draft:
            layers[model.layers] = CachedLayer(0, draft.blocks[0].attention.kv_shape)
        return cls(tuple(windows), dict(sorted(layers.items())))
