"""The planner's flood against floods measured here, and against the one that "The Inference Wall" published."""

import argparse
from dataclasses import replace

from pagemill.benchmarks import load
from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.planner.capacity import capacity_of
from pagemill.benchmarks.planner.hardware import named_gpu
from pagemill.benchmarks.planner.probe import measure
from pagemill.benchmarks.studies.scheduling import succeeded
from pagemill.benchmarks.summary import summarise
from pagemill.benchmarks.workloads import token_calls
from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.options import EngineOptions
from pagemill.engine.start.sizing import GIB
from pagemill.scheduler.cost import CostModel, Load

# vLLM 0.18 with Qwen3.5-4B on an A10G. A prompt token's price is the 831 ms gap that 5,408 of them left, less a step.
SERIES_PRICES = Load(0.0191, decode_rows=0.00031, prompt_tokens=(0.831 - 0.021) / 5408)
SERIES_SEATS, SERIES_POOL, SERIES_FLOOD = 146, int(9.45 * GIB), 8.5
FLOOD = 16  # requests


def here(models: list[str]) -> None:
    """The machine is measured anew before each flood, since a shared one changes from minute to minute."""
    options = EngineOptions("", speculation="off")
    for model in models:
        with serve(model, "--speculation", "off") as server:
            for _ in range(3):
                capacity = capacity_of(read_config(hub.fetch(model)), options, measure(options))
                predicted = capacity.simulation(256, 128).run(FLOOD).requests_per_second * 128
                run = load.run(server.url, token_calls(FLOOD, 256, 128))
                succeeded(run.records)
                found = summarise(run).output_tokens_per_second
                print(f"{model}: predicted {predicted:.1f} tokens/s, got {found:.1f}: {predicted / found - 1:+.0%}")


def series(models: list[str]) -> None:
    options = EngineOptions("", speculation="off", max_num_seqs=SERIES_SEATS, kv_cache_memory_bytes=SERIES_POOL)
    for model in models:
        capacity = capacity_of(read_config(hub.fetch(model, weights=False)), options, named_gpu("a10g"))
        simulation = replace(capacity.simulation(256, 128), step_seconds=CostModel(SERIES_PRICES).seconds)
        for requests in (200, 1000):
            predicted = simulation.run(requests).requests_per_second
            print(f"A flood of {requests}: {predicted:.1f} requests/s, {predicted / SERIES_FLOOD - 1:+.0%} from theirs")


def main() -> None:
    studies = {"here": here, "series": series}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    studies[arguments.study](arguments.models)


if __name__ == "__main__":
    main()
