"""Requests on their way to the scheduler: checked, and held back until their grammars and adapters are ready."""

import random

from pagemill.engine.errors import RequestError
from pagemill.engine.ipc.messages import MAX_TOP_LOGPROBS, EngineInfo, Image, Output, Request
from pagemill.engine.lora import LoraManager
from pagemill.engine.models.vision_spec import VisionSpec
from pagemill.engine.sequence import EngineSequence, make_sequences
from pagemill.engine.structured_output.manager import StructuredOutputManager
from pagemill.scheduler.sequence import ImageSpan


class Arrivals:
    def __init__(
        self,
        info: EngineInfo,
        guides: StructuredOutputManager,
        adapters: LoraManager | None,
        seed: int | None,
        vision: VisionSpec | None,
    ) -> None:
        self._info, self._guides, self._vision = info, guides, vision
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self._adapters = adapters
        self._held: list[list[EngineSequence]] = []
        self._refused: list[Output] = []

    def __bool__(self) -> bool:
        return bool(self._held or self._refused or self._adapters)

    def add(self, request: Request) -> list[EngineSequence]:
        """Its sequences, which `take` gives once they can run."""
        if cause := self._fault(request) or self._image_fault(request):
            ids = range(request.id, request.id + request.n)
            self._refused += [Output(id, [], "error", error=cause, fault="request") for id in ids]
            return []
        sequences = make_sequences(
            request, self._info.max_model_len, self._seeds, tuple(map(self._span, request.images))
        )
        for sequence, guide in zip(sequences, self._guides.build(request)):
            sequence.guide, sequence.plain = guide, False
        if request.adapter and self._adapters is not None:
            self._adapters.enter(sequences)
        self._held.append(sequences)
        return sequences

    def take(self) -> tuple[list[list[EngineSequence]], list[Output]]:
        """The choices of each request that is ready, less those aborted meanwhile, and what to tell their callers."""
        held, outputs, ready = self._held, self._refused, []
        self._held, self._refused = [], []
        self._guides.poll()
        for sequences in held:
            if not (first := next((sequence for sequence in sequences if not sequence.finish), None)):
                continue
            try:
                if first.guide and not first.guide.ready():
                    self._held.append(sequences)
                    continue
            except RequestError as error:
                failed = [sequence.id for sequence in sequences if not sequence.finish]
                outputs += [Output(id, [], "error", error=str(error), fault=error.fault) for id in failed]
                continue
            if first.request.adapter and self._adapters is not None:
                self._adapters.hold(sequences)
            else:
                ready.append([sequence for sequence in sequences if not sequence.finish])
            if first.request.grammar is not None:
                outputs.append(Output(first.id, []))
        let_through, failures = self._adapters.take() if self._adapters else ([], [])
        return ready + let_through, outputs + failures

    def leave(self, sequence: EngineSequence) -> None:
        """It has ended, here or in the scheduler."""
        sequence.drop_guide()
        if self._adapters is not None:
            self._adapters.leave(sequence)

    def _span(self, image: Image) -> ImageSpan:
        assert self._vision is not None
        pieces = self._vision.pieces(image.end - image.start, self._info.device)
        return ImageSpan(image.start, image.end, image.key, pieces.gigaflops)

    def _image_fault(self, request: Request) -> str | None:
        vision, free_from = self._vision, 0
        for image in request.images:
            if vision is None:
                return "This engine reads text only."
            tokens = image.end - image.start
            if not (free_from <= image.start < image.end <= len(request.prompt) and image.rows > 0):
                return "The images do not lie one after another in the prompt."
            if tokens > vision.most_tokens or len(image.pixels) != 3 * tokens * vision.side**2:
                return f"An image has more than {vision.most_tokens} tokens, or pixels that do not fit its tokens."
            free_from = image.end
        return None

    def _fault(self, request: Request) -> str | None:
        """The server has checked all this. A slip there must not become a fault on the device, which ends everyone."""
        prompt, room = request.prompt, self._info.max_model_len - (request.max_tokens > 0)
        if not 0 < len(prompt) <= room:
            return f"The prompt has {len(prompt)} tokens, and must have 1 to {room}."
        if request.adapter and self._adapters is None:
            return "An adapter needs --enable-lora."
        closing = request.reasoning.closing if request.reasoning else []
        for tokens in (prompt, request.sampling.logit_bias, closing, request.stop_tokens, *request.bad_words):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._info.vocab_size:
                return f"A token id is outside the vocabulary of {self._info.vocab_size}."
        if request.allowed_mask is not None and len(request.allowed_mask) != -(-self._info.vocab_size // 32) * 4:
            return "The mask of allowed tokens does not fit the vocabulary."
        if not all(0 <= (top or 0) <= MAX_TOP_LOGPROBS for top in (request.logprobs, request.prompt_logprobs)):
            return f"At most {MAX_TOP_LOGPROBS} logprobs are given for a token."
        return "max_tokens is negative." if request.max_tokens < 0 else None
