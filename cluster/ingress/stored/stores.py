"""All that one ingress has for stored objects."""

import asyncio
import contextlib
from collections.abc import Callable

from starlette.types import ASGIApp

from podline.cluster.ingress.models import Models
from podline.cluster.ingress.stored.batches_api import batch_routes
from podline.cluster.ingress.stored.link import StorageLink
from podline.cluster.ingress.stored.responses import Responses
from podline.cluster.ingress.stored.responses_api import response_routes
from podline.cluster.ingress.stored.streams import Streams
from podline.cluster.ingress.stored.worker import Worker


class Stores:
    def __init__(
        self,
        ingress_id: str,
        app: ASGIApp,
        models: Models,
        keeps_responses: bool,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._storage = storage = StorageLink(models.ask_controller)
        self._streams = Streams(storage, is_stopping)
        self._worker = Worker(ingress_id, app, storage, models.keys.named, is_stopping)
        self.responses = Responses(storage, self._streams, keeps_responses, self._worker.look_for_work)
        self.routes = response_routes(storage, self.responses, self._streams) + batch_routes(storage)

    async def run(self) -> None:
        with contextlib.closing(self._storage):
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self._streams.run())
                loops.create_task(self._worker.run())
