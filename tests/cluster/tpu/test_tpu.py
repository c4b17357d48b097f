"""Slice types, the layouts that --tpu resolves to, and discovery."""

import errno
import http.server
import math
import os
import socket
import sys
import threading

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu
from ray._private import utils as ray_utils
from ray._private.accelerators import tpu as ray_tpu

from podline.cluster.config.pools import require_room_on
from podline.cluster.tpu.compiler import absent_devices, abstract_mesh
from podline.cluster.tpu.discovery import SLICE_NAME, SLICE_TYPE, WORKER_ID, TpuHost, discover
from podline.cluster.tpu.slices import GENERATIONS, Footprint, SliceType, alone_on
from podline.runner.errors import SetupError
from podline.runner.sharding import make_mesh
from podline.workers.config.replica_spec import Role
from podline.workers.host import metadata
from podline.workers.host.chips import await_chips, count_tpu_chips, cpu_quota, prepare_for_jax
from podline.workers.host.libtpu import explain_absence, require_libtpu_for_chips
from support.tpu import LLAMA_70B, compile_for, pools_of, save_config


@pytest.mark.parametrize(
    "spelling, name, chips, devices, hosts",
    [
        ("v6e-8", "v6e-8", 8, 8, 1),
        (" V6E-16 ", "v6e-16", 16, 16, 4),
        ("v5litepod-4", "v5e-4", 4, 4, 1),
        ("v4-32", "v4-32", 16, 16, 4),
        ("v5p-8", "v5p-8", 4, 4, 1),
        ("v7x-16", "tpu7x-16", 8, 16, 2),
        ("7x-8", "tpu7x-8", 4, 8, 1),
    ],
)
def test_slice_types(spelling, name, chips, devices, hosts):
    found = SliceType.parse(spelling)
    assert (str(found), found.chips, found.devices, found.hosts) == (name, chips, devices, hosts)


@pytest.mark.parametrize("name", ["v6e-17", "v5p-4", "v6e", "v9-8", "", "v6e-016"])
def test_a_slice_type_that_does_not_exist_is_refused(name):
    with pytest.raises(SetupError, match=r"These exist: v\w+-[18], |Write one like v6e-16"):
        SliceType.parse(name)


@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.name)
def test_ray_agrees_with_every_slice_type(generation):
    for slice_type in generation.slices:
        topology, version = slice_type.topology, generation.ray_name
        assert topology in ray_tpu.VALID_TPU_TOPOLOGY[version]
        assert ray_tpu.infer_tpu_pod_type_from_topology(topology, version) == slice_type.ray_name
        assert ray_tpu.get_chips_per_host(topology, version) == slice_type.chips_per_host


@pytest.mark.libtpu
@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.name)
def test_libtpu_agrees_with_every_slice_type(generation):
    for slice_type in generation.slices:
        devices = absent_devices(Footprint.of(slice_type, slice_type.devices))
        assert len({device.process_index for device in devices}) == slice_type.hosts
        assert make_mesh(devices, 1, slice_type.devices).size == len(devices)


@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.name)
def test_jax_knows_each_kind_of_device_and_agrees_on_its_peaks(generation):
    with jax.sharding.use_abstract_mesh(abstract_mesh(generation, 1, 1)):
        info = pltpu.get_tpu_info()
    peaks = info.num_cores * info.mem_bw_bytes_per_second, info.num_cores * info.bf16_ops_per_second
    assert peaks == pytest.approx((generation.bytes_per_second, generation.flops_per_second), rel=0.01)


@pytest.mark.libtpu
@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.name)
def test_libtpu_agrees_on_the_memory_of_a_device(generation):
    mesh = make_mesh(absent_devices(Footprint.of(generation.slices[0], 1))[:1], 1, 1)
    gibibytes = [jax.ShapeDtypeStruct((1 << 14, 1 << 14), "float32")] * 100
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"{generation.hbm_gib}G"):
        compile_for(mesh, lambda arrays: sum(array[0] for array in arrays), gibibytes)


@pytest.fixture
def model(tmp_path):
    return save_config(tmp_path, LLAMA_70B)


def shape_of(spec):
    return spec.last.tp, spec.last.dp, spec.hosts_per_stage


