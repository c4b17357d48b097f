"""Reads what the routes of stored objects are sent: bodies, ids and the options of lists."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct
from starlette.requests import Request
from starlette.responses import Response

from podline.cluster.state.items import fields_of, is_id
from podline.cluster.state.storage_calls import Paging
from podline.workers.protocol.replica_messages import Refusal

_Key = Annotated[str, Meta(max_length=64)]
_Value = Annotated[str, Meta(max_length=512)]
Metadata = Annotated[dict[_Key, _Value], Meta(max_length=16)]


class Options(Struct, forbid_unknown_fields=True):
    pass


class Including(Options):
    """Stored items come back with all that they have, so there is nothing to add."""

    include: list[str] = []


class Listing(Options):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"

    @property
    def paging(self) -> Paging:
        after = None if self.after is None else checked_id(self.after, "after")
        return Paging(after, self.limit, self.order == "asc")


class ItemListing(Listing):
    include: list[str] = []


def read_fields(body: bytes) -> dict[str, Raw]:
    try:
        return fields_of(body.decode("utf-8-sig"))
    except msgspec.ValidationError:
        raise Refusal("The request's body must be a JSON object.") from None
    except (ValueError, RecursionError) as error:
        if name := _field_with_surrogate(body):
            raise Refusal(f"{name!r} has a lone surrogate, which is half of a character.", name) from None
        raise Refusal(f"The request's body is not valid JSON: {error}") from None


def _field_with_surrogate(body: bytes) -> str | None:
    """Python's own reader takes those."""
    try:
        for name, value in json.loads(body).items():
            json.dumps([name, value], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return name[:100].encode(errors="replace").decode()
    except (ValueError, RecursionError, AttributeError):
        pass
    return None


def as_options[Kind: Struct](fields: Mapping[str, Raw], kind: type[Kind]) -> Kind:
    known = kind.__struct_fields__
    wanted = fields if issubclass(kind, Options) else {name: fields[name] for name in known if name in fields}
    try:
        return msgspec.json.decode(msgspec.json.encode(wanted), type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise _refusal(error) from None


async def body_of[Kind: Options](request: Request, kind: type[Kind]) -> Kind:
    return as_options(read_fields(await request.body() or b"{}"), kind)


def query_of[Kind: Options](request: Request, kind: type[Kind]) -> Kind:
    given: dict[str, Any] = dict(request.query_params)
    for name in given.keys() & {"include", "include[]"}:
        given["include"] = [given.pop(name)]
    return converted(given, kind)


def converted[Kind: Options](texts: Mapping[str, Any], kind: type[Kind]) -> Kind:
    try:
        return msgspec.convert(texts, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _refusal(error) from None


def _refusal(error: msgspec.ValidationError) -> Refusal:
    problem, _, place = str(error)[:500].partition(" - at ")
    name = place.rpartition("`$.")[2].rstrip("`") or None
    return Refusal(f"{name!r}: {problem}." if name else f"{problem}.", name)


def checked_id(text: str, parameter: str | None = None) -> str:
    if not is_id(text):
        raise Refusal(f"Nothing has the id {text[:256]!r}.", parameter, status=404)
    return text


def tenant_and_ids(request: Request) -> tuple[Any, ...]:
    """With which most calls begin."""
    return request.state.tenant.name, *map(checked_id, request.path_params.values())


def as_json(document: bytes) -> Response:
    return Response(document, media_type="application/json")
