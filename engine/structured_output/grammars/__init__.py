"""A grammar is a program written by a client, so it is never compiled or run in the server or the engine.

`client.py` is the engine's end. It starts one host (`host.py`), which indexes the vocabulary and forks a worker for
each distinct grammar (`worker.py`). The worker compiles it, and then sends its masks straight to the engine.
"""
