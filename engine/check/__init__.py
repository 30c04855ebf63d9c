"""`pagemill check`, which tests and times the GPU path. Serving never imports this package."""
