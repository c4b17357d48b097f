"""`podline run-batch` as users run it, while it and its parts are killed."""

import ipaddress
import re
import signal
import subprocess

import psutil
import pytest

from support.clusters.client import eventually
from support.clusters.offline import PODLINE, family, flags_of, jsonl, lines_in, request, rows_of

pytestmark = pytest.mark.slow
SECONDS = 400


@pytest.fixture
def ours():
    with family() as ours:
        yield ours


@pytest.fixture
def start(ours, tiny_settings):
    def start(source, target, **settings):
        flags = flags_of(tiny_settings | {"max_num_seqs": 16, "num_gpu_blocks_override": 64} | settings)
        command = *PODLINE, "run-batch", *flags, "-i", source, "-o", target
        return ours.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return start


def requests(count, **body):
    return [request(number, prompt="Once", **{"max_tokens": 2} | body) for number in range(count)]


def await_rows(command, count_rows, count):
    eventually(lambda: command.poll() is not None or count_rows() >= count, SECONDS)
    assert command.poll() is None, command.stdout.read()


def test_10000_lines_killed_twice_end_with_each_id_once(start, ours, tmp_path):
    source, target, lines = tmp_path / "in", tmp_path / "out", requests(10_000)
    for number in range(500, 10_000, 1000):
        lines[number] = request(number, stream=True)
    source.write_bytes(jsonl(lines))
    for count in (2000, 6000):
        command = start(source, target)
        await_rows(command, lambda: lines_in(target), count)
        assert len(ours.members()) > 5
        command.kill()
        ours.await_end()
        assert lines_in(target) < 10_000
        target.write_bytes(target.read_bytes()[:-50])  # A kill seldom tears a line by itself.
    said, _ = (command := start(source, target)).communicate(timeout=SECONDS)
    assert command.returncode == 2 and said.endswith("9,990 succeeded, 10 failed.\n"), said
    assert sorted(int(row["custom_id"]) for row in rows_of(target.read_bytes())) == list(range(10_000))
    assert not ours.members() and "\r" not in said and "Traceback" not in said
    said, _ = start(source, target).communicate(timeout=SECONDS)
    assert "Starting Ray" not in said and said.endswith("10 failed.\n")


def test_a_batch_in_an_object_store_resumes_after_a_kill_and_a_signal(start, ours, store, folder):
    def count_rows():
        return sum(part.count(b"\n") for name, part in list(store.objects.items()) if f"{folder}/out" in name)

    store.objects[f"{folder}/in"] = jsonl(requests(4000))
    urls = f"gs://{folder}/in", f"gs://{folder}/out"
    for number, code in ((signal.SIGKILL, -9), (signal.SIGTERM, 143)):
        await_rows(command := start(*urls), count_rows, count_rows() + 1)
        command.send_signal(number)
        said, _ = command.communicate(timeout=SECONDS)
        assert command.returncode == code
        ours.await_end()
    assert f"Stopped after {count_rows():,} of 4,000 rows" in said
    assert start(*urls).wait(SECONDS) == 0
    assert sorted(int(row["custom_id"]) for row in rows_of(store.objects[f"{folder}/out"])) == list(
        range(4000)
    )
    assert sum(name.startswith(folder) for name in store.objects) == 2


def test_no_row_fails_when_a_stage_a_replica_and_an_ingress_die(start, ours, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_bytes(jsonl(requests(2500, max_tokens=8)))
    command = start(source, target)
    for title in ("ray::StageActor", "ray::Replica", "ray::OfflineIngress"):
        await_rows(command, lambda: lines_in(target), lines_in(target) + 200)
        ports = [each for member in ours.members() for each in listening(member)]
        assert ports and all(is_loopback(each.ip) and each.port != 8000 for each in ports)
        (victim,) = ours.named(title)
        victim.kill()
    said, _ = command.communicate(timeout=SECONDS)
    assert command.returncode == 0 and said.count("is being replaced") == 1, said
    assert len(set(re.findall(r"replica (\w+): ready", said))) == 2, said
    assert re.search(r"[\d,]+ of 2,500 rows, 0 failed, [\d.]+ rows/s, \d\d:\d\d left\n", said)
    assert len(rows_of(target.read_bytes())) == 2500


def test_a_pool_grows_and_a_full_queue_fails_no_row(start, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_bytes(jsonl(requests(1200, n=4, max_tokens=16, ignore_eos=True)))
    settings = {"replicas": "1:2", "upscale_delay": 0, "max_queued_requests": 0, "max_inflight": 64}
    said, _ = (command := start(source, target, **settings)).communicate(timeout=SECONDS)
    assert command.returncode == 0 and len(set(re.findall(r"replica (\w+): ready", said))) == 2, said


def test_the_end_of_its_server_stops_the_batch_and_fails_no_row(start, ours, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_bytes(jsonl(requests(10_000)))
    await_rows(command := start(source, target), lambda: lines_in(target), 100)
    ours.members()
    (server,) = psutil.Process(command.pid).children()
    server.kill()
    said, _ = command.communicate(timeout=SECONDS)
    assert command.returncode == 1 and "exit code -9" in said and "of which 0 failed" in said
    ours.await_end()


def listening(process):
    try:
        return [each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    except psutil.Error:
        return []


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
