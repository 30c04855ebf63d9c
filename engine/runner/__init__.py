"""Plain data in, plain data out: uploads a step, launches it, and samples. It knows nothing of the scheduler."""
