"""A sequence with what only the engine needs to know about it."""

import random
from dataclasses import dataclass
from typing import cast

from pagemill.engine.ipc.messages import Request
from pagemill.engine.structured_output.manager import GrammarState
from pagemill.scheduler.plan import Encode, Row
from pagemill.scheduler.sequence import ImageSpan, Sequence

CHOICE_STRIDE = 0x9E3779B97F4A7C15  # odd and large, so that choice 1 of a seed is not choice 0 of the next


@dataclass(eq=False, slots=True, kw_only=True)
class EngineSequence(Sequence):
    request: Request
    seed: int
    guide: GrammarState | None = None
    plain: bool = True  # its logits go straight to the sampling kernel: no guide, bias or logprobs
    scored: int | None = None  # prompt tokens whose logprobs are on their way; None if none are wanted
    adapter_slot: int = -1
    queued: bool = False  # the scheduler has it
    final_shift: int = 0  # the rotary position of a token after its images, less its index
    seated_at: float = 0.0  # for the first time, by the monotonic clock

    def advance_guide(self, tokens: list[int]) -> None:
        assert self.guide is not None
        self.guide.advance(tokens)
        if not self.guide.active:
            self.drop_guide()

    def drop_guide(self) -> None:
        if self.guide:
            self.guide.close()
            self.guide = None


def sequence_of(row: Row | Encode) -> EngineSequence:
    return cast(EngineSequence, row.sequence)


def make_sequences(
    request: Request, max_length: int, seeds: random.Random, images: tuple[ImageSpan, ...] = ()
) -> list[EngineSequence]:
    """One for each choice. They share one list of tokens, until the scheduler gives each its own."""
    seed = seeds.getrandbits(64) if request.sampling.seed is None else request.sampling.seed
    tokens, stop_tokens = list(request.prompt), frozenset(request.stop_tokens)
    sequences = []
    for choice in range(request.n):
        scores_prompt = choice == 0 and request.prompt_logprobs is not None
        sequence = EngineSequence(
            id=request.id + choice,
            tokens=tokens,
            max_tokens=min(request.max_tokens, max_length - len(request.prompt)),
            stop_tokens=stop_tokens,
            priority=request.priority,
            group=request.id if request.group is None else request.group,
            salt=f":{request.cache_salt}",  # after an adapter's digest, which no salt can then pass for
            hints=tuple(request.hints),
            reads_cache=not scores_prompt,
            images=images,
            final_shift=sum(image.shift for image in request.images),
            request=request,
            seed=(seed + choice * CHOICE_STRIDE) % 2**64,
            plain=not request.sampling.logit_bias and request.logprobs is None,
            scored=1 if scores_prompt else None,
        )
        sequences.append(sequence)
    return sequences