@pytest.mark.parametrize(
    "settings, shape",
    [
        ({}, (1, 1, 1)),
        ({"tpu": "v6e-16", "pipeline_parallel_size": 2}, (16, 1, 4)),
        ({"tpu": "v6e-16", "data_parallel_size": 2}, (8, 2, 4)),
        ({"tpu": "v6e-16", "tensor_parallel_size": 4}, (4, 1, 1)),
        ({"tpu": "v6e-8", "tensor_parallel_size": 2, "data_parallel_size": 2}, (2, 2, 1)),
        ({"tpu": "tpu7x-16"}, (16, 1, 2)),
    ],
)
def test_tpu_sets_the_defaults_of_tp_and_hosts(model, settings, shape):
    assert shape_of(pools_of(model, **settings).generating) == shape


def test_each_pool_is_fitted_to_its_own_slice(model):
    pools = pools_of(model, tpu="v6e-8", prefill="tpu=v5p-32", decode="tp=4").specs
    assert (shape_of(pools[Role.PREFILL]), shape_of(pools[Role.DECODE])) == ((16, 1, 4), (4, 1, 1))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"tensor_parallel_size": 32}, "never spans slices.*--pipeline-parallel-size"),
        ({"tensor_parallel_size": 8}, "one of: 1, 2, 4, 16. Or use --tpu v6e-8"),
        ({"data_parallel_size": 3}, "can't divide a v6e-16's 16 devices"),
        ({"hosts_per_stage": 2}, "needs --hosts-per-stage 4, not 2"),
        ({"hf_overrides": {"num_attention_heads": 8}}, "use -tp 8 -dp 2"),
        ({"prefill": "tp=3", "decode": "tp=4"}, "In the prefill pool: A stage can't have 3 devices"),
    ],
)
def test_a_layout_that_a_slice_cannot_hold_is_refused(model, settings, message):
    with pytest.raises(SetupError, match=message):
        pools_of(model, tpu="v6e-16", **settings)


def test_one_host_refuses_at_once_what_it_would_wait_for_in_vain(model):
    host = SliceType.parse("v6e-8")
    require_room_on(host, [pools_of(model, tpu="v6e-8", prefill="tp=4", decode="pp=2,tp=2")])
    with pytest.raises(SetupError, match="need 12 chips, and this machine has 8"):
        require_room_on(host, [pools_of(model, tensor_parallel_size=4, replicas=3)])
    with pytest.raises(SetupError, match="asks for a v6e-16, and this machine is part of a v6e-8"):
        require_room_on(host, [pools_of(model, tpu="v6e-16")])
    with pytest.raises(SetupError, match="this machine has no TPU chips"):
        require_room_on(None, [pools_of(model, tpu="v6e-8")])


def pci_bus(folder, devices):
    for address, (vendor, device) in devices.items():
        (folder / address).mkdir(parents=True)
        (folder / address / "vendor").write_text(f"{vendor}\n")
        (folder / address / "device").write_text(f"{device}\n")
    return folder


@pytest.fixture
def chips(tmp_path):
    return pci_bus(tmp_path / "chips", {f"0000:00:0{slot}.0": ("0x1ae0", "0x006f") for slot in range(4)})


