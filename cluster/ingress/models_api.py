"""The routes that list models, each as far as the caller's tenant may use it."""

from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from podline.cluster.ingress.condition import Described
from podline.cluster.ingress.model import ServedModel
from podline.cluster.ingress.models import Models
from podline.cluster.ingress.overview import describe_for_tenant
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.replica_messages import Refusal


def mount_model_routes(app: FastAPI, models: Models) -> None:
    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        served = [each for each in models.served.values() if each.answering_to(None)]
        cards = [card for each in served for card in await _cards(models, each, request.state.tenant)]
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str, request: Request) -> Response:
        tenant = request.state.tenant
        for card in await _cards(models, models.named_for(tenant, name), tenant):
            if card["id"] == name:
                return JSONResponse(card)
        raise models.unknown(name, with_cause=False)


async def own_cluster(models: Models, tenant: Tenant, only: str | None) -> Described:
    """/cluster, for a tenant that may not see the whole server."""
    served = [models.named_for(tenant, only)] if only else list(models.served.values())
    views = {
        cards[0]["id"]: each.replicas for each in served if (cards := await _cards(models, each, tenant))
    }
    if not views:
        raise Refusal(f"The tenant {tenant.name!r} has no model to show.", status=403)
    return describe_for_tenant(tenant.name, views)


async def _cards(models: Models, model: ServedModel, tenant: Tenant) -> list[dict[str, Any]]:
    return [card for card in await model.lead.cards() if models.allows(tenant, card["id"])]
