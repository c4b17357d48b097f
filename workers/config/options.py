"""The options of one replica. Each field is a flag of `podline serve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from podline.runner.config import LogprobsMode

if TYPE_CHECKING:
    from podline.workers.sources.source import ModelSource

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM takes


def option(default: Any, description: str, **constraints: Any) -> Any:
    return Field(default, description=description, **constraints)


class StructuredOutputs(BaseModel, extra="forbid"):
    """The keys of --structured-outputs-config, but for the two that are also flags."""

    backend: Literal["auto", "xgrammar", "guidance", "outlines"] = "auto"
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    enable_in_reasoning: bool = False


class ReasoningMarkers(BaseModel):
    """The keys of --reasoning-config. An empty one is the reasoning parser's."""

    reasoning_start_str: str = ""
    reasoning_end_str: str = ""


class VllmOptions(BaseModel):
    """vLLM's flags that vLLM itself acts on. They are passed on as they are."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    served_model_name: list[str] = option([], "Names that clients may use for the model. Default: MODEL.")
    tokenizer: str | None = option(None, "A name or folder to take the tokenizer from. Default: MODEL.")
    tokenizer_mode: str = option(
        "auto", "vLLM's kind of tokenizer. auto is hf, or mistral for a model that has only Mistral's files."
    )
    tokenizer_revision: str | None = option(None, "The branch, tag or commit to take the tokenizer from.")
    trust_remote_code: bool = option(
        False, "Run the Python files that come with a tokenizer or image processor."
    )
    chat_template: str | None = option(None, "A Jinja chat template, or a file that holds one.")
    chat_template_content_format: Literal["auto", "string", "openai"] = option(
        "auto", "Whether the template gets a message's content as text or as a list of parts."
    )
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template.")
    response_role: str = option("assistant", "The role of a chat answer.")
    default_chat_template_kwargs: dict[str, Any] | None = option(None, "Variables for the chat template.")
    enable_auto_tool_choice: bool = option(False, "Let the model decide whether to call a tool.")
    tool_call_parser: str | None = option(None, "vLLM's parser for the model's tool calls.")
    tool_parser_plugin: str | None = option(None, "A Python file, on every host, that adds a tool parser.")
    exclude_tools_when_tool_choice_none: bool = option(
        False, "With tool_choice none, leave tools out of the prompt."
    )
    tool_strict_level: Literal["auto", "function", "parameter"] | None = option(
        None, "How much of a tool call a grammar enforces when the tool isn't marked strict."
    )
    reasoning_parser: str | None = option(None, "vLLM's parser for the model's reasoning.")
    reasoning_parser_plugin: str | None = option(
        None, "A Python file, on every host, that adds a reasoning parser."
    )
    reasoning_config: dict[str, Any] | None = option(
        None, "Where a thinking budget starts to count, and what is forced once it is spent."
    )
    reasoning_effort_map: dict[str, Any] | None = option(
        None, "What the template is told for each reasoning_effort."
    )
    structured_outputs_config: dict[str, Any] | None = option(None, "vLLM's grammar backend and its options.")
    enable_prompt_tokens_details: bool = option(False, "Report cached tokens in a response's usage.")
    enable_force_include_usage: bool = option(False, "Report usage in every stream.")
    return_tokens_as_token_ids: bool = option(False, "Spell the tokens in logprobs as token_id:N.")
    allowed_origins: list[str] = option([], "Origins from which browsers may call the server.")
    allowed_methods: list[str] = option([], "Methods that they may use. Default: all.")
    allowed_headers: list[str] = option([], "Headers that they may send. Default: all.")
    allow_credentials: bool = option(False, "Let them send cookies.")
    root_path: str | None = option(None, "The prefix under which a proxy offers the server, such as /llm.")
    disable_fastapi_docs: bool = option(False, "Leave out /docs and /openapi.json.")
    stream_interval: PositiveInt = option(1, "Tokens in each streamed chunk.")
    enable_prefix_caching: bool = option(True, "Reuse the KV pages of prompts that begin alike.")
    enable_chunked_prefill: bool = option(True, "Divide long prompts among steps.")
    async_scheduling: bool = option(True, "Schedule a step before the one before it has finished.")
    scheduling_policy: Literal["fcfs", "priority"] = option("fcfs", "The order in which requests are served.")
    long_prefill_token_threshold: NonNegativeInt = option(0, "The most tokens of one prompt in a step.")
    enable_lora: bool = option(False, "Make room for LoRA adapters.")
    max_loras: PositiveInt = option(1, "Different adapters in one step, for each data-parallel rank.")
    max_lora_rank: int = option(16, f"The highest rank of an adapter: one of {LORA_RANKS}.")
    max_logprobs: NonNegativeInt = option(20, "The most logprobs that a request may ask for at a position.")
    logprobs_mode: LogprobsMode = option(
        "raw_logprobs", "Logprobs or logits, from before or after penalties, temperature and filters."
    )

    @model_validator(mode="before")
    @classmethod
    def _lift_parser_keys(cls, values: Any) -> Any:
        """vLLM would silently prefer the flag, and its front end would not load a plugin named in JSON."""
        if not isinstance(values, dict) or not isinstance(values.get("structured_outputs_config"), dict):
            return values
        rest, lifted = dict(values["structured_outputs_config"]), {}
        for name in "reasoning_parser", "reasoning_parser_plugin":
            if value := rest.pop(name, None):
                if values.get(name) not in (None, value):
                    flag = name.replace("_", "-")
                    raise ValueError(f"{name} in --structured-outputs-config differs from --{flag}")
                lifted[name] = value
        return values | lifted | {"structured_outputs_config": rest}

    @field_validator("structured_outputs_config")
    @classmethod
    def _check_grammar_keys(cls, keys: dict[str, Any] | None) -> dict[str, Any] | None:
        return keys and StructuredOutputs.model_validate(keys).model_dump(exclude_unset=True)

    @field_validator("reasoning_config")
    @classmethod
    def _check_marker_keys(cls, keys: dict[str, Any] | None) -> dict[str, Any] | None:
        if unknown := sorted((keys or {}).keys() - ReasoningMarkers.model_fields):
            raise ValueError(f"{unknown[0]} is not one of {', '.join(ReasoningMarkers.model_fields)}")
        return keys and ReasoningMarkers.model_validate(keys).model_dump(exclude_unset=True)


class EngineOptions(VllmOptions):
    """With the options that Podline acts on. Those that vLLM also has are spelled as in vLLM."""

    model: str = Field(
        description="A Hugging Face name, a folder, or a gs://, s3:// or az:// address.", min_length=1
    )
    revision: str | None = option(None, "The model's branch, tag or commit.")
    download_dir: str | None = option(None, "Where downloads are kept. Default: Hugging Face's cache.")
    load_format: Literal["auto", "safetensors", "dummy"] = option(
        "auto", "dummy makes random weights, and downloads none."
    )
    generation_config: str = option(
        "auto",
        "Where sampling defaults come from: auto (the model's), vllm (none) or a folder.",
        min_length=1,
    )
    override_generation_config: dict[str, Any] | None = option(None, "Sampling defaults of your own.")
    hf_overrides: dict[str, Any] | None = option(None, "Keys that replace those of the model's config.json.")
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "pooling embeds, scores or classifies texts. auto chooses it for a checkpoint that does."
    )
    pooler_config: dict[str, Any] | None = option(
        None,
        'Another pooling than the checkpoint\'s, such as {"pooling_type": "MEAN", "use_activation": false}.',
    )
    enable_request_id_headers: bool = option(False, "X-Request-Id is sent with each response in any case.")
    dtype: Literal["auto", "bfloat16", "float32"] = option(
        "auto", "The type of weights and KV pages. auto is bfloat16."
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2", "int8"] = option(
        "auto", "The type of KV pages. auto is --dtype, and fp8 is fp8_e4m3."
    )
    quantization: Literal["auto", "int8", "fp8", "int4"] = option(
        "auto", "Quantize the layers' weights while loading them. auto keeps the checkpoint's own format."
    )
    quantize_activations: bool = option(
        False, "With 8-bit weights, multiply in 8 bits: int8 is faster on v5e, v5p and v6e, and fp8 on 7x."
    )
    seed: int | None = option(None, "Seeds the seeds that are given to requests without one.")
    max_model_len: PositiveInt | Literal["auto"] | None = option(
        None, "The longest sequence, or auto for the longest that fits. Default: the model's own."
    )
    max_num_seqs: PositiveInt | None = option(
        None, "Running requests for each data-parallel rank. Default: 64, or 256 with --tpu."
    )
    max_num_batched_tokens: PositiveInt | None = option(
        None, "Tokens in a step for each data-parallel rank. Default: 512, or 2048 with --tpu."
    )
    block_size: PositiveInt | None = option(
        None,
        "Tokens in a KV page. Default: 16. On TPUs 128, or more where its page tables need it.",
        multiple_of=16,
    )
    gpu_memory_utilization: float = option(0.9, "The share of free device memory to use.", gt=0, le=1)
    kv_cache_memory_bytes: PositiveInt | None = option(None, "The size of the KV pool on each device.")
    num_gpu_blocks_override: PositiveInt | None = option(None, "The size of the KV pool, in pages.")
    num_gpu_states_override: PositiveInt | None = option(
        None, "A hybrid model's recurrent states, for running requests and for the prefix cache."
    )
    kv_offloading_size: float | None = option(
        None, "GiB of memory, on each host of each stage, that keeps KV pages after the devices have.", ge=0
    )
    kv_offloading_dir: str | None = option(
        None, "A folder or gs:// address that keeps KV pages for all replicas, and over restarts."
    )
    kv_offloading_dir_size: PositiveFloat = option(100, "GiB that --kv-offloading-dir is kept within.")
    pipeline_parallel_size: PositiveInt = option(1, "Stages in a replica.")
    tensor_parallel_size: PositiveInt | None = option(
        None, "Devices that share each weight. Default: 1, or with --tpu a slice's devices divided by dp."
    )
    data_parallel_size: PositiveInt = option(1, "Ranks in a stage's mesh, each with requests of its own.")
    enable_expert_parallel: bool = option(
        False, "Give each device of a stage whole experts, and not a slice of every one."
    )
    hosts_per_stage: PositiveInt | None = option(
        None, "Processes that run a stage's mesh. Default: 1, or with --tpu a slice's hosts."
    )
    tpu: str | None = option(None, "The type of slice to reserve for stages, such as v6e-16.")
    speculative_config: dict[str, Any] | None = option(
        None, 'A drafter, such as {"method": "ngram", "num_speculative_tokens": 3}.'
    )
    allowed_media_domains: list[str] = option([], "Hosts that images may be fetched from. Default: none.")
    allowed_local_media_path: str | None = option(
        None, "A folder that file:// URLs of images may point into."
    )
    limit_mm_per_prompt: dict[str, Any] | None = option(None, 'The most images in a request: {"image": N}.')
    mm_processor_kwargs: dict[str, Any] | None = option(None, "Options for the model's image processor.")
    encoder_cache_size: PositiveInt | None = option(
        None, "Image tokens kept for each data-parallel rank. Default: 2048, or 16384 with --tpu."
    )
    enforce_eager: bool = option(False, "Compile each program on first use, and not at start-up.")
    bucket_gap: PositiveInt = option(
        256, "Compiled step sizes double until they are this many tokens apart.", multiple_of=16
    )
    batch_invariant: bool = option(
        False, "On a TPU, give a request the same bits in any batch. A CPU does so anyway."
    )
    enable_return_routed_experts: bool = option(False, "Answers say which experts each token chose.")
    kernels: Literal["auto", "plain"] = option("auto", "The device's own kernels, or plain JAX.")
    compile_cache: str | None = option(
        None, "Where compiled programs are kept. Default: ~/.cache/podline/xla on each host."
    )
    compile_cache_size: PositiveFloat = option(20, "GiB to which the compile cache is pruned.")
    placement_timeout: PositiveFloat = option(
        600,
        "Seconds for a stage's hosts to start. A replica that lacks slices claims them afresh this often.",
    )
    startup_timeout: PositiveFloat = option(3600, "Seconds for a replica to download, load and compile.")
    step_timeout: PositiveFloat = option(300, "Seconds after which a step counts as hung.")
    failure_timeout: float = option(10, "Seconds of silence after which a process counts as lost.", ge=1)
    probe_interval: NonNegativeFloat = option(
        20, "Seconds between a replica's checks of its own numbers. 0 turns them off, also at its start."
    )
    kv_transfer_timeout: PositiveFloat = option(
        30,
        "Seconds for pages to come from another replica or a tier, and for a link to prove itself.",
    )

    @field_validator("compile_cache", "download_dir", "tokenizer")
    @classmethod
    def _check_is_no_url(cls, value: str | None) -> str | None:
        if value and "://" in value:
            raise ValueError("can't be in an object store")
        return value

    @field_validator("kv_offloading_dir")
    @classmethod
    def _make_absolute(cls, value: str | None) -> str | None:
        """Other processes start in other folders."""
        return str(Path(value).expanduser().absolute()) if value and "://" not in value else value

    @property
    def tiers(self) -> int:
        """Below the devices."""
        return bool(self.kv_offloading_size) + bool(self.kv_offloading_dir)

    def find(self, name: str, revision: str | None = None) -> "ModelSource":
        """A model, a draft model or an adapter."""
        from podline.workers.sources.source import ModelSource  # Slow to import, and --help needs none of it.

        return ModelSource.find(name, revision, self.download_dir, self.trust_remote_code)
