"""Loads the native CPU kernels, which setup.py builds from kernels/cpu when there is a compiler."""

import ctypes
import functools
import importlib.util
import logging
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

ABSENT = np.zeros(0, np.float32)  # in place of an operand that is left out

_KERNELS = "matmul", "grouped_matmul", "attend", "attend_latent", "pick", "recur"
_SMALLEST_STREAM = 256 << 10  # bytes

logger = logging.getLogger(__name__)


def available() -> bool:
    """Whether the kernels were built and load. Once true, their FFI targets are registered."""
    return _load() is not None


def require() -> ctypes.CDLL:
    if (library := _load()) is None:
        raise RuntimeError("The native CPU kernels are missing: reinstall podline with a C++17 compiler")
    return library


def kernel(name: str, results: Any, aliases: dict[int, int] | None = None) -> Callable[..., Any]:
    """A handler of kernels/cpu/exports.cc. `aliases` maps operands to the results that overwrite them."""
    require()
    return jax.ffi.ffi_call(f"podline_{name}", results, input_output_aliases=aliases)


def instruction_set() -> str:
    """The one in use: by default, the widest that this CPU can run."""
    return require().podline_instruction_set().decode()


def set_threads(count: int | None) -> None:
    """Set the threads that a kernel runs on. None, the default, is one for each CPU the process may use."""
    require().podline_set_threads(count or 0)


def use_huge_pages(weights: Iterable[jax.Array]) -> None:
    """Have the system move large arrays to huge pages if it can, from which the kernels read faster."""
    for buffer in (shard.data for array in weights for shard in array.addressable_shards):
        if buffer.nbytes >= _SMALLEST_STREAM:
            require().podline_use_huge_pages(buffer.unsafe_buffer_pointer(), buffer.nbytes)


@functools.cache
def _load() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("podline.kernels._cpu")
    if spec is None:
        return None
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        logger.warning("The native CPU kernels do not load: %s", error)
        return None
    library.podline_instruction_set.restype = ctypes.c_char_p
    library.podline_use_huge_pages.argtypes = ctypes.c_void_p, ctypes.c_size_t
    for target in (f"podline_{name}" for name in _KERNELS):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[target]), platform="cpu")
    return library
