"""What storing responses costs an ingress and the controller, in a database that has many already."""

import argparse
import asyncio
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import psutil
from sqlalchemy import insert

from benchmarks.tools.idle_model import save_idle_model
from benchmarks.tools.server import Server, podline_serve
from podline.cluster.database import schema
from podline.cluster.database.connection import engine_for, url_for
from podline.cluster.state.items import new_key

_AT_ONCE, _TOKENS = 32, 500
_INPUT = " ".join(f"w{number % 200 + 3}" for number in range(250))


def fill(database: str, server: str, count: int) -> str:
    """With responses of about the size of those that are measured. Gives the id of the first."""
    engine, keys = engine_for(url_for(database, "", "")), [new_key() for _ in range(count)]
    row: dict[str, Any] = {"server": server, "tenant": "default", "saved_at": time.time(), "output": b"[]"}
    row |= {"input": json.dumps([{"role": "user", "content": _INPUT}]).encode(), "document": b" " * 1200}
    for some in itertools.batched(keys, 5000):
        with engine.begin() as connection:
            connection.execute(
                insert(schema.responses), [row | {"key": key, "id": f"resp_{key}"} for key in some]
            )
    return f"resp_{keys[0]}"


async def ask(url: str, count: int, options: dict[str, Any]) -> None:
    body, left = {"input": _INPUT, "max_output_tokens": 1, "ignore_eos": True} | options, iter(range(count))

    async def keep_asking(session: aiohttp.ClientSession) -> None:
        for _ in left:
            async with session.post(f"{url}/v1/responses", json=body) as answer:
                if b'"incomplete"' not in (content := await answer.read()):
                    raise SystemExit(f"A request failed: {content[-300:]!r}")

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(keep_asking(session) for _ in range(_AT_ONCE)))


def costs_of(server: Server, count: int, options: dict[str, Any]) -> list[float]:
    """The CPU seconds of the ingress and of the controller, for one request."""
    family = psutil.Process(server.process.pid).children(recursive=True)
    living = [each for each in family if each.status() != psutil.STATUS_ZOMBIE]
    names = ":podline:ingress", ":podline:controller"
    processes = [next(each for each in living if name in " ".join(each.cmdline())) for name in names]
    before = [sum(each.cpu_times()[:2]) for each in processes]
    asyncio.run(ask(server.url, count, options))
    return [
        (sum(each.cpu_times()[:2]) - earlier) / count for each, earlier in zip(processes, before, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", help="An empty one. Default: SQLite, in a temporary folder.")
    parser.add_argument("--stored", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, database = save_idle_model(Path(folder)), arguments.database or f"sqlite:///{folder}/state.db"
        with podline_serve(model, "--database", database) as server:
            oldest = fill(database, f"podline@{urlsplit(server.url).netloc}", arguments.stored)
            stream = {"stream": True, "max_output_tokens": _TOKENS}
            twice = {"input": 2 * [{"role": "user", "content": _INPUT}]}
            # Each with what it is compared with, how many are sent, and what its cost is divided by.
            cases: dict[str, tuple[dict[str, Any], dict[str, Any], int, int]] = {
                "a request": ({}, {}, 1000, 1),
                "with its parent": ({"previous_response_id": oldest}, twice, 1000, 1),
                "a token": (stream, stream, _AT_ONCE, _TOKENS),
                "in the background": (stream | {"background": True}, stream, _AT_ONCE, _TOKENS),
            }
            print(f"{'µs for':18}{'unstored':>9}{'added, in the ingress':>28}{'in the controller':>19}")
            for name, (stored, plain, count, units) in cases.items():
                runs = [
                    [costs_of(server, count, each) for each in (plain | {"store": False}, stored)]
                    for _ in range(arguments.rounds)
                ]
                base = 1e6 * statistics.median(old[0] for old, _ in runs) / units
                own, theirs = (sorted(1e6 * (new[i] - old[i]) / units for old, new in runs) for i in range(2))
                added = f"{statistics.median(own):.0f} ({own[0]:.0f} to {own[-1]:.0f})"
                print(f"{name:18}{base:9.0f}{added:>28}{statistics.median(theirs):19.0f}")


if __name__ == "__main__":
    main()
