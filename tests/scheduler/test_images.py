"""Encoding shares a step's time, keeps within its memory, and never stalls."""

import random
from itertools import pairwise

import pytest
from simulated_device import CPU_COSTS, Device, Rig, config, text

from pagemill.scheduler.sequence import ImageSpan, Status

PAD = 7


class SeeingDevice(Device):
    """Also refuses a row that reaches an image which is not encoded, and more images than there is memory for."""

    def __init__(self, config):
        super().__init__(config)
        self.images, self.begun = {}, 0  # Each key maps to the image's tokens and its remaining pieces.

    def run(self, plan):
        for key in plan.dropped_images:
            del self.images[key]
        for work in plan.encodes:
            image = next(image for image in work.sequence.images if image.key == work.key)
            if not work.first:
                assert work.key not in self.images
                self.images[work.key], self.begun = [image.end - image.start, len(image.work)], self.begun + 1
            assert sum(tokens for tokens, left in self.images.values() if left) <= self.config.encoding_image_tokens
            assert self.images[work.key][1] == len(image.work) - work.first >= work.count > 0
            self.images[work.key][1] -= work.count
        assert sum(tokens for tokens, _ in self.images.values()) <= self.config.kept_image_tokens
        for row in plan.prefill:
            reached = [
                each for each in row.sequence.images if each.start < row.start + row.count and each.end > row.start
            ]
            assert not any(self.images[image.key][1] for image in reached)
        return super().run(plan)


def rig_for(overlap=False, **changes):
    settings = config(**{"image_tokens": 800, "max_step_tokens": 512} | changes)
    return Rig(settings, overlap, CPU_COSTS, SeeingDevice(settings))


def show(rig, sizes, max_tokens=1, pieces=78, **fields):
    """Adds a prompt with images of these sizes. Images of equal size count as the same image."""
    prompt, images = text(5), []
    for size in sizes:
        images.append(ImageSpan(len(prompt), len(prompt) + size, size.to_bytes(4), (size / 70,) * pieces))
        prompt += [PAD] * size + text(3)
    return rig.add(prompt, max_tokens, images=tuple(images), **fields)


def test_a_stream_keeps_flowing_while_an_image_is_encoded():
    rig = rig_for()
    show(rig, [64]), rig.drain()  # This lets the cost model learn the vision encoder's speed.
    stream = rig.add(text(20), 400)
    rig.step(20)
    seeing = show(rig, [768])
    rig.drain()
    times = rig.times[stream]
    gaps = sorted(later - earlier for earlier, later in pairwise(times))
    assert rig.times[seeing][0] < times[-1] and gaps[-1] < 5 * gaps[len(gaps) // 2]


def test_a_short_prompt_passes_a_long_encoding_with_no_stream_about():
    rig = rig_for()
    seeing = show(rig, [800], pieces=2000)
    rig.step()
    short = rig.add(text(20))
    rig.drain()
    assert rig.times[short][0] < rig.times[seeing][0] / 5


def test_a_burst_about_one_image_encodes_it_once():
    rig = rig_for(prefix_caching=False)
    for _ in range(6):
        show(rig, [700])
    rig.drain()
    assert rig.device.begun == 1


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_images_ends_with_the_right_replies(seed):
    rng = random.Random(seed)
    mode = [{}, {"deterministic": True}, {"chunked_prefill": False, "max_length": 1000, "max_step_tokens": 1016}][
        seed % 3
    ]
    rig = rig_for(seed % 2, **{"image_tokens": 300, "max_step_tokens": 128, "blocks": rng.choice((40, 400))} | mode)
    sequences = []
    for _ in range(25):
        sizes = [rng.choice((4, 30, 100, 299, 300)) - rng.randrange(3) for _ in range(rng.randrange(4))]
        made = show(rig, sizes, rng.randint(1, 20), pieces=9, n=rng.choice((1, 1, 2)), priority=rng.randrange(2))
        sequences += made if isinstance(made, list) else [made]
        rig.step(rng.randrange(4))
        if rng.random() < 0.3:
            rig.scheduler.abort(rng.choice(sequences[-4:]))
        if rng.random() < 0.1:
            rig.scheduler.reset_prefix_cache()
    rig.drain()
    for sequence in sequences:
        assert sequence.status is Status.FINISHED_ABORTED or rig.outputs[sequence] == rig.device.reply(sequence)
