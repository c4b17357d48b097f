"""`podline selftest`: checks this host's devices, or a cluster's, before they are trusted with a model."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from podline.cluster.selftest.report import Report
from podline.cluster.tpu.discovery import discover
from podline.cluster.tpu.slices import alone_on
from podline.runner.errors import SetupError
from podline.workers.host.chips import prepare_for_jax
from podline.workers.host.libtpu import require_libtpu_for_chips


def selftest(flags: Sequence[str], json_file: str | None, seconds: float) -> int:
    """The exit code is 0 if every check passes. Timings inform, and fail nothing."""
    if json_file not in (None, "-"):
        _write(json_file, "")  # So that a wrong path doesn't show only at the end.
    report = Report(sys.stderr if json_file == "-" else sys.stdout)
    if flags:
        from podline.cluster.selftest.cluster import check_cluster

        check_cluster(flags, report, seconds)
    else:
        _check_this_host(report, seconds)
    code = report.conclude()
    if json_file:
        _write(json_file, json.dumps({"flags": list(flags)} | report.as_json(), indent=2) + "\n")
    return code


def _write(file: str, text: str) -> None:
    try:
        (sys.stdout.write if file == "-" else Path(file).write_text)(text)
    except OSError as error:
        raise SetupError(f"Could not write {file}: {error.strerror}.") from None


def _check_this_host(report: Report, seconds: float) -> None:
    require_libtpu_for_chips()
    host = discover()
    # A host of a larger slice would otherwise wait for the others to start JAX too.
    prepare_for_jax(alone_on(host.slice_type.chips_per_host) if host and host.slice_type.hosts > 1 else {})
    import jax

    from podline.cluster.selftest.checks import backend_of, checks_for, run_checks
    from podline.cluster.selftest.timing import time_kernels

    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        raise SetupError(f"JAX can't start. Is a server using the chips? {error}") from None
    if host and devices[0].platform != "tpu":
        raise SetupError(f"This is {host}, but JAX finds no TPU. Is JAX_PLATFORMS set?")
    backend = backend_of(devices[0])
    place = f"{len(devices)} x {devices[0].device_kind}{f', {host}' if host else ''}, with {backend} kernels"
    report.add(place, run_checks(checks_for(devices), seconds))
    if not report.failures:
        report.add(place, time_kernels(backend, devices[0]))
