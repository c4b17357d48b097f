"""An ingress's real routes and guard in this process, before an engine that says what it is told to."""

import asyncio
import contextlib

import anthropic
import httpx2
import openai
from transformers import AutoTokenizer

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.config.revision import Revision
from podline.cluster.ingress.guard import Guard
from podline.cluster.ingress.keys import Keys
from podline.cluster.routing.gate import Gate
from podline.cluster.routing.limits import Limits
from podline.cluster.routing.replica_set import ReplicaSet
from podline.workers.engine.frontend.app import build_front_end
from podline.workers.engine.frontend.outputs import OutputQueue
from podline.workers.protocol.work import Finish
from support.front_end import as_received, deliver

KEY, URL = "secret", "http://scripted"


class Scripted:
    """Each sequence gets the tokens of `text`, and then `end` is called with its id."""

    def __init__(self, settings, run):
        config = parse_config(
            settings | {"api_key": [KEY], "served_model_name": ["m"], "max_queued_requests": 8}
        )
        pools, self.run = Pools.of(config), run
        self.tokenizer = AutoTokenizer.from_pretrained(settings["model"])
        self.outputs, self.running, self.works, self._jobs = OutputQueue(1), {}, [], {}
        self.text, self.end = "", self.finish
        self.front = run(build_front_end(pools.generating, self, self.outputs))
        self.gate = Gate(ReplicaSet(Revision(config, pools)), Limits())
        self.front.wrap_routes(lambda routes: Guard(routes, Keys(config), self.gate, self.front.screen))
        transport = httpx2.ASGITransport(self.front.app)
        self.http = httpx2.AsyncClient(transport=transport, base_url=URL, headers={"X-Api-Key": KEY})
        options = {"api_key": KEY, "max_retries": 0, "http_client": httpx2.AsyncClient(transport=transport)}
        self.openai = openai.AsyncOpenAI(base_url=f"{URL}/v1", **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url=URL, **options)

    def post(self, path, /, **body):
        return self.run(self.http.post(path, json=body))

    def submit(self, job):
        self.works.append(as_received(job))
        self._jobs[job.id] = job
        self.running[job.id] = asyncio.create_task(self._play(job.id))

    def abort(self, request_ids):
        return [each for each in request_ids if self.running.pop(each, None)]

    def finish(self, request_id):
        self.deliver(request_id, [self.tokenizer.eos_token_id], Finish.STOP)

    def deliver(self, request_id, tokens, finish=None):
        deliver(self.outputs, [(self._jobs[request_id], tokens)], finish=finish)

    async def _play(self, request_id):
        """The last token and the end come together, so that the client has had no time to read the one."""
        for token in self.tokenizer.encode(self.text):
            for _ in range(20):
                await asyncio.sleep(0)
            self.deliver(request_id, [token])
        self.end(request_id)
        self.running.pop(request_id, None)


@contextlib.contextmanager
def scripted(settings):
    with asyncio.Runner() as runner:
        yield Scripted(settings, lambda work: runner.run(asyncio.wait_for(work, 60)))
