"""`podline apply` and `podline undo`: begin a roll-out, and follow it to its end."""

import os
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from podline.cluster.cli.remote import Refused, Remote, Unreachable, call_as_admin, printable, remote_as_admin
from podline.cluster.config.file import content_of
from podline.runner.errors import SetupError

_POLL_SECONDS = 0.5
_CALL_SECONDS = 660  # The server has ten minutes to find and check a config's files.
_LOST_SECONDS = 120  # for which the server may be out of reach while it rolls


def apply_config(file: Path, url: str, is_dry: bool) -> int:
    content, remote = content_of(file), remote_as_admin(url)
    query = urlencode({"folder": os.getcwd(), "dry_run": is_dry})
    _say(f"Checking {file}")
    return _follow(remote, _call(remote, "PUT", f"/admin/config?{query}", content), is_dry)


def undo_config(url: str) -> int:
    remote = remote_as_admin(url)
    return _follow(remote, _call(remote, "POST", "/admin/config/undo", b""))


def _call(remote: Remote, method: str, path: str, body: bytes) -> dict[str, Any]:
    try:
        return call_as_admin(remote, method, path, body, _CALL_SECONDS)
    except Refused as refusal:
        raise SetupError(f"{refusal}" + "\nNothing has changed." * (refusal.status == 400)) from None


def _follow(remote: Remote, begun: dict[str, Any], is_dry: bool = False) -> int:
    for line in begun["changes"]:
        _say(f"  {line}")
    if (number := begun["rollout"]) is None:
        _say("This was a dry run." if is_dry and begun["changes"] else "The server has this config already.")
        return 0
    said, was_called_off = None, begun.get("is_called_off")
    try:
        while (rollout := _look(remote))["number"] == number and rollout["state"] not in ("done", "undone"):
            news = f"Going back: {rollout['cause']}" if rollout["state"] == "undoing" else rollout["progress"]
            if news and news != said:
                _say(said := news)
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        _say("The roll-out goes on. `podline status` shows it, and `podline undo` calls it off.")
        raise
    if rollout["number"] != number:
        raise SetupError(f"Config {rollout['number']} has taken the place of this one, which was {number}.")
    if rollout["state"] == "undone" and not was_called_off:
        cause = "\n".join(map(printable, rollout["cause"].split("\n")))
        raise SetupError(f"Config {number} did not take, and has been undone. {cause}")
    _say(f"Config {number} has been undone." if was_called_off else f"Config {number} is serving.")
    return 0


def _look(remote: Remote) -> dict[str, Any]:
    deadline = time.monotonic() + _LOST_SECONDS
    while True:
        try:
            return remote.call("GET", "/admin/config")["rollout"]
        except (Unreachable, Refused) as error:
            if time.monotonic() > deadline:
                raise SetupError(f"The roll-out may be going on, but it can't be followed. {error}") from None
        time.sleep(_POLL_SECONDS)


def _say(line: str) -> None:
    print(printable(line), flush=True)
