"""The flags of `vllm serve` 0.36 that are not settings here. Each is translated, ignored with a notice, or refused.

A flag is refused if answers or safety would differ without it. In the lists, `name` is a switch, `name=` takes a value,
and `name=*` takes several.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from pagemill.server.flags.remarks import Given, Remarks
from pagemill.server.settings import MAX_DRAFTS, Object, Words

Takes = Literal["nothing", "value", "list"]
# A translation calls this with a reason, to tell the operator that a flag or a part of it is ignored.
Ignore = Callable[[str], None]
# A translation returns the settings that a flag's value stands for, if any, or raises a ValueError that says why not.
Translation = Callable[[Any, Ignore], dict[str, Any] | None]

SHORT_FLAGS = {
    "-q": "quantization",
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-n": "nnodes",
    "-r": "node_rank",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-ep": "enable_expert_parallel",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-O": "optimization_level",
}
INTERNAL = "only vLLM's internals are tuned that way"
IGNORED = {
    "reasoning is always split from the answer": "reasoning_parser= enable_reasoning",
    "tools are always on, in the format that the chat template shows": "enable_auto_tool_choice tool_call_parser=",
    "a checkpoint's code is never run": "trust_remote_code code_revision=",
    "replies always have that": "enable_prompt_tokens_details enable_request_id_headers",
    "video and audio are not taken, and images are read in one way": """
        media_io_kwargs= video_pruning_rate= video_pruning_method=""",
    "an image always stays where its message has it": "interleave_mm_strings",
    "every adapter that is loaded waits in host memory, in the model's type": "max_cpu_loras= lora_dtype=",
    "weights are not updated in place, so a trainer has to load LoRA adapters instead": "weight_transfer_config=",
    "a request that needs that gets a 400": """
        trust_request_chat_template enable_prompt_embeds enable_mm_embeds enable_prompt_token_ids
        enable_trace_replay""",
    "a request may always set an image's size, within the server's bounds": "trust_request_mm_kwargs",
    "an adapter is served whole, or refused by name": """
        enable_tower_connector_lora enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
        max_expert_lora_rank= max_lora_cls_labels=""",
    "an idle stream always gets a comment at a fixed interval": "sse_keep_alive_interval=",
    "the vision tower always runs in the model's type": """
        mm_encoder_attn_dtype= mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_path=
        mm_encoder_fp8_scale_save_margin= mm_encoder_fp8_scale_save_every_wrap""",
    "an engine that dies or stalls is always replaced (see --stall-timeout)": """
        enable_fault_tolerance fault_tolerance_config= watchdog_config=""",
    "that is for other model families": """
        cohere_is_reasoning_model cohere_format= enable_flash_late_interaction enable_hc_sp swa_bounded_replay
        sparse_indexer_topk_backend= kda_prefill_backend= kda_decode_backend= engram_config= dcp_q_replicate""",
    "a request's `priority` always counts": "scheduling_policy=",
    "prompts and replies are never logged": "enable_log_outputs enable_log_deltas max_log_len=",
    "the log goes to standard error in one format": "log_config_file= logging_config= log_error_stack",
    "the certificate is read once, at start": "enable_ssl_refresh",
    "clients are not asked for certificates": "ssl_ca_certs=",
    "browsers send a key in a header, and no cookies": "allow_credentials",
    "the limits on a request's head are fixed": "h11_max_incomplete_event_size= h11_max_header_count=",
    "weights are offloaded by --cpu-offload-gb alone": "offload_backend=",
    "KV is offloaded by --kv-offloading-size and --prefix-cache-dir": """
        swap_space= kv_offloading_backend= kv_transfer_config=""",
    "the pool's size is set by --kv-cache-memory-bytes": "num_gpu_blocks_override=",
    "those routes, traces and metrics are not offered": """
        enable_sleep_mode enable_tokenizer_info_endpoint enable_server_load_tracking enable_offline_docs
        otlp_traces_endpoint= collect_detailed_traces=* kv_events_config= kv_cache_metrics kv_cache_metrics_sample=
        cudagraph_metrics enable_mfu_metrics enable_per_request_metrics show_hidden_metrics_for_version=
        custom_histogram_buckets= enable_layerwise_nvtx_tracing enable_logging_iteration_details
        aggregate_engine_logging fingerprint_mode= fingerprint_value= enable_scale_out mm_tensor_refs_config=
        per_request_spec_decode_metrics= ec_events_config= sleep_mode_backend= sleep_mode_offload_cudagraph
        sleep_preserve_parameter_names=* enable_nccl_comm_suspend ray_workers_use_nsight jit_monitor_mode=
        jit_monitor_verbose""",
    INTERNAL: """
        compilation_config= optimization_level= performance_mode= additional_config= kernel_config= model_impl=
        cudagraph_capture_sizes=* cuda_graph_sizes=* max_cudagraph_capture_size= max_seq_len_to_capture=
        attention_backend= attention_config= moe_backend= linear_backend= gdn_prefill_backend= disable_cascade_attn
        enable_flashinfer_autotune disable_sliding_window guided_decoding_backend= use_fp64_gumbel ir_op_priority=
        monokernel endpoint_plugin_stop_timeout=

        mamba_cache_mode= mamba_block_size= mamba_backend= mamba_config= enable_mamba_cache_stochastic_rounding
        mamba_cache_philox_rounds= enable_mamba_shared_prefix_checkpoint use_replayssm replayssm_buffer_len=
        block_size= prefix_caching_hash_algo= prefix_match_unit= prefix_cache_retention_interval=
        disable_hybrid_kv_cache_manager kv_sharing_fast_prefill calculate_kv_scales enable_cumem_allocator
        use_v2_block_manager mamba_ssu_algorithm= mamba_prefill_backend= enable_extensible_kv_cache

        async_scheduling stream_interval= scheduler_cls= num_scheduler_steps= scheduler_delay_factor= preemption_mode=
        max_num_partial_prefills= max_long_partial_prefills= long_prefill_token_threshold= max_num_scheduled_tokens=
        scheduler_reserve_full_isl prefill_schedule_interval= watermark= ngram_prompt_lookup_max=
        ngram_prompt_lookup_min= fully_sharded_loras specialize_active_lora lora_split_k_reduction=
        async_scheduling_depth= long_prefill_token_threshold_adaptive pp_microbatch_min_tokens= enable_prefill_hold
        prefill_hold_ttft_weight= prefill_hold_max_wait= cache_aware_admission_window= cache_aware_admission_threshold=
        max_num_inflight_kv_loads= max_async_kv_loads_per_step=

        distributed_executor_backend= distributed_timeout_seconds= disable_custom_all_reduce enable_expert_parallel
        enable_ep_weight_filter all2all_backend= enable_eplb eplb_config= expert_placement_strategy= enable_dbo
        ubatch_size= dbo_decode_token_threshold= dbo_prefill_token_threshold= decode_context_parallel_size=
        data_parallel_backend= data_parallel_size_local= data_parallel_address= data_parallel_rpc_port=
        disable_nccl_for_dp_synchronization master_addr= master_port= numa_bind numa_bind_nodes=* numa_bind_cpus=*
        api_server_count= renderer_num_workers= tokenizer_pool_size= disable_frontend_multiprocessing
        cpu_distributed_timeout_seconds= all2all_timeout_seconds= dcp_comm_backend= dcp_kv_cache_interleave_size=
        cp_kv_cache_interleave_size= dbo_schedule= dp_sync_interval= enable_elastic_ep elastic_ep_max_dp_size=
        enable_batch_sharded_sampling enable_shm_tensor_arena data_parallel_coordinator_startup_timeout_seconds=
        data_parallel_supervisor_port= dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s=
        dp_supervisor_probe_failure_threshold=

        safetensors_load_strategy= model_loader_extra_config= max_parallel_loading_workers= ignore_patterns=*
        use_tqdm_on_load allow_deprecated_quantization fail_on_environ_validation safetensors_prefetch_num_threads=
        safetensors_prefetch_block_size= release_weight_page_cache pt_load_map_location= shuffle_safetensors_files
        model_share_config= cpu_offload_params=* offload_params=* offload_group_size= offload_num_in_group=
        offload_prefetch_step=

        mm_encoder_tp_mode= mm_encoder_attn_backend= mm_processor_cache_type= mm_processor_cache_gb=
        mm_shm_cache_max_object_size_mb= disable_mm_preprocessor_cache skip_mm_profiling disable_chunked_mm_input
        mm_hasher_algorithm= mm_shm_cache_buffer_name= mm_tensor_ipc= mm_processor_device= mm_ipc_gpu_memory_gb=
        mm_device_do_normalize encoder_cache_size= ec_manager_config= ec_transfer_config=""",
}
# The keys are the reasons for refusal. The values listed after a `=` match pagemill's behaviour, so they are only
# ignored.
REFUSED = {
    "for more GPUs, use --tensor-parallel-size or --replicas": """
        pipeline_parallel_size=1 prefill_context_parallel_size=1""",
    "several machines are joined by --replicas and --ray-address": """
        nnodes=1 node_rank=0 headless data_parallel_rank= data_parallel_start_rank=0 data_parallel_hybrid_lb
        data_parallel_external_lb data_parallel_multi_port_external_lb headless_client_handshake_address=""",
    "the GPU is chosen by CUDA_VISIBLE_DEVICES": "device_ids=",
    "models only generate text here": """
        task=auto,generate runner=auto,generate convert=auto,none pooler_config= diffusion_config= mm_encoder_only""",
    "the state's type is set by --mamba-ssm-cache-dtype": "mamba_cache_dtype=auto,float32",
    "weights are quantised by --quantization alone": "quantization_config=",
    "every layer keeps its KV in the same type": "kv_cache_dtype_skip_layers=*",
    "the config is the model's own config.json, with what --hf-overrides lays over it": """
        rope_scaling= rope_theta= hf_config_path= config_format=auto,hf""",
    "a request picks its adapter, and all of that is used": "default_mm_loras= lora_target_modules=*",
    "the server answers as soon as it has started": "checkpoint_prepare_on_startup",
    "an effort that the chat template rejects becomes the nearest that it takes": "reasoning_effort_map=",
    "disabled thinking always turns reasoning off": "anthropic_disabled_thinking_effort=auto,none",
    "a request's `strict` and `tool_choice` decide what is enforced": "tool_strict_level=auto",
    "the size of a text to tokenise is limited by --max-body-bytes": "max_tokenize_tokens=",
    "text goes through the model's own tokenizer": "tokenizer_mode=auto,hf,slow skip_tokenizer_init tokens_only",
    "a message's text parts are joined with nothing between them": "chat_template_content_format=auto,openai",
    "a request's tools are always in its prompt": "exclude_tools_when_tool_choice_none",
    "replies have one form": """
        response_role=assistant reasoning_config= enable_return_routed_experts return_sampling_mask
        watermark_config= aux_output_config=""",
    "each request asks for that itself": "return_tokens_as_token_ids enable_force_include_usage masked_token_ids=*",
    "no plug-in or tool is run by the server": """
        middleware=* logits_processors=* io_processor_plugin= tool_parser_plugin= reasoning_parser_plugin= tool_server=
        worker_cls=auto worker_extension_cls= model_class_overrides=""",
    "TLS has Python's default ciphers, and checks no client. Put a proxy in front": "ssl_cert_reqs=0 ssl_ciphers=",
    "the server speaks HTTP on a TCP port": "uds= grpc grpc_port=",
}


@dataclass(frozen=True)
class Flag:
    takes: Takes
    translation: Translation


def translate(name: str, value: Any, place: str, remarks: Remarks) -> Given:
    """Returns the settings that one of vLLM's flags translates to."""
    flag = FLAGS[name]
    if value is None:
        return {}
    if flag.takes == "nothing":
        value = is_on(value)
        if value is None:
            remarks.mistakes.append(f"{place} should be true or false.")
            return {}
    try:
        settings = flag.translation(value, lambda why: remarks.ignore(place, why)) or {}
    except ValidationError as error:
        remarks.mistakes.append(f"{place} should {error.errors()[0]['msg'].partition('should ')[2]}.")
    except ValueError as error:
        remarks.mistakes.append(f"{place} cannot be honoured: {error}.")
    else:
        return {name: (value, place) for name, value in settings.items()}
    return {}


