"""vLLM's AsyncLLM, with the cluster where its engine process would be."""

import asyncio
import copy
import json
import random
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient

from podline.workers.engine.core.executor import PipelineExecutor
from podline.workers.engine.frontend.outputs import OutputQueue
from podline.workers.engine.frontend.screening import check_params
from podline.workers.engine.hooks import hook, require
from podline.workers.engine.multimodal.images import media_keys
from podline.workers.engine.packing import Packer
from podline.workers.protocol.replica_messages import Job, Source

TASKS = ("generate",)
_REPEATED_ARGUMENTS = ("reasoning_ended", "reasoning_parser_kwargs", "prompt_text")


class ClusterCore:
    """What AsyncLLM needs of an engine core."""

    def __init__(self, source: Source, outputs: OutputQueue, seed: int | None) -> None:
        self._source = source
        self._outputs = outputs
        self._packer = Packer()
        self._seeds = random.Random(seed)
        self.engine_ranks_managed = list(range(outputs.engines))
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return TASKS

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        check_params(params := request.sampling_params)
        # With a seed, any replica continues the same text. It isn't negative, since to vLLM -1 means none.
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed % 2**64
        request.sampling_params = copy.copy(params)  # The choices of one request may share `params`.
        request.sampling_params.seed = seed
        if (grammar := params.structured_outputs) and isinstance(grammar.json, dict):
            # As text, since a schema may hold larger numbers than a message can.
            request.sampling_params.structured_outputs = copy.copy(grammar)
            request.sampling_params.structured_outputs.json = json.dumps(grammar.json)
        adapter = None
        if lora := request.lora_request:
            # vLLM's prefix cache goes by name and path, which can both come back with other weights.
            adapter = lora.lora_int_id
            request.lora_request = LoRARequest(lora.lora_name, adapter, lora_path=str(adapter))
        salt, scores = (request.cache_salt, adapter, media_keys(request)), params.prompt_logprobs is not None
        job = Job(
            request.request_id,
            self._packer.pack_request(request),
            request.prompt_token_ids,
            salt,
            scores,
            adapter,
        )
        self._source.submit(job)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        self._source.abort(request_ids)

    async def get_output_async(self) -> EngineCoreOutputs:
        return await self._outputs.get()

    def shutdown(self, timeout: float | None = None) -> None:
        self.resources.stop_requested = True


class ClusterLLM(AsyncLLM):
    def __init__(self, config: VllmConfig, core: ClusterCore) -> None:
        # AsyncLLM takes no core as an argument.
        with mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=core):
            super().__init__(config, PipelineExecutor, log_stats=True, log_requests=False)
        require(self.engine_core is core, "EngineCoreClient.make_async_mp_client")

    @hook(AsyncLLM)
    async def add_request(self, request_id: str, prompt: Any, params: SamplingParams, **options: Any) -> Any:
        """vLLM parses a grammar in order to check it. On the event loop, that would stall every stream."""
        if options.get("data_parallel_rank") is not None:
            raise VLLMValidationError("The header X-data-parallel-rank is not supported.")
        if params.structured_outputs is not None:
            options["prompt_text"], _, _ = extract_prompt_components(self.model_config, prompt)
            wanted = {key: value for key, value in options.items() if key not in _REPEATED_ARGUMENTS}
            process = self.input_processor.process_inputs
            prompt = await asyncio.to_thread(process, request_id, prompt, params, TASKS, **wanted)
        return await super().add_request(request_id, prompt, params, **options)
