"""KV offloading over several ranks. Each rank copies its own shard of a block, to tiers of its own."""

import threading
from collections import defaultdict

from pagemill.engine.distributed.group import Group
from pagemill.engine.distributed.workers import Workers
from pagemill.engine.offloading import Copier, Offloader
from pagemill.scheduler.offloading.transfers import Done, Message, Tier
from pagemill.scheduler.plan import EngineStats


class ShardedOffloader:
    """A transfer has ended when it has on every rank, and has failed if it has on any."""

    def __init__(self, own: Offloader, workers: Workers) -> None:
        self._own, self._workers = own, workers
        self.block_bytes, self.capacity, self.root_key = own.block_bytes, own.capacity, own.root_key
        self._reports: defaultdict[int, list[Done]] = defaultdict(list)

    def holds(self, tier: Tier, key: bytes) -> bool:
        return self._own.holds(tier, key)

    def send(self, message: Message) -> None:
        with self._workers.watched():
            self._workers.send(message)
            self._own.send(message)

    def finished(self) -> list[Done]:
        reports, finished = self._own.finished(), []
        with self._workers.watched():
            for link in self._workers.group.links:
                while link.poll():
                    reports.append(link.recv())
        for report in reports:
            self._reports[report.id].append(report)
            if len(self._reports[report.id]) == self._workers.group.shard.size:
                each = self._reports.pop(report.id)
                finished.append(Done(report.id, all(done.ok for done in each), max(done.seconds for done in each)))
        return finished

    def update_stats(self, stats: EngineStats) -> None:
        self._own.update_stats(stats)

    def close(self) -> None:
        self._own.close()


def report_to_rank_0(copier: Copier, group: Group) -> None:
    """Makes a worker's copier send its reports to rank 0. After startup, nothing else is sent in that direction."""
    sending = threading.Lock()

    def report(done: Done) -> None:
        with sending:
            group.links[0].send(done)

    copier.on_done = report
