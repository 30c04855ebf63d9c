"""Decides which sequences run in each step, for how many tokens, and in which blocks. It needs no torch.

Start at `Scheduler.schedule` in `scheduler.py`. `sequence.py` and `plan.py` define its input and output.

- Who runs: `request_queue.py`, `policy.py` and `admission.py`.
- For how many tokens: `cost.py`, `spec_decode.py` and `encoder_cache.py`.
- In which blocks: `kv_cache_manager.py`, `prefix_cache.py` and `snapshots.py`.
- Which blocks are copied to host memory and disk, and back: `offloading/`.
"""
