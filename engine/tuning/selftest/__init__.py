"""Compares each Triton kernel with its reference, on seeded inputs."""
