"""Decides which images are encoded in each step, and which embeddings the runner keeps.

A sequence gets a prefill chunk only when all the images that the chunk could reach are encoded. It holds all of them
or none, so sequences cannot deadlock over the cache. An image that no sequence holds stays until its room is needed.
"""

from collections import OrderedDict
from dataclasses import dataclass

from pagemill.scheduler.cost import PrefillBudget
from pagemill.scheduler.plan import Encode, EngineStats, Plan, SchedulerConfig
from pagemill.scheduler.sequence import ImageSpan, Sequence, Status


@dataclass(slots=True)
class _Entry:
    tokens: int
    pieces: int
    done: int = 0

    @property
    def partly_encoded(self) -> bool:
        return 0 < self.done < self.pieces


class EncoderCacheManager:
    def __init__(self, config: SchedulerConfig, stats: EngineStats) -> None:
        self._config, self._stats = config, stats
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # The least recently used image comes first.
        self._dropped: list[bytes] = []  # The next plan tells the runner to drop these.
        self._held: dict[Sequence, set[bytes]] = {}  # These images must stay while the sequence is in prefill.

    def schedule(self, sequence: Sequence, plan: Plan, budget: PrefillBudget) -> bool:
        """Schedules encoder work for the images of a sequence's next chunk. Returns True once they are all encoded."""
        start = sequence.num_computed_tokens
        end = start + self._config.max_step_tokens
        wanted = {image.key: image for image in sequence.images if image.start < end and image.end > start}
        self._held[sequence] = set(wanted)
        if not self._reserve(wanted):
            self.free(sequence)
            return False
        begun_first = sorted(wanted.values(), key=lambda image: not self._entries[image.key].done)
        return all(self._encode(sequence, image, plan, budget) for image in begun_first)

    def finish_plan(self, plan: Plan) -> None:
        if self._dropped:
            plan.dropped_images, self._dropped = self._dropped, []

    def free(self, sequence: Sequence) -> None:
        self._held.pop(sequence, None)

    def drop_unused(self) -> None:
        for key in self._unused():
            self._drop(key)

    def _reserve(self, wanted: dict[bytes, ImageSpan]) -> bool:
        new = {
            key: _Entry(each.end - each.start, len(each.work))
            for key, each in wanted.items()
            if key not in self._entries
        }
        if new:
            excess = (
                sum(each.tokens for each in (*self._entries.values(), *new.values())) - self._config.kept_image_tokens
            )
            if not self._evict(excess, self._unused()):
                return False
            self._entries |= new
        for key in wanted:
            self._entries.move_to_end(key)
        return True

    def _encode(self, sequence: Sequence, image: ImageSpan, plan: Plan, budget: PrefillBudget) -> bool:
        entry = self._entries[image.key]
        if entry.done == entry.pieces:
            return True
        count = budget.image_pieces(image.work[entry.done :])
        if not count or (entry.done == 0 and not self._room_to_begin(entry)):
            return False
        work = sum(image.work[entry.done : entry.done + count])
        plan.encodes.append(Encode(sequence, image.key, entry.done, count, work))
        budget.spend_on_images(work)
        entry.done += count
        self._stats.encoded_pieces += count
        if entry.done == entry.pieces:
            self._stats.encoded_images += 1
        return entry.done == entry.pieces

    def _room_to_begin(self, image: _Entry) -> bool:
        """Checks for room to begin encoding an image.

        Partly encoded images take far more memory than embeddings, so abandoned ones are evicted to make room.
        """
        begun = sum(each.tokens for each in self._entries.values() if each.partly_encoded)
        excess = begun + image.tokens - self._config.encoding_image_tokens
        return excess <= 0 or self._evict(excess, [key for key in self._unused() if self._entries[key].partly_encoded])

    def _unused(self) -> list[bytes]:
        held = {key for each, keys in self._held.items() if each.status is Status.PREFILLING for key in keys}
        return [key for key in self._entries if key not in held]

    def _evict(self, tokens: int, keys: list[bytes]) -> bool:
        """Drops images in the order of `keys` to free `tokens`. Drops none and returns False if that is impossible."""
        if sum(self._entries[key].tokens for key in keys) < tokens:
            return False
        for key in keys:
            if tokens > 0:
                tokens -= self._drop(key)
        return True

    def _drop(self, key: bytes) -> int:
        entry = self._entries.pop(key)
        if entry.done:
            self._dropped.append(key)
        return entry.tokens
