"""Measures this machine's rates by timing the engine on a small, fixed model with random weights."""

import math
import tempfile
import time
from dataclasses import replace
from statistics import median

import torch

from pagemill.benchmarks.planner.hardware import Hardware, Model, Work
from pagemill.engine import memory
from pagemill.engine.check.shapes import QWEN_4B, write_config
from pagemill.engine.checkpoint.config import parse_config
from pagemill.engine.engine import Engine
from pagemill.engine.ipc.messages import Request, Sampling
from pagemill.engine.models.sizes import Precision, predicted_sizes
from pagemill.engine.options import EngineOptions
from pagemill.engine.start.preflight import choose_device
from pagemill.scheduler.cost import Load

SHAPE = QWEN_4B | {
    "vocab_size": 16384,
    "hidden_size": 1536,
    "intermediate_size": 5120,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 4096,
}
# The timed decode batch has this many sequences, each with this many tokens of context.
ROWS, CONTEXT = 32, 16


def measure(options: EngineOptions) -> Hardware:
    """Times three kinds of step, with the device and the quantisation that `options` names."""
    device = choose_device(options.device, "auto")
    on_gpu = device.type == "cuda"
    size = torch.cuda.mem_get_info(device)[1] if on_gpu else memory.free_bytes(device)
    # The weights must exceed every cache, and the prompt must be long enough to be compute-bound.
    shape, prompt = SHAPE | {"num_hidden_layers": 32 if on_gpu else 8}, 2048 if on_gpu else 256
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(
            EngineOptions(
                write_config(folder, shape),
                device=options.device,
                load_format="dummy",
                quantization=options.quantization,
                kv_cache_dtype=options.kv_cache_dtype,
                speculation="off",
                enable_prefix_caching=False,
                max_num_seqs=ROWS,
            )
        )
    config = parse_config(shape)
    model = Model(config, engine.runner.pool.layout, predicted_sizes(config, Precision.of(options.quantization)))
    steps = [
        (model.work(Load(decode_rows=1, context=CONTEXT)), median(_step_times(engine, 1, CONTEXT, 16)[2:])),
        (
            model.work(Load(prefill_rows=1, prompt_tokens=prompt, pairs=prompt**2 / 2)),
            median(sum(_step_times(engine, 1, prompt, 1)) for _ in range(3)),
        ),
        (
            model.work(Load(decode_rows=ROWS, context=ROWS * CONTEXT)),
            median(_step_times(engine, ROWS, CONTEXT, 16)[2:]),
        ),
    ]
    rate = engine.info.bandwidth
    return fit(Hardware(engine.info.device_name, on_gpu, size, rate, rate, math.inf), *steps)


def fit(
    hardware: Hardware, alone: tuple[Work, float], prompt: tuple[Work, float], batch: tuple[Work, float]
) -> Hardware:
    """Fits the device's rates to the timed steps.

    Each timed step depends mostly on one rate, so solving for the rates in turn settles quickly.
    """

    def own_part(step: tuple[Work, float], overlapping: float) -> float:
        work, seconds = step
        matrix = max(seconds - work.pool_bytes / hardware.pool_bandwidth, seconds / 2)
        return math.sqrt(max(matrix**2 - overlapping**2, matrix**2 / 10))

    for _ in range(8):
        reading = own_part(alone, alone[0].flops / hardware.flops)
        hardware = replace(hardware, bandwidth=alone[0].weight_bytes / reading)
        hardware = replace(hardware, flops=prompt[0].flops / own_part(prompt, reading))
        rest = max(batch[1] - batch[0].matrix_seconds(hardware), batch[0].pool_bytes / hardware.bandwidth / 2)
        hardware = replace(hardware, pool_bandwidth=batch[0].pool_bytes / rest)
    return hardware


def _step_times(engine: Engine, requests: int, prompt: int, tokens: int) -> list[float]:
    for index in range(requests):
        engine.add(Request(index, list(range(index, index + prompt)), tokens, Sampling(temperature=0)))
    times = []
    while engine.busy:
        began = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - began)
    return times
