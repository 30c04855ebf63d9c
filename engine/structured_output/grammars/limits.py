"""What a grammar may cost. docs/api.md lists these."""

import os

COMPILE_SECONDS = 10.0  # not counting the wait for its turn
COMPILE_BYTES = 2**30
TOTAL_BYTES = 2**32  # of all grammars together; beyond it, the largest is ended
STACK_BYTES = 2**23

# A compilation starts as a short one. Long ones have their own slot, so that none of them holds up a short one.
SHORT_SECONDS = 0.5
SHORT_SLOTS, LONG_SLOTS = 2, 1
LONG_QUEUE = 16  # long compilations that may wait for that slot
OLDEST_EVERY = 8  # one start in so many goes to the oldest grammar, whatever its priority

SPARE_WORKERS = 64  # beyond one for each seat; further grammars wait for a worker to end
PRIORITY_WORKERS = 16  # beyond those, for grammars that have a higher priority than one that has a worker
CACHED_WORKERS = 4  # that are kept although no request uses them

MASK_THREADS = max(1, min((os.cpu_count() or 1) // 2, 4))  # of each grammar
MASK_SECONDS = 0.025  # of processor time; a mask of a JSON schema takes about 0.0001
OVERDRAFT_SECONDS = 2.0  # by which a sequence's masks may exceed that, less what its quick masks make up for
ANSWER_SECONDS = 10.0  # that a sequence waits for one mask

HEARTBEAT_SECONDS = 1.0
SILENT_SECONDS, INDEX_SECONDS = 10.0, 60.0  # after which the host counts as hung: between heartbeats, and to its first
