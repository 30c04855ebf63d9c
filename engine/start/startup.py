"""From options to a runner that is ready: device, kernels, weights, checks, pool and graphs, in that order."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.vision import read_vision
from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.messages import EngineInfo
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.lora import Bank, padded, targets_of
from pagemill.engine.models.ranks import ALONE, Ranks
from pagemill.engine.models.rotary import rotary_table
from pagemill.engine.models.share import WHOLE, Share
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.models.split import joined
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.graphs import CudaCapture
from pagemill.engine.runner.runner import Runner
from pagemill.engine.start import agreement, driver, memory, sizing, warmup
from pagemill.engine.start.preflight import choose_device
from pagemill.engine.start.sizing import GIB
from pagemill.engine.transfer import one_thread
from pagemill.engine.weights import open_weights
from pagemill.engine.weights.adapters import greatest_rank
from pagemill.engine.weights.build import Builder
from pagemill.engine.weights.tower import load_tower
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import BLOCK_TOKENS, Capacity, Layout
from pagemill.kernels.reference import READ_ON_THE_HOST, ReferenceKernels
from pagemill.scheduler.plan import SchedulerConfig


class Started(NamedTuple):
    runner: Runner
    limits: SchedulerConfig
    info: EngineInfo


@dataclass
class Notices:
    warnings: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    phases: dict[str, float] = field(default_factory=dict)
    _since: float = field(default_factory=time.perf_counter)

    def end_phase(self, name: str) -> None:
        now = time.perf_counter()
        self.phases[name], self._since = now - self._since, now

    def fall_back(self, name: str, message: str) -> None:
        self.fallbacks.append(name)
        self.warnings.append(f"{message} Please report this with the output of `pagemill check`.")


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
        raise StartupError(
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

    if on_gpu and kernels.name == "triton":
        with agreement.rank_0_first(ranks):  # each by itself, with no collective
            kernels = choose_and_verify(
                kernels, joined(model, Ranks(Share(0, ranks.share.size))), layout, limits, notices
            )
        agreement.leave_graphs_together(ranks, kernels)
    graph_tokens, reserve, fast = 0, 0, on_gpu and all(ranks.each(kernels.graph_safe))
    if on_gpu:  # rehearse over a pool of one block, and give the real pool what the largest step leaves
        warmup.visit_kernels(runner_for(model.abridged(), 1))
        if fast and not options.enforce_eager and not options.deterministic:
            graph_tokens = max(ranks.each(warmup.host_bound_tokens(runner_for(model, 1))))
        reserve = _step_bytes(runner_for(model, 1, graph_tokens), fast and not options.enforce_eager)
        model = _with_affordable_images(model, options, limits, pool_bytes(reserve), notices)
        config = replace(config, vision=model.config.vision)
        notices.end_phase("rehearsal")
    if reserve := reserve + sizing.image_bytes(config.vision, limits, device.type, dtype.itemsize):
        limits = sizing.scheduler_config(config, options, layout, drafts, defaults, pool_bytes(reserve))
    agreement.require_same(ranks, "their pools", (layout, limits), "Please report this.")
    runner = runner_for(model, limits.blocks, graph_tokens)
    if fast:
        if not options.enforce_eager:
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
        return TritonKernels(device, options.deterministic)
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
            raise StartupError(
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


def choose_and_verify(kernels: Any, model: Decoder, layout: Layout, limits: Capacity, notices: Notices) -> Kernels:
    """The Triton kernels that measure fastest and pass their self-test."""
    from pagemill.engine.start.choosing import Chooser
    from pagemill.engine.start.selftest.products import uses_of
    from pagemill.engine.start.selftest.verify import verified

    chooser = Chooser(model, layout, limits, kernels.tuning)
    kernels.tuning, device = chooser.at_start(), chooser.device
    notices.end_phase("choice of kernels")

    # A pass holds for this very card and driver, for as long as every variant is the same.
    card = (torch.cuda.get_device_properties(device).uuid, driver.first_card()) if device.type == "cuda" else ()
    uses = sorted({(str(use), use.most_tokens) for use in uses_of(model, limits)})
    bank = model.bank and (model.bank.slots, model.bank.rank)
    subject = (
        f"self-test of {(*map(str, card), model.config, layout, uses, model.embedding.bits, kernels.tuning, bank)}"
    )
    if chooser.records.get(subject):
        return kernels
    try:
        verdict = verified(kernels, model, layout, limits, device)
    except StartupError:
        chooser.forget_winners()
        raise
    if not verdict.reverted and not verdict.replaced:
        chooser.records.put(subject, "passed")
    for name, fault in verdict.reverted.items():
        notices.fall_back(name, f"The faster form of the Triton kernel {name} FAILED: {fault}. The plain one serves.")
    lost = " Its results may now depend on the batch." if kernels.tuning.deterministic else ""
    for name, fault in verdict.replaced.items():
        slowly = "slowly and without graphs" if name in READ_ON_THE_HOST else "slowly"
        notices.fall_back(name, f"The Triton kernel {name} FAILED: {fault}. Plain torch replaces it, {slowly}.{lost}")
    notices.end_phase("self-test")
    return verdict.kernels


def _bandwidth(kernels: Kernels, device: torch.device) -> float:
    if kernels.name != "cpu":
        return memory.copy_bandwidth(device)
    from pagemill.kernels.cpu import read_bandwidth

    return read_bandwidth()
