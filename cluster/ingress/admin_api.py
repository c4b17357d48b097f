"""The routes that change the server. They are mounted only with an admin key."""

import codecs
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from podline.cluster.config.serve import AdapterName, PathText
from podline.cluster.ingress.guard import offered_key
from podline.cluster.ingress.keys import Keys
from podline.cluster.ingress.models import Models
from podline.cluster.ingress.overview import describe_config
from podline.cluster.ingress.updates import Files, Uploaded
from podline.cluster.state.calls import Apply, Reply, Undo
from podline.cluster.state.desired import PauseMode
from podline.workers.protocol.admin_tasks import KV_CACHE, WEIGHTS, ProfileTask, StepKind, new_task_id
from podline.workers.protocol.replica_messages import Refusal

_Json = dict[str, Any]
_Handler = Callable[[Any], Awaitable[str | _Json]]


def _absolute(path: str) -> str:
    if not Path(path).is_absolute():
        raise ValueError("must be an absolute path")
    return path


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: AdapterName | None = None


class _Query(_Body):
    """Options that stand in the URL, as they do in vLLM."""


class LoadAdapter(_Body):
    lora_name: AdapterName
    lora_path: PathText
    load_inplace: bool = False
    is_3d_lora_weight: Literal[False] = False


class UnloadAdapter(_Body):
    lora_name: str
    lora_int_id: int | None = None  # As in vLLM, the name decides.


class BeginUpload(_Body):
    timeout: float = Field(600, gt=0)


class Upload(BaseModel, extra="forbid"):
    id: int = Field(gt=0, le=2**62)
    receiver: str = Field(max_length=1024)
    names: str = Field(min_length=1, max_length=64)
    adapter_config: str = Field("", max_length=1 << 18)


class UpdateWeights(_Body):
    path: PathText | None = None
    revision: PathText | None = None
    upload: Upload | None = None
    adapter: AdapterName | None = None
    label: AdapterName | None = None
    timeout: float = Field(600, gt=0)
    hold_timeout: float = Field(120, gt=0)

    @property
    def given(self) -> Files | Uploaded:
        if self.path and not self.upload:
            return Files(self.path, self.revision)
        if self.upload and not (self.path or self.revision):
            return Uploaded(**self.upload.model_dump())
        raise Refusal("'path' is required, unless update_weights has sent arrays in its place.", "path")


class Profile(_Body):
    folder: Annotated[PathText, AfterValidator(_absolute)]
    phases: tuple[StepKind, ...] = Field(tuple(StepKind), min_length=1)
    steps: int = Field(5, ge=1, le=50)
    seconds: float = Field(30, gt=0, le=3600)


class PauseOptions(_Query):
    mode: PauseMode = PauseMode.ABORT
    clear_cache: bool = True
    timeout: float = Field(600, gt=0)


class SleepOptions(_Query):
    level: int = Field(1, ge=0, le=2)
    mode: PauseMode = PauseMode.ABORT
    reset_connector: bool = True
    timeout: float = Field(600, gt=0)


class WakeOptions(_Query):
    tags: list[Literal["weights", "kv_cache", "scheduling"]] | None = None
    timeout: float = Field(600, gt=0)


class AbortRequests(_Body):
    request_ids: list[Annotated[str, Field(max_length=1024)]] | None = Field(None, max_length=65536)


class ResetPrefixCache(_Query):
    reset_running_requests: bool = False
    reset_external: bool = False


class ApplyOptions(BaseModel, extra="forbid"):
    dry_run: bool = False
    folder: PathText | None = None


