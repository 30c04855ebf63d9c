"""A GPU simulated on a CPU: meta tensors that report `cuda:0`, under a fake `torch.cuda`.

The engine's real control flow, shapes and memory accounting run on it. It refuses what CUDA would refuse: mixed
devices, and a host read, a host copy or a new kernel variant inside a capture. It has no values. Instead each storage
is right or wrong, wrongness spreads from inputs to outputs, and the self-test's comparisons report that. Its clock adds
up made-up times. `Card` has the hooks that set those times and plant faults.
"""

import ctypes
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # It reads torch.cuda when it is imported, so it has to come before the fake one.
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pagemill.engine import memory
from pagemill.engine.check import correctness, speed
from pagemill.engine.host_weights import pinned
from pagemill.engine.offloading import start as offloading
from pagemill.engine.offloading import threads as copy_threads
from pagemill.engine.start import preflight, warmup
from pagemill.engine.tuning import autotuner
from pagemill.engine.tuning.selftest import cases, comparison, compiling, graphs, model_tests, prefetch
from pagemill.kernels.reference import READ_ON_THE_HOST, ReferenceKernels
from pagemill.kernels.triton import TritonKernels, tuning
from pagemill.kernels.triton.launch import Launch, intercepted

# Each has a compute capability, a number of SMs, and GiB of memory.
CARDS = {"H100": (90, 132, 79.2), "A10G": (86, 80, 22.1), "L4": (89, 58, 22.0), "RTX 5090": (120, 170, 31.3)}
CARDS |= {"RTX 4060": (89, 24, 7.6), "RTX 3060": (86, 28, 11.7), "RTX 3090": (86, 82, 23.6)}
CUDA, META = torch.device("cuda", 0), torch.device("meta")
MOST_PROGRAMS = (2**31 - 1, 65535, 65535)
HOST_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
LIBRARY_GEMMS = {"linear", "addmm_", "_scaled_mm"}
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered\nCompile with TORCH_USE_CUDA_DSA."


@dataclass(frozen=True)
class Call:
    """A launch of a Triton kernel, or a GEMM of torch's."""

    name: str
    options: dict
    tokens: int  # This is the length of its first tensor.
    in_graph: bool
    host_bytes: int = 0  # Its tensors in host memory have this many bytes.

    @property
    def pdl(self):
        return self.options.get("launch_pdl", False)


def never(call):
    return False


