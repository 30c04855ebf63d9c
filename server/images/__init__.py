"""Turns an image's URL into the pixels that the engine takes. This code blocks, so it runs in threads."""
