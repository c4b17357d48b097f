"""`podline usage`: tokens by tenant, model and day."""

import json
from typing import Any
from urllib.parse import urlencode

from podline.cluster.cli.remote import call_as_admin, printable, remote_as_admin

_NAMES = "day", "tenant", "model"
_COUNTS = "requests", "input_tokens", "cached_tokens", "output_tokens"


def show_usage(url: str, start: str | None, end: str | None, as_json: bool) -> int:
    query = urlencode({name: day for name, day in {"start": start, "end": end}.items() if day is not None})
    rows = call_as_admin(remote_as_admin(url), "GET", f"/admin/usage?{query}", seconds=60)["data"]
    if as_json:
        print(json.dumps({"data": rows}))
        return 0
    if not rows:
        print("Nothing was used in that time.")
        return 0
    total: dict[str, Any] = {"day": "Total", "tenant": "", "model": ""}
    total |= {name: sum(row[name] for row in rows) for name in _COUNTS}
    table = [[name.replace("_", " ").capitalize() for name in (*_NAMES, *_COUNTS)]]
    table += (
        [*(printable(row[n]) for n in _NAMES), *(f"{row[n]:,}" for n in _COUNTS)] for row in (*rows, total)
    )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    sides = "<" * len(_NAMES) + ">" * len(_COUNTS)
    for line in table:
        print(
            *(f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths, strict=True)),
            sep="  ",
        )
    return 0
