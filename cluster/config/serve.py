"""The one typed config behind the flags, the YAML file and Ray Serve's own config file."""

import difflib
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_serializer,
    model_validator,
)

from podline.cluster.config.tenants import MOST_TENANTS, TenantEntry, require_distinct
from podline.runner.errors import SetupError
from podline.workers.config.options import EngineOptions, option
from podline.workers.config.replica_spec import Role
from podline.workers.config.tenant import Tenant
from podline.workers.host.environment import HAPROXY_ENVIRONMENT
from podline.workers.sources.object_store import SCHEME_LIST, SCHEMES
from podline.workers.sources.source import is_url

# A load balancer must be the one to close an idle connection, and Google's does that after 600 s.
KEEP_ALIVE_SECONDS = 620
MOST_MODELS = 256

# What a server is started with, and `podline apply` can't change.
OF_THE_SERVER = frozenset(
    {"host", "port", "grpc_port", "address", "database", "fresh", "ingress_replicas", "otlp_traces_endpoint"}
    | {"api_key", "require_api_key", "no_api_key", "admin_key", "response_retention", "file_store"}
)
# These hold for the one address, and so can't differ among its models.
OF_THE_ADDRESS = frozenset(
    {"allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials"}
    | {"root_path", "disable_fastapi_docs"}
)


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be printable text")
    return text


def _key(text: str) -> str:
    """HTTP drops the space around a header's value, so no client could show a key that ends in a newline."""
    if not (key := text.strip()):
        raise ValueError("the key is empty")
    return key


def key_in(environment: Mapping[str, str], variable: str) -> str | None:
    """An empty one is most often a secret that did not arrive, and must not pass for a wish to have none."""
    try:
        return _key(environment[variable]) if variable in environment else None
    except ValueError:
        raise SetupError(f"{variable} is empty. Give it a key, or unset it.") from None


AdapterName = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_printable)]
PathText = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_printable)]


class LoraModule(BaseModel):
    """An adapter, written as in vLLM: NAME=PATH, or JSON with these keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: AdapterName
    path: PathText
    base_model_name: str | None = None
    is_3d_lora_weight: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = json.loads(value)
        elif isinstance(value, str):
            name, equals, path = value.partition("=")
            if not equals:
                raise ValueError(f"expected NAME=PATH or JSON, not {value!r}")
            return {"name": name, "path": path}
        return known_keys(value.items(), cls.model_fields) if isinstance(value, Mapping) else value


class Scale(BaseModel):
    """A number of replicas, written N, or a range to scale within, written MIN:MAX."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    least: NonNegativeInt = 1
    most: PositiveInt = 1

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        if isinstance(value, Mapping | Scale):
            return value
        if not (match := re.fullmatch(r"(\d+)(?::(\d+))?", str(value).strip())):
            raise ValueError(f"expected N or MIN:MAX, not {value!r}")
        least, most = int(match[1]), int(match[2] or match[1])
        if most < max(least, 1):
            raise ValueError(f"expected MIN <= MAX and 1 <= MAX, not {value!r}")
        return {"least": least, "most": most}

    @model_serializer(when_used="json")
    def _as_written(self) -> str:
        return str(self.most) if self.least == self.most else f"{self.least}:{self.most}"


