import json
import os
import subprocess
import sys
from itertools import islice

import failing_checks
import pytest
import torch
from checkpoints import checkpoint, oracle
from safetensors.torch import save_file

from pagemill.engine.check import correctness
from pagemill.engine.check.cli import main
from pagemill.engine.check.context import CheckContext
from pagemill.engine.check.worker import run_isolated
from pagemill.engine.options import EngineOptions
from pagemill.engine.tuning.autotuner import Autotuner
from pagemill.kernels.triton import TritonKernels

NOT_NEEDED = ("transformers", "tokenizers", "rich", "msgspec", "pydantic", "huggingface_hub", "psutil", "llguidance")


def bench_of(golden=None):
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 256, "kv_cache_memory_bytes": 2**26}
    options = EngineOptions(str(checkpoint("qwen3")), device="cpu", dtype="float32", speculation="off", **sizes)
    return CheckContext(options, golden and str(golden))


def write_golden(path, shift=0.0):
    tokens = torch.tensor([5, 9, 200, 31, 77])
    best = oracle("qwen3")(tokens[None]).logits[:, 2:].detach().log_softmax(-1).topk(12)
    tensors = {"prompt_lens": torch.tensor([3]), "prompt_tokens": tokens[:3].clone(), "decode_tokens": tokens[None, 3:]}
    save_file(tensors | {"topk_ids": best.indices, "topk_logprobs": best.values + shift}, path, {"mean_tol": "0.001"})
    return path


def test_every_check_runs_with_only_the_engines_packages(tmp_path, monkeypatch):
    for name in NOT_NEEDED:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    command = [sys.executable, "-m", "pagemill.engine.check", "--device", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "pagemill-check.json").read_text())
    assert (report["version"], report["complete"]) == (1, True)
    assert {finding["status"] for finding in report["findings"]} == {"ok", "timed"}
    assert {finding["check"] for finding in report["findings"]} == {
        *("kernels", "model", "drafts", "long_context"),
        *("limits", "steps", "gemms", "mixers", "small_kernels"),
        *("start", "stream", "long_prompt", "throughput"),
    }


def test_the_checks_go_on_after_an_error_and_a_crash(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # The worker must find `failing_checks`.
    checks = [failing_checks.raises, failing_checks.dies, failing_checks.passes]
    assert [(check.__name__, found.status, found.note) for check, found in run_isolated(bench_of(), checks)] == [
        ("raises", "ok", ""),
        ("raises", "FAILED", "RuntimeError: an illegal memory access was encountered"),
        ("dies", "ok", ""),
        ("dies", "FAILED", "its process ended (9)"),
        ("passes", "ok", ""),
    ]


def test_a_check_that_hangs_is_ended(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    ((_, finding),) = run_isolated(bench_of(), [failing_checks.hangs], patience=0.1)
    assert finding.status == "FAILED" and "silent" in finding.note


def test_a_wrong_kernel_fails_the_whole_model(monkeypatch):
    right = TritonKernels.attention
    monkeypatch.setattr(TritonKernels, "attention", lambda *args: 1.01 * right(*args))
    assert next(correctness.model(bench_of())).status == "FAILED"


@pytest.mark.parametrize(("shift", "statuses"), [(0, ["ok", "ok"]), (0.1, ["FAILED", "ok"]), (0.3, ["FAILED"] * 2)])
def test_stored_logprobs(tmp_path, shift, statuses):
    bench = bench_of(write_golden(tmp_path / "golden.safetensors", shift))
    assert [finding.status for finding in correctness.golden(bench)] == statuses


def test_tuning_keeps_its_winners_and_judges_them(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Autotuner, "time", lambda self, work, graph: 1 if work.args[-1].tuning.replay_from else 2)
    monkeypatch.setattr("pagemill.engine.check.worker.run_isolated", first_check_here)
    assert main(["--tune", "--device", "cpu", "--output", str(tmp_path / "out.json")]) == 0
    findings = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert [found["note"] for found in findings if found["figures"].get("speedup", 0) > 1.5] == ["replay_from=1"]
    assert findings[-1]["check"] == "kernels"


def first_check_here(bench, checks):
    """Runs the whole autotuning search in this process, but only one finding of the checks after it."""
    return ((checks[0], found) for found in islice(checks[0](bench), None if len(checks) == 1 else 1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "./absent"], "does not exist"),
        (["--model", "MODEL", "--golden", "absent"], "absent cannot be read"),
        (["--model", "MODEL", "--golden", __file__], "--golden takes a safetensors file"),
        (["--device", "cpu", "--only", "speed"], "the checks are kernels, model"),
        (["--device", "cpu", "--draft-model", "MODEL"], "is Qwen3ForCausalLM, which is not supported"),
        (["--device", "cpu", "--output", "absent/out.json"], "cannot be written"),
    ],
)
def test_bad_input_is_one_line(flags, message, capsys):
    assert main([str(checkpoint("qwen3")) if flag == "MODEL" else flag for flag in flags]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
