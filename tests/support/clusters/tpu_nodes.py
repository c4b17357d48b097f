"""A local Ray cluster whose nodes present themselves as TPU hosts, with its driver in a process of its own.

The nodes have Ray's real TPU resources and labels, and no chips.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from podline.cluster.tpu.discovery import TpuHost
from podline.cluster.tpu.slices import SliceType
from podline.workers.host.environment import EMBEDDED_RAY_ENVIRONMENT

DEADLINE = 120
_cluster = None
_nodes = {}


@contextlib.contextmanager
def driver(minimal=True):
    """Yields a function that runs another in the driver's process, and returns its result."""
    with (
        tempfile.TemporaryDirectory() as home,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):

        def run(function, *arguments, **options):
            return process.submit(function, *arguments, **options).result(DEADLINE)

        try:
            run(_start, home, minimal)
            yield run
        finally:
            run(_stop)


def add_slice(name, kind, workers=None):
    slice_type = SliceType.parse(kind)
    # Backwards, so that the order of joining can't pass for the order of workers.
    for worker in reversed(workers or range(slice_type.hosts)):
        environment = TpuHost(slice_type, name, worker).environment
        os.environ.update(environment)
        try:
            add_node(f"{name}/{worker}", resources={"TPU": slice_type.chips_per_host})
        finally:
            for variable in environment:
                del os.environ[variable]


def add_node(name, num_cpus=1, **options):
    _nodes[name] = _cluster.add_node(
        num_cpus=num_cpus, object_store_memory=80 << 20, include_dashboard=False, **options
    )


def remove_node(name):
    _cluster.remove_node(_nodes.pop(name), allow_graceful=True)


def access():
    """The address, and an environment in which Ray finds this cluster's token."""
    return _cluster.address, dict(os.environ)


def name_of(node_id):
    return next((name for name, node in list(_nodes.items()) if node.node_id == node_id), None)


def _start(home, minimal):
    global _cluster
    (Path(home) / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(EMBEDDED_RAY_ENVIRONMENT, HOME=home, RAY_enable_worker_prestart="0")
    if minimal:  # Ray then takes itself for a minimal install, whose nodes start in a third of the time.
        sys.modules["ray.dashboard.optional_deps"] = None
    import ray
    from ray.cluster_utils import Cluster

    _cluster = Cluster()
    add_node("head", num_cpus=0)
    ray.init(address=_cluster.address, log_to_driver=False)


def _stop():
    import ray

    ray.shutdown()
    if _cluster:
        _cluster.shutdown()