@dataclass
class Card:
    name: str = "H100"
    cuda_version: int = 13000
    free_host_bytes: int = 64 * 2**30
    most_pinned_bytes: int = 2**40  # The driver refuses to pin more, as it does under WSL.
    seconds: Callable[[Call], float] = lambda call: 1e-5
    wrong: Callable[[Call], bool] = never  # Such a call gives wrong values.
    illegal: Callable[[Call], bool] = never  # Such a call causes a sticky error.
    before: Callable[[Call], object] = never  # This may raise, hang or crash in the call's place.
    on_default_stream: Callable[[Call], bool] = never  # A capture leaves such a call out.
    # A background thread calls this for each block that it copies "to host" or "to card". True makes the copy wrong.
    on_copy: Callable[[str], bool] = never

    clock: float = 0
    host_clock: float = 0
    live_bytes: int = 0
    peak_bytes: int = 0
    pinned: dict = field(default_factory=dict)  # This has the size of each live allocation of the driver's.
    graphs: int = 0
    replays: int = 0
    variants: set = field(default_factory=set)
    calls: list = field(default_factory=list)  # These are all that ran, whether eagerly or in a graph.
    sticky: bool = False
    stream: object = None  # This is the current stream, or None for the default one.
    capturing: "Graph | None" = None
    storages: dict = field(default_factory=dict)
    # A background thread's attributes are its `stream`, and the event that its present work has `waited` for.
    thread: threading.local = field(default_factory=threading.local)

    @property
    def total_bytes(self):
        return int(CARDS[self.name][2] * 2**30)

    def wait(self, what="a wait"):
        if self.capturing:
            raise RuntimeError(f"operation not permitted when stream is capturing: {what}")
        if self.sticky:
            raise RuntimeError(ILLEGAL_ACCESS)

    def view_of_host(self, allocation):
        tensor = torch.empty(allocation.__cuda_array_interface__["shape"], dtype=torch.uint8, device=META)
        key = id(tensor.untyped_storage())
        self.storages[key] = SimpleNamespace(wrong=False, written=False, in_host=True, allocation=allocation)
        weakref.finalize(tensor.untyped_storage(), self._free, key, 0)
        return tensor

    def host_bytes(self, tensors):
        return sum(each.numel() * each.element_size() for each in tensors if self.state(each).in_host)

    def state(self, tensor):
        """Returns what is known of a tensor's storage, and counts its memory when it is first seen."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self.storages:
            self.storages[key] = SimpleNamespace(wrong=False, written=True, in_host=False)
            weakref.finalize(storage, self._free, key, storage.nbytes())
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            if self.live_bytes > self.total_bytes:
                raise torch.OutOfMemoryError("CUDA out of memory")
        return self.storages[key]

    def _free(self, key, size):
        self.live_bytes -= size
        del self.storages[key]

    def run(self, call):
        """Returns whether the call's outputs are wrong, whatever its inputs were."""
        self.before(call)
        self.host_clock += 5e-5
        if self.capturing and self.on_default_stream(call):
            return True
        if self.capturing:
            self.capturing.calls.append(call)
        else:
            self.execute(call)
        return self.wrong(call)

    def execute(self, call):
        self.calls.append(call)
        self.clock += self.seconds(call)
        self.sticky = self.sticky or self.illegal(call)

    def write(self, outputs, wrong):
        for state in outputs:
            state.written, state.wrong = True, wrong
            if self.capturing:
                self.capturing.writes.append((state, wrong))

    def launch(self, kernel, grid, args, options):
        with torch._C.DisableTorchFunction():
            launch = Launch(kernel, grid, args, options)
            assert all(each.is_meta for each in launch.tensors), f"a host tensor reached {kernel}"
            assert all(size <= most for size, most in zip(grid, MOST_PROGRAMS)), f"{kernel} has the grid {grid}"
            assert CARDS[self.name][0] >= 90 or not options.get("launch_pdl"), "PDL needs sm_90"
            variant = compiling.variant(launch)
            if self.capturing and variant not in self.variants:
                self.wait(f"loading a new variant of {kernel}")
            self.variants.add(variant)
            constants = {name: value for name, value in options.items() if not isinstance(value, Tensor)}
            name, host_bytes = kernel.fn.__name__.lstrip("_"), self.host_bytes(launch.tensors)
            wrong = self.run(Call(name, constants, len(args[0]), bool(self.capturing), host_bytes))
            states = [self.state(each) for each in launch.tensors]
            # A kernel's outputs are its argument `out`, and the buffers that nothing has written yet.
            outputs = [state for each, state in zip(launch.tensors, states) if is_output(each, state, options)]
            self.write(outputs, wrong or any(state.wrong for state in states))

    def errors(self, *found):
        self.wait()
        error = math.inf if any(self.state(each).wrong for each in tensors_in(found)) else 0
        return comparison.Errors(error, error)


def is_output(tensor, state, options):
    return not state.written or tensor is options.get("out")


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)


