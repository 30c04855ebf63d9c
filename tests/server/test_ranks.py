"""A server whose engine has two ranks."""

import psutil
import pytest
from checkpoints import checkpoint
from servers import eventually, serve

from pagemill.engine.errors import StartupError
from pagemill.server.cluster.launch import gpus_each
from pagemill.server.settings import Settings

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": [5, 6], "max_tokens": 30000, "ignore_eos": True}
SHORT = {"prompt": [5, 6, 7], "max_tokens": 3, "ignore_eos": True, "temperature": 0, "return_token_ids": True}


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_rank_that_dies_or_hangs_is_a_lost_engine():
    def lose(fault):
        stream = server.events(COMPLETIONS, **ENDLESS)
        next(stream)
        first = server.engine()
        [second] = [each for each in first.children() if "pagemill.engine.distributed.worker" in each.cmdline()]
        fault(second)
        assert list(stream)[-1]["error"]["code"] == "engine_lost"
        assert eventually(lambda: gone(first) and gone(second))

    with serve(checkpoint("llama"), "-tp", 2, "--stall-timeout", 3) as server:
        answer = server.ok(COMPLETIONS, **SHORT)["choices"][0]["token_ids"]
        lose(psutil.Process.kill)
        assert eventually(server.healthy, 120)
        assert server.ok(COMPLETIONS, **SHORT)["choices"][0]["token_ids"] == answer
        # A suspended worker cannot exit by itself, so this also covers a server that is killed.
        lose(psutil.Process.suspend)
        assert eventually(lambda: "made no progress" in server.log.read_text())
        assert "Rank 1 was killed" in server.log.read_text() and "Traceback" not in server.log.read_text()


def test_each_replica_asks_ray_for_its_gpus():
    settings = Settings(replicas=2, tensor_parallel_size=4)
    assert gpus_each(settings, 8) == 4
    with pytest.raises(StartupError, match="2 replicas need 4 GPUs each, and there are 7"):
        gpus_each(settings, 7)
