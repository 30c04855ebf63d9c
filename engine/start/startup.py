"""The startup sequence: device, kernels, weights, autotuning, pool and CUDA graphs, in that order."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import torch

from pagemill.engine import memory, sizing
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.vision import read_vision
from pagemill.engine.distributed import start_ranks
from pagemill.engine.errors import StartupError, TooLittleMemory
from pagemill.engine.executor import Executor
from pagemill.engine.ipc.messages import EngineInfo
from pagemill.engine.model import Model, load_model
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.tp_group import SINGLE_RANK, TpGroup
from pagemill.engine.notices import Notices
from pagemill.engine.offloading import start_offloading
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.graphs import CudaCapture
from pagemill.engine.runner.runner import Runner
from pagemill.engine.start import agreement, warmup
from pagemill.engine.start.fit import fit_to_gpu
from pagemill.engine.start.preflight import choose_device
from pagemill.engine.transfer import one_thread
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.reference import ReferenceKernels
from pagemill.scheduler.plan import SchedulerConfig


def start_executor(options: EngineOptions, on_lost: Callable[[str], object] | None = None) -> Executor:
    """Starts an executor on one rank or on several.

    `on_lost` is called from another thread, with the cause, if a rank's process ends.
    """
    if options.tensor_parallel_size == 1:
        return start(options)
    return start_ranks(options, start, choose_device(options.device, options.kernels).type, on_lost)


def start(options: EngineOptions, tp_group: TpGroup = SINGLE_RANK) -> Executor:
    """Runs one rank's startup. Every rank runs this at the same time."""
    config, notices = read_config(options.folder, options.hf_overrides), Notices()
    config = replace(config, vision=read_vision(options, notices.warnings.append))
    device = choose_device(options.device, options.kernels)
    try:
        # The self-test's references do many small CPU operations, and torch's threads ignore a container's CPU quota.
        with one_thread() if device.type == "cuda" else nullcontext():
            return _start(options, config, device, notices, tp_group)
    except torch.OutOfMemoryError:
        remedy = "Free it, lower --max-num-batched-tokens and --max-num-seqs, or use --quantization."
        raise TooLittleMemory(f"Too little memory on the GPU. {remedy}") from None


def _start(
    options: EngineOptions, config: ModelConfig, device: torch.device, notices: Notices, tp_group: TpGroup
) -> Executor:
    on_gpu = device.type == "cuda"
    dtype = choose_dtype(options, device)
    kernels = choose_kernels(options, device, notices)
    agreement.require_same(tp_group, "dtype and kernels", f"{dtype}, {kernels.name}", "Name --dtype and --kernels.")
    # Bandwidth is measured before the weights are loaded, so that its buffer does not add to their peak.
    bandwidth = _bandwidth(kernels, device)
    notices.end_phase("device")
    fit = fit_to_gpu(options, config, dtype, device, tp_group) if on_gpu else None
    if fit:
        options = fit.options
        notices.warnings += fit.notices()
    elif options.cpu_offload_gb:
        options = replace(options, cpu_offload_gb=None)
        notices.warnings.append("--cpu-offload-gb is ignored, since the model runs on the CPU.")
    model = load_model(options, config, kernels, dtype, device, notices.warnings.extend, tp_group.shard)
    drafts = model.drafts
    notices.end_phase("weights")

    def pool_bytes(reserve: int) -> int:
        return min(tp_group.each(memory.pool_bytes(device, options, reserve)))

    defaults = sizing.defaults_for(min(tp_group.each(torch.cuda.mem_get_info(device)[1])) if on_gpu else None)
    room = pool_bytes(reserve=0)
    layout = sizing.choose_layout(model.config, options, dtype.itemsize, drafts, defaults, room)
    limits = sizing.scheduler_config(config, options, layout, drafts, defaults, room)
    token_count = min(options.token_count or config.vocab_size, config.vocab_size)

    def runner_for(model: Model, blocks: int, graph_tokens: int = 0) -> Runner:
        pool = memory.make_pool(layout, blocks, dtype, device)
        return model.with_group(tp_group).runner(kernels, pool, limits, token_count, graph_tokens)

    graphs = on_gpu and not options.enforce_eager
    if on_gpu and kernels.name != "torch":
        from pagemill.engine.tuning.tune import tune

        alone = model.with_group(tp_group.without_collectives())
        with agreement.rank_0_first(tp_group):
            graphs = tune(cast(Any, kernels), alone, layout, limits, graphs, notices)
        agreement.agree_on_eager_attention(tp_group, kernels)
    graph_safe = on_gpu and all(tp_group.each(kernels.graph_safe))
    graphs = graph_safe and all(tp_group.each(graphs))
    graph_tokens = reserve = 0
    if on_gpu:
        # The profile run uses a pool of one block. The real pool gets the memory that the largest step leaves.
        warmup.visit_kernels(runner_for(model.abridged(), 1))
        if graphs and not options.deterministic:
            graph_tokens = max(tp_group.each(warmup.host_bound_tokens(runner_for(model, 1))))
        reserve = _step_bytes(runner_for(model, 1, graph_tokens), graphs)
        model = _with_affordable_images(model, options, limits, pool_bytes(reserve), notices)
        config = replace(config, vision=model.config.vision)
        notices.end_phase("profile run")
    reserve += sizing.image_bytes(config.vision, limits, device.type, dtype.itemsize)
    if reserve:
        room = pool_bytes(reserve)
        if fit:
            room = fit.topped_up(room, min(tp_group.each(memory.free_bytes(device))) - reserve, layout)
        limits = sizing.scheduler_config(config, options, layout, drafts, defaults, room)
    host = model.host_weights
    if host and host.prefetcher:
        sparsity = host.sparsity(model.decoder, slowdown=bandwidth / host.link_bandwidth)
        limits = replace(limits, sparsity=tp_group.each(sparsity)[0])
    agreement.require_same(tp_group, "their pools", (layout, limits), "Please report this.")
    runner = runner_for(model, limits.blocks, graph_tokens)
    if graph_safe:
        if graphs:
            capture_graphs(runner, notices)
        # This comes last, because each capture empties torch's cache.
        warmup.claim_step_memory(runner)
        notices.end_phase("graphs")
    if limits.max_length < (options.max_model_len or 0):
        warning = f"The pool holds {limits.max_length} tokens of one sequence, fewer than --max-model-len."
        notices.warnings.append(warning)
    if fit:
        notices.warnings += fit.warnings(limits.max_length, room)
    offloader = start_offloading(options, runner, model.matrices, tp_group, notices)
    tiers = offloader.capacity if offloader else {}

    info = EngineInfo(
        device=device.type,
        device_name=torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()}-thread CPU",
        dtype=str(dtype).removeprefix("torch."),
        kernels=kernels.name,
        speculation=drafts.method,
        adaptive_drafts=limits.adaptive_drafts,
        vocab_size=config.vocab_size,
        weight_bytes=model.nbytes,
        step_bytes=model.decoder.step_bytes,
        pool_blocks=limits.blocks - 1,
        block_bytes=layout.block_bytes,
        block_tokens=BLOCK_TOKENS,
        state_blocks=layout.state_blocks,
        max_model_len=limits.max_length,
        max_num_seqs=limits.slots,
        max_num_batched_tokens=limits.max_step_tokens,
        bandwidth=bandwidth,
        fallbacks=agreement.merged(tp_group, notices.fallbacks),
        warnings=agreement.merged(tp_group, notices.warnings),
        phases=notices.phases,
        autotuning=notices.autotuning,
        quantization=options.quantization,
        host_weight_bytes=host.placement.nbytes if host else 0,
        link_bandwidth=host.link_bandwidth if host else 0,
        ranks=tp_group.shard.size,
        host_cache_bytes=tiers.get("host", 0) * layout.block_bytes,
        disk_cache_bytes=int(options.prefix_cache_size * sizing.GIB) if "disk" in tiers else 0,
        max_loras=model.lora_slots.slots if model.lora_slots else 0,
        max_lora_rank=model.lora_slots.rank if model.lora_slots else 0,
        max_pixels=config.vision.most_pixels if config.vision else 0,
    )
    return Executor(runner, limits, info, model.lora_slots, offloader)