def is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class OnCard(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        card, name, kwargs = self.card, getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            answers, asked = {"device": CUDA, "is_cuda": True, "is_meta": False}, function.__self__
            asked = getattr(asked, "__name__", "")
            return answers[asked] if asked in answers and args[0].is_meta else function(*args)
        if name in ("device", "untyped_storage", "__len__", "stride", "element_size", "dim", "size", "numel"):
            return function(*args, **kwargs)
        if name == "as_tensor" and hasattr(args[0], "__cuda_array_interface__"):
            assert is_cuda(kwargs.get("device")), "some versions of torch would copy it to the CPU"
            return card.view_of_host(args[0])
        kwargs.pop("pin_memory", None)
        if is_cuda(kwargs.get("device")):
            kwargs["device"] = META
            kwargs.pop("generator", None)
        if name == "to":
            args = tuple(META if is_cuda(each) else each for each in args)

        tensors = list(tensors_in((*args, *kwargs.values())))
        on_card = [each for each in tensors if each.is_meta]
        if on_card and on_card[0] is tensors[0]:
            to_host = name == "cpu" or (name == "to" and any(str(each) == "cpu" for each in args[1:2]))
            if to_host or name in HOST_READS:
                if card.capturing or not kwargs.get("non_blocking"):
                    card.wait("a read by the host")
                values = torch.zeros(args[0].shape, dtype=args[0].dtype)
                return values if to_host else function(values)
        on_host = any(each.is_cpu and each.dim() for each in tensors)
        if on_card and on_host and name not in ("copy_", "to", "__getitem__", "__setitem__"):
            raise RuntimeError(f"Expected all tensors to be on the same device: {name}")

        if name == "copy_" and on_card and on_host and hasattr(card.thread, "waited"):
            return self.background_copy(*args, **kwargs)

        result = self.compute(function, name, args, kwargs) if on_card else function(*args, **kwargs)
        made = [each for each in tensors_in([result]) if each.is_meta]
        if made and (name == "tensor" or on_host) and card.capturing:
            card.wait("a copy from the host")
        self.follow_values(name, args, on_card, made)
        return result

    def background_copy(self, target, source, non_blocking=False):
        card = self.card
        assert hasattr(card.thread, "stream"), "a background copy is on the steps' stream"
        assert card.thread.waited, "a background copy may overtake the steps before it"
        assert not non_blocking, "the pinned buffer may be reused before its copy has ended"
        wrong = card.on_copy("to card" if target.is_meta else "to host")
        if target.is_meta:
            card.write([card.state(target)], wrong)
        return target

    def compute(self, function, name, args, kwargs):
        """These operations have no meta form, or a slow one."""
        if name == "_scaled_mm":
            return args[0].new_empty(len(args[0]), args[1].shape[1], dtype=kwargs["out_dtype"])
        if name == "scaled_dot_product_attention":
            return torch.empty_like(args[0])
        if name == "linear":
            return args[0].new_empty(*args[0].shape[:-1], len(args[1]))
        if name == "addmm_":
            assert args[0].shape == (len(args[1]), args[2].shape[1]) and args[1].shape[1] == len(args[2])
            return args[0]
        return function(*args, **kwargs)

    def follow_values(self, name, args, inputs, made):
        card = self.card
        sources = [card.state(each) for each in (inputs[1:] if name == "copy_" else inputs)]
        known = {id(each.untyped_storage()) for each in inputs}
        in_place = name.endswith("_") and not name.endswith("__")
        outputs = [card.state(each) for each in made if in_place or id(each.untyped_storage()) not in known]
        if "empty" in name:
            for state in outputs:
                state.written = False
            return
        wrong = any(state.wrong for state in sources)
        if name in LIBRARY_GEMMS and inputs:
            wrong |= card.run(Call(name, {}, len(args[0]), bool(card.capturing), card.host_bytes(inputs)))
        if (
            name in ("copy_", "clone")
            and inputs
            and (host_bytes := card.host_bytes(inputs[1:] if name == "copy_" else inputs))
        ):
            wrong |= card.run(Call("copy from host", {"stream": card.stream}, 0, bool(card.capturing), host_bytes))
        if name == "index_select":  # Dummy weights are written through its argument `out`.
            outputs = [card.state(each) for each in made]
        card.write(outputs, wrong)


class Graph:
    def __init__(self, card):
        self.card, self.calls, self.writes = card, [], []

    def replay(self):
        self.card.replays += 1
        for call in self.calls:
            self.card.execute(call)
        for state, wrong in self.writes:
            state.wrong = wrong


def fake_cuda(card):
    """Returns the parts of `torch.cuda` that the engine uses."""
    capability, sms, _ = CARDS[card.name]
    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(name=card.name, major=major, minor=minor, multi_processor_count=sms, uuid="0")
    properties.is_integrated, properties.total_memory = False, card.total_bytes

    class Event:
        def __init__(self, **options):
            self.at = None

        def synchronize(self):
            card.wait()
            if hasattr(card.thread, "waited") and self.at is not None:
                card.thread.waited = self

        def record(self, *stream):
            card.clock += 1e-9
            self.at = card.clock
            return self

        def elapsed_time(self, later):
            return 1000 * (later.at - self.at)

    def stream(*device):
        return SimpleNamespace(wait_stream=never, wait_event=never, record_event=Event().record, synchronize=card.wait)

    @contextmanager
    def on_stream(chosen):
        before, card.stream = card.stream, chosen
        try:
            yield
        finally:
            card.stream = before

    @contextmanager
    def capture(graph, **options):
        card.wait()
        card.capturing = graph
        try:
            yield
        except RuntimeError:
            raise RuntimeError("operation failed due to a previous error during capture")  # noqa: B904
        finally:
            card.capturing = None
        card.graphs += 1

    return {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "get_device_capability": lambda *device: (major, minor),
        "get_device_name": lambda *device: card.name,
        "get_device_properties": lambda *device: properties,
        "mem_get_info": lambda *device: (card.total_bytes - card.live_bytes - 2**29, card.total_bytes),
        "memory_reserved": lambda *device: card.live_bytes,
        "max_memory_reserved": lambda *device: card.peak_bytes,
        "reset_peak_memory_stats": lambda *device: setattr(card, "peak_bytes", card.live_bytes),
        "empty_cache": lambda: None,
        "synchronize": lambda *device: card.wait(),
        "Event": Event,
        "Stream": stream,
        "current_stream": stream,
        "set_device": never,
        "set_stream": lambda stream: setattr(card.thread, "stream", stream),
        "stream": on_stream,
        "CUDAGraph": lambda: Graph(card),
        "graph": capture,
        "graph_pool_handle": lambda: (0, 1),
    }


def threads_on(card):
    """A torch function mode belongs to one thread, so a background thread has to enter its own."""

    class Threads(ThreadPoolExecutor):
        def submit(self, work):
            def on_card():
                card.thread.waited = None
                with OnCard(card):
                    return work()

            return super().submit(on_card)

    return Threads


class HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


def fake_profile(card):
    @contextmanager
    def profile(activities):
        first = len(card.calls)

        def key_averages():
            counts = Counter(call.name for call in card.calls[first:])
            kernel = {"device_type": torch.profiler.DeviceType.CUDA}
            return [SimpleNamespace(key=k, count=n, self_device_time_total=10 * n, **kernel) for k, n in counts.items()]

        yield SimpleNamespace(key_averages=key_averages)

    return profile


def unfilled_matrix(*args):
    """The card has no values, so filling a test's matrix on the host would only take time."""
    with torch._C.DisableTorchFunction(), META, pytest.MonkeyPatch.context() as patch:
        patch.setattr(cases, "noise", lambda *shape, seed=0, dtype=torch.float32: torch.empty(shape, dtype=dtype))
        return cases.make_matrix_like(*args)


def reading_reference(card, name):
    """Such a reference needs values. The Triton kernel's wrapper gives the same shapes, and launches nothing here."""

    def reference(kernels, *args, **named):
        card.wait("a read by the host")
        with intercepted(never):
            return getattr(TritonKernels(CUDA), name)(*args, **named)

    return reference


@contextmanager
def simulated(card):
    """A new card stands for a new process. Triton's cache on disk is what two of them share."""

    def driver_version(version):
        version.contents.value = card.cuda_version

    def kernel_launcher(kernel, grid):
        return lambda *args, **options: card.launch(kernel, grid, args, options)

    def kernel_errors(self, kernels, device):
        return card.errors(*(self.call(each, device) for each in self.pdl_variants(kernels)))

    def host_alloc(address, size, flags):
        if sum(card.pinned.values()) + size.value > card.most_pinned_bytes:
            return 2  # This is CUDA_ERROR_OUT_OF_MEMORY.
        address.contents.value = max(card.pinned, default=0) + 1
        card.pinned[address.contents.value] = size.value
        return 0

    driver = SimpleNamespace(
        cuDriverGetVersion=driver_version,
        cuMemHostAlloc=host_alloc,
        cuMemFreeHost=lambda address: card.pinned.pop(address.value),
    )
    libraries = SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: driver})
    with pytest.MonkeyPatch.context() as patch:
        for name, fake in fake_cuda(card).items():
            patch.setattr(torch.cuda, name, fake)
        for name in READ_ON_THE_HOST:
            patch.setattr(ReferenceKernels, name, reading_reference(card, name))
        patch.setattr(torch._C, "_cuda_endAllocateToPool", lambda device, pool: None, raising=False)
        patch.setattr(torch, "Generator", HostGenerator)
        patch.setattr(triton.runtime.jit.JITFunction, "__getitem__", kernel_launcher, raising=False)
        patch.setattr(tuning, "ctypes", libraries)
        patch.setattr(pinned, "ctypes", libraries)
        patch.setattr(memory, "free_host_bytes", lambda: card.free_host_bytes - sum(card.pinned.values()))
        patch.setattr(preflight, "_triton_lacks", lambda: None)
        patch.setattr(compiling, "binary_for", lambda launch, capability: None)
        patch.setattr(speed, "torch_profile", fake_profile(card))
        patch.setattr(autotuner, "time", SimpleNamespace(perf_counter=lambda: card.clock))
        patch.setattr(warmup, "time", SimpleNamespace(perf_counter=lambda: card.host_clock))
        patch.setattr(comparison.KernelTest, "errors", kernel_errors)
        patch.setattr(model_tests, "make_matrix_like", unfilled_matrix)
        patch.setattr(copy_threads, "ThreadPoolExecutor", threads_on(card))
        patch.setattr(offloading, "same_bytes", lambda found, wanted: not card.state(found).wrong)
        patch.setattr(graphs, "compare", card.errors)
        patch.setattr(prefetch, "compare", card.errors)
        patch.setattr(correctness, "compare", lambda found, wanted: comparison.Errors(0, 0))
        with OnCard(card):
            yield card
