"""A real front end with no cluster behind it. A script stands where the replicas would."""

import asyncio
import contextlib
import functools
import json
import time
from typing import NamedTuple

import httpx
import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.runner.batching.plan import Logprobs
from podline.workers.engine.frontend.app import build_front_end
from podline.workers.engine.frontend.fields.rules import Object, Requires
from podline.workers.engine.frontend.outputs import OutputQueue
from podline.workers.protocol.codec import Codec
from podline.workers.protocol.replica_messages import Made, Refusal
from podline.workers.protocol.work import Finish, Outputs, Remark, Work
from support.models import save_tiny_model

CONTEXT = 4096
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# It shows all that it is given.
TEMPLATE = (
    "<s>{% if tools %}{{ tools | tojson }}{% endif %}{% if documents %}{{ documents | tojson }}{% endif %}"
    "{{ reasoning_effort }}{{ enable_thinking }}{{ thinking }}{{ mood }}"
    "{% for m in messages %}<turn>{{ m.role }}{% if m.role == 'developer' %}!{% endif %}"
    "{% for key in m if m[key] and key not in ('role', 'content') %} {{ m[key] | tojson }}{% endfor %}"
    "{{ '\n' }}{{ m.content }}</turn>{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def byte_tokenizer(markers=MARKERS):
    """A token for each byte and each marker. It puts <s> before a text."""
    core = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</turn>", "<turn>"])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</turn>"
    )
    tokenizer.add_tokens(markers)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def objects_of(rule):
    """The rules for objects within a rule, at any depth."""
    if isinstance(rule, Object):
        yield rule
    inner = [*getattr(rule, "fields", {}).values(), *getattr(rule, "rules", {}).values()]
    for each in [*inner, rule.rule] if isinstance(rule, Requires) else inner:
        yield from objects_of(each)


def as_received(job):
    """Its work, as a replica reads it from a link."""
    codec = Codec(Work)
    return codec.decode(codec.encode(job.work()))


def deliver(queue, tokens_by_job, logprobs=None, columns=0, **remark):
    """One step's outputs, as the router passes them on. `tokens_by_job` has a pair for each row."""
    said = Remark(**remark) if any(value is not None for value in remark.values()) else None
    rows = [Made(job, row, list(tokens), columns, said) for row, (job, tokens) in enumerate(tokens_by_job)]
    table = np.array([[each.row, columns, len(each.tokens), *each.tokens] for each in rows], np.int32)
    remarks = {each.row: said for each in rows if said}
    queue.deliver(0, Outputs(time.monotonic(), 0, table, remarks, logprobs), rows)


class Answer(NamedTuple):
    status: int
    text: str
    requests: list  # vLLM's, for each sequence
    works: list  # what a replica was sent for each

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.text.split("\n") if line.startswith("data: {")]


class ScriptedFrontEnd:
    def __init__(self, runner, settings):
        self._runner, self._outputs, self._playing = runner, OutputQueue(1), set()
        spec = Pools.of(parse_config(settings)).generating
        self._front = runner.run(build_front_end(spec, self, self._outputs))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
        self.app, self.processor = self._front.app, self._front.llm.output_processor
        core, self._requests = self._front.llm.engine_core, []
        core.add_request_async = functools.partial(self._note, core.add_request_async)

    async def _note(self, add, request):
        self._requests.append(request)
        await add(request)

    def submit(self, job):
        if self._refusal:
            raise ValueError(self._refusal)
        self._works.append(work := as_received(job))
        self._playing.add(asyncio.create_task(self._play(job, work)))

    def abort(self, request_ids):
        return []

    async def _play(self, job, work):
        if work.pooling:
            vector = np.array([1, len(work.prompt)], np.float32)
            return deliver(self._outputs, [(job, [])], finish=Finish.STOP, vector=vector)
        for token in self._tokens[len(job.earlier_output) :]:
            self._deliver(job, token, work.logprobs, None)
            for _ in range(10):
                await asyncio.sleep(0)
        return self._deliver(job, self._last, work.logprobs, self._reason)

    def _deliver(self, job, token, columns, reason):
        ids = [token, token, self.tokenizer.eos_token_id, *range(columns)][:columns]
        values = [-1.0, *range(-1, -columns, -1)]
        logprobs = Logprobs(np.array([[ids]]), np.array([[values]]), np.array([[1]])) if columns else None
        deliver(self._outputs, [(job, [token])], logprobs, columns, finish=reason)

    def run(self, work, says):
        """For work that calls `app` itself."""
        self._script(says)
        self._runner.run(asyncio.wait_for(work, 60))
        while self._playing:
            self._playing.pop().cancel()

    def _script(self, says, is_cut_off=False, refusal=None):
        self._tokens = self.tokenizer.encode(says, add_special_tokens=False)
        self._requests, self._works, self._refusal = [], [], refusal
        self._last = self._tokens.pop() if is_cut_off else self.tokenizer.eos_token_id
        self._reason = Finish.LENGTH if is_cut_off else Finish.STOP

    def post(self, path, body, says="Hi", is_cut_off=False, refusal=None):
        self._script(says, is_cut_off, refusal)
        try:
            raw, _ = self._front.screen("POST", path, json.dumps(body).encode())
        except Refusal as refusal:
            return Answer(refusal.status, str(refusal), [], [])
        response = self._runner.run(asyncio.wait_for(self._send(path, raw), 60))
        return Answer(response.status_code, response.text, self._requests, self._works)

    async def _send(self, path, raw):
        transport = httpx.ASGITransport(self._front.app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            response = await client.post(path, content=raw, headers={"content-type": "application/json"})
        await asyncio.gather(*self._playing)
        self._playing.clear()
        return response

    def prompt(self, path, body):
        answer = self.post(path, body)
        assert answer.status == 200, answer.text
        return self.tokenizer.decode(answer.works[0].prompt.tolist())


@contextlib.contextmanager
def scripted_front_end(folder, **settings):
    save_tiny_model(folder, max_position_embeddings=CONTEXT, bos_token_id=256, eos_token_id=257)
    byte_tokenizer().save_pretrained(folder)
    with front_end_of(folder, **settings) as front_end:
        yield front_end


@contextlib.contextmanager
def front_end_of(folder, **settings):
    with asyncio.Runner() as runner:
        yield ScriptedFrontEnd(runner, {"model": str(folder), "served_model_name": "tiny"} | settings)
