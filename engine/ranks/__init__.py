"""Tensor parallelism: the engine's process is rank 0, which plans, and starts a worker process for each other rank.

`workers.py` is rank 0's end of those processes and `worker.py` is theirs. `group.py` has the collectives, and
`runner.py` sends each step to every rank. How a model is cut is in `engine/models/share.py` and `split.py`.
"""
