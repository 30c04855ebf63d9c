"""What drafts gain where they are right, and what they cost where they are not, against `--speculation off`."""

import argparse
from statistics import median

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call
from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.scheduling import succeeded
from pagemill.benchmarks.summary import summarise
from pagemill.benchmarks.workloads import token_calls

PASSAGE = (
    "The mill at the bend of the river was built in 1824 by a family of weavers. Its wheel turned forty looms, and "
    "for a hundred years it gave work to most of the valley. When the railway came, cheaper cloth came with it, and "
    "the looms stopped one after another. The building stood empty until a printer bought it, mended the roof and "
    "set up two presses on the ground floor. Today the wheel drives a small generator, and visitors can watch paper "
    "being made by hand on the first Sunday of each month."
)
ROUNDS = 5
FRESH = ("--no-enable-prefix-caching", "--speculation")  # each round repeats the same calls


def compare(model: str, method: str, work: dict[str, list[Call]]) -> None:
    """Both servers stay up and take turns, so that the machine's moods fall on both."""
    with serve(model, *FRESH, "off") as plain, serve(model, *FRESH, method) as drafting:
        for name, calls in work.items():
            before = drafting.live()["stats"]
            speeds: dict[str, list[float]] = {plain.url: [], drafting.url: []}
            texts = set()
            for turn in range(ROUNDS):
                for url in list(speeds)[:: -1 if turn % 2 else 1]:
                    run = load.run(url, calls)
                    texts.add(tuple(record.text for record in succeeded(run.records)))
                    speeds[url].append(summarise(run).output_tokens_per_second)
            after = drafting.live()["stats"]
            drafted, accepted = (after[key] - before[key] for key in ("draft_tokens", "accepted_tokens"))
            ratios = sorted(on / off for off, on in zip(*speeds.values()))
            print(
                f"{name}: off {median(speeds[plain.url]):.1f} tokens/s, {method} {median(speeds[drafting.url]):.1f}; "
                f"{median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f}); {accepted} of {drafted} drafts "
                f"accepted; {'the same text' if len(texts) == 1 else 'DIFFERENT TEXTS'}"
            )


def copying(model: str) -> None:
    """For a trained model. The time includes the prompt's."""
    tasks = {"copy": "Repeat this text exactly.", "edit": "Repeat this text, but change 1824 to 1842."}
    work = {
        name: [Call([{"role": "user", "content": f"{PASSAGE}\n\n{task}"}], 100, {"ignore_eos": False})]
        for name, task in tasks.items()
    }
    compare(model, "auto", work)


def unguessable(model: str) -> None:
    """Stories, sampled hot with fixed seeds."""

    def calls(count: int, tokens: int) -> list[Call]:
        hot = {"temperature": 1.5, "top_k": 40}
        return [Call("Once upon a time", tokens, hot | {"seed": seed}) for seed in range(count)]

    compare(model, "auto", {"one stream": calls(1, 96), "a flood of 32": calls(32, 32)})


def mtp_round(model: str) -> None:
    """One server at a time, since two copies of a large model may not fit."""
    steps = []
    for method in ("off", "mtp"):
        with serve(model, "--speculation", method, "--num-speculative-tokens", "3") as server:
            (record,) = succeeded(load.run(server.url, token_calls(1, 16, 32, seed=0)).records)
        steps.append(median(record.gaps[2:-3]))  # the last rounds have no room for three drafts
        print(f"{method}: a step takes {steps[-1] * 1000:.0f} ms")
    print(f"Three drafts and their check take {steps[1] / steps[0]:.2f} times a plain step.")


def main() -> None:
    studies = {"copying": copying, "unguessable": unguessable, "round": mtp_round}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("model")
    arguments = parser.parse_args()
    studies[arguments.study](arguments.model)


if __name__ == "__main__":
    main()
