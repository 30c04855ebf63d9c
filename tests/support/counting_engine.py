"""The real engine process around an engine that only counts 0, 1, 2, ..., and fails as a prompt's first token asks."""

import os
import sys
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from pagemill.engine import process
from pagemill.engine.errors import KernelFault, StartupError
from pagemill.engine.ipc.messages import EngineInfo, Output
from pagemill.scheduler.plan import EngineStats

COMMAND = [sys.executable, __file__]
COUNT, HOLD, DIE, DIE_ONCE_MIDWAY, HANG, SPIN, SLOW, COMPILE = range(8)


class Engine:
    def __init__(self, options, ranks):
        self.folder, self.slots = Path(options.folder), options.max_num_seqs or 4
        if (self.folder / "broken").exists():
            raise StartupError("The checkpoint is broken.")
        if (fault := self.folder / "kernel fault").exists():
            fault.unlink()
            raise KernelFault("A kernel made the GPU fault.")
        if (self.folder / "slow").exists():
            time.sleep(0.6)
        self.info = EngineInfo(
            "cpu", "cpu", "float32", "torch", "off", 100, 1, 10, 1, 64, 0, 10**6, self.slots, 64, 1.0
        )
        if options.quantize_to_fit:
            self.info = replace(self.info, quantization="int8")
        self.sequences = {}
        self.computed = self.waits = 0
        self.adapters, self.load_began = self, None

    def load(self, adapter):
        """Never ends. The adapter's folder says whether the whole engine hangs, or only the thread that reads."""
        time.sleep(60 if adapter.folder == "engine" else 0)
        self.load_began = time.monotonic()
        return Future()

    @property
    def busy(self):
        return bool(self.sequences)

    def index_vocabulary(self):
        pass

    def add(self, request):
        self.sequences |= {request.id + choice: [request, 0] for choice in range(request.n)}

    def abort(self, ids):
        for sequence_id in ids:
            self.sequences.pop(sequence_id, None)

    def stats(self):
        running = min(self.slots, len(self.sequences))
        stalled = time.monotonic() - self.load_began if self.load_began else 0.0
        return EngineStats(
            running,
            len(self.sequences) - running,
            adapter_stall_seconds=stalled,
            computed_tokens=self.computed,
            grammar_waits=self.waits,
        )

    def step(self):
        time.sleep(0.002)
        outputs = []
        for sequence_id, (request, done) in list(self.sequences.items())[: self.slots]:
            mode = request.prompt[0]
            if mode == DIE_ONCE_MIDWAY and done == 20 and not (self.folder / "died").exists():
                (self.folder / "died").touch()
                mode = DIE
            if mode == DIE:
                os._exit(3)
            time.sleep({HANG: 60, SLOW: 0.1}.get(mode, 0))
            self.computed += mode not in (SPIN, COMPILE)
            self.waits += mode == COMPILE
            if mode not in (HOLD, SPIN, COMPILE):
                self.sequences[sequence_id][1] += 1
                outputs.append(Output(sequence_id, [done], "length" if done + 1 == request.max_tokens else None))
        self.abort([output.id for output in outputs if output.finish])
        return outputs


def start_executor(options, on_lost):
    return None


if __name__ == "__main__":
    sys.modules["pagemill.engine.engine"] = sys.modules["pagemill.engine.start.startup"] = sys.modules[__name__]
    process.main()