def _step_bytes(runner: Runner, graphs: bool) -> int:
    return warmup.step_memory(runner) + (runner.graph_result_bytes if graphs else 0) + sizing.GPU_MARGIN


def _with_affordable_images(
    model: Model, options: EngineOptions, limits: SchedulerConfig, room: int, notices: Notices
) -> Model:
    if model.tower is None:
        return model
    spec = sizing.affordable_images(model.tower.spec, options, limits, model.dtype.itemsize, room)
    if spec != model.tower.spec:
        notices.warnings.append(
            f"Images are resized to {spec.most_pixels:,} pixels at most, so that they leave the pool its room. "
            "Set max_pixels in --mm-processor-kwargs to choose."
        )
    decoder = replace(model.decoder, config=replace(model.config, vision=spec))
    return replace(model, decoder=decoder, tower=replace(model.tower, spec=spec))


def choose_dtype(options: EngineOptions, device: torch.device) -> torch.dtype:
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return getattr(torch, options.dtype.replace("auto", "float16" if lacks_bfloat16 else "bfloat16"))


def choose_kernels(options: EngineOptions, device: torch.device, notices: Notices) -> Kernels:
    name: str = options.kernels
    if name == "auto":
        name = "triton" if device.type == "cuda" else "cpu"
    if name in ("triton", "plain"):
        try:
            from pagemill.kernels.triton import TritonKernels
        except ImportError as error:
            raise StartupError(f"--kernels {name} needs the triton package ({error}). Leave the flag out.") from None
        kernels = TritonKernels(device, options.deterministic)
        kernels.name = name
        return kernels
    if name == "cpu":
        if device.type != "cpu":
            raise StartupError("--kernels cpu does not run on a GPU. Leave out one of --kernels and --device.")
        from pagemill.kernels.cpu import CpuKernels, Unavailable

        try:
            return CpuKernels(options.deterministic)
        except Unavailable as error:
            notices.warnings.append(f"Running on the slow path, in plain torch. {error}")
    if options.deterministic:
        refusal = "--deterministic needs the triton or cpu kernels, not torch's."
        raise StartupError(" ".join([refusal, *notices.warnings]))
    return ReferenceKernels()


def capture_graphs(runner: Runner, notices: Notices) -> None:
    try:
        runner.capture_graphs(CudaCapture())
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        # A failed capture may also have left NCCL's communicator unusable, so there is no fallback over several ranks.
        if runner.model.tp_group.shard.size > 1:
            raise StartupError(f"CUDA graphs failed over several ranks ({cause}). Pass --enforce-eager.") from None
        notices.fall_back("graphs", f"CUDA graphs failed, so steps are slower: {cause}.")


def _bandwidth(kernels: Kernels, device: torch.device) -> float:
    if kernels.name != "cpu":
        return memory.copy_bandwidth(device)
    from pagemill.kernels.cpu import read_bandwidth

    return read_bandwidth()
