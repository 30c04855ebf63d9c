"""Images: the vision tower, the cache of its embeddings, and M-RoPE."""

from pagemill.engine.multimodal.inputs import image_input
from pagemill.engine.multimodal.loading import load_tower
from pagemill.engine.multimodal.runner import ImageRunner
from pagemill.engine.multimodal.tower import Tower

__all__ = ["ImageRunner", "Tower", "image_input", "load_tower"]
