"""Translates the image work in a scheduler's plan into the runner's `ImageInput`."""

from pagemill.engine.runner.inputs import Encode, ImageInput, ImageRows
from pagemill.engine.sequence import EngineSequence
from pagemill.scheduler.plan import Plan, Row


def image_input(plan: Plan, rows: list[Row], records: dict[int, EngineSequence]) -> ImageInput | None:
    with_images = [(index, row) for index, row in enumerate(rows) if row.sequence.images]
    if not (with_images or plan.encodes or plan.dropped_images):
        return None
    made = ImageInput(plan.dropped_images)
    for work in plan.encodes:
        image = next(image for image in records[work.sequence.id].request.images if image.key == work.key)
        made.encodes.append(Encode(work.key, work.count, None if work.first else image))
    for index, row in with_images:
        sequence, end = records[row.sequence.id], row.start + row.count
        if row.start >= row.sequence.prompt_length:
            made.shifts[index] = sequence.final_shift
            continue
        made.shifts[index] = 0
        for image in sequence.request.images:
            first, last = max(row.start, image.start), min(end, image.end)
            if image.end <= row.start:
                made.shifts[index] += image.shift
            elif first < last:
                place = first - row.start, first - image.start, last - first
                made.spans.append(ImageRows(index, *place, image.key, image.rows, image.columns))
    return made