class PoolOptions(BaseModel):
    """What a prefill or decode pool does differently from the top-level options."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    replicas: Scale = Scale()
    pp: PositiveInt | None = None
    tp: PositiveInt | None = None
    dp: PositiveInt | None = None
    hosts: PositiveInt | None = None
    tpu: str | None = None
    max_num_seqs: PositiveInt | None = None
    max_num_batched_tokens: PositiveInt | None = None
    num_gpu_blocks_override: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        if isinstance(value, str):
            pairs = [item.partition("=") for item in value.split(",") if item.strip()]
            if not all(equals for _, equals, _ in pairs):
                raise ValueError(f"expected key=value pairs with commas between them, not {value!r}")
            return known_keys([(key, setting.strip()) for key, _, setting in pairs], cls.model_fields)
        return known_keys(value.items(), cls.model_fields) if isinstance(value, Mapping) else value

    def overrides(self) -> dict[str, Any]:
        given = self.model_dump(exclude={"replicas"}, exclude_none=True)
        return {_POOL_SHORTHANDS.get(key, key): value for key, value in given.items()}


_POOL_SHORTHANDS = {
    "pp": "pipeline_parallel_size",
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "hosts": "hosts_per_stage",
}


def _read_tenant(value: Any) -> Tenant:
    if isinstance(value, Tenant):
        return value
    if not isinstance(value, Mapping):
        raise ValueError("each entry must have keys, such as `name:`")
    return Tenant(**dict(TenantEntry(**known_keys(value.items(), TenantEntry.model_fields))))


class ServeConfig(EngineOptions):
    """A server with one model. With `models` it has those, and its own keys only speak of the server."""

    models: tuple["ServeConfig", ...] = ()
    tenants: tuple[Annotated[Tenant, BeforeValidator(_read_tenant)], ...] = Field((), max_length=MOST_TENANTS)
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The HTTP port.", ge=1, le=65535)
    grpc_port: int | None = option(None, "The gRPC port. Default: no gRPC.", ge=1, le=65535)
    address: str | None = option(None, "A running Ray cluster to join. Default: start one on this machine.")
    api_key: list[str] = option(
        [], "Keys, of which clients must show one. Default: $VLLM_API_KEY.", repr=False
    )
    require_api_key: bool = option(False, "Don't start without an API key, even on loopback.")
    no_api_key: bool = option(False, "On a Ray cluster, start without an API key even beyond loopback.")
    admin_key: str | None = option(
        None,
        "The key to the routes for adapters, weights, pauses and the profiler, which exist only with one. "
        "Default: $PODLINE_ADMIN_KEY.",
        repr=False,
    )
    database: str | None = option(
        None,
        "Where configs, adapters, usage, responses and batches are kept: postgresql://… or sqlite:///PATH. "
        "Default: $PODLINE_DATABASE, or a file in ~/.local/state/podline.",
        pattern=r"^(postgres(ql)?|sqlite)://",
        repr=False,
    )
    fresh: bool = option(False, "Discard what the database has kept of a run that did not end in order.")
    response_retention: float = option(
        30, "Days for which responses and conversations are kept. With 0, none is.", ge=0, le=3650
    )
    file_store: PathText | None = option(
        None,
        "A folder on the head, or one in gs://, s3:// or az://, for /v1/files. Default: beside the database.",
    )
    otlp_traces_endpoint: str | None = option(
        None, "An OpenTelemetry collector to send traces to, such as grpc://collector:4317.", pattern=r"^\S+$"
    )
    lora_modules: list[LoraModule] = option(
        [], "Adapters to serve, each NAME=PATH or JSON. A path is written as MODEL is."
    )
    replicas: Scale = option(Scale(), "N, or MIN:MAX to scale with the load. MIN may be 0.")
    prefill: PoolOptions | None = option(None, "A pool that runs prompts, such as replicas=1,pp=2,tp=4.")
    decode: PoolOptions | None = option(None, "A pool that generates, such as replicas=1:4,tp=4.")
    prefill_threshold: int = option(
        32, "A prompt goes through the prefill pool if it has more uncached tokens than this.", ge=0
    )
    ingress_replicas: Scale = option(
        Scale(), "Processes that tokenize, route and stream: N, or MIN:MAX to scale with their CPU time."
    )
    routing: str = option("prefix", "prefix or round-robin.", pattern="^(prefix|round-robin)$")
    max_queued_requests: int = option(
        1024, "Sequences that may wait for a slot, for each ingress. Further requests get a 429.", ge=0
    )
    recovery_timeout: PositiveFloat = option(600, "Seconds that a request waits when no replica is ready.")
    drain_timeout: float = option(20, "Seconds for a departing replica's requests to finish on it.", ge=0)
    finish_timeout: float = option(
        3600, "Seconds for requests to finish on a replaced revision that alone can run them.", ge=0
    )
    upscale_delay: float = option(10, "Seconds of high load before a pool or the ingresses grow.", ge=0)
    downscale_delay: float = option(300, "Seconds of low load before a pool or the ingresses shrink.", ge=0)

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        if (self.prefill is None) != (self.decode is None):
            raise ValueError("--prefill and --decode go together")
        if self.prefill and self.replicas != Scale():
            raise ValueError("with --prefill and --decode, give replicas= in each of them, and no --replicas")
        if not self.ingress_replicas.least:
            raise ValueError("--ingress-replicas can't go down to 0")
        if not all(name and name.isprintable() for name in self.names):
            raise ValueError("a model's name must be printable text")
        if self.grpc_port == self.port:
            raise ValueError("--grpc-port and --port must differ")
        if self.admin_key in self.api_key:
            raise ValueError("--admin-key must differ from every --api-key")
        if self.require_api_key and self.no_api_key:
            raise ValueError("--require-api-key and --no-api-key contradict each other")
        return self

    @field_validator("api_key")
    @classmethod
    def _check_api_keys(cls, keys: list[str]) -> list[str]:
        return list(map(_key, keys or [""]))

    @field_validator("admin_key")
    @classmethod
    def _check_admin_key(cls, key: str | None) -> str | None:
        return None if key is None else _key(key)

    @field_validator("file_store")
    @classmethod
    def _check_file_store(cls, place: str | None) -> str | None:
        if place and is_url(place) and place.partition("://")[0] not in SCHEMES:
            raise ValueError(f"must be a folder, or in one of {SCHEME_LIST}")
        return place

    @field_validator("allowed_origins", "allowed_methods", "allowed_headers")
    @classmethod
    def _check_lists(cls, items: list[str]) -> list[str]:
        if broken := [item for item in items if item.lstrip().startswith("[")]:
            raise ValueError(f"{broken[0]!r} is not valid JSON")
        return items

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        names = [module.name for module in self.lora_modules]
        if names and not self.enable_lora:
            raise ValueError("--lora-modules needs --enable-lora")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"--lora-modules has two adapters named {repeated[0]!r}")
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        """A request's `model` must mean one thing."""
        taken: set[str] = set()
        for each in self.models:
            names = {*each.names, *(module.name for module in each.lora_modules)}
            if shared := taken & names:
                raise ValueError(
                    f"Two of `models` answer to {min(shared)!r}. Give each a served-model-name of its own."
                )
            taken |= names
        return self

    @model_validator(mode="after")
    def _check_tenants(self) -> Self:
        if "tenants" in self.model_fields_set and not self.tenants:
            raise ValueError("`tenants` is empty. Leave it out, or give it entries.")
        require_distinct(self.tenants)
        names = [name for each in self.each_model for name in each.names]
        if not any(each.enable_lora for each in self.each_model):  # An adapter may be loaded later.
            for tenant in self.tenants:
                if unknown := set(tenant.models or ()).difference(names):
                    message = (
                        f"The tenant {tenant.name!r} has the model {min(unknown)!r}, which isn't served."
                    )
                    raise ValueError(message + suggest(min(unknown), names))
        return self

    @property
    def each_model(self) -> tuple["ServeConfig", ...]:
        return self.models or (self,)

    @property
    def names(self) -> list[str]:
        """The first is the one by which the server knows the model, whatever else changes."""
        return self.served_model_name or [self.model]

    @property
    def settings(self) -> dict[str, Any]:
        """One model's keys that aren't at their defaults, as JSON. They hold no secret."""
        return self.model_dump(
            mode="json", exclude={"models", "tenants", *OF_THE_SERVER}, exclude_defaults=True
        )

    def with_keys_from(self, environment: Mapping[str, str]) -> Self:
        """The shell that starts a server has an environment of its own, which its ingresses don't see."""
        api_keys = self.api_key or list(filter(None, [key_in(environment, "VLLM_API_KEY")]))
        admin_key = self.admin_key or key_in(environment, "PODLINE_ADMIN_KEY")
        if admin_key in api_keys:
            raise SetupError("The admin key must differ from every API key.")
        database = self.database or environment.get("PODLINE_DATABASE")
        return self.model_copy(update={"api_key": api_keys, "admin_key": admin_key, "database": database})

    def with_private_keys(self) -> Self:
        """For a server whose only client is the process that starts it."""
        keys = {"api_key": [secrets.token_hex(32)], "admin_key": secrets.token_hex(32)}
        return self.model_copy(update=keys | {"tenants": ()})

    @property
    def http_options(self) -> dict[str, Any]:
        """For Ray Serve's proxy."""
        return {"host": self.host, "port": self.port, "keep_alive_timeout_s": KEEP_ALIVE_SECONDS}

    @property
    def controller_options(self) -> dict[str, Any] | None:
        """For Ray Serve. On a cluster, HAProxy reaches only ingresses that listen on all of IPv4."""
        if self.address and self.host != "0.0.0.0":
            return None
        return {"runtime_env": {"env_vars": HAPROXY_ENVIRONMENT}}

    @property
    def grpc_options(self) -> dict[str, Any] | None:
        """For Ray Serve's proxy."""
        servicers = ["podline.cluster.grpc_api.add_servicer"]
        return {"port": self.grpc_port, "grpc_servicer_functions": servicers} if self.grpc_port else None

    def pools(self) -> dict[Role, tuple[EngineOptions, Scale]]:
        """The keys stay behind: only the ingress needs them."""
        shared = self.model_dump(include=set(EngineOptions.model_fields))
        if self.prefill is None or self.decode is None:
            return {Role.BOTH: (EngineOptions(**shared), self.replicas)}
        pools = {Role.PREFILL: self.prefill, Role.DECODE: self.decode}
        return {
            role: (EngineOptions(**shared | pool.overrides()), pool.replicas) for role, pool in pools.items()
        }


def suggest(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" The nearest is {nearest[0]}." if nearest else ""


def known_keys(pairs: Iterable[tuple[Any, Any]], fields: Iterable[str]) -> dict[str, Any]:
    """Keys may be spelled with hyphens or with underscores."""
    values = {}
    for key, value in pairs:
        name = str(key).strip().replace("-", "_")
        if name not in fields:
            spellings = (field.replace("_", "-") for field in fields)
            raise ValueError(f"There is no option {key!r}.{suggest(name.replace('_', '-'), spellings)}")
        if name in values:
            raise ValueError(f"The option {key!r} is given twice.")
        values[name] = value
    return values
