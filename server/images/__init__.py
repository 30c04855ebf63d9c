"""From what a message says of an image to the pixels that the engine takes. All of it may block, so it runs in threads."""
