"""The forward pass of each supported family. Internal."""
