"""Keeps adapters in the host's memory, and puts those that a step needs in adapter slots on the devices.

Every host sees the same plans, so each arrives at the same adapter slots by itself.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from podline.runner.batching.batch import Slots
from podline.runner.config import LoraConfig, StageConfig
from podline.runner.loading.shards import Axis
from podline.runner.lora.adapter import Adapter
from podline.runner.lora.low_rank import Bank
from podline.runner.programs import Programs
from podline.runner.sharding import BY_RANK_AND_SHARD, line_of_one_rank, write_line

_NOTHING = Adapter({}, "")


class Adapters:
    """`replace(pairs)` puts new arrays in the place of old ones, wherever the stage holds them."""

    def __init__(
        self,
        config: StageConfig,
        lora: LoraConfig,
        banks: list[Bank],
        programs: Programs,
        replace: Callable[[Any], None],
    ) -> None:
        self._config = config
        self._lora = lora
        self._banks = banks
        self._abstract = programs.abstract
        self._replace = replace
        self._loaded: dict[int, Adapter] = {}
        # For each rank, adapters and their slots, from the least recently used. Empty slots come first.
        self._resident = [
            OrderedDict((-1 - adapter_slot, adapter_slot) for adapter_slot in range(lora.max_loras))
            for _ in range(config.dp)
        ]
        self._run_write = programs.define(write_line, BY_RANK_AND_SHARD, donate=(0,), name="write_adapter")

    def add(self, adapter_id: int, adapter: Adapter) -> None:
        """An id must never stand for another adapter later, since an adapter slot may still hold this one."""
        self._loaded[adapter_id] = adapter

    def drop(self, adapter_id: int) -> None:
        self._loaded.pop(adapter_id, None)

    def rehearse(self) -> None:
        self._write(_NOTHING, rank=-1, adapter_slot=0)

    def assign(self, planned: np.ndarray, slots: Slots) -> np.ndarray:
        """For each request, where its adapter is, or -1. The scheduler allows no more adapters than fit."""
        adapters = np.zeros_like(slots.adapters)
        adapters[planned] = slots.adapters[planned]
        adapters = adapters.reshape(self._config.dp, -1)
        adapter_slots = np.full_like(adapters, -1)
        for rank, (wanted, resident) in enumerate(zip(adapters, self._resident, strict=True)):
            # Those that have an adapter slot go first, so that none of them loses it.
            for adapter in sorted(np.unique(wanted[wanted != 0]).tolist(), key=resident.__contains__)[::-1]:
                if adapter not in resident:
                    _, resident[adapter] = resident.popitem(last=False)
                    self._write(self._loaded[adapter], rank, resident[adapter])
                resident.move_to_end(adapter)
                adapter_slots[rank, wanted == adapter] = resident[adapter]
        return adapter_slots.ravel()

    def _write(self, adapter: Adapter, rank: int, adapter_slot: int) -> None:
        index = line_of_one_rank(rank, adapter_slot, self._config.dp, self._lora.max_loras)
        old = [bank.arrays for bank in self._banks]
        new = self._run_write(0, old, index, [self._lines(bank, adapter) for bank in self._banks])
        if not self._abstract:
            for bank, arrays in zip(self._banks, new, strict=True):
                bank.arrays = arrays
            self._replace(zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True))

    def _lines(self, bank: Bank, adapter: Adapter) -> tuple[Any, ...]:
        """One adapter slot of each of the bank's arrays."""
        dp, tp = self._config.dp, self._config.tp

        def line(array: Any, which: int) -> Any:
            shape = (dp, *array.shape[1:])
            if self._abstract:
                return jax.ShapeDtypeStruct(shape, array.dtype, sharding=array.sharding)

            def shard(index: Any) -> np.ndarray:
                own = self._shard(bank, adapter, which, (index[1].start or 0) * tp // shape[1])
                return own[None].astype(array.dtype)

            return jax.make_array_from_callback(shape, array.sharding, shard)

        return tuple(line(array, which) for which, array in enumerate(bank.arrays))

    def _shard(self, bank: Bank, adapter: Adapter, which: int, shard: int) -> np.ndarray:
        def part(name: str, axis: Axis) -> np.ndarray:
            padded = np.zeros((self._lora.rank, axis.shard_size(self._config.tp)), np.float32)
            if factors := adapter.factors.get(name):
                whole = factors[1].T if which else factors[0]
                for place, piece in axis.pieces(shard, self._config.tp):
                    padded[: len(whole), place : place + piece.stop - piece.start] = whole[:, piece]
            return padded

        parts = [part(name, outputs if which else bank.inputs) for name, outputs in bank.outputs.items()]
        return np.concatenate(parts, axis=which)
