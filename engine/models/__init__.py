"""The forward pass of each supported model family."""
