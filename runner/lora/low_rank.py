"""What adapters add to one matmul. It runs for all adapter slots, and a token keeps its own slot's part."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from podline.kernels.invariance import product
from podline.runner.loading.weights import Axis, Weights
from podline.runner.sharding import BY_RANK_AND_SHARD, describe, zeros


@dataclass
class Bank:
    """The arrays of one `LowRank`, and the modules of the checkpoint that they stand beside."""

    outputs: dict[str, Axis]
    inputs: Axis
    arrays: tuple[Any, Any]


class LowRank(nnx.Module):
    """An adapter of a lower rank, or one that leaves a module alone, has zeros in the rest of its slot."""

    def __init__(self, bank: Bank, sizes: tuple[int, ...]) -> None:
        self.down = nnx.data(bank.arrays[0])  # [adapter_slots, projections * rank, inputs]
        self.up = nnx.data(bank.arrays[1])  # [adapter_slots, rank, outputs of all projections]
        self.sizes = sizes

    @classmethod
    def of(cls, weights: Weights, outputs: dict[str, Axis], inputs: Axis) -> "LowRank | None":
        if (lora := weights.lora) is None:
            return None
        sizes = tuple(axis.shard_size(weights.shards) for axis in outputs.values())
        shapes = (len(sizes) * lora.rank, inputs.shard_size(weights.shards)), (lora.rank, sum(sizes))
        down, up = (
            describe(weights.mesh, (lora.max_loras, *shape), weights.dtype, BY_RANK_AND_SHARD)
            for shape in shapes
        )
        weights.banks.append(Bank(outputs, inputs, (down, up) if weights.is_abstract else zeros((down, up))))
        return cls(weights.banks[-1], sizes)

    @jax.named_scope("lora")
    def __call__(self, x: jax.Array, adapter_slots: jax.Array) -> jax.Array:
        return self._expand(product("ti,sri->tsr", x, self.down).astype(x.dtype), adapter_slots)

    def look_up(self, rows: jax.Array, adapter_slots: jax.Array) -> jax.Array:
        """The same, for inputs that are one-hot."""
        return self._expand(self.down[:, :, rows].transpose(2, 0, 1), adapter_slots)

    def _expand(self, narrow: jax.Array, adapter_slots: jax.Array) -> jax.Array:
        own = jnp.where((adapter_slots[:, None] == jnp.arange(len(self.up)))[..., None], narrow, 0)
        ups = jnp.split(self.up, np.cumsum(self.sizes[:-1], dtype=int).tolist(), axis=2)
        parts = zip(jnp.split(own, len(self.sizes), axis=2), ups, strict=True)
        return jnp.concatenate([product("tsr,sro->to", part, up) for part, up in parts], axis=1)
