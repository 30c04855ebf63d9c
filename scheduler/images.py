"""Which images are encoded in a step, and whose embeddings the runner keeps.

A sequence gets a prefill row only when all the images that the row could reach are encoded. It holds all of
those or none, so nobody waits for room while holding some. What nobody holds stays until its room is wanted.
"""

from collections import OrderedDict
from dataclasses import dataclass

from pagemill.scheduler.budget import Budget
from pagemill.scheduler.plan import Encode, Plan, SchedulerConfig
from pagemill.scheduler.seating import Seating
from pagemill.scheduler.sequence import ImageSpan, Sequence


@dataclass(slots=True)
class _Kept:
    tokens: int
    pieces: int
    done: int = 0

    @property
    def half_done(self) -> bool:
        return 0 < self.done < self.pieces


class Images:
    def __init__(self, config: SchedulerConfig, seating: Seating) -> None:
        self._config = config
        self._seating = seating
        self._kept: OrderedDict[bytes, _Kept] = OrderedDict()  # the next to go first
        self._dropped: list[bytes] = []  # for the next plan that runs
        self.encoded = self.encoded_pieces = 0

    def prepare(self, sequence: Sequence, plan: Plan, budget: Budget) -> bool:
        """Spends time on the images of a seated sequence's next row. True once they are all encoded."""
        start, end = sequence.computed, sequence.computed + self._config.max_step_tokens
        wanted = {image.key: image for image in sequence.images if image.start < end and image.end > start}
        sequence.held_images = frozenset(wanted)
        if not self._claim(wanted):
            sequence.held_images = frozenset()
            return False
        begun_first = sorted(wanted.values(), key=lambda image: not self._kept[image.key].done)
        return all(self._encode(sequence, image, plan, budget) for image in begun_first)

    def finish_plan(self, plan: Plan) -> None:
        if self._dropped:
            plan.dropped_images, self._dropped = self._dropped, []

    def drop_idle(self) -> None:
        for key in self._idle():
            self._drop(key)

    def _claim(self, wanted: dict[bytes, ImageSpan]) -> bool:
        new = {
            key: _Kept(each.end - each.start, len(each.work)) for key, each in wanted.items() if key not in self._kept
        }
        if new:
            excess = sum(each.tokens for each in (*self._kept.values(), *new.values())) - self._config.kept_image_tokens
            if not self._free(excess, self._idle()):
                return False
            self._kept |= new
        for key in wanted:
            self._kept.move_to_end(key)
        return True

    def _encode(self, sequence: Sequence, image: ImageSpan, plan: Plan, budget: Budget) -> bool:
        kept = self._kept[image.key]
        if kept.done == kept.pieces:
            return True
        if not (count := budget.pieces(image.work[kept.done :])) or not (kept.done or self._room_to_begin(kept)):
            return False
        work = sum(image.work[kept.done : kept.done + count])
        plan.encodes.append(Encode(sequence, image.key, kept.done, count, work))
        budget.spend_on_images(work)
        kept.done += count
        self.encoded_pieces += count
        self.encoded += kept.done == kept.pieces
        return kept.done == kept.pieces

    def _room_to_begin(self, image: _Kept) -> bool:
        """Half-encoded images take far more memory than embeddings. One that nobody waits for any more gives way."""
        begun = sum(each.tokens for each in self._kept.values() if each.half_done)
        excess = begun + image.tokens - self._config.encoding_image_tokens
        return excess <= 0 or self._free(excess, [key for key in self._idle() if self._kept[key].half_done])

    def _idle(self) -> list[bytes]:
        held = {key for sequence in self._seating.prefilling for key in sequence.held_images}
        return [key for key in self._kept if key not in held]

    def _free(self, tokens: int, keys: list[bytes]) -> bool:
        """Drops the first of `keys`, unless even all of them would be too little."""
        if sum(self._kept[key].tokens for key in keys) < tokens:
            return False
        for key in keys:
            if tokens > 0:
                tokens -= self._drop(key)
        return True

    def _drop(self, key: bytes) -> int:
        if (kept := self._kept.pop(key)).done:
            self._dropped.append(key)
        return kept.tokens
