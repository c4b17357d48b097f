"""The routes that say what tenants have used."""

import asyncio
from collections.abc import Iterable
from datetime import date, timedelta

import msgspec
from fastapi import FastAPI
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from podline.cluster.ingress.admin_api import validated
from podline.cluster.ingress.guard import offered_key
from podline.cluster.ingress.keys import Keys
from podline.cluster.ingress.ledger import RECENT_DAYS, Ledger, today
from podline.cluster.state.usage import UsageRow
from podline.workers.protocol.replica_messages import Refusal

_SPAN = timedelta(RECENT_DAYS - 1)


class Period(BaseModel, extra="forbid"):
    start: date | None = None
    end: date | None = Field(None, ge=date.min + _SPAN)


def mount_usage_routes(app: FastAPI, ledger: Ledger, keys: Keys) -> None:
    @app.get("/usage")
    async def recent_usage(request: Request) -> Response:
        if request.query_params:
            raise Refusal(f"This route takes no options, and gives the last {RECENT_DAYS} days.")
        tenant, rows = request.state.tenant, await ledger.recent()
        shown = rows if tenant.monitors else (row for row in rows if row.tenant == tenant.name)
        return await asyncio.to_thread(_answer, shown, today() - _SPAN, today())

    async def all_usage(request: Request) -> Response:
        keys.check_admin_key(offered_key(dict(request.scope["headers"])))
        period = validated(lambda: Period.model_validate(dict(request.query_params)))
        end = period.end or today()
        if (start := period.start or end - _SPAN) > end:
            raise Refusal(f"'start' is {start}, which is after the last day, {end}.", "start")
        return await asyncio.to_thread(_answer, await ledger.read(start, end), start, end)

    if keys.has_admin_key:
        app.get("/admin/usage")(all_usage)


def _answer(rows: Iterable[UsageRow], start: date, end: date) -> Response:
    data = [{key: value for key, value in row._asdict().items() if value != ""} for row in rows]
    body = {"data": data, "start": start, "end": end}
    return Response(msgspec.json.encode(body), media_type="application/json")
