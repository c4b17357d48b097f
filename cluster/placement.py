"""Decides where each host of each stage runs, and holds those places for as long as a pipeline lives."""

import contextlib
from collections.abc import Iterator

from podline.workers.blueprint import Blueprint
from podline.workers.messages import HostId
from podline.workers.pipeline import Seat


@contextlib.contextmanager
def reserve(blueprint: Blueprint) -> Iterator[dict[HostId, Seat]]:
    yield dict.fromkeys(blueprint.hosts, Seat({"scheduling_strategy": "SPREAD"}))
