"""Times the kernels on one device and the links between devices, against what their peaks allow."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from podline.cluster.planner.collectives import Collective, Kind
from podline.cluster.selftest.checks import activations
from podline.cluster.selftest.report import Finding
from podline.cluster.tpu.slices import GENERATIONS, Generation
from podline.kernels.attention import attend
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.matmul import matmul
from podline.kernels.matmul.layout import packed_shape
from podline.runner.sharding import BY_RANK_AND_SHARD, describe, zeros

_ROUNDS, _CALLS = 3, 4
_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128  # Llama-3.1-8B's


class Peaks(NamedTuple):
    bytes_per_second: float
    flops_per_second: float
    source: str

    @classmethod
    def of(cls, generation: Generation) -> Self:
        return cls(
            generation.bytes_per_second, generation.flops_per_second, f"the peaks of {generation.name}"
        )

    @classmethod
    def measure(cls) -> Self:
        """A CPU states no peaks. What XLA reaches stands in, so a kernel may do better."""
        stream, square = jnp.ones((8192, 8192)), jnp.ones((1024, 1024))
        read, multiply = jax.jit(partial(jnp.sum, axis=1)), jax.jit(jnp.matmul)
        bandwidth = stream.nbytes / best_seconds(partial(read, stream))
        flops = 2 * len(square) ** 3 / best_seconds(partial(multiply, square, square))
        return cls(bandwidth, flops, "as XLA reaches here")

    def __str__(self) -> str:
        rates = f"{self.bytes_per_second / 1e9:,.0f} GB/s and {self.flops_per_second / 1e9:,.0f} GFLOP/s"
        return f"{rates}, {self.source}"


class Timing(NamedTuple):
    name: str
    seconds: float
    bytes: int
    flops: int

    def against(self, peaks: Peaks) -> Finding:
        reading, computing = self.bytes / peaks.bytes_per_second, self.flops / peaks.flops_per_second
        share, limit = max(reading, computing) / self.seconds, "memory" if reading > computing else "compute"
        detail = f"{self.seconds * 1e3:.2f} ms, {share:.0%} of the {limit} bound"
        return Finding(self.name, None, detail, {"seconds": self.seconds, "roofline_share": share})


def time_kernels(backend: Backend, device: jax.Device) -> Iterator[Finding]:
    generation = _generation_of(device)
    yield Finding("roofline", None, str(peaks := Peaks.of(generation) if generation else Peaks.measure()))
    yield from (timing.against(peaks) for timing in _timings(backend))


def time_links(mesh: Mesh, axis: str) -> Finding:
    """Chains of sums, as a step has them. Small ones show the latency, and large ones the bandwidth."""
    generation = _generation_of(mesh.local_devices[0])
    large, small_sums = (16 << 20, 256) if generation else (1 << 18, 8)

    def seconds_for_each(sums: int, numbers: int) -> float:
        @jax.jit
        @partial(
            jax.shard_map, mesh=mesh, in_specs=BY_RANK_AND_SHARD, out_specs=BY_RANK_AND_SHARD, check_vma=False
        )
        def chain(own: jax.Array) -> jax.Array:
            return lax.fori_loop(0, sums, lambda _, x: lax.psum(x, axis), own)

        own = zeros(describe(mesh, (8, numbers // 8), np.float32, BY_RANK_AND_SHARD))
        return best_seconds(partial(chain, own)) / sums

    latency, seconds = seconds_for_each(small_sums, 1024), seconds_for_each(4, large)
    collective, figures = Collective(Kind.ALL_REDUCE, mesh.shape[axis], 4 * large), {"seconds": seconds}
    if generation:
        at_peak, hops = collective.on_links(generation)
        figures |= {"link_share": at_peak / seconds, "hop_seconds": latency / hops}
    rate = f"in a large one each device sends {collective.sent / seconds / 1e9:.2f} GB/s"
    detail = f"a small sum takes {latency * 1e6:,.0f} µs, and {rate}"
    return Finding(f"links along {axis}", None, detail, figures)


def _generation_of(device: jax.Device) -> Generation | None:
    return next((each for each in GENERATIONS if each.device_kind == device.device_kind), None)


def _timings(backend: Backend) -> Iterator[Timing]:
    """On a TPU the work is larger, or launching it would take longer than doing it."""
    on_tpu = backend == Backend.PALLAS
    outputs, prompt, context, page_size = (57344, 2048, 8192, 128) if on_tpu else (8192, 128, 1024, 16)
    yield _time_matmul(backend, 1, outputs)
    yield _time_matmul(backend, prompt, outputs)
    yield _time_attention(backend, 16, 1, context, page_size)
    yield _time_attention(backend, 1, prompt, context, page_size)


def _time_matmul(backend: Backend, tokens: int, outputs: int) -> Timing:
    inputs = _HEADS * _HEAD_DIM
    weight = jnp.ones(packed_shape(outputs, inputs, backend), jnp.bfloat16)
    x = activations((tokens, inputs), "bfloat16", np.random.default_rng(0))
    multiply = jax.jit(partial(matmul, outputs=outputs, backend=backend))
    seconds = best_seconds(partial(multiply, x, weight, jnp.array([tokens], jnp.int32)))
    name = f"matmul, {tokens} x {inputs} x {outputs}"
    return Timing(name, seconds, weight.nbytes, 2 * tokens * weight.size)


def _time_attention(backend: Backend, requests: int, new: int, context: int, page_size: int) -> Timing:
    random = np.random.default_rng(0)
    tables = random.permutation(requests * context // page_size).reshape(requests, -1)
    fields = [requests], np.arange(requests + 1) * new, [context] * requests, range(requests), tables
    rows = Rows(*(jnp.asarray(np.array(field, np.int32)) for field in fields))
    shapes = ((requests * new, heads, _HEAD_DIM) for heads in (_HEADS, _KV_HEADS, _KV_HEADS))
    inputs = [activations(shape, "bfloat16", random) for shape in shapes]
    pages = jnp.ones((tables.size, _KV_HEADS, page_size, 2 * _HEAD_DIM), jnp.bfloat16)
    kernel = jax.jit(partial(attend, scale=_HEAD_DIM**-0.5, backend=backend), donate_argnums=3)

    def step() -> jax.Array:
        nonlocal pages
        result, pages = kernel(*inputs, pages, rows)
        return result

    flops = 4 * requests * new * (context - new // 2) * _HEADS * _HEAD_DIM
    name = f"attention, {requests} x {new} tokens over {context}"
    return Timing(name, best_seconds(step), pages.nbytes, flops)


def best_seconds(call: Callable[[], Any]) -> float:
    """The best round's time for a call. Calls in a round are launched back to back, as steps are."""
    jax.block_until_ready(call())
    rounds = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        jax.block_until_ready([call() for _ in range(_CALLS)])
        rounds.append(time.perf_counter() - started)
    return min(rounds) / _CALLS
