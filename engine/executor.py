"""An executor runs the engine's steps. This one has a single rank, and `distributed` has one for several."""

from dataclasses import dataclass

from pagemill.engine.ipc.messages import EngineInfo
from pagemill.engine.lora import SlotStore
from pagemill.engine.offloading import Offloader
from pagemill.engine.runner.inputs import Masks, StepInput
from pagemill.engine.runner.runner import Launched, Runner
from pagemill.engine.runner.sampler import Samples
from pagemill.engine.transfer import Stopwatch
from pagemill.scheduler.plan import SchedulerConfig


@dataclass(eq=False)
class Executor:
    runner: Runner  # This is rank 0's runner.
    limits: SchedulerConfig
    info: EngineInfo
    lora_slots: SlotStore | None = None
    offloader: Offloader | None = None

    def forward(self, step: StepInput) -> Launched:
        return self.runner.forward(step)

    def sample(self, launched: Launched, masks: Masks) -> Samples:
        return self.runner.sample(launched, masks)

    def wait(self, stopwatch: Stopwatch) -> float:
        """Blocks until a step has ended, and returns its seconds."""
        return stopwatch.wait()

    def close(self) -> None:
        """Ends the threads and processes that the executor started."""
        if self.offloader:
            self.offloader.close()
