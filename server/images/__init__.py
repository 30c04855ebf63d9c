"""From what a message says of an image to the pixels that the engine takes. It blocks, so it runs in threads."""
