"""`pagemill check`, and the checks of the kernels at start. Internal."""