@pytest.fixture
def service(monkeypatch):
    """A metadata service on loopback, for a host whose environment says nothing."""
    for fact in (SLICE_TYPE, SLICE_NAME, WORKER_ID):
        monkeypatch.delenv(fact.variable, raising=False)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path.removeprefix("/computeMetadata/v1/instance/attributes/"))
            answer = server.answers.get(server.asked[-1])
            self.send_response(
                200 if answer is not None and self.headers["Metadata-Flavor"] == "Google" else 404
            )
            self.end_headers()
            self.wfile.write((answer or "").encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.answers = {
            "accelerator-type": "v5litepod-16",
            "instance-id": "pod",
            "agent-worker-number": "3",
        }
        monkeypatch.setenv(metadata.HOST_VARIABLE, f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_tpu_chips_are_counted_and_each_once(tmp_path):
    devices = {
        "0000:00:01.0": ("0x1ae0", "0x0076"),
        "0000:00:01.1": ("0x1ae0", "0x0076"),
        "0000:00:02.0": ("0x1ae0", "0x0042"),  # Google's network card
        "0000:00:03.0": ("0x10de", "0x006f"),
    }
    assert count_tpu_chips(pci_bus(tmp_path, devices)) == 1


def test_stages_that_share_a_host_get_ports_of_their_own(chips, monkeypatch):
    ports = []
    for visible in ("0,1", "2", "3"):
        monkeypatch.setattr(os, "environ", {"TPU_VISIBLE_CHIPS": visible})
        prepare_for_jax(alone_on(len(visible.split(","))), chips)
        ports += [os.environ["TPU_PROCESS_PORT"], *os.environ["TPU_RUNTIME_METRICS_PORTS"].split(",")]
    assert len(set(ports)) == 7


def test_a_stage_waits_for_its_own_chips_and_names_one_that_stays_busy(chips, tmp_path, monkeypatch):
    for group, chip in enumerate(sorted(chips.iterdir()), 10):
        (chip / "iommu_group").symlink_to(f"../../iommu_groups/{group}")
    refusals = {"10": math.inf, "12": 1}

    def open_group(path, flags):
        refusals[path.name] = refusals.get(path.name, 0) - 1
        raise OSError(errno.EBUSY if refusals[path.name] >= 0 else errno.ENOENT, "as the kernel says")

    monkeypatch.setattr(os, "open", open_group)
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "2,3")
    await_chips(chips, tmp_path, seconds=30)
    assert refusals == {"10": math.inf, "12": -1, "13": -1}
    monkeypatch.delenv("TPU_VISIBLE_CHIPS")
    with pytest.raises(SetupError, match=f"still holds the chip {tmp_path}/10"):
        await_chips(chips, tmp_path, seconds=0)


@pytest.mark.parametrize(
    ("limit", "threads"), [("max", None), ("50000", 1), ("450000", 4), ("9900000", None)]
)
def test_threads_keep_to_a_containers_quota(tmp_path, monkeypatch, limit, threads):
    (file := tmp_path / "cpu.max").write_text(f"{limit} 100000\n")
    monkeypatch.setattr(ray_utils._get_docker_cpus, "__defaults__", ("", "", "", file))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    assert cpu_quota() == threads


def test_only_a_host_with_chips_needs_libtpu(chips, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert explain_absence("install.log", tmp_path) == 0
    assert "Serving from the CPU doesn't need it" in capsys.readouterr().out
    assert explain_absence("install.log", chips) == 1
    with pytest.raises(SetupError, match="has 4 TPU chips, but no libtpu"):
        require_libtpu_for_chips(chips)


def test_a_host_without_chips_asks_nobody(service, tmp_path, monkeypatch):
    monkeypatch.setenv(SLICE_TYPE.variable, "v6e-8")
    assert discover(pci=tmp_path) is None
    assert service.asked == []


def test_labels_come_first_then_the_environment_then_metadata(service, chips, monkeypatch):
    monkeypatch.setenv(SLICE_TYPE.variable, "v4-32")
    monkeypatch.setenv(SLICE_NAME.variable, "mine")
    host = discover({SLICE_TYPE.label: "v6e-16"}, chips)
    assert host == TpuHost(SliceType.parse("v6e-16"), "mine", 3)
    assert service.asked == ["agent-worker-number"]


def test_metadata_is_asked_directly_and_its_answers_can_be_handed_to_ray(service, chips, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{service.server_port}")  # It would get whole URLs.
    monkeypatch.setenv("no_proxy", "")
    host = discover(pci=chips)
    assert service.asked == list(service.answers)
    assert host.environment == {
        "TPU_ACCELERATOR_TYPE": "v5litepod-16",
        "TPU_NAME": "pod",
        "TPU_WORKER_ID": "3",
        "TPU_TOPOLOGY": "4x4",
    }


@pytest.mark.parametrize(
    "answer, message",
    [
        (None, "404.*Set TPU_WORKER_ID"),
        ("", "is empty"),
        ("<html>", "workers 0 to 3"),
        ("4", "workers 0 to 3"),
    ],
)
def test_a_failed_look_up_is_an_error_and_never_worker_0(service, chips, answer, message):
    service.answers["agent-worker-number"] = answer
    with pytest.raises(SetupError, match=message):
        discover(pci=chips)


def test_a_silent_metadata_service_is_given_up_on(service, chips, monkeypatch):
    monkeypatch.setattr(metadata, "_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(SetupError, match="timed out"):
        monkeypatch.setenv(metadata.HOST_VARIABLE, f"127.0.0.1:{silent.getsockname()[1]}")
        discover(pci=chips)