def is_on(value: Any) -> bool | None:
    """Parses a boolean, and returns None if the value is not one."""
    with contextlib.suppress(ValidationError):
        return TypeAdapter(bool).validate_python(value)
    return None


def _ignore(why: str, harmless: list[str], value: Any, ignore: Ignore) -> None:
    ignore(why)


def _refuse(why: str, harmless: list[str], value: Any, ignore: Ignore) -> None:
    if value is not False and str(value) not in ("", "None", "{}", "[]", *harmless):
        raise ValueError(why)
    ignore("pagemill already works that way")


def _speculative_config(value: Any, ignore: Ignore) -> dict[str, Any]:
    """Translates --speculative-config.

    Speculation never changes the output, so an unsupported method gets a notice instead of an error.
    """
    config = dict(TypeAdapter(Object).validate_python(value))
    if config.get("rejection_sample_method") == "synthetic":
        raise ValueError("a draft is accepted only if the model would have written it")
    method, settings = str(config.pop("method", config.get("model"))), dict[str, Any]()
    if (count := config.pop("num_speculative_tokens", None)) is not None:
        settings |= _spec_tokens(count, ignore)
    settings |= _spec_method(method, ignore)
    if settings.get("speculation") == "dflash" and (model := config.pop("model", None)):
        revision = config.pop("revision", None)
        settings["draft_model"] = f"{model}@{revision}" if revision else model
    if config and "speculation" in settings:
        ignore(f"its {', '.join(config)} (the method, a drafter and the number of tokens are honoured)")
    return settings


