"""Compares speculation with `--speculation off`, on text where drafts are usually right and where they are not."""

from functools import partial

from pagemill.benchmarks.client import Call
from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.common import compare_speeds, run_study, speed

PASSAGE = (
    "The mill at the bend of the river was built in 1824 by a family of weavers. Its wheel turned forty looms, and "
    "for a hundred years it gave work to most of the valley. When the railway came, cheaper cloth came with it, and "
    "the looms stopped one after another. The building stood empty until a printer bought it, mended the roof and "
    "set up two presses on the ground floor. Today the wheel drives a small generator, and visitors can watch paper "
    "being made by hand on the first Sunday of each month."
)
ROUNDS = 5
# Prefix caching is off, because each round repeats the same requests.
FRESH = ("--no-enable-prefix-caching", "--speculation")


def compare(model: str, work: dict[str, list[Call]]) -> None:
    with serve(model, *FRESH, "off") as plain, serve(model, *FRESH, "auto") as drafting:
        for name, calls in work.items():
            before = drafting.live()["stats"]
            speeds = compare_speeds(
                ROUNDS, {"off": partial(speed, plain, calls), "auto": partial(speed, drafting, calls)}
            )
            after = drafting.live()["stats"]
            drafted, accepted = (after[key] - before[key] for key in ("draft_tokens", "accepted_tokens"))
            print(f"{name}: {speeds}; {accepted} of {drafted} drafts accepted")


def copying(model: str) -> None:
    """Asks a trained model to copy and to edit a passage. The time includes the prefill."""
    tasks = {"copy": "Repeat this text exactly.", "edit": "Repeat this text, but change 1824 to 1842."}
    work = {
        name: [Call([{"role": "user", "content": f"{PASSAGE}\n\n{task}"}], 100, {"ignore_eos": False})]
        for name, task in tasks.items()
    }
    compare(model, work)


def unguessable(model: str) -> None:
    """Samples stories at a high temperature with fixed seeds, so that drafts are rarely accepted."""

    def calls(count: int, tokens: int) -> list[Call]:
        hot = {"temperature": 1.5, "top_k": 40}
        return [Call("Once upon a time", tokens, hot | {"seed": seed}) for seed in range(count)]

    compare(model, {"one stream": calls(1, 96), "32 streams": calls(32, 32)})


if __name__ == "__main__":
    run_study(__doc__, copying, unguessable)
