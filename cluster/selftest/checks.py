"""Compares each kernel with its plain form, and what a transfer delivers with what was sent."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from podline.cluster.selftest.report import Finding
from podline.kernels import native
from podline.kernels.attention import attend, pallas
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.matmul import matmul
from podline.kernels.matmul.layout import pack, take_rows
from podline.workers.host.transfer import start_server
from podline.workers.protocol.offers import new_secret, offer_id

_TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}  # as a share of the largest number in the result
_PAGE_SIZE, _PAGES_PER_SLOT, _STEP_TOKENS = 16, 6, 96
# New tokens of three requests in two steps: prompts, and then decoding beside the rest of a prompt.
_STEPS = ((37, 1, 50), (1, 1, 29))


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # raises if the check fails


class Mismatch(Exception):
    pass


def backend_of(device: jax.Device) -> Backend:
    if device.platform == "tpu":
        return Backend.PALLAS
    return Backend.NATIVE if device.platform == "cpu" and native.available() else Backend.PLAIN


def checks_for(devices: Sequence[jax.Device]) -> Iterator[Check]:
    """Of a host by itself."""
    yield from kernel_checks(backend := backend_of(devices[0]), devices[:1])
    if backend != Backend.PALLAS:
        run = partial(check_attention, partial(pallas.attend, interpret=True), 128, "bfloat16")
        yield Check("pallas attention, interpreted", run)
    yield Check("transfer", partial(check_transfer, devices))


def kernel_checks(backend: Backend, devices: Sequence[jax.Device]) -> Iterator[Check]:
    def on_each(check: Callable[..., str], *arguments: Any) -> str:
        for device in devices:
            try:
                with jax.default_device(device):
                    detail = check(*arguments)
            except Mismatch as error:
                raise Mismatch(f"{error}, on device {device.id}") from None
        return detail

    for head_dim, dtype in product(pallas.HEAD_DIMS, _TOLERANCE) if backend != Backend.PLAIN else ():
        run = partial(on_each, check_attention, partial(attend, backend=backend), head_dim, dtype)
        yield Check(f"{backend} attention, heads of {head_dim}, {dtype}", run)
    for dtype in _TOLERANCE:
        run = partial(on_each, check_matmul, backend, dtype)
        yield Check(f"{backend} matmul and embedding, {dtype}", run)


def run_checks(checks: Iterable[Check], seconds: float) -> Iterator[Finding]:
    for check in checks:
        try:
            yield Finding(check.name, True, _within_deadline(check.run, seconds))
        except Exception as error:
            yield Finding(check.name, False, str(error) or f"no result in {seconds:g} s")


def _within_deadline(run: Callable[[], str], seconds: float) -> str:
    """A transfer or a kernel that hangs can't be interrupted, so it gets a thread that can be abandoned."""
    outcome: Future[str] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(run())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(seconds)


def check_attention(kernel: Callable[..., Any], head_dim: int, dtype: str) -> str:
    """Pages are laid out as each form likes, so they are compared through the step that reads them."""
    with jax.default_matmul_precision("highest"):
        expected = _attend_in_steps(partial(attend, backend=Backend.PLAIN), head_dim, dtype)
    return _compare(_attend_in_steps(kernel, head_dim, dtype), expected, dtype)


def _attend_in_steps(kernel: Callable[..., Any], head_dim: int, dtype: str) -> np.ndarray:
    random, slots, heads, kv_heads = np.random.default_rng(0), len(_STEPS[0]), 8, 2
    tables = 1 + random.permutation(slots * _PAGES_PER_SLOT).reshape(slots, -1)
    pages = jnp.zeros((tables.size + 1, kv_heads, _PAGE_SIZE, 2 * head_dim), dtype)
    step, results = jax.jit(partial(kernel, scale=head_dim**-0.5)), []
    for counts, lengths in zip(_STEPS, np.cumsum(_STEPS, axis=0), strict=True):
        fields = [slots], np.cumsum([0, *counts]), lengths, range(slots), tables
        rows = Rows(*(jnp.asarray(np.array(field, np.int32)) for field in fields))
        inputs = (
            activations((_STEP_TOKENS, n, head_dim), dtype, random) for n in (heads, kv_heads, kv_heads)
        )
        result, pages = step(*inputs, pages, rows)
        results.append(np.asarray(result, np.float32))
    return np.stack(results)


def activations(shape: tuple[int, ...], dtype: str, random: np.random.Generator) -> jax.Array:
    """Numbers that `dtype` can hold, in the type that a stage on these devices computes in."""
    numbers = random.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))
    return jnp.asarray(numbers.astype(np.float32) if jax.default_backend() == "cpu" else numbers)


def check_matmul(backend: Backend, dtype: str) -> str:
    """NumPy is the reference, because on a TPU the plain form is the kernel."""
    random, outputs, ids = np.random.default_rng(0), 1000, np.array([0, 999, 33], np.int32)
    weight = random.standard_normal((outputs, 512)).astype(jnp.dtype(dtype))
    x, packed = activations((19, 512), dtype, random), jnp.asarray(pack(weight, backend))
    if not np.array_equal(jax.jit(partial(take_rows, backend=backend))(packed, ids), weight[ids]):
        raise Mismatch("an embedding differs from its row of the weight")
    multiply = jax.jit(partial(matmul, outputs=outputs, backend=backend))
    result = np.asarray(multiply(x, packed, np.array([len(x)], np.int32)), np.float32)
    return _compare(result, np.asarray(x, np.float32) @ weight.astype(np.float32).T, dtype)


def _compare(result: np.ndarray, expected: np.ndarray, dtype: str) -> str:
    error = np.abs(result - expected).max() / np.abs(expected).max()
    if not error <= _TOLERANCE[dtype]:  # So that NaN fails.
        raise Mismatch(f"off by {error:.1e}, where {_TOLERANCE[dtype]:.0e} is allowed")
    return f"within {error:.1e}"


def check_transfer(devices: Sequence[jax.Device]) -> str:
    """Random bits, NaNs among them, go from every device through two servers and back."""
    sharding = NamedSharding(Mesh(np.array(devices), "device"), PartitionSpec("device"))
    bits = np.random.default_rng(0).integers(0, 256, (256 * len(devices), 8192), np.uint8)
    sent = [jax.device_put(bits.view(dtype), sharding) for dtype in (jnp.bfloat16, np.float32, np.int32)]
    sender, receiver = start_server("127.0.0.1"), start_server("127.0.0.1")
    sender.await_pull(offer := offer_id(new_secret()), sent)
    connection = receiver.connect(sender.address())
    specs = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding) for array in sent]
    for array in connection.pull(offer, specs):
        if wrong := np.count_nonzero(np.asarray(array).view(np.uint8) != bits):
            raise Mismatch(f"{wrong} bytes of {array.dtype} changed on the way")
    return f"{len(sent) * bits.nbytes >> 20} MiB arrived bit for bit"
