"""`podline serve --address` on a cluster whose slices come and go, with real Ray Serve and real engines."""

import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from podline.workers.host.address import free_port, listen
from support.clusters import placing, tpu_nodes
from support.clusters.client import Client, eventually
from support.clusters.offline import PODLINE, family, flags_of, holdings

pytestmark = pytest.mark.slow
SECONDS = 400


@pytest.fixture
def cluster(tiny_settings, tmp_path):
    """The driver of a cluster with no slices, and a function that starts the command on it."""
    with tpu_nodes.driver(minimal=False) as run:
        address, environment = run(tpu_nodes.access)
        with family(environment) as ours, (tmp_path / "console").open("w") as output:

            def serve(*flags):
                port, layout = free_port(), ("--tpu", "v6e-1", "--enforce-eager", "--address", address)
                words = *PODLINE, "serve", *flags_of(tiny_settings), *layout, "--port", port, *flags
                command = ours.start(*words, stdout=output, stderr=subprocess.STDOUT)

                def await_line(text):
                    console = (tmp_path / "console").read_text
                    eventually(lambda: text in console() or command.poll() is not None, SECONDS)
                    assert text in console()

                return command, port, await_line

            yield run, serve


def test_a_start_outlasts_a_shortage_and_a_lost_slice_and_a_kill_leaves_nothing(cluster, tmp_path):
    run, serve = cluster
    before = run(holdings)
    command, port, await_line = serve("--placement-timeout", 15)
    await_line("Too few free v6e-1 slices")
    time.sleep(3 * 15)
    run(tpu_nodes.add_slice, "a", "v6e-1")
    replica, *_ = re.findall(r"replica \w+: (?=waiting)", (tmp_path / "console").read_text())
    await_line(f".\n{replica}placing stages")  # Again, after the shortage. Later phases are too brief.
    run(tpu_nodes.remove_node, "a/0")
    run(tpu_nodes.add_slice, "b", "v6e-1")
    await_line("\nServing ")
    client = Client(f"http://127.0.0.1:{port}")
    assert len(client.tokens("a")) == 12 and client.replicas()[0]["epoch"] == 1

    command.kill()
    eventually(lambda: run(holdings) == before, 20)
    listen("127.0.0.1", port).close()


def test_scale_down_keeps_the_working_replica_and_not_the_one_that_has_lost_its_slice(cluster):
    run, serve = cluster
    run(tpu_nodes.add_slice, "a", "v6e-1")
    command, port, await_line = serve("--replicas=1:2", "--upscale-delay=0", "--downscale-delay=1")
    await_line("\nServing ")
    run(tpu_nodes.add_slice, "b", "v6e-1")
    client, calm = Client(f"http://127.0.0.1:{port}"), threading.Event()
    (older,) = client.replicas()

    def keep_asking():
        while not calm.is_set():
            client.tokens("a", max_tokens=100)

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(keep_asking) for _ in range(8)]
        try:
            eventually(lambda: len(client.replicas(state="ready")) == 2, SECONDS)
            (newer,) = {each["id"] for each in client.replicas()} - {older["id"]}
            run(tpu_nodes.remove_node, "a/0")
        finally:
            calm.set()
    assert not any(each.exception() for each in clients)
    eventually(lambda: run(placing.count_replicas) == 1)
    assert [each["id"] for each in client.replicas(state="ready")] == [newer]
    assert len(client.tokens("a")) == 12
    command.terminate()
    assert command.wait(SECONDS) == 0
