"""From options to a runner that is ready: device, kernels, weights, checks, pool and graphs, in that order."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.vision import read_vision
from pagemill.engine.errors import StartupError, TooLittleMemory
from pagemill.engine.ipc.messages import EngineInfo
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.lora import Bank, padded, targets_of
from pagemill.engine.models.ranks import ALONE, Ranks
from pagemill.engine.models.rotary import rotary_table
from pagemill.engine.models.share import WHOLE, Share
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.split import joined
from pagemill.engine.notices import Notices
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.graphs import CudaCapture
from pagemill.engine.runner.runner import Runner
from pagemill.engine.start import agreement, memory, sizing, warmup
from pagemill.engine.start.preflight import choose_device
from pagemill.engine.start.sizing import GIB
from pagemill.engine.transfer import one_thread
from pagemill.engine.weights import open_weights
from pagemill.engine.weights.adapters import greatest_rank
from pagemill.engine.weights.build import Builder
from pagemill.engine.weights.tower import load_tower
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.reference import ReferenceKernels
from pagemill.scheduler.plan import SchedulerConfig


class Started(NamedTuple):
    runner: Runner
    limits: SchedulerConfig
    info: EngineInfo


def start(options: EngineOptions, ranks: Ranks = ALONE) -> Started:
    """Every rank runs this at the same time."""
    config, notices = read_config(options.folder, options.hf_overrides), Notices()
    config = replace(config, vision=read_vision(options, notices.warnings.append))
    device = choose_device(options.device, options.kernels)
    try:
        # The references do many small operations, and torch's threads take no notice of a container's share of cores.
        with one_thread() if device.type == "cuda" else nullcontext():
            return _start(options, config, device, notices, ranks)
    except torch.OutOfMemoryError:
        raise TooLittleMemory(
            "Too little memory on the GPU. Free it, lower --max-num-batched-tokens and --max-num-seqs, "
            "or use --quantization."
        ) from None


def _start(
    options: EngineOptions, config: ModelConfig, device: torch.device, notices: Notices, ranks: Ranks
) -> Started:
    on_gpu = device.type == "cuda"
    dtype = choose_dtype(options, device)
    kernels = choose_kernels(options, device, notices)
    agreement.require_same(ranks, "dtype and kernels", f"{dtype}, {kernels.name}", "Name --dtype and --kernels.")
    bandwidth = _bandwidth(kernels, device)  # before the weights, so that its buffer does not add to their peak
    notices.end_phase("device")
    model, drafts = load_model(options, config, kernels, dtype, device, notices.warnings.extend, ranks.share)
    notices.end_phase("weights")

    def pool_bytes(reserve: int) -> int:
        return min(ranks.each(memory.pool_bytes(device, options, reserve)))

    defaults = sizing.defaults_for(min(ranks.each(torch.cuda.mem_get_info(device)[1])) if on_gpu else None)
    room = pool_bytes(reserve=0)
    layout = sizing.choose_layout(model.config, options, dtype.itemsize, drafts, defaults, room)
    limits = sizing.scheduler_config(config, options, layout, drafts, defaults, room)
    token_count = min(options.token_count or config.vocab_size, config.vocab_size)

    def runner_for(model: Decoder, blocks: int, graph_tokens: int = 0) -> Runner:
        pool = memory.make_pool(layout, blocks, dtype, device)
        return Runner(joined(model, ranks), kernels, pool, limits, token_count, graph_tokens)

    graphs = on_gpu and not options.enforce_eager
    if on_gpu and kernels.name != "torch":
        from pagemill.engine.tuning.tune import tune

        alone = joined(model, Ranks(Share(0, ranks.share.size)))  # Each rank tunes by itself, with no collective.
        with agreement.rank_0_first(ranks):
            graphs = tune(cast(Any, kernels), alone, layout, limits, graphs, notices)
        agreement.leave_graphs_together(ranks, kernels)
    graph_tokens, reserve, fast = 0, 0, on_gpu and all(ranks.each(kernels.graph_safe))
    graphs = fast and all(ranks.each(graphs))
    if on_gpu:  # rehearse over a pool of one block, and give the real pool what the largest step leaves
        warmup.visit_kernels(runner_for(model.abridged(), 1))
        if graphs and not options.deterministic:
            graph_tokens = max(ranks.each(warmup.host_bound_tokens(runner_for(model, 1))))
        reserve = _step_bytes(runner_for(model, 1, graph_tokens), graphs)
        model = _with_affordable_images(model, options, limits, pool_bytes(reserve), notices)
        config = replace(config, vision=model.config.vision)
        notices.end_phase("rehearsal")
    if reserve := reserve + sizing.image_bytes(config.vision, limits, device.type, dtype.itemsize):
        limits = sizing.scheduler_config(config, options, layout, drafts, defaults, pool_bytes(reserve))
    agreement.require_same(ranks, "their pools", (layout, limits), "Please report this.")
    runner = runner_for(model, limits.blocks, graph_tokens)
    if fast:
        if graphs:
            capture_graphs(runner, notices)
        warmup.claim_step_memory(runner)  # last, because each capture empties torch's cache
        notices.end_phase("graphs")
    if limits.max_length < (options.max_model_len or 0):
        notices.warnings.append(
            f"The pool holds {limits.max_length} tokens of one sequence, fewer than --max-model-len."
        )

    info = EngineInfo(
        device=device.type,
        device_name=torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()}-thread CPU",
        dtype=str(dtype).removeprefix("torch."),
        kernels=kernels.name,
        speculation=drafts,
        adaptive_drafts=limits.adaptive_drafts,
        vocab_size=config.vocab_size,
        weight_bytes=sum(part.nbytes for part in (*model.matrices, model.bank, model.tower) if part),
        step_bytes=model.step_bytes,
        pool_blocks=limits.blocks - 1,
        block_bytes=layout.block_bytes,
        block_tokens=BLOCK_TOKENS,
        state_blocks=layout.state_blocks,
        max_model_len=limits.max_length,
        max_num_seqs=limits.seats,
        max_num_batched_tokens=limits.max_step_tokens,
        bandwidth=bandwidth,
        fallbacks=agreement.merged(ranks, notices.fallbacks),
        warnings=agreement.merged(ranks, notices.warnings),
        phases=notices.phases,
        autotuning=notices.autotuning,
        ranks=ranks.share.size,
        max_pixels=config.vision.most_pixels if config.vision else 0,
    )
    return Started(runner, limits, info)


def _step_bytes(runner: Runner, graphs: bool) -> int:
    return warmup.step_memory(runner) + graphs * runner.graph_result_bytes + sizing.GPU_MARGIN


def _with_affordable_images(
    model: Decoder, options: EngineOptions, limits: SchedulerConfig, room: int, notices: Notices
) -> Decoder:
    if model.tower is None:
        return model
    spec = sizing.affordable_images(model.tower.spec, options, limits, model.dtype.itemsize, room)
    if spec != model.tower.spec:
        notices.warnings.append(
            f"Images are resized to {spec.most_pixels:,} pixels at most, so that they leave the pool its room. "
            "Set max_pixels in --mm-processor-kwargs to choose."
        )
    return replace(model, config=replace(model.config, vision=spec), tower=replace(model.tower, spec=spec))


def choose_dtype(options: EngineOptions, device: torch.device) -> torch.dtype:
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return getattr(torch, options.dtype.replace("auto", "float16" if lacks_bfloat16 else "bfloat16"))


def choose_kernels(options: EngineOptions, device: torch.device, notices: Notices) -> Kernels:
    name = options.kernels if options.kernels != "auto" else "triton" if device.type == "cuda" else "cpu"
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
        raise StartupError(
            " ".join(["--deterministic needs the triton or cpu kernels, not torch's.", *notices.warnings])
        )
    return ReferenceKernels()


def load_model(
    options: EngineOptions,
    config: ModelConfig,
    kernels: Kernels,
    dtype: torch.dtype,
    device: torch.device,
    warn: Callable[[list[str]], object] = lambda warnings: None,
    share: Share = WHOLE,
) -> tuple[Decoder, str]:
    """That share of the model, and where its drafts come from."""
    bank = _bank(options, config, dtype, device, share) if options.enable_lora else None
    rotary = rotary_table(config, sizing.wanted_length(config, options), device)
    dummy = options.load_format == "dummy"
    with open_weights(
        options.folder, config, device=device, dtype=dtype, quantization=options.quantization, dummy=dummy, share=share
    ) as weights:
        needed = weights.nbytes // share.size
        if needed > (free := memory.free_bytes(device)) and device.type != "meta":
            each = " on each rank" * (share.size > 1)
            raise TooLittleMemory(
                f"Too little memory: the weights take {needed / GIB:.1f} GiB{each}, "
                f"and {free / GIB:.1f} GiB are free. Use --quantization int4, more GPUs or a smaller model."
            )
        drafts = sizing.draft_source(options, bool(config.mtp_blocks) and weights.has("mtp.fc"))
        model = Builder(weights.config, weights, kernels, dtype, rotary).decoder(with_mtp=drafts == "mtp")
        warn(weights.passed_over(options.kv_cache_dtype == "fp8"))
    if config.vision:
        model = replace(model, tower=load_tower(options, config.vision, kernels, dtype, rotary))
    return (replace(model, blocks=bank.adapted(model.blocks), bank=bank) if bank else model), drafts


def _bank(options: EngineOptions, config: ModelConfig, dtype: torch.dtype, device: torch.device, share: Share) -> Bank:
    """Before the weights, so that a wrong adapter is refused at once."""
    ranks = [greatest_rank(adapter.folder, targets_of(config)) for adapter in options.adapters]
    slots = options.max_loras or min(len(ranks), sizing.ADAPTER_SLOTS) or sizing.ADAPTER_SLOTS
    return Bank(share.config(config), slots, options.max_lora_rank or padded(max(ranks, default=1)), dtype, device)


def capture_graphs(runner: Runner, notices: Notices) -> None:
    try:
        runner.capture_graphs(CudaCapture())
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        if runner.model.ranks.share.size > 1:  # a spoilt capture may have spoilt NCCL's communicator too
            raise StartupError(f"CUDA graphs failed over several ranks ({cause}). Pass --enforce-eager.") from None
        notices.fall_back("graphs", f"CUDA graphs failed, so steps are slower: {cause}.")


def _bandwidth(kernels: Kernels, device: torch.device) -> float:
    if kernels.name != "cpu":
        return memory.copy_bandwidth(device)
    from pagemill.kernels.cpu import read_bandwidth

    return read_bandwidth()
