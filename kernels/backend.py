"""The forms that a kernel comes in."""

from enum import StrEnum


class Backend(StrEnum):
    PLAIN = "plain"  # JAX alone: runs on any device, and is the oracle for the other two
    PALLAS = "pallas"  # TPU
    NATIVE = "native"  # CPU, through jax.ffi
