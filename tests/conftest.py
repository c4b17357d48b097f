"""Shared fixtures. The environment is set first, since JAX, Ray, vLLM and libtpu read it on import."""

import os

from podline.workers.host.environment import CPU_XLA_FLAGS, EMBEDDED_RAY_ENVIRONMENT, VLLM_ENVIRONMENT

os.environ |= EMBEDDED_RAY_ENVIRONMENT | VLLM_ENVIRONMENT
os.environ |= {"JAX_PLATFORMS": "cpu", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1", "TOKENIZERS_PARALLELISM": "false"}
os.environ["XLA_FLAGS"] = (  # Tests spend their time compiling.
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    f"--xla_cpu_parallel_codegen_split_count=1 {CPU_XLA_FLAGS}"
)
os.environ.setdefault("SHUFFLE_SEED", "1")
os.environ["PYTHONPATH"] = os.path.join(os.path.dirname(__file__), "support/site")
os.environ.pop("VLLM_API_KEY", None)
os.environ.pop("PODLINE_ADMIN_KEY", None)
os.environ.pop("PODLINE_DATABASE", None)
os.environ["PODLINE_CACHE_KEY"] = "for-tests"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # or the Agents SDK would send its traces to OpenAI

import jax
import pytest

pytest_plugins = ["support.lanes", "support.libtpu"]
pytest.register_assert_rewrite("support")
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory):
    """Stages in this process compile the same sampler for one model after another."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def default_databases(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(folder := tmp_path_factory.mktemp("state"))
    return folder / "podline"


@pytest.fixture(scope="session", autouse=True)
def bad_chips(tmp_path_factory):
    """From the start, so that Ray's processes inherit it. support/site/sitecustomize.py reads it."""
    os.environ["BAD_CHIPS"] = str(folder := tmp_path_factory.mktemp("bad-chips"))
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"), with_tokenizer=True)


@pytest.fixture(scope="session")
def compile_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("xla"))


@pytest.fixture(scope="session", autouse=True)
def object_store():
    """From the start, so that Ray's processes inherit its address."""
    from support.cloud.object_store import running_store

    with running_store() as store:
        os.environ.update(store.environment)
        yield store


@pytest.fixture(scope="session")
def collector():
    """One for all, since a process keeps the first exporter that it sets up."""
    from opentelemetry import trace

    from support.cloud.collector import running_collector

    with running_collector() as collector, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        patch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "512")
        patch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "")  # vLLM sets it, and this takes it away again.
        yield collector
        trace.get_tracer_provider().shutdown()


@pytest.fixture(scope="session")
def postgres():
    from support.postgres import running_postgres

    with running_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def ray_cluster():
    from podline.cluster.cli.embedded import embedded_ray

    with embedded_ray():
        yield


@pytest.fixture(scope="session")
def tiny_settings(tiny_model, compile_cache):
    """Small enough that ordinary tests meet chunked prompts, full batches and preemption."""
    return {
        "model": str(tiny_model),
        "dtype": "float32",
        "max_num_seqs": 4,
        "max_num_batched_tokens": 32,
        "num_gpu_blocks_override": 40,
        "compile_cache": compile_cache,
        "probe_interval": 3600,  # Some tests count steps, so a replica probes only new pipelines and weights.
    }


@pytest.fixture(scope="session")
def start_cluster(ray_cluster, tiny_settings):
    from support.clusters.local import local_cluster

    return lambda **settings: local_cluster(tiny_settings | settings)


@pytest.fixture(scope="session")
def tiny_eagle(tiny_model, tmp_path_factory):
    from support.heads.eagle import fit_tiny_eagle

    return fit_tiny_eagle(tiny_model, tmp_path_factory.mktemp("eagle"))


@pytest.fixture(scope="session")
def tiny_dflash(tiny_model, tmp_path_factory):
    from support.heads.dflash import TinyDFlash

    return TinyDFlash(tiny_model, tmp_path_factory.mktemp("dflash"))
