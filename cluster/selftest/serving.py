"""Serves the seeded model over the reserved hosts, and compares its answers with one device's.

The engines and the ingress run in the command's process, so a server that the cluster has is left alone.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from httpx import ASGITransport, AsyncClient
from prometheus_client.parser import text_string_to_metric_families

from podline.cluster.config.pools import Pools
from podline.cluster.config.revision import Recipe
from podline.cluster.config.serve import ServeConfig
from podline.cluster.ingress.server import IngressServer
from podline.cluster.replica.link_server import STATUS_SECONDS
from podline.cluster.replica.supervisor import Supervisor
from podline.cluster.selftest.model import VOCABULARY
from podline.cluster.selftest.report import Finding
from podline.cluster.state.records import Record
from podline.cluster.state.registry import Registry
from podline.kernels.backend import Backend
from podline.runner.batching.plan import Admission, NewPages, PlannedRows, Sampling, StepPlan
from podline.runner.config import Limits, StageConfig
from podline.runner.errors import SetupError
from podline.runner.sharding import make_mesh, zeros
from podline.runner.stage import Stage
from podline.workers.config.replica_spec import ReplicaSpec, Role
from podline.workers.driver.pipeline import Placement
from podline.workers.protocol.stage_messages import HostId

Placements = Mapping[Role, dict[HostId, Placement]]

_PROMPT_LENGTHS, _ANSWER_TOKENS = (150, 3, 70, 40), 16
_TOLERANCE = 0.15  # in a logprob. Rounding to 16 bits moves it by hundredths, and a wrong shard by about 1.
_LONGEST = 256
_POLL_SECONDS = 0.1


def check_serving(config: ServeConfig, pools: Pools, placements: Placements, seconds: float) -> Finding:
    random, ranks = np.random.default_rng(0), max(spec.last.dp for spec in pools.specs.values())
    prompts = [random.integers(VOCABULARY, size=length).tolist() for length in _PROMPT_LENGTHS * ranks]
    registry = Registry(f"selftest-{uuid.uuid4().hex}")
    local = config.model_copy(
        update={"model": str(pools.generating.source.folder()), "served_model_name": ["selftest"]}
    )
    recipe = Recipe.of(local, Pools.of(local)).numbered(1)
    with contextlib.ExitStack() as running:
        running.callback(registry.clear)
        registry.list_fixed([recipe])
        supervisors = []
        for role, spec in pools.specs.items():
            held = contextlib.nullcontext(placements[role])
            record = Record(role, role, model=recipe.name, build=recipe.build)
            supervisors.append(Supervisor(record, spec, registry, 0, recipe.base, lambda *_, held=held: held))
            running.callback(supervisors[-1].drain, 0)
        try:
            for supervisor in supervisors:
                supervisor.first_start.result(seconds)
            choices = asyncio.run(asyncio.wait_for(_ask(config, pools, registry, prompts), seconds))
        except (SetupError, TimeoutError) as error:
            states = "; ".join(f"{record.id}: {record.detail}" for record in registry.read() if record.role)
            return Finding("serving", False, str(error) or f"no answer within {seconds:g} s ({states})")
    gap, tokens = _largest_gap(pools.generating, prompts, choices), _ANSWER_TOKENS * len(prompts)
    detail = f"{tokens} tokens, whose logprobs are within {gap:.3f} of one device's ({_TOLERANCE} is allowed)"
    return Finding("serving", bool(gap <= _TOLERANCE), detail, {"largest_gap": gap})


async def _ask(config: ServeConfig, pools: Pools, registry: Registry, prompts: list[list[int]]) -> list[Any]:
    config = config.with_private_keys()  # The shell's keys are meant for a real server.
    ingress = await IngressServer.start("ingress", config, registry)
    (model,) = ingress.models.served.values()
    transport, headers = ASGITransport(ingress.app), {"Authorization": f"Bearer {config.api_key[0]}"}

    async def complete(prompt: list[int]) -> Any:
        options = {"max_tokens": _ANSWER_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        answer = await client.post(
            "/v1/completions", json=options | {"prompt": prompt, "return_token_ids": True}
        )
        if not answer.is_success:
            raise SetupError(f"a request got {answer.status_code}: {answer.text}")
        return answer.json()["choices"][0]

    try:
        async with AsyncClient(transport=transport, base_url="http://selftest", headers=headers) as client:
            while len(model.replicas.connected) < len(pools.specs) or not ingress.healthy:
                await asyncio.sleep(_POLL_SECONDS)
            choices = await asyncio.gather(*map(complete, prompts))
            await _require_no_recovery(client, Role.PREFILL in pools.specs)
            return choices
    finally:
        await ingress.close()


async def _require_no_recovery(client: AsyncClient, has_pools: bool) -> None:
    """The answers would be right even if a replica had been rebuilt, or no page had arrived."""
    await asyncio.sleep(2 * STATUS_SECONDS)
    for replica in (await client.get("/cluster")).json()["replicas"]:
        if replica["epoch"]:
            raise SetupError(f"the {replica['role']} replica had to be rebuilt")
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    totals = {family.name: sum(sample.value for sample in family.samples) for family in families}
    if has_pools and (totals["podline:kv_transfer_fallbacks"] or not totals["podline:kv_transfer_bytes"]):
        raise SetupError("the pages of some prompts did not reach the decode pool")


def _largest_gap(spec: ReplicaSpec, prompts: list[list[int]], choices: list[Any]) -> float:
    """One CPU device scores the served tokens, with the plain kernels. Each must also be about its best."""
    model, limits = spec.last.model, Limits(1, _LONGEST, _LONGEST, max_logprobs=1)
    config = StageConfig(model, range(model.layers), limits, "float32")
    stage = Stage(config, make_mesh(jax.devices("cpu")[:1], 1, 1), Backend.PLAIN, spec.source.checkpoint())
    stage.allocate(1 + limits.pages_per_slot)
    pages, gaps = NewPages(0, 0, 0, list(range(1, 1 + limits.pages_per_slot))), []
    bucket = stage.buckets.all()[0]._replace(rehearsal=False)
    for prompt, choice in zip(prompts, choices, strict=True):
        tokens = np.array(prompt + choice["token_ids"], np.int32)
        request = Admission(0, tokens, len(tokens), Sampling(score_prompt=True))
        plan = StepPlan(0, PlannedRows.of([(0, 0, len(tokens), 0, 0)]), (request,), (pages,))
        tensors = stage.forward(plan, bucket, zeros(stage.describe_inflow(bucket)))
        scores = stage.sample(plan, bucket, tensors, None)[1].wait().scores
        own, best = np.concatenate([each.logprobs.values for each in scores])[-_ANSWER_TOKENS:].T
        gaps += [np.abs(own - choice["logprobs"]["token_logprobs"]), (best - own) / 2]
    return float(np.nan_to_num(gaps, nan=99).max())
