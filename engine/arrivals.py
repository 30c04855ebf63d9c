"""Validates new requests, and holds them back from the scheduler until their grammars and adapters are ready."""

import random

from pagemill.engine.errors import RequestError
from pagemill.engine.ipc.messages import MAX_TOP_LOGPROBS, EngineInfo, Image, Output, Request
from pagemill.engine.lora import LoraManager
from pagemill.engine.models.vision_spec import VisionSpec
from pagemill.engine.sequence import EngineSequence
from pagemill.engine.structured_output.manager import StructuredOutputManager
from pagemill.scheduler.sequence import ImageSpan, Sequence

# This multiplier spaces the seeds of a request's choices, so that choice 1 of one seed differs from choice 0 of the
# next.
CHOICE_STRIDE = 0x9E3779B97F4A7C15


class Arrivals:
    def __init__(
        self,
        info: EngineInfo,
        structured_output: StructuredOutputManager,
        adapters: LoraManager | None,
        seed: int | None,
        vision: VisionSpec | None,
    ) -> None:
        self._info, self._structured_output, self._adapters, self._vision = info, structured_output, adapters, vision
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self._held: list[list[EngineSequence]] = []
        self._refused: list[Output] = []

    def __bool__(self) -> bool:
        return bool(self._held or self._refused or self._adapters)

    def add(self, request: Request) -> list[EngineSequence]:
        """Returns the request's choices, which `take` releases once they can run. An invalid request has none."""
        ids = range(request.id, request.id + request.n)
        if cause := self._request_error(request) or self._image_error(request):
            self._refused += [Output(id, [], "error", error=cause, fault="request") for id in ids]
            return []
        self._structured_output.add(request)
        constrained = request.id in self._structured_output.states
        seed = self._seeds.getrandbits(64) if request.sampling.seed is None else request.sampling.seed
        choices = [
            EngineSequence(
                id=id,
                request=request,
                seed=(seed + choice * CHOICE_STRIDE) % 2**64,
                # The adapter's digest goes before the colon, so a client's cache salt cannot imitate it.
                salt=f":{request.cache_salt}",
                plain=not constrained and not request.sampling.logit_bias and request.logprobs is None,
                scored=1 if choice == 0 and request.prompt_logprobs is not None else None,
                final_shift=sum(image.shift for image in request.images),
            )
            for choice, id in enumerate(ids)
        ]
        if request.adapter and self._adapters is not None:
            self._adapters.enter(choices)
        self._held.append(choices)
        return choices

    def take(self) -> tuple[list[list[Sequence]], list[Output]]:
        """Returns the scheduler's sequences for each request that has become ready, and the outputs for clients."""
        held, outputs, ready = self._held, self._refused, []
        self._held, self._refused = [], []
        self._structured_output.poll()
        for choices in held:
            live = [choice for choice in choices if not choice.finish]
            if not live:
                continue
            request, state = live[0].request, self._structured_output.states.get(live[0].id)
            try:
                if state and not state.ready():
                    self._held.append(live)
                    continue
            except RequestError as error:
                outputs += [Output(choice.id, [], "error", error=str(error), fault=error.fault) for choice in live]
                continue
            if request.adapter and self._adapters is not None:
                self._adapters.hold(live)
            else:
                ready.append(live)
            if request.grammar is not None:
                outputs.append(Output(live[0].id, []))
        with_adapters, failures = self._adapters.take() if self._adapters else ([], [])
        return [self._sequences_for(choices) for choices in ready + with_adapters], outputs + failures

    def _sequences_for(self, choices: list[EngineSequence]) -> list[Sequence]:
        """Builds a scheduler `Sequence` for each choice. They share the prompt's token list until they start to run."""
        request = choices[0].request
        tokens, stop_tokens = list(request.prompt), frozenset(request.stop_tokens)
        images = tuple(map(self._span, request.images))
        sequences = []
        for choice in choices:
            choice.scheduled = Sequence(
                id=choice.id,
                tokens=tokens,
                max_tokens=min(request.max_tokens, self._info.max_model_len - len(tokens)),
                stop_tokens=stop_tokens,
                priority=request.priority,
                group=request.id if request.group is None else request.group,
                salt=choice.salt,
                hints=tuple(request.hints),
                images=images,
                reads_cache=choice.scored is None,
            )
            sequences.append(choice.scheduled)
        return sequences

    def _span(self, image: Image) -> ImageSpan:
        assert self._vision is not None
        pieces = self._vision.pieces(image.end - image.start, self._info.device)
        return ImageSpan(image.start, image.end, image.key, pieces.gigaflops)

    def _image_error(self, request: Request) -> str | None:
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

    def _request_error(self, request: Request) -> str | None:
        """Repeats the server's checks, because a value that slips through would crash the device for all requests."""
        prompt, room = request.prompt, self._info.max_model_len
        if request.max_tokens > 0:
            room -= 1
        if not 0 < len(prompt) <= room:
            return f"The prompt has {len(prompt)} tokens, and must have 1 to {room}."
        if request.adapter and self._adapters is None:
            return "An adapter needs --enable-lora."
        closing = request.reasoning.closing if request.reasoning else []
        listed = request.sampling.logit_bias, request.stop_tokens, request.logprob_token_ids, *request.bad_words
        for tokens in (prompt, closing, *listed):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._info.vocab_size:
                return f"A token id is outside the vocabulary of {self._info.vocab_size}."
        if request.allowed_mask is not None and len(request.allowed_mask) != -(-self._info.vocab_size // 32) * 4:
            return "The mask of allowed tokens does not fit the vocabulary."
        if not all(0 <= (top or 0) <= MAX_TOP_LOGPROBS for top in (request.logprobs, request.prompt_logprobs)):
            return f"At most {MAX_TOP_LOGPROBS} logprobs are given for a token."
        if request.max_tokens < 0:
            return "max_tokens is negative."
        return None
