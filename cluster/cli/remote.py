"""How a command calls a running server."""

import http.client
import json
import os
import urllib.error
import urllib.request
from typing import Any

from podline.cluster.config.serve import key_in
from podline.runner.errors import SetupError


class Unreachable(SetupError):
    pass


class Refused(SetupError):
    def __init__(self, status: int, reason: str, message: str | None) -> None:
        super().__init__(message or f"The server answered {status} {reason}.")
        self.status, self.reason = status, reason


class Remote:
    def __init__(self, url: str, key: str | None) -> None:
        if key is not None and not (key and key.isprintable()):
            raise SetupError("The key is empty, or holds a control character.")
        self.url, self._key = (url if "://" in url else f"http://{url}").rstrip("/"), key

    def call(self, method: str, path: str, body: bytes | None = None, seconds: float = 10) -> Any:
        try:
            request = urllib.request.Request(self.url + path, body, method=method)
            if self._key:  # The server compares the key's UTF-8, and urllib would send Latin-1.
                request.add_unredirected_header(
                    "Authorization", f"Bearer {self._key}".encode().decode("latin-1")
                )
            with urllib.request.urlopen(request, timeout=seconds) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise Refused(error.code, error.reason, _message_in(error)) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Unreachable(
                f"No Podline server answers at {self.url}: {getattr(error, 'reason', error)}"
            ) from None


def remote_as_admin(url: str) -> Remote:
    if (key := key_in(os.environ, "PODLINE_ADMIN_KEY")) is None:
        raise SetupError("Set PODLINE_ADMIN_KEY to the server's admin key.")
    return Remote(url, key)


def call_as_admin(
    remote: Remote, method: str, path: str, body: bytes | None = None, seconds: float = 10
) -> Any:
    try:
        return remote.call(method, path, body, seconds)
    except Refused as refusal:
        if refusal.status == 404:
            route = path.partition("?")[0].removesuffix("/undo")
            raise SetupError(f"{remote.url} has no {route}. The server needs --admin-key.") from None
        if refusal.status == 401:
            raise SetupError("The server has refused the key in PODLINE_ADMIN_KEY.") from None
        raise


def _message_in(error: urllib.error.HTTPError) -> str | None:
    try:
        return "\n".join(map(printable, json.load(error)["error"]["message"].split("\n")))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def printable(line: str) -> str:
    """A cause can quote a request or a file, which mustn't steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)