def _spec_method(method: Any, ignore: Ignore) -> dict[str, Any]:
    if "dflash" in str(method).lower():
        return {"speculation": "dflash"}
    if str(method).endswith("mtp") or "ngram" in str(method):
        return {"speculation": "mtp" if method.endswith("mtp") else "ngram"}
    ignore("its method is not offered, so drafts come from the MTP head or from n-grams")
    return {}


def _spec_model(name: Any, ignore: Ignore) -> dict[str, Any]:
    """As in vLLM, the drafter's name tells its kind."""
    if "dflash" in str(name).lower():
        return {"draft_model": name}
    ignore("its name does not say DFlash, which is the only kind of drafter that is offered (see --draft-model)")
    return {}


def _spec_tokens(value: Any, ignore: Ignore) -> dict[str, Any]:
    if (count := TypeAdapter(int).validate_python(value)) > MAX_DRAFTS:
        ignore(f"a step has {MAX_DRAFTS} drafts at most, which is what is used")
    return {"num_speculative_tokens": min(count, MAX_DRAFTS)}


def _profiler_config(value: Any, ignore: Ignore) -> dict[str, Any]:
    if folder := TypeAdapter(Object).validate_python(value).get("torch_profiler_dir"):
        return {"profile_dir": folder}
    ignore("only torch's profiler is offered (see --profile-dir)")
    return {}


