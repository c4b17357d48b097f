"""The routes that change the server. They are mounted only with an admin key."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from podline.cluster.config.serve import AdapterName, LoraModule, PathText
from podline.cluster.ingress.admin import Admin
from podline.cluster.ingress.guard import error_response, offered_key
from podline.cluster.ingress.keys import Keys
from podline.workers.protocol.admin_tasks import Phase, ProfileTask
from podline.workers.protocol.replica_messages import Refusal


def _absolute(path: str) -> str:
    if not Path(path).is_absolute():
        raise ValueError("must be an absolute path")
    return path


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class LoadAdapter(_Body):
    lora_name: AdapterName
    lora_path: PathText
    load_inplace: bool = False
    is_3d_lora_weight: Literal[False] = False


class UnloadAdapter(_Body):
    lora_name: str
    lora_int_id: int | None = None  # As in vLLM, the name decides.


class UpdateWeights(_Body):
    path: PathText
    revision: str | None = None
    timeout: float = Field(600, gt=0)
    hold_timeout: float = Field(120, gt=0)


class Profile(_Body):
    folder: Annotated[PathText, AfterValidator(_absolute)]
    phases: tuple[Phase, ...] = Field(tuple(Phase), min_length=1)
    steps: int = Field(5, ge=1, le=50)
    seconds: float = Field(30, gt=0, le=3600)


def mount_admin_routes(app: FastAPI, admin: Admin, keys: Keys) -> None:
    for path, (body, act) in _ROUTES.items():
        schema = {"requestBody": {"content": {"application/json": {"schema": _flat_schema(body)}}}}
        endpoint = _endpoint(admin, keys, body, act)
        app.add_api_route(path, endpoint, methods=["POST"], name=act.__name__[1:], openapi_extra=schema)


def _endpoint(
    admin: Admin,
    keys: Keys,
    body: type[_Body],
    act: Callable[[Admin, Any], Awaitable[Response]],
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            keys.check_admin_key(offered_key(dict(request.scope["headers"])))
            return await act(admin, _parse(body, await request.body()))
        except Refusal as refusal:
            return error_response(refusal)

    return endpoint


def _parse(body: type[_Body], raw: bytes) -> _Body:
    try:
        return body.model_validate_json(raw)
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")  # Typos first.
        name = str(first["loc"][0])[:100] if first["loc"] else None
        cause = first["msg"].removeprefix("Value error, ")
        raise Refusal(f"{name!r}: {cause}." if name else f"The request's body: {cause}.", name) from None


def _flat_schema(body: type[_Body]) -> dict[str, Any]:
    """For /docs, where a reference to the schema's own definitions would lead nowhere."""
    schema = body.model_json_schema()
    definitions = schema.pop("$defs", {})
    for field in schema["properties"].values():
        if reference := field.get("items", {}).get("$ref"):
            field["items"] = definitions[reference.rpartition("/")[2]]
    return schema


async def _load_adapter(admin: Admin, body: LoadAdapter) -> Response:
    await admin.load_adapter(LoraModule(name=body.lora_name, path=body.lora_path), body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def _unload_adapter(admin: Admin, body: UnloadAdapter) -> Response:
    await admin.unload_adapter(body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


async def _update_weights(admin: Admin, body: UpdateWeights) -> Response:
    version, behind = await admin.update_weights(body.path, body.revision, body.timeout, body.hold_timeout)
    return JSONResponse({"weights_version": version, "replicas_behind": behind})


async def _profile(admin: Admin, body: Profile) -> Response:
    folder = Path(body.folder) / time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    outcomes = await admin.profile(ProfileTask(folder, body.phases, body.steps, body.seconds))
    traces = [{"replica": name} | trace._asdict() for name, each in outcomes.items() for trace in each.traces]
    errors = {name: outcome.error for name, outcome in outcomes.items() if outcome.error}
    if errors and not traces:
        replica, error = min(errors.items())
        raise Refusal(f"Replica {replica} can't be profiled: {error}")
    return JSONResponse({"folder": str(folder), "traces": traces, "errors": errors})


_ROUTES: dict[str, tuple[type[_Body], Callable[[Admin, Any], Awaitable[Response]]]] = {
    "/v1/load_lora_adapter": (LoadAdapter, _load_adapter),
    "/v1/unload_lora_adapter": (UnloadAdapter, _unload_adapter),
    "/admin/weights": (UpdateWeights, _update_weights),
    "/admin/profile": (Profile, _profile),
}
