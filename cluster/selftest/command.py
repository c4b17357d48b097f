"""`podline selftest`: checks this host's devices before they are trusted with a model."""

from podline.cluster.tpu.discovery import discover
from podline.cluster.tpu.slices import alone_on
from podline.runner.errors import SetupError
from podline.workers.host.chips import prepare_for_jax
from podline.workers.host.libtpu import require_libtpu_for_chips


def selftest() -> int:
    """The exit code is 0 if every check passes. Timings inform, and fail nothing."""
    require_libtpu_for_chips()
    host = discover()
    # A host of a larger slice would otherwise wait for the others to start JAX too.
    prepare_for_jax(alone_on(host.slice_type.chips_per_host) if host and host.slice_type.hosts > 1 else {})
    import jax

    from podline.cluster.selftest.checks import backend_of, checks_for, run_checks
    from podline.cluster.selftest.timing import Peaks, timings

    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        raise SetupError(f"JAX can't start. Is a server using the chips? {error}") from None
    if host and devices[0].platform != "tpu":
        raise SetupError(f"This is {host}, but JAX finds no TPU. Is JAX_PLATFORMS set?")
    backend = backend_of(devices[0])
    print(f"{len(devices)} x {devices[0].device_kind}{f', {host}' if host else ''}, with {backend} kernels\n")

    failures = run_checks(checks_for(devices))
    if failures:
        print(f"\n{failures} checks failed. Don't serve from this host.")
        return 1
    peaks = Peaks.of(host.slice_type.generation) if host else Peaks.measure()
    print(f"\nRoofline: {peaks}")
    for timing in timings(backend):
        print(f"  {timing.describe(peaks)}", flush=True)
    print("\nAll checks passed.")
    return 0
