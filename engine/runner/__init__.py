"""Uploads a step, launches it and samples. Its inputs and outputs are plain data, independent of the scheduler."""
