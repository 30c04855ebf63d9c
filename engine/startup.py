"""From options to a runner that is ready: device, kernels, weights, checks, pool and graphs, in that order."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from pagemill.engine import memory, sizing, warmup
from pagemill.engine.config import ModelConfig, read_config
from pagemill.engine.errors import StartupError
from pagemill.engine.graphs import CudaCapture
from pagemill.engine.messages import EngineInfo
from pagemill.engine.models.build import Builder
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.rotary import rotary_table
from pagemill.engine.options import EngineOptions
from pagemill.engine.preflight import choose_device
from pagemill.engine.runner import Runner
from pagemill.engine.sizing import GIB
from pagemill.engine.weights import open_weights
from pagemill.engine.weights.layout import one_thread
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import BLOCK_TOKENS, Layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.scheduler.plan import SchedulerConfig


@dataclass
class Notices:
    warnings: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)

    def fall_back(self, name: str, message: str) -> None:
        self.fallbacks.append(name)
        self.warnings.append(f"{message} Please report this with the output of `pagemill check`.")


def start(options: EngineOptions) -> tuple[Runner, EngineInfo]:
    config = read_config(options.folder)
    device = choose_device(options.device, options.kernels)
    try:
        # The references do many small operations, and torch's threads take no notice of a container's share of cores.
        with one_thread() if device.type == "cuda" else nullcontext():
            return _start(options, config, device)
    except torch.OutOfMemoryError:
        raise StartupError(
            "Too little memory on the GPU. Free it, lower --max-num-batched-tokens and --max-num-seqs, "
            "or use --quantization."
        ) from None


def _start(options: EngineOptions, config: ModelConfig, device: torch.device) -> tuple[Runner, EngineInfo]:
    notices, on_gpu = Notices(), device.type == "cuda"
    dtype = choose_dtype(options, device)
    kernels = choose_kernels(options, device, notices)
    bandwidth = _bandwidth(kernels, device)  # before the weights, so that its buffer does not add to their peak
    model, drafts = load_model(options, config, kernels, dtype, device)

    defaults = sizing.defaults_for(torch.cuda.mem_get_info(device)[1] if on_gpu else None)
    room = memory.pool_bytes(device, options, reserve=0)
    layout = sizing.choose_layout(config, options, dtype.itemsize, drafts, defaults, room)
    limits = sizing.scheduler_config(config, options, layout, drafts, defaults, room)
    token_count = min(options.token_count or config.vocab_size, config.vocab_size)
    if on_gpu:  # rehearse over a pool of one block, and give the real pool what the largest step leaves
        if kernels.name == "triton":
            kernels = verify_kernels(kernels, model, layout, limits, device, notices)
        rehearsal = Runner(model, kernels, memory.make_pool(layout, 1, dtype, device), limits, token_count)
        warmup.visit_kernels(rehearsal)
        room = memory.pool_bytes(device, options, warmup.step_memory(rehearsal) + sizing.GPU_MARGIN)
        del rehearsal
        limits = sizing.scheduler_config(config, options, layout, drafts, defaults, room)
    runner = Runner(model, kernels, memory.make_pool(layout, limits.blocks, dtype, device), limits, token_count)
    if on_gpu and kernels.name == "triton" and not notices.fallbacks:
        if not options.enforce_eager:
            capture_graphs(runner, notices)
        warmup.claim_step_memory(runner)  # last, because each capture empties torch's cache
    if limits.max_length < (options.max_model_len or 0):
        notices.warnings.append(
            f"The pool holds {limits.max_length} tokens of one sequence, fewer than --max-model-len."
        )

    return runner, EngineInfo(
        device=device.type,
        device_name=torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} CPU threads",
        dtype=str(dtype).removeprefix("torch."),
        kernels=kernels.name,
        speculation=drafts,
        vocab_size=config.vocab_size,
        weight_bytes=sum(matrix.nbytes for matrix in model.matrices),
        pool_blocks=limits.blocks - 1,
        block_bytes=layout.block_bytes,
        block_tokens=BLOCK_TOKENS,
        state_blocks=layout.state_blocks,
        max_model_len=limits.max_length,
        max_num_seqs=limits.seats,
        max_num_batched_tokens=limits.max_step_tokens,
        bandwidth=bandwidth,
        fallbacks=notices.fallbacks,
        warnings=notices.warnings,
    )


def choose_dtype(options: EngineOptions, device: torch.device) -> torch.dtype:
    if options.dtype != "auto":
        dtype: torch.dtype = getattr(torch, options.dtype)
        return dtype
    return (
        torch.float16 if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0) else torch.bfloat16
    )


def choose_kernels(options: EngineOptions, device: torch.device, notices: Notices) -> Kernels:
    name = options.kernels if options.kernels != "auto" else "triton" if device.type == "cuda" else "cpu"
    if name == "triton":
        try:
            from pagemill.kernels.triton import TritonKernels
        except ImportError as error:
            raise StartupError(f"--kernels triton needs the triton package ({error}). Leave the flag out.") from None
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
    options: EngineOptions, config: ModelConfig, kernels: Kernels, dtype: torch.dtype, device: torch.device
) -> tuple[Decoder, str]:
    """The model, and where its drafts come from."""
    rotary = rotary_table(config, sizing.wanted_length(config, options), device)
    dummy = options.load_format == "dummy"
    with open_weights(
        options.folder, config, device=device, dtype=dtype, quantization=options.quantization, dummy=dummy
    ) as weights:
        if weights.nbytes > (free := memory.free_bytes(device)) and device.type != "meta":
            raise StartupError(
                f"Too little memory: the weights take {weights.nbytes / GIB:.1f} GiB, "
                f"and {free / GIB:.1f} GiB are free. Use --quantization int4 or a smaller model."
            )
        drafts = sizing.draft_source(options, config.hybrid and weights.has("mtp.fc"))
        return Builder(config, weights, kernels, dtype, rotary).decoder(with_mtp=drafts == "mtp"), drafts


def capture_graphs(runner: Runner, notices: Notices) -> None:
    try:
        runner.capture_graphs(CudaCapture())
    except RuntimeError as error:
        notices.fall_back("graphs", f"CUDA graphs failed, so steps are slower: {str(error).splitlines()[0]}.")


def verify_kernels(
    kernels: Any, model: Decoder, layout: Layout, limits: SchedulerConfig, device: torch.device, notices: Notices
) -> Kernels:
    from pagemill.engine.check.selftest import verified

    mended, failures = verified(kernels, model, layout, limits, device)
    lost = " Its results may now depend on the batch." if limits.deterministic else ""
    for name, fault in failures.items():
        notices.fall_back(
            name, f"The Triton kernel {name} FAILED: {fault}. Plain torch replaces it, slowly and without graphs.{lost}"
        )
    return mended


def _bandwidth(kernels: Kernels, device: torch.device) -> float:
    if kernels.name != "cpu":
        return memory.copy_bandwidth(device)
    from pagemill.kernels.cpu import read_bandwidth

    return read_bandwidth()
