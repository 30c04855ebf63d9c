"""Which sequences run, for how many tokens, in which blocks. Integers and the standard library only. Internal.

Start at `Scheduler.plan`. It gives each decoding sequence a row (`rows`, `drafts`), and `prefill` fills what is left of
the step by asking who is next (`ordering`), whether it may start (`admission`) and how much fits (`budget`, `cost`).
Memory is in `seating`, `prefix_cache`, `snapshots` and `forks`. `sequence` says which module writes each field.
"""
