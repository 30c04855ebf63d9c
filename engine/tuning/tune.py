"""Autotunes the Triton kernels and runs their self-test, during startup."""

import torch

from pagemill.engine.model import Model
from pagemill.engine.notices import Notices
from pagemill.engine.tuning.autotuner import Autotuner
from pagemill.engine.tuning.selftest.gemms import uses_of
from pagemill.engine.tuning.selftest.verify import SelfTest
from pagemill.kernels.layout import Capacity, Layout
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.deltanet_replay import replay_obstacle
from pagemill.kernels.triton.tuning import cuda_driver_version


def tune(
    kernels: TritonKernels, model: Model, layout: Layout, limits: Capacity, graphs: bool, notices: Notices
) -> bool:
    """Changes `kernels` in place. Returns whether CUDA graphs may be used, if `graphs` asks for them."""
    plain, autotuner = kernels.tuning, Autotuner(model, layout, limits, kernels.tuning)
    cache, device = autotuner.cache, autotuner.device
    crash_record = cache.path(autotuner.crash_entry)
    if kernels.name == "triton" and cache.get(autotuner.crash_entry):
        kernels.name = "plain"
        notices.fall_back(
            "tuning",
            "An earlier start crashed or hung in the tuned kernels, so this one runs with --kernels plain, which is "
            f"slower. {crash_record} has the details. Delete that file to try the tuned kernels again.",
        )
    if kernels.name == "triton":
        kernels.tuning = autotuner.at_start()
        notices.autotuning += autotuner.log
        notices.end_phase("autotuning")

    if layout.state_layers and layout.max_drafts and (serial := _serial_drafts(layout, kernels)):
        notices.autotuning.append(serial)

    # A passed self-test is cached for this individual card and driver, and for exactly these kernel variants.
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    uses = sorted({(str(use), use.most_tokens) for use in uses_of(model, limits)})
    lora_slots = model.lora_slots and (model.lora_slots.slots, model.lora_slots.rank, model.lora_slots.nbytes)
    variants = (
        model.config,
        model.drafts,
        layout,
        uses,
        model.decoder.embedding.format,
        kernels.tuning,
        lora_slots,
        graphs,
    )
    entry = f"self-test on {card}, driver {cuda_driver_version(device)}, of {variants}"
    if model.host_weights:
        entry += f", with {model.host_weights.placement} in host memory"
    if cache.get(entry):
        return graphs

    test = SelfTest(kernels, model, layout, limits, graphs, crash_record if kernels.tuning != plain else None)
    test.run()
    for name, message in test.fallbacks:
        notices.fall_back(name, message)
    if not test.fallbacks:
        cache.put(entry, "passed")
    notices.end_phase("self-test")
    return test.graphs


def _serial_drafts(layout: Layout, kernels: TritonKernels) -> str | None:
    """Returns a line for the log if DeltaNet will take one stream's drafts a token at a time."""
    least, reason = kernels.tuning.replay_from, replay_obstacle(layout, kernels.tuning)
    if not reason and least is not None and least <= 1 + layout.max_drafts:
        return None
    reason = reason or ("--kernels plain leaves it out" if kernels.name == "plain" else "it has not measured faster")
    return f"DeltaNet verifies one stream's drafts serially, and not with the tensor-core kernel: {reason}"