def _uvicorn_log_level(value: Any, ignore: Ignore) -> dict[str, Any]:
    levels: Any = Literal["trace", "debug", "info", "warning", "error", "critical"]
    quiet = TypeAdapter(levels).validate_python(value) in ("warning", "error", "critical")
    return {"disable_uvicorn_access_log": True} if quiet else {}


def _cors_list(value: Any, ignore: Ignore) -> None:
    why = "an allowed origin may use every method and header"
    if "*" not in TypeAdapter(Words).validate_python(value):
        raise ValueError(why)
    ignore(why)


def _structured_outputs_config(value: Any, ignore: Ignore) -> None:
    config = TypeAdapter(Object).validate_python(value)
    for key in ("disable_additional_properties", "enable_in_reasoning", "reasoning_parser_plugin"):
        if config.get(key):
            raise ValueError(f"its {key} is not offered")
    ignore(INTERNAL)


def _listed(table: dict[str, str], treatment: Callable[..., None]) -> Iterator[tuple[str, Flag]]:
    for why, entries in table.items():
        for entry in entries.split():
            name, equals, values = entry.partition("=")
            takes: Takes = "value" if equals else "nothing"
            if values == "*":
                takes = "list"
            yield name, Flag(takes, partial(treatment, why, values.strip("*").split(",")))


FLAGS = {
    **dict(_listed(IGNORED, _ignore)),
    **dict(_listed(REFUSED, _refuse)),
    "speculative_config": Flag("value", _speculative_config),
    "spec_method": Flag("value", _spec_method),
    **dict.fromkeys(("spec_model", "speculative_model"), Flag("value", _spec_model)),
    "spec_tokens": Flag("value", _spec_tokens),
    "data_parallel_size": Flag("value", lambda value, _: {"replicas": None if str(value) == "1" else value}),
    "device_memory_utilization": Flag("value", lambda value, _: {"gpu_memory_utilization": value}),
    "max_num_active_seqs": Flag("value", lambda value, _: {"max_num_seqs": value}),
    "max_num_queued_reqs": Flag("value", lambda value, _: {"max_queued_requests": value}),
    "max_num_queued_tokens": Flag("value", lambda value, _: {"max_queued_tokens": value}),
    "profiler_config": Flag("value", _profiler_config),
    "uvicorn_log_level": Flag("value", _uvicorn_log_level),
    "disable_log_requests": Flag("nothing", lambda on, _: {"enable_log_requests": False} if on else {}),
    "allowed_methods": Flag("value", _cors_list),
    "allowed_headers": Flag("value", _cors_list),
    "structured_outputs_config": Flag("value", _structured_outputs_config),
}
