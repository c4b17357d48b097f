"""Runs the application on a Ray that is already up, and tells the console how it is doing."""

import contextlib
import itertools
import json
import logging
import math
import shlex
import threading
import time
import urllib.request

import ray
from ray import serve
from ray.serve._private.common import DeploymentStatusTrigger
from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview

from podline.cluster.application import assemble
from podline.cluster.cli.progress import ProgressReporter, say
from podline.cluster.cli.watchdog import watched
from podline.cluster.config.revision import Revision
from podline.cluster.config.serve import ServeConfig
from podline.cluster.control.launch import Launch
from podline.cluster.control.stopping import CLOSE_SECONDS, end_requests
from podline.cluster.state.calls import CALLER_END, DATABASE_SECONDS, End
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError
from podline.workers.host.address import host_and_port, is_loopback
from podline.workers.host.environment import FORK_VARIABLE, HAPROXY_ENVIRONMENT, SERVE_FORK
from podline.workers.host.loopback import LOOPBACK
from podline.workers.protocol.link import Link

APPLICATION = "podline"
_POLL_SECONDS = 0.25
_POLLS_PER_STATUS = 12  # Serve's status takes a tenth of a second of CPU, which the start needs.
_PROXY_START_TIMEOUTS = "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S"
_FIRST_REQUESTS: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "classify": ("/classify", {"input": "Hello!"}),
    "score": ("/v1/rerank", {"query": "Who sat?", "documents": ["Hello!", "A cat sat."]}),
}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run_application(launch: Launch) -> None:
    """Ends only by an exception, and takes the application down with it."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    config, registry = launch.config, Registry(APPLICATION)
    # An embedded Ray ends with this process, and needs no watchdog.
    with watched(APPLICATION, config.startup_timeout) if config.address else contextlib.nullcontext():
        start_serve(config)
        if not config.controller_options:
            say("One Python process relays all streams. With --host 0.0.0.0, HAProxy would.")
        registry.clear()
        _serve(launch, registry)


def _serve(launch: Launch, registry: Registry) -> None:
    config, progress, started = launch.config, ProgressReporter(), False
    is_orderly = True
    target = serve.RunTarget(assemble(launch), name=APPLICATION)
    try:
        serve.run_many(
            [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
        )
        say(f"The status page will be at {_url(config)}/")
        with progress.drawing_bar():
            _wait_until_serving(config, registry, progress)
        (name, first), *others = registry.catalog.value.settled.models.items()
        say(_welcome(config, [name, *dict(others)], registry.recipe(name, first.number).resolve()))
        started = True
        while True:
            progress.update(registry.catalog.read(), registry.read(), starting=False)
            time.sleep(2 * _POLL_SECONDS)
    except Exception:
        is_orderly = False  # Only a signal ends the server in order.
        raise
    finally:
        say("Stopping")
        if started:
            # On a thread that can be abandoned, since Ray may have had the same signal.
            ending = threading.Thread(
                target=_end if is_orderly else end_requests,
                args=(registry, config.drain_timeout),
                daemon=True,
            )
            ending.start()
            ending.join(config.drain_timeout + 2 * CLOSE_SECONDS + DATABASE_SECONDS)


def _end(registry: Registry, seconds: float) -> None:
    """In order, so the next start won't bring back what was applied and loaded."""
    end_requests(registry, seconds)
    cause = "The controller does not answer."
    with contextlib.suppress(OSError):
        if endpoint := registry.catalog.read().controller:
            with contextlib.closing(Link.connect(endpoint, CALLER_END)) as link:
                link.send(End())
                cause = link.receive().error
    if cause:
        say(f"{cause} The next start may bring this run's changes back, unless it has --fresh.")