def mount_admin_routes(app: FastAPI, models: Models, keys: Keys) -> None:
    _mount_config_routes(app, models, keys)

    def route(path: str, options: type[_Body], method: str = "POST") -> Callable[[_Handler], None]:
        def mount(handle: _Handler) -> None:
            async def endpoint(request: Request) -> Response:
                keys.check_admin_key(offered_key(dict(request.scope["headers"])))
                answer = await handle(_parse(options, await request.body(), request.query_params))
                return PlainTextResponse(answer) if isinstance(answer, str) else JSONResponse(answer)

            name = path.rpartition("/")[2]
            app.add_api_route(path, endpoint, methods=[method], name=name, openapi_extra=_openapi(options))

        return mount

    @route("/v1/load_lora_adapter", LoadAdapter)
    async def load_adapter(body: LoadAdapter) -> str:
        updates = models.for_adapter(body.model, body.lora_name).updates
        await updates.load_adapter(body.lora_name, Files(body.lora_path), body.load_inplace)
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    @route("/v1/unload_lora_adapter", UnloadAdapter)
    async def unload_adapter(body: UnloadAdapter) -> str:
        await models.for_admin(body.model, body.lora_name).updates.unload_adapter(body.lora_name)
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."

    @route("/admin/weights", UpdateWeights)
    async def update_weights(body: UpdateWeights) -> _Json:
        given, label = body.given, body.label or ""
        if body.adapter:
            model = models.for_adapter(body.model, body.adapter)
            await model.updates.load_adapter(body.adapter, given, True, label, body.timeout)
            return {"weights_version": model.replicas.desired.weights_version, "replicas_behind": []}
        updates = models.for_admin(body.model).updates
        version, late = await updates.update_weights(given, label, body.timeout, body.hold_timeout)
        return {"weights_version": version, "replicas_behind": late}

    @route("/admin/weights/uploads", BeginUpload)
    async def begin_upload(body: BeginUpload) -> _Json:
        model = models.for_admin(body.model)
        with model.calling(model.replicas.revisions.lead.number):  # This wakes a model that has no replica.
            receiver = await model.updates.choose_receiver(body.timeout)
        holders = [list(map(vars, stage)) for stage in receiver.holders]
        return {"id": new_task_id(), "receiver": receiver.pipeline_name, "holders": holders}

    @route("/admin/profile", Profile)
    async def profile(body: Profile) -> _Json:
        folder = Path(body.folder) / time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        admin = models.for_admin(body.model).admin
        outcomes = await admin.profile(ProfileTask(folder, body.phases, body.steps, body.seconds))
        traces = [
            {"replica": name} | trace._asdict() for name, each in outcomes.items() for trace in each.traces
        ]
        errors = {name: outcome.error for name, outcome in outcomes.items() if outcome.error}
        if errors and not traces:
            replica, error = min(errors.items())
            raise Refusal(f"Replica {replica} can't be profiled: {error}")
        return {"folder": str(folder), "traces": traces, "errors": errors}

    @route("/pause", PauseOptions)
    async def pause(query: PauseOptions) -> _Json:
        await models.for_admin(query.model).admin.pause(query.mode, query.clear_cache, query.timeout)
        return {"status": "paused"}

    @route("/resume", _Query)
    async def resume(query: _Query) -> _Json:
        await models.for_admin(query.model).admin.resume()
        return {"status": "resumed"}

    @route("/is_paused", _Query, "GET")
    async def is_paused(query: _Query) -> _Json:
        return {"is_paused": await models.for_admin(query.model).admin.is_paused()}

    @route("/sleep", SleepOptions)
    async def sleep(query: SleepOptions) -> _Json:
        await models.for_admin(query.model).admin.sleep(
            query.level, query.mode, query.reset_connector, query.timeout
        )
        return {"status": "sleeping", "level": query.level}

    @route("/wake_up", WakeOptions)
    async def wake_up(query: WakeOptions) -> _Json:
        is_awake = await models.for_admin(query.model).admin.wake_up(
            query.tags or (WEIGHTS, KV_CACHE), query.timeout
        )
        return {"status": "awake" if is_awake else "sleeping", "tags": query.tags}

    @route("/is_sleeping", _Query, "GET")
    async def is_sleeping(query: _Query) -> _Json:
        """As in vLLM, a pause counts."""
        return {"is_sleeping": await models.for_admin(query.model).admin.is_paused()}

    @route("/abort_requests", AbortRequests)
    async def abort_requests(body: AbortRequests) -> _Json:
        return {
            "status": "aborted",
            "aborted": await models.for_admin(body.model).admin.abort(body.request_ids),
        }

    @route("/reset_prefix_cache", ResetPrefixCache)
    async def reset_prefix_cache(query: ResetPrefixCache) -> _Json:
        admin = models.for_admin(query.model).admin
        return {"success": await admin.reset_caches(query.reset_running_requests, query.reset_external)}


