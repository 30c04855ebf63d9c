import sys

import fake_openai
import psutil
import pytest

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import launch


def test_a_server_is_started_read_and_ended_even_after_an_interrupt():
    with pytest.raises(KeyboardInterrupt), launch([sys.executable, fake_openai.__file__, "{port}"]) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.metrics() == {"vllm:x_total": 5}
        raise KeyboardInterrupt
    assert not psutil.pid_exists(server.pid)


def test_a_server_that_exits_is_reported_in_its_own_words():
    command = [sys.executable, "-c", "raise SystemExit('no such model')"]
    with pytest.raises(BenchError, match="status 1:\nno such model"), launch(command):
        pass


def test_a_server_that_never_answers_is_given_up():
    command = [sys.executable, "-c", "import time; time.sleep(60)"]
    with pytest.raises(BenchError, match="not ready"), launch(command, timeout=0.1):
        pass


@pytest.mark.parametrize("name", ["PAGEMILL_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY", "PAGEMILL_SSL_CERTFILE"])
def test_a_server_gets_no_variable_that_would_lock_the_benchmark_out(monkeypatch, name):
    monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("PAGEMILL_DEVICE", "cpu")
    code = f"import os; raise SystemExit(repr([os.getenv({name!r}), os.getenv('PAGEMILL_DEVICE')]))"
    with pytest.raises(BenchError, match=r"\[None, 'cpu'\]"), launch([sys.executable, "-c", code]):
        pass
