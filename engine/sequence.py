"""The engine's own record of each sequence. It lies beside the scheduler's `Sequence`, which the engine only reads."""

from dataclasses import dataclass

from pagemill.engine.ipc.messages import Request
from pagemill.scheduler.sequence import Sequence


@dataclass(eq=False, slots=True)
class EngineSequence:
    id: int
    request: Request
    seed: int
    salt: str
    plain: bool  # True if the logits go straight to the sampling kernel, with no bitmask, bias or logprobs.
    # The logprobs of the prompt tokens before this position have been requested. It is None if none are wanted.
    scored: int | None
    final_shift: int  # After the last image, a token's M-RoPE position is its index plus this.
    adapter_slot: int = -1
    extra_targets: bool = False  # True if its adapter changes the shared expert, its gate, the embedding or the head.
    scheduled: Sequence | None = None  # This is set when the sequence is handed to the scheduler.
    admitted_at: float = 0.0  # This is the monotonic time of its first admission.
    finish: str | None = None

    @property
    def priority(self) -> int:
        return self.request.priority
