"""The status page. Its files hold nothing of the server's, and so need no key."""

from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {"/": _FOLDER / "index.html"} | {
    f"/static/{path.name}": path for path in sorted(_FOLDER.glob("static/*")) if path.suffix in _TYPES
}
_HEADERS = {
    # With no trusted types, the browser refuses to parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # An upgrade mustn't leave a browser with a mix of old and new modules.
}

# The empty one is --root-path without a slash at its end, which the router redirects.
PAGE_ROUTES = ("", *_FILES)


def mount_status_page(app: FastAPI) -> None:
    for route, path in _FILES.items():
        app.add_route(route, _serving(path), methods=["GET"], include_in_schema=False)


@cache
def _serving(path: Path) -> Callable[[Request], Awaitable[Response]]:
    content = path.read_bytes()

    async def serve(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[path.suffix])

    return serve