def _mount_config_routes(app: FastAPI, models: Models, keys: Keys) -> None:
    def answer(reply: Reply) -> Response:
        fields = {"rollout": reply.rollout, "changes": reply.changes, "is_called_off": reply.is_called_off}
        return JSONResponse(fields, reply.status)

    @app.get("/admin/config")
    async def show_config(request: Request) -> Response:
        keys.check_admin_key(offered_key(dict(request.scope["headers"])))
        return JSONResponse(describe_config(*await models.read_config()))

    @app.put("/admin/config", openapi_extra={"requestBody": {"content": {"application/yaml": {}}}})
    async def apply_config(request: Request) -> Response:
        keys.check_admin_key(offered_key(dict(request.scope["headers"])))
        options = validated(lambda: ApplyOptions.model_validate(dict(request.query_params)))
        return answer(
            await models.ask_controller(Apply(await request.body(), options.folder, options.dry_run))
        )

    @app.post("/admin/config/undo")
    async def undo_config(request: Request) -> Response:
        keys.check_admin_key(offered_key(dict(request.scope["headers"])))
        if request.query_params or not _is_blank(await request.body()):
            raise Refusal("This route takes no options. It undoes the last config of all models.")
        return answer(await models.ask_controller(Undo()))


def _is_blank(raw: bytes) -> bool:
    return raw.removeprefix(codecs.BOM_UTF8).translate(None, b" \t\r\n") in (b"", b"{}")


def _parse(options: type[_Body], raw: bytes, query: QueryParams) -> _Body:
    """An option in the wrong place would be dropped, and `/pause` would then abort every request."""
    raw, in_query = raw.removeprefix(codecs.BOM_UTF8), issubclass(options, _Query)
    if in_query and not _is_blank(raw):
        raise Refusal("This route takes its options in the URL, as in /pause?mode=keep, and no body.")
    for key in query:
        if not in_query:
            raise Refusal(f"This route takes its options in its body, and the URL has {key[:100]!r}.")
        if key in options.model_fields.keys() - {"tags"} and len(query.getlist(key)) > 1:
            raise Refusal(f"The URL has {key!r} more than once.", key)
    values = {key: query.getlist(key) if key == "tags" else value for key, value in query.items()}
    return validated(lambda: options.model_validate(values) if in_query else options.model_validate_json(raw))


def validated[Options](validate: Callable[[], Options]) -> Options:
    try:
        return validate()
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")  # Typos first.
        name = str(first["loc"][0])[:100] if first["loc"] else None
        cause = first["msg"].removeprefix("Value error, ")
        raise Refusal(f"{name!r}: {cause}." if name else f"The request's body: {cause}.", name) from None


def _openapi(options: type[_Body]) -> dict[str, Any]:
    schema = _flat_schema(options)
    if issubclass(options, _Query):
        return {
            "parameters": [
                {"name": name, "in": "query", "schema": each} for name, each in schema["properties"].items()
            ]
        }
    return {"requestBody": {"content": {"application/json": {"schema": schema}}}}


def _flat_schema(body: type[_Body]) -> dict[str, Any]:
    """For /docs, where a reference to the schema's own definitions would lead nowhere."""
    schema = body.model_json_schema()
    definitions = schema.pop("$defs", {})
    for field in schema["properties"].values():
        for part in field, field.get("items", {}), *field.get("anyOf", ()):
            if reference := part.pop("$ref", None):
                part.update(definitions[reference.rpartition("/")[2]])
    return schema
