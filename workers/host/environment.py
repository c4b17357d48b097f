"""Environment variables that other projects read when a process starts."""

import os
import platform

# Nothing is reported to anyone, and vLLM's own log keeps to what went wrong.
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # vLLM's set-up closes every log handler, after which a replica fails when Serve's controller comes back.
    "VLLM_CONFIGURE_LOGGING": "0",
    "VLLM_LOGGING_CONFIG_PATH": "",
    "VLLM_DEBUG_LOG_API_SERVER_RESPONSE": "0",  # It would hold streams back, and log clients' text.
    "VLLM_MAX_COMPLETION_PROMPTS": "2048",  # Our own limits come first, and this is the highest of them.
    "OTEL_SERVICE_NAME": os.environ.get("OTEL_SERVICE_NAME", "podline"),
    "TPU_SKIP_MDS_QUERY": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",  # Its threads would spin after each prompt.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    # HAProxy learns of a departing ingress at once, and tries another one if it hasn't yet.
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "3",
}

# LLVM fuses a multiplication with an addition in loops of some sizes only, which would give a token other
# bits
# in another batch. AVX has no such instruction. Our own kernels, which do most of the work, keep theirs.
CPU_XLA_FLAGS = "--xla_cpu_max_isa=AVX" * (platform.machine() == "x86_64")

FORK_VARIABLE = "PODLINE_FORK"  # On an embedded Ray, it names the fork server that starts a worker.
SERVE_FORK, MODEL_FORK = "serve", "model"

# For Ray Serve's controller, whose proxies and replicas inherit it.
HAPROXY_ENVIRONMENT = {
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_HAPROXY_MAXCONN": "0",  # As many as the limit on open files allows.
    # Each change of the ingresses starts a new HAProxy, and this is how long the old one's streams may last.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "14400",
    "RAY_SERVE_HAPROXY_H2_FE_MAX_CONCURRENT_STREAMS": "4096",  # gRPC calls on one channel
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",  # For these, one Python process would hear of every request.
}

EMBEDDED_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for a node that listens on loopback only.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # How long Ray waits for its own processes to start, which on a busy machine takes minutes.
    "RAY_gcs_server_port_wait_time_s": "300",
    "RAY_gcs_rpc_server_connect_timeout_s": "60",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "600",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_worker_register_timeout_seconds": "3600",  # A fork also waits for vLLM's import.
    "RAY_prestart_worker_first_driver": "0",  # Every actor has a runtime env, and so needs a new worker.
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",  # At Ray's default, any other program would starve the stages.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Huge pages make weights faster to read.
    # With no dashboard, nobody reads Ray's own metrics and task events. /metrics doesn't need them.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",  # No request waits for the controller.
}
