"""Hands each request to the front end of the model that it names."""

import codecs
import re
from typing import TYPE_CHECKING, Any

import msgspec
from starlette.routing import get_route_path
from starlette.types import Receive, Scope, Send

from podline.cluster.ingress.guard import BODY, INSIDE, REFUSAL, offered_key, read_body
from podline.cluster.ingress.keys import Keys
from podline.cluster.ingress.model import ServedModel
from podline.cluster.ingress.models import Models, generates
from podline.workers.protocol.replica_messages import Refusal

if TYPE_CHECKING:
    from podline.workers.engine.frontend.app import FrontEnd

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class _Named(msgspec.Struct):
    model: Any = None


class Switch:
    """The ingress's ASGI application. Any front end can answer what is for no model, and refuse a request."""

    def __init__(self, models: Models, keys: Keys) -> None:
        self._models, self._keys = models, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in "startup", "shutdown":
                await send({"type": f"{(await receive())['type']}.complete"})
            return
        front_end = self._any_front_end()
        if root_path := front_end.app.root_path:
            scope["root_path"] = root_path
        if scope["type"] == "http" and front_end.screen.names_model(
            scope["method"], path := get_route_path(scope)
        ):
            try:
                model, revisions, name = await self._find(scope, receive, path)
            except Refusal as refusal:  # The guard sends it, with the headers and in the shape of any other.
                scope.setdefault("state", {})[REFUSAL] = refusal
            else:
                number = model.replicas.choose(revisions)
                if inside := scope.get("state", {}).get(INSIDE):
                    inside.weights = model.weights_of(number, name)
                with model.calling(number) as chosen:
                    await chosen.app(scope, receive, send)
                return
        await front_end.app(scope, receive, send)

    def _any_front_end(self) -> "FrontEnd":
        models = self._models.served.values()
        return next((each for each in models if each.replicas.revisions.open), next(iter(models))).lead

    async def _find(
        self, scope: Scope, receive: Receive, path: str
    ) -> tuple[ServedModel, list[int], str | None]:
        models, inside = self._models, scope.get("state", {}).get(INSIDE)
        only = (
            next(iter(models.served.values()))
            if len(models.catalog.listings) == len(models.served) == 1
            else None
        )
        if (
            only
            and not (inside or self._keys.restricts_models)
            and len(revisions := only.answering_to(None)) == 1
        ):
            return only, revisions, None
        headers = dict(scope["headers"])
        tenant = inside.tenant if inside else self._keys.check_key(offered_key(headers))
        scope.setdefault("state", {})[BODY] = body = await read_body(receive, headers)
        if name := _model_in(body):
            model = models.named_for(tenant, name)
            return model, model.answering_to(name), name
        serving = models.lone(lambda each: each.lead.screen.runs_model("POST", path), tenant)
        if lone := serving or models.lone(generates, tenant) or models.lone(lambda _: True, tenant):
            return lone, lone.answering_to(None), None
        if tenant.models is not None:
            raise Refusal("'model' must name one of those that /v1/models lists.", "model")
        raise Refusal("No model is available.", status=503)


def _model_in(body: bytes) -> str | None:
    """It skips over the rest, which only the model's own front end can judge."""
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            name = msgspec.json.decode(body, type=_Named).model
        except msgspec.DecodeError:  # It refuses a lone surrogate, to which a front end has its own answer.
            # What takes its place is no ASCII, or another key could come to read as `model`.
            name = msgspec.json.decode(_SURROGATE.sub(rb"\\uff", body), type=_Named).model
    except msgspec.ValidationError:
        raise Refusal("The request's body must be a JSON object.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The request's body is not valid JSON: {error}") from None
    if not isinstance(name, str | None):
        raise Refusal("'model' must be a model's name.", "model")
    return name
