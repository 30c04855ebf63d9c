"""The limits on the time and memory that grammars may use. The docs list them for users."""

import os

COMPILE_SECONDS = 10.0  # Time spent in the queue does not count.
COMPILE_BYTES = 2**30
TOTAL_BYTES = 2**32  # If all workers together use more than this, the largest is killed.
STACK_BYTES = 2**23

# A compilation counts as long after SHORT_SECONDS. Long ones run under a separate concurrency limit, so they never
# delay a short one.
SHORT_SECONDS = 0.5
SHORT_SLOTS, LONG_SLOTS = 2, 1
LONG_QUEUE = 16  # At most this many long compilations wait for their turn.
OLDEST_EVERY = 8  # One compilation in this many goes to the oldest grammar, whatever its priority.

SPARE_WORKERS = 64  # There may be this many more workers than `max_num_seqs`. Further grammars wait for one to end.
# This many extra workers are reserved for grammars that have a higher priority than some grammar with a worker.
PRIORITY_WORKERS = 16
CACHED_WORKERS = 4  # This many unused workers are kept for later requests.

MASK_THREADS = max(1, min((os.cpu_count() or 1) // 2, 4))  # Each worker computes masks in this many threads.
MASK_SECONDS = 0.025  # A mask may take this much CPU time. One for a JSON schema takes about 0.0001 s.
# A sequence fails when its masks exceed that time by this much in total. Quicker masks reduce the total.
MAX_EXCESS_SECONDS = 2.0
ANSWER_SECONDS = 10.0  # A sequence fails if it waits this long for one mask.

HEARTBEAT_SECONDS = 1.0
# The host counts as hung after SILENT_SECONDS between heartbeats, or after INDEX_SECONDS without a first one.
SILENT_SECONDS, INDEX_SECONDS = 10.0, 60.0
