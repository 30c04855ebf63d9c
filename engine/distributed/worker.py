"""The process of a rank other than 0. It runs what rank 0 sends it, and exits when rank 0 does."""

import os
import sys
import time
import traceback
from multiprocessing.connection import Connection

from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.process import end_with_parent


def main() -> None:
    end_with_parent()
    import torch.distributed as dist

    from pagemill.engine.distributed.group import Group

    link = Connection(int(sys.argv[1]))
    path, shard, device_type, deterministic = link.recv()
    store, group = dist.FileStore(path), Group(shard, [link], device_type, deterministic)
    try:
        group.connect(store)
        while True:
            work, args = link.recv()
            work(group, *args)
    except (EOFError, ConnectionError):
        os._exit(0)
    except StartupError as error:
        cause = f"Rank {shard.rank}: {error}"
    except Exception as error:
        # If another rank died first, rank 0 kills this one during the sleep, and reports only the first cause.
        time.sleep(1)
        traceback.print_exc()
        cause = f"Rank {shard.rank} failed with the {type(error).__name__} above."
    store.set(f"failure of rank {shard.rank}", cause)
    # A normal exit would wait for the other ranks.
    os._exit(1)


if __name__ == "__main__":
    main()