def start_serve(config: ServeConfig) -> None:
    """On a cluster where Serve is running, it would keep its own ports without a word."""
    http = {"host": config.host if config.address else LOOPBACK, "port": config.port}
    # Serve gives a proxy a minute or less to start, which is too little on a busy machine.
    seconds = math.ceil(config.startup_timeout)
    serve._private.api.HTTP_PROXY_TIMEOUT = serve._private.client.HTTP_PROXY_TIMEOUT = seconds
    environment = dict.fromkeys(_PROXY_START_TIMEOUTS, str(seconds)) | {FORK_VARIABLE: SERVE_FORK}
    environment |= HAPROXY_ENVIRONMENT if config.controller_options else {}
    try:
        serve.start(
            proxy_location="HeadOnly",
            http_options=config.http_options | http,
            grpc_options=config.grpc_options,
            controller_options={"runtime_env": {"env_vars": environment}},
        )
    except (RuntimeError, TimeoutError, ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
        raise SetupError(f"Ray Serve could not start: {getattr(error, 'cause', error)}") from None
    running = serve.context._get_global_client().get_serve_details()
    for protocol, wanted in {"http_options": http, "grpc_options": config.grpc_options or {}}.items():
        for key, value in wanted.items():
            if (found := running[protocol].get(key, value)) != value:
                raise SetupError(
                    f"Ray Serve is already running with {found} as its {protocol}.{key}, and not {value}. "
                    "Ask for the same, or end it with `serve shutdown`."
                )


def _wait_until_serving(config: ServeConfig, registry: Registry, progress: ProgressReporter) -> None:
    seconds = config.placement_timeout + config.startup_timeout
    for poll in itertools.count():
        time.sleep(_POLL_SECONDS / 2)
        progress.update(registry.catalog.read(), registry.read(), starting=True)
        # A joined cluster's proxy may be out of this machine's reach.
        is_healthy = progress.has_started and (bool(config.address) or _is_healthy(_url(config)))
        if poll % _POLLS_PER_STATUS and not is_healthy:
            continue
        application = serve.status().applications[APPLICATION]
        if application.status == ApplicationStatus.RUNNING and is_healthy:
            return
        if _has_serve_given_up(application) or time.monotonic() > progress.last_shortage + seconds:
            messages = [application.message, *(each.message for each in application.deployments.values())]
            causes = (message.strip().splitlines()[-1] for message in messages if message.strip())
            raise SetupError(f"The server did not start: {' '.join(causes) or 'its time ran out'}")


def _has_serve_given_up(application: ApplicationStatusOverview) -> bool:
    """It also reports a failure when a replica fails a health check, but then it starts another."""
    triggers = [each.status_trigger for each in application.deployments.values()]
    is_replacing = DeploymentStatusTrigger.HEALTH_CHECK_FAILED in triggers
    return application.status == ApplicationStatus.DEPLOY_FAILED and not is_replacing


def _url(config: ServeConfig) -> str:
    head = ray.get_runtime_context().gcs_address.rpartition(":")[0].strip("[]")
    host = head if config.host in ("0.0.0.0", "::") else config.host
    return f"http://{host_and_port(host, config.port)}"


def _is_healthy(url: str) -> bool:
    try:
        _DIRECT.open(f"{url}/health", timeout=2).close()
    except OSError:
        return False
    return True


def open_server_warning(config: ServeConfig) -> str:
    """A line, or nothing. A joined cluster may have a key of its own, and without one needs --no-api-key."""
    is_exposed = not is_loopback(config.host) or (config.address and config.grpc_port)
    if config.api_key or config.tenants or not is_exposed or (config.address and not config.no_api_key):
        return ""
    unless = ", unless Ray's head has a VLLM_API_KEY" if config.address else ""
    return f"The server is open to everyone who can reach this port{unless}. Set an API key with --api-key.\n"


def _welcome(config: ServeConfig, names: list[str], first: Revision) -> str:
    url, logs = _url(config), ray._private.worker.global_worker.node.get_logs_dir_path()
    served = ", ".join(names) if len(names) > 1 else first.config.model
    route, fields = _FIRST_REQUESTS[first.pools.generating.last.model.purpose]
    body = json.dumps({"model": names[0]} | fields)
    key = ' -H "Authorization: Bearer $KEY"' if config.api_key or config.tenants else ""
    return (
        f"\nServing {served} at {url}\n{open_server_warning(config)}Logs are in {logs}\nTry:\n"
        f"  curl {url}{route} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}\n"
    )
