"""Parses --limit-mm-per-prompt and --mm-processor-kwargs. The second is also a field of a chat request."""

from typing import Any

# A request may have this many images by default.
MAX_IMAGES = 500
# transformers' two sizes are areas in pixels, despite their names.
SIZE_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
VIDEO_KEYS = {"fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "videos_kwargs", "audio_kwargs"}
MIN_AREA, MAX_AREA = 32 * 32, 2**26


def image_count(limits: dict[str, Any]) -> int:
    """Returns the image limit in --limit-mm-per-prompt. Its limits on video and audio are ignored."""
    if unknown := limits.keys() - {"image", "video", "audio"}:
        raise ValueError(f"should have the keys image, video or audio, not {min(unknown)!r}")
    count = limits.get("image", MAX_IMAGES)
    return _whole("image", count.get("count", MAX_IMAGES) if isinstance(count, dict) else count, 0, 2**31)


def pixel_bounds(given: dict[str, Any]) -> dict[str, int]:
    """Returns whichever of `min_pixels` and `max_pixels` are set in --mm-processor-kwargs."""
    bounds: dict[str, int] = {}
    for key, value in given.items():
        if key in ("size", "images_kwargs") and isinstance(value, dict):
            bounds = pixel_bounds({SIZE_KEYS.get(name) or name: each for name, each in value.items()}) | bounds
        elif key in SIZE_KEYS.values():
            bounds[key] = _whole(key, value, MIN_AREA if key == "max_pixels" else 1, MAX_AREA)
        elif key not in VIDEO_KEYS and key != "use_fast":
            raise ValueError(f"should have the keys min_pixels, max_pixels or size, not {key[:40]!r}")
    if bounds.get("min_pixels", 0) > bounds.get("max_pixels", MAX_AREA):
        raise ValueError("should not have min_pixels above max_pixels")
    return bounds


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"should give {name} as a whole number from {least} to {most}")
    return value
