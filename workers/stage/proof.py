"""Known patterns, with which a link proves itself. A transfer copies buffers, and checks nothing."""

import time
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

_POLL_SECONDS = 0.0005


def shard_on(spec: jax.ShapeDtypeStruct, device: jax.Device) -> jax.ShapeDtypeStruct:
    sharding = make_single_device_sharding(device)
    return jax.ShapeDtypeStruct(spec.sharding.shard_shape(spec.shape), spec.dtype, sharding=sharding)


def corner_on(spec: jax.ShapeDtypeStruct, device: jax.Device) -> list[int]:
    """Where the device's shard begins in the whole array, as JAX has it."""
    return [part.start or 0 for part in spec.sharding.devices_indices_map(spec.shape)[device]]


def layout_of(shard: Any, device: jax.Device) -> str:
    """How the device orders it in memory, which differs between generations of TPU."""
    layout = device.client.get_default_layout(shard.dtype, shard.shape, device)
    return f"{shard.dtype}{list(shard.shape)}{layout}"


def pattern(shard: Any, seed: Iterable[int]) -> np.ndarray:
    """Random bits, NaNs among them."""
    bits = np.random.default_rng(list(seed)).bytes(shard.size * shard.dtype.itemsize)
    return np.frombuffer(bits, shard.dtype).reshape(shard.shape)


def holds_pattern(shard: jax.Array, seed: Iterable[int]) -> bool:
    return np.asarray(shard).tobytes() == pattern(shard, seed).tobytes()


def have_arrived(arrays: list[Any], deadline: float) -> bool:
    """It polls, because a wait for a frozen sender could never be ended."""
    while not all(array.is_ready() for array in arrays):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    jax.block_until_ready(arrays)
    return True
