"""The Ray Serve application: the ingresses, and the controller, which keeps every model's replicas."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from podline.cluster.config.autoscaling import ingress_scaling
from podline.cluster.config.parsing import parse_config, refuse_misread_ranges
from podline.cluster.config.placement import ACTOR_OPTIONS, ON_THE_HEAD, ingress_placement
from podline.cluster.config.serve import ServeConfig
from podline.cluster.control.deployment import ControllerDeployment, Verdict
from podline.cluster.control.launch import Launch, pools_of
from podline.cluster.ingress.deployment import Ingress
from podline.cluster.state.calls import CHECK_SECONDS
from podline.runner.errors import SetupError
from podline.workers.host.environment import FORK_VARIABLE, SERVE_FORK

logger = logging.getLogger("ray.serve")

_CLOSE_SECONDS = 60
# The ingress answers 429 itself, with the reason. Serve's own queue would only hide the load from it.
_UNBOUNDED = 1_000_000
# These need no vLLM. Their default database is a file on the head.
_LIGHT = {"num_cpus": 0, "runtime_env": {"env_vars": {FORK_VARIABLE: SERVE_FORK}}} | ON_THE_HEAD


def build_app(settings: Mapping[str, Any]) -> serve.Application:
    """The application for `serve.run` or a Serve config. The keys are the flags of `podline serve`."""
    refuse_misread_ranges(settings)
    config = parse_config(settings).with_keys_from(os.environ)
    if theirs := sorted(config.model_fields_set & {"host", "port", "grpc_port", "address"}):
        raise SetupError(f"Here {theirs[0]} is Ray Serve's to set, in its own config or in serve.start.")
    models = pools_of(config)
    for note in (note for pools in models for note in pools.notes):
        logger.warning(note)
    launch = Launch.of(config, models)
    verdict = serve.deployment(
        Verdict,
        name="rollout",
        ray_actor_options=_inheriting(_LIGHT),
        max_constructor_retry_count=1,
        **_options(config),
    )
    seconds = config.startup_timeout + config.recovery_timeout + CHECK_SECONDS
    return assemble(launch, verdict.bind(launch.token, seconds))


def assemble(launch: Launch, *others: serve.Application) -> serve.Application:
    controller = serve.deployment(
        ControllerDeployment,
        name="controller",
        ray_actor_options=_inheriting(_LIGHT),
        max_surge_percent=100,
        graceful_shutdown_timeout_s=launch.config.drain_timeout + _CLOSE_SECONDS,
        **_options(launch.config),
    )
    return bind_ingress(launch.config, controller.bind(launch), *others)


def bind_ingress(config: ServeConfig, *deployments: serve.Application) -> serve.Application:
    ingress = serve.deployment(
        Ingress,
        name="ingress",
        ray_actor_options=_inheriting(ACTOR_OPTIONS) | ingress_placement(config.ingress_replicas),
        max_ongoing_requests=_UNBOUNDED,
        # Serve replaces the ingresses whenever `args` change. The old ones then finish their streams.
        max_surge_percent=100,
        graceful_shutdown_timeout_s=config.drain_timeout
        + max(config.recovery_timeout, config.finish_timeout),
        **ingress_scaling(config),
        **_options(config),
    )
    return ingress.bind(config, *deployments)


def _options(config: ServeConfig) -> dict[str, Any]:
    return {
        "health_check_period_s": 2,
        "health_check_timeout_s": config.failure_timeout,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": {"enable_access_log": False},
    }


def _inheriting(options: dict[str, Any]) -> dict[str, Any]:
    """Serve gives a config's `runtime_env`, which may name a release, only to deployments without one."""
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if not (context and context.worker.mode == ray.WORKER_MODE):
        return options
    theirs = dict(context.runtime_env)
    variables = theirs.get("env_vars", {}) | options["runtime_env"]["env_vars"]
    return options | {"runtime_env": theirs | {"env_vars": variables}}
