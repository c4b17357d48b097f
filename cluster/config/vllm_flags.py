"""Every flag of `vllm serve` that is not one of ours by the same name, and what becomes of it.

A test fails if an upgrade of vLLM brings a flag that is nowhere here. docs/vllm.md is made from this file.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Synonym(NamedTuple):
    """A flag that is honoured as one of ours. Several can fill one object."""

    ours: str
    convert: Callable[[Any], Any] = lambda value: value


SYNONYMS = {
    "api_server_count": Synonym("ingress_replicas"),
    "language_model_only": Synonym("limit_mm_per_prompt", lambda on: {"image": 0} if on else {}),
    "shutdown_timeout": Synonym("drain_timeout"),
    "spec_method": Synonym("speculative_config", lambda method: {"method": method}),
    "spec_model": Synonym("speculative_config", lambda model: {"model": model}),
    "spec_tokens": Synonym("speculative_config", lambda count: {"num_speculative_tokens": count}),
}

# vLLM's other ways of writing values of our flags.
SPELLINGS: dict[str, dict[Any, Any]] = {
    "dtype": {"float": "float32"},
    "load_format": dict.fromkeys(("hf", "fastsafetensors", "runai_streamer", "instanttensor"), "safetensors"),
    "max_model_len": {-1: "auto"},
    "quantization": {"None": "auto", "": "auto"},
}


def _by_flag(table: dict[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in table.items() for name in names.split()}


# None of these can change an answer. Start-up names those that were given.
WITHOUT_EFFECT = _by_flag(
    {
        "Podline's stages have kernels and compiled programs of their own.": """
            compilation_config cudagraph_capture_sizes max_cudagraph_capture_size optimization_level
            performance_mode kernel_config ir_op_priority enable_flashinfer_autotune monokernel moe_backend
            linear_backend sparse_indexer_topk_backend gdn_prefill_backend kda_prefill_backend
            kda_decode_backend enable_cumem_allocator use_fp64_gumbel enable_flash_late_interaction
            kv_sharing_fast_prefill swa_bounded_replay enable_extensible_kv_cache
            disable_hybrid_kv_cache_manager lora_split_k_reduction specialize_active_lora fully_sharded_loras
            max_cpu_loras enable_lora_embedding_modules
        """,
        "Ray starts and places the processes, and JAX connects them.": """
            distributed_executor_backend data_parallel_backend distributed_timeout_seconds
            cpu_distributed_timeout_seconds numa_bind numa_bind_nodes numa_bind_cpus all2all_backend
            enable_dbo ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
            dp_sync_interval disable_nccl_for_dp_synchronization disable_custom_all_reduce
            enable_shm_tensor_arena enable_hc_sp enable_batch_sharded_sampling enable_ep_weight_filter
            enable_eplb eplb_config expert_placement_strategy ray_workers_use_nsight renderer_num_workers
            enable_fault_tolerance fault_tolerance_config watchdog_config
        """,
        "/inference/v1/generate is always there.": "enable_scale_out",
        "/sleep is there with --admin-key.": "enable_sleep_mode",
        "Each host reads its own shards, all at the same time.": """
            safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
            model_loader_extra_config ignore_patterns use_tqdm_on_load pt_load_map_location
            shuffle_safetensors_files max_parallel_loading_workers allow_deprecated_quantization
        """,
        "Podline logs no requests and no statistics. /metrics is always there.": """
            disable_log_stats aggregate_engine_logging enable_log_requests enable_log_outputs
            enable_log_deltas max_log_len log_error_stack uvicorn_log_level disable_uvicorn_access_log
            disable_access_log_for_endpoints logging_config log_level enable_logging_iteration_details
            cudagraph_metrics enable_layerwise_nvtx_tracing jit_monitor_mode jit_monitor_verbose
            fail_on_environ_validation
        """,
        "Podline sets up the scheduler and its caches itself.": """
            prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit
            pp_microbatch_min_tokens long_prefill_token_threshold_adaptive scheduler_reserve_full_isl
            watermark prefill_schedule_interval cache_aware_admission_window cache_aware_admission_threshold
            async_scheduling_depth max_num_inflight_kv_loads max_async_kv_loads_per_step
            disable_chunked_mm_input
        """,
        "Images have one way to the first stage, and one cache there.": """
            mm_processor_cache_gb mm_processor_cache_type mm_hasher_algorithm mm_shm_cache_max_object_size_mb
            mm_shm_cache_buffer_name mm_encoder_tp_mode mm_encoder_attn_backend skip_mm_profiling
            mm_tensor_ipc mm_processor_device mm_ipc_gpu_memory_gb mm_device_do_normalize
        """,
    }
)

# Each with what to do instead. One that is given vLLM's own default is let through.
REFUSED = _by_flag(
    {
        "Leave it out. Podline chooses its own attention kernel, or plain JAX with --kernels plain.": """
            attention_backend attention_config
        """,
        "Weights stay on the devices. For more room, use more stages (-pp) or --quantization int8.": """
            cpu_offload_gb cpu_offload_params offload_backend offload_group_size offload_num_in_group
            offload_prefetch_step offload_params
        """,
        "Leave it out. --kv-offloading-size and --kv-offloading-dir need no backend.": """
            kv_offloading_backend
        """,
        "Start one server for the whole Ray cluster, with --address, --hosts-per-stage and --replicas.": """
            headless headless_client_handshake_address master_addr master_port nnodes node_rank device_ids
            data_parallel_rank data_parallel_start_rank data_parallel_size_local data_parallel_address
            data_parallel_rpc_port data_parallel_coordinator_startup_timeout_seconds data_parallel_hybrid_lb
            data_parallel_external_lb data_parallel_multi_port_external_lb data_parallel_supervisor_port
            dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold
            enable_elastic_ep elastic_ep_max_dp_size
        """,
        "A sequence is not divided among devices. Use -tp, -dp or -pp.": """
            decode_context_parallel_size prefill_context_parallel_size dcp_comm_backend dcp_q_replicate
            dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
        """,
        "Use --prefill and --decode, between which Podline routes and moves pages itself.": """
            kv_transfer_config kv_events_config ec_transfer_config ec_events_config ec_manager_config
            tokens_only mm_tensor_refs_config mm_encoder_only
        """,
        "Put a proxy or load balancer in front of the server, and set it there.": """
            ssl_keyfile ssl_certfile ssl_ca_certs enable_ssl_refresh ssl_cert_reqs ssl_ciphers uds middleware
            h11_max_incomplete_event_size h11_max_header_count sse_keep_alive_interval
        """,
        "Use --grpc-port.": "grpc",
        "Set HF_TOKEN where the server, or Ray, is started.": "hf_token",
        "Use --max-num-seqs, --max-num-batched-tokens and --max-queued-requests.": """
            max_num_scheduled_tokens max_num_active_seqs max_num_queued_reqs max_num_queued_tokens
            max_tokenize_tokens
        """,
        "Change the model's config.json with --hf-overrides, and choose its files with --revision.": """
            hf_config_path config_format code_revision disable_sliding_window
        """,
        "Use --quantization and --kv-cache-dtype, which apply to all layers.": """
            quantization_config kv_cache_dtype_skip_layers mm_encoder_attn_dtype mm_encoder_fp8_scale_path
            mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin
        """,
        "Leave it out. An adapter is applied whole, in --dtype, to the text layers outside experts.": """
            lora_dtype lora_target_modules max_expert_lora_rank enable_tower_connector_lora default_mm_loras
            enable_mixed_moe_lora_format enable_moe_shared_loras max_lora_cls_labels
        """,
        "Use --admin-key, whose routes update weights and take profiles.": """
            weight_transfer_config profiler_config sleep_mode_backend
            sleep_mode_offload_cudagraph sleep_preserve_parameter_names enable_nccl_comm_suspend
            checkpoint_prepare_on_startup
        """,
        "Leave it out, and read /metrics or /cluster.": """
            collect_detailed_traces show_hidden_metrics_for_version kv_cache_metrics
            kv_cache_metrics_sample custom_histogram_buckets enable_mfu_metrics
            per_request_spec_decode_metrics enable_per_request_metrics enable_server_load_tracking
        """,
        "Leave it out. With --runner pooling a model embeds, and as a classifier it scores.": "convert",
        "Leave it out. Podline reads text and images, with the families that it has.": """
            diffusion_config engram_config enable_prompt_embeds enable_mm_embeds
            skip_tokenizer_init media_io_kwargs trust_request_mm_kwargs interleave_mm_strings
            video_pruning_rate video_pruning_method mamba_backend mamba_ssu_algorithm mamba_prefill_backend
            enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds mamba_cache_dtype
            mamba_ssm_cache_dtype mamba_block_size enable_mamba_shared_prefix_checkpoint replayssm_buffer_len
            use_replayssm
        """,
        "Leave it out. Podline runs none of vLLM's models, workers or their plugins.": """
            model_impl model_class_overrides worker_cls worker_extension_cls scheduler_cls io_processor_plugin
            additional_config
        """,
        "Leave it out. Tokens are steered by a request's options, such as logit_bias.": """
            logits_processors masked_token_ids watermark_config enable_trace_replay
        """,
        "Leave it out. The API has no such route or field here.": """
            return_sampling_mask aux_output_config tool_server
            enable_offline_docs enable_tokenizer_info_endpoint cohere_is_reasoning_model cohere_format
            fingerprint_mode fingerprint_value anthropic_disabled_thinking_effort
        """,
    }
)

# Values of refused flags that ask for what happens anyway.
HARMLESS = {("convert", "none"), ("config_format", "hf"), ("model_impl", "vllm")}
