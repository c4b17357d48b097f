"""Takes the application of `podline serve --address` off its cluster, however the command ends.

Ray Serve's processes are made to outlive whoever started them. So an actor on the head watches the command's
job, which also ends if the command is killed or its machine is lost.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

import ray
from ray import serve
from ray.experimental import internal_kv

from podline.cluster.config.placement import ON_THE_HEAD
from podline.cluster.control.stopping import end_requests
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError

_NAMESPACE = "podline"
_POLL_SECONDS = 0.25
_DELETE_SECONDS = 90


@contextlib.contextmanager
def watched(application: str, seconds: float) -> Iterator[None]:
    """The watchdog has the application's name, so a second command finds it. It gets `seconds` to start."""
    with contextlib.suppress(ValueError, ray.exceptions.RayError):  # There is none, or it has finished.
        ray.get(ray.get_actor(application, _NAMESPACE).await_clean_up.remote(), timeout=_DELETE_SECONDS)
    taken = SetupError(f"This Ray cluster already runs a Serve application named {application}.")
    if application in serve.status().applications:
        raise taken
    options = {"name": application, "namespace": _NAMESPACE, "lifetime": "detached", "num_cpus": 0}
    try:
        watchdog = ray.remote(_Watchdog).options(**options, **ON_THE_HEAD).remote(application)
    except ValueError:
        raise taken from None
    try:
        try:
            ray.get(watchdog.__ray_ready__.remote(), timeout=seconds)
        except ray.exceptions.RayError as error:
            raise SetupError(f"Ray's head could not start an actor of Podline's: {error}") from None
        yield
    finally:
        ray.wait([watchdog.clean_up.remote()], timeout=_DELETE_SECONDS)


class _Watchdog:
    def __init__(self, application: str) -> None:
        self._application, self._registry = application, Registry(application)
        context = ray.get_runtime_context()
        self._job, self._handle = context.get_job_id(), context.current_actor
        self._found_serve = serve.context._get_global_client(raise_if_no_controller_running=False) is not None
        self._released = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def clean_up(self) -> None:
        """The call ends with this actor."""
        self._released.set()
        time.sleep(_DELETE_SECONDS)

    def await_clean_up(self) -> None:
        """Returns at once while the command lives."""
        if self._has_command_ended():
            self.clean_up()

    def _has_command_ended(self) -> bool:
        jobs = internal_kv.internal_kv_get_gcs_client().get_all_job_info(
            job_or_submission_id=self._job,
            skip_submission_job_info_field=True,
            skip_is_running_tasks_field=True,
        )
        return all(job.is_dead for job in jobs.values())

    def _watch(self) -> None:
        while not self._released.wait(4 * _POLL_SECONDS):
            with contextlib.suppress(ray.exceptions.RayError):  # Ray's head may be busy for a while.
                if self._has_command_ended():
                    break
        try:
            if self._application in serve.status().applications:
                end_requests(self._registry, 0)
                serve.delete(self._application)
            self._registry.clear()
            if not (self._found_serve or serve.status().applications):
                serve.shutdown()  # The command has started it, and it holds the port.
        finally:
            ray.kill(self._handle)
