"""The parts of a page that this host's devices hold, and their form as plain bytes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from podline.runner.kv.page_port import PagePort
from podline.runner.kv.spec import Reach, heads_on
from podline.runner.stage import Stage
from podline.workers.protocol.kv_tiers import Tile
from podline.workers.stage.proof import shard_on


class Arrived(NamedTuple):
    """A chunk that is on the devices, and not yet in the pool."""

    reach: Reach
    pages: range
    parts: dict[tuple[int, int], dict[int, Any]]  # by key, and by device


class Share(NamedTuple):
    """One part, on one device. As bytes, a page of it is an array [layers, heads, bytes]."""

    reach: Reach
    key: tuple[int, int]
    rank: int
    device: int
    tile: Tile
    is_first: bool  # of its rank's devices that hold this tile
    spec: Any  # of one page

    @property
    def shape(self) -> tuple[int, int, int]:
        layers, heads = jax.tree.leaves(self.spec)[0].shape[0], len(self.tile.heads)
        return layers, heads, sum(self._widths)

    @property
    def _widths(self) -> list[int]:
        leaves, heads = jax.tree.leaves(self.spec), len(self.tile.heads)
        return [leaf.size * leaf.dtype.itemsize // (leaf.shape[0] * heads) for leaf in leaves]

    def to_pages(self, part: Any) -> np.ndarray:
        """From the device, whose steps go on meanwhile."""
        layers, heads, _ = self.shape
        leaves = [np.ascontiguousarray(leaf).view(np.uint8) for leaf in jax.tree.leaves(part)]
        by_page = [leaf.reshape(layers, leaf.shape[1], heads, -1).swapaxes(0, 1) for leaf in leaves]
        return by_page[0] if len(by_page) == 1 else np.concatenate(by_page, axis=-1)

    def to_part(self, pages: Sequence[np.ndarray]) -> Any:
        specs, tree = jax.tree.flatten(self.spec)
        columns = np.split(np.stack(pages, axis=1), np.cumsum(self._widths)[:-1], axis=-1)

        def put(spec: jax.ShapeDtypeStruct, column: np.ndarray) -> jax.Array:
            numbers = np.ascontiguousarray(column).view(spec.dtype)
            return jax.device_put(numbers.reshape(spec.shape[0], len(pages), *spec.shape[2:]), spec.sharding)

        return jax.tree.unflatten(tree, map(put, specs, columns))


def shares_of(stage: Stage, ports: dict[Reach, PagePort]) -> Iterator[Share]:
    config, local = stage.config, set(stage.mesh.local_devices)
    runs = {run.layers[0]: run for run in config.layer_runs}
    for reach, port in ports.items():
        for (layer, head), wholes in port.describe(1).items():
            run = runs[layer]
            firsts = [heads_on(shard, config.tp, run.all_heads)[head] for shard in range(config.tp)]
            for (rank, shard), device in np.ndenumerate(stage.mesh.devices):
                if device in local:
                    first = firsts[shard]
                    tile = Tile(range(layer, run.layers[-1] + 1), range(first, first + run.heads))
                    is_first, spec = firsts.index(first) == shard, on_one_device(wholes, device)
                    yield Share(reach, (layer, head), rank, device.id, tile, is_first, spec)


def on_one_device(wholes: Any, device: jax.Device) -> Any:
    return jax.tree.map(lambda whole: shard_on(whole, device), wholes)


def part_on(part: Any, device: int) -> Any:
    return jax.tree.map(
        lambda array: next(s.data for s in array.addressable_shards if s.device.id == device), part
    )
