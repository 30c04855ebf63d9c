"""vLLM's two flags that take JSON about images. The second is also a field of a chat request."""

from typing import Any

MOST_IMAGES = 500  # in a request, by default
SIZE_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # which are areas, despite their names
VIDEO_KEYS = {"fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "videos_kwargs", "audio_kwargs"}
LEAST_AREA, MOST_AREA = 32 * 32, 2**26


def image_count(limits: dict[str, Any]) -> int:
    """From --limit-mm-per-prompt. Other media are never taken, whatever it says of them."""
    if unknown := limits.keys() - {"image", "video", "audio"}:
        raise ValueError(f"should have the keys image, video or audio, not {min(unknown)!r}")
    count = limits.get("image", MOST_IMAGES)
    return _whole("image", count.get("count", MOST_IMAGES) if isinstance(count, dict) else count, 0, 2**31)


def pixel_bounds(given: dict[str, Any]) -> dict[str, int]:
    """`min_pixels` and `max_pixels`, as far as --mm-processor-kwargs gives them."""
    bounds: dict[str, int] = {}
    for key, value in given.items():
        if key in ("size", "images_kwargs") and isinstance(value, dict):
            bounds = pixel_bounds({SIZE_KEYS.get(name) or name: each for name, each in value.items()}) | bounds
        elif key in SIZE_KEYS.values():
            bounds[key] = _whole(key, value, LEAST_AREA if key == "max_pixels" else 1, MOST_AREA)
        elif key not in VIDEO_KEYS and key != "use_fast":
            raise ValueError(f"should have the keys min_pixels, max_pixels or size, not {key[:40]!r}")
    if bounds.get("min_pixels", 0) > bounds.get("max_pixels", MOST_AREA):
        raise ValueError("should not have min_pixels above max_pixels")
    return bounds


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"should give {name} as a whole number from {least} to {most}")
    return value
