"""The checks of one host of a stage, with the mesh, ring and page mover that serving uses."""

import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from podline.cluster.selftest.checks import Check, Mismatch, kernel_checks, run_checks
from podline.cluster.selftest.report import Finding
from podline.cluster.selftest.timing import time_kernels, time_links
from podline.runner.dispatch import dispatch
from podline.runner.errors import SetupError
from podline.runner.loading.dummy import DummyCheckpoint
from podline.runner.sharding import BY_RANK_AND_SHARD, DATA, MODEL, make_mesh, put
from podline.runner.stage import Stage
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.host.chips import count_tpu_chips
from podline.workers.protocol.kv_transfer import Copied, DropPages, OfferPages, PullPages, Transfer
from podline.workers.protocol.stage_messages import Holder, HostId, RingEnd
from podline.workers.stage.devices import choose_backend, start_jax
from podline.workers.stage.kv.mover import KVMover
from podline.workers.stage.transport import Ring

_COLLECTED, _DISPATCHED = 1 << 20, 256  # numbers and tokens, on each device
_BULK_SLOTS = 2 << 20  # With so many, each device sends some 20 MB, forwards and in the Frontier.


class Probe:
    def __init__(self, spec: ReplicaSpec, host: HostId, ip: str, coordinator: str) -> None:
        self._spec, config = spec, spec.stages[host.stage]
        self._mesh = make_mesh(start_jax(spec, host.worker, coordinator), config.dp, config.tp)
        self._devices = self._mesh.local_devices
        self._backend, self._kernels = choose_backend(spec, self._devices[0].platform)
        bulk = replace(config, limits=replace(config.limits, slots=_BULK_SLOTS))
        self._ring = Ring(bulk, self._mesh, host, ip)
        self._pulled: queue.SimpleQueue[Copied] = queue.SimpleQueue()
        self._mover: KVMover | None = None
        if config.layer_runs:
            stage = Stage(config, self._mesh, self._backend, DummyCheckpoint(spec.source.folder()))
            stage.allocate(spec.pages_per_sequence)
            self._mover = KVMover(stage, spec, host, ip, self._pulled.put)
            threading.Thread(target=self._mover.watch, daemon=True).start()

    def describe_devices(self) -> Finding:
        device, positions = self._devices[0], ", ".join(map(str, self._ring.end.positions))
        detail = f"{len(self._devices)} x {device.device_kind} at {positions} in the mesh, {self._kernels}"
        if count_tpu_chips() and device.platform != "tpu":
            return Finding("devices", False, f"{detail}, on a host with TPU chips. Is JAX_PLATFORMS set?")
        if len(self._devices) != self._spec.devices_per_host:
            return Finding("devices", False, f"{detail}, where {self._spec.devices_per_host} are needed")
        return Finding("devices", True, detail)

    def check_kernels(self, seconds: float) -> list[Finding]:
        """On every chip. A CPU's devices are all the same one."""
        devices = self._devices if self._devices[0].platform == "tpu" else self._devices[:1]
        return list(run_checks(kernel_checks(self._backend, devices), seconds))

    def time_kernels(self) -> list[Finding]:
        return list(time_kernels(self._backend, self._devices[0]))

    def check_collectives(self, seconds: float) -> list[Finding]:
        axes = [axis for axis, size in self._mesh.shape.items() if size > 1]
        checks = [Check(f"collectives along {axis}", partial(self._collect, axis)) for axis in axes]
        checks += [Check("tokens to experts", self._dispatch)] * bool(axes)
        findings = list(run_checks(checks, seconds))
        return findings + [
            time_links(self._mesh, axis) for axis in axes[-1:] if all(each.passed for each in findings)
        ]

    def _collect(self, axis: str) -> str:
        """Small whole numbers, whose sum is exact in any order."""
        mesh, (dp, tp) = self._mesh, self._mesh.devices.shape
        along, ramp = mesh.axis_names.index(axis), np.arange(_COLLECTED, dtype=np.float32) % 251
        numbers = np.arange(1, dp * tp + 1, dtype=np.float32).reshape(dp, tp, 1)
        sharding = NamedSharding(mesh, BY_RANK_AND_SHARD)
        given = jax.make_array_from_callback((dp, tp, _COLLECTED), sharding, lambda at: numbers[at] + ramp)

        @jax.jit
        @partial(jax.shard_map, mesh=mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False)
        def collect(own: jax.Array) -> tuple[jax.Array, jax.Array]:
            return lax.psum(own, axis), lax.all_gather(own[..., :1], axis, axis=2, tiled=True)

        for total, gathered in zip(*(each.addressable_shards for each in collect(given)), strict=True):
            line = numbers[:, total.index[1]] if along == 0 else numbers[total.index[0]]
            if not np.array_equal(np.ravel(total.data), line.sum() + line.size * ramp):
                raise Mismatch(f"device {total.device.id} got a wrong sum")
            if not np.array_equal(np.ravel(gathered.data), line.ravel()):
                raise Mismatch(f"device {total.device.id} gathered the shards in a wrong order")
        return "exact"

    def _dispatch(self) -> str:
        """Each device is one expert, which adds its number. Half of all tokens choose the first."""
        mesh, everywhere = self._mesh, PartitionSpec((DATA, MODEL))
        tokens = np.arange(mesh.size * _DISPATCHED, dtype=np.int32)[:, None]
        x, chosen = np.tile(tokens % 128, 128).astype(np.float32), tokens % 2 * (tokens // 2 % mesh.size)

        @jax.jit
        @partial(jax.shard_map, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False)
        def send(x: jax.Array, chosen: jax.Array) -> jax.Array:
            return dispatch(
                x,
                chosen,
                jnp.ones(chosen.shape),
                1,
                lambda rows, _: rows + lax.axis_index((DATA, MODEL)),
                self._backend,
            )

        for shard in send(*(put(mesh, each, everywhere) for each in (x, chosen))).addressable_shards:
            if not np.array_equal(shard.data, (x + chosen)[shard.index]):
                raise Mismatch(f"device {shard.device.id} got other results than its tokens' experts gave")
        return "exact"

    def ends(self) -> tuple[RingEnd, tuple[Holder, ...], str]:
        if not self._mover:
            return self._ring.end, (), ""
        return self._ring.end, self._mover.holders, f"{self._backend} {self._mover.page_layouts}"

    def check_ring(self, upstream: Sequence[RingEnd], downstream: Sequence[RingEnd]) -> list[Finding]:
        self._ring.connect(upstream, downstream)
        self._ring.prove(self._spec.options.kv_transfer_timeout)
        return []

    def time_ring(self) -> list[Finding]:
        """Only once every link has passed, since a host that has failed sends no second pattern."""
        rates = self._ring.prove(self._spec.options.kv_transfer_timeout)
        return [_bandwidth(f"link from {sender}", rate) for sender, rate in rates.items()]

    def offer_pages(self, transfer: Transfer) -> None:
        assert self._mover
        self._mover.handle(OfferPages(transfer, [list(range(self._spec.pages_per_sequence))]))

    def pull_pages(self, transfer: Transfer, name: str) -> list[Finding]:
        assert self._mover
        started, seconds = time.monotonic(), self._spec.options.kv_transfer_timeout
        self._mover.handle(PullPages(transfer))
        try:
            _, size, error = self._pulled.get(timeout=seconds)
        except queue.Empty:
            senders = "; ".join(map(str, self._mover.overdue(transfer.id))) or "some host"
            raise SetupError(
                f"The link from prefill {senders} carried nothing within {seconds:g} s."
            ) from None
        finally:
            self._mover.handle(DropPages(transfer.id))
        if error:
            raise SetupError(error)
        return [_bandwidth(name, size / (time.monotonic() - started))] if size else []


def _bandwidth(check: str, rate: float) -> Finding:
    return Finding(check, True, f"bit for bit, at {rate / 1e9:.2f} GB/s", {"bytes_per_second": rate})
