"""What a grammar costs its own streams. The sides take turns on one server, and other flags go to it."""

import argparse
from functools import partial

from pagemill.benchmarks.client import Call
from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.turns import in_turns, speed

STREAMS, TOKENS, ROUNDS = 32, 48, 5
# Short fields change the mask at nearly every token, and so many items never end within a round.
FIELDS = {
    "name": {"type": "string", "maxLength": 12},
    "seats": {"type": "integer", "minimum": 1, "maximum": 999},
    "cabin": {"enum": ["economy", "business", "first"]},
    "paid": {"type": "boolean"},
}
ITEM = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"json": {"type": "array", "items": ITEM, "minItems": 100}}
GUIDED = {"structured_outputs": SCHEMA, "ignore_eos": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    arguments, flags = parser.parse_known_args()
    work = {
        name: [Call("Bookings:", TOKENS, {"temperature": 1, "seed": seed, **extra}) for seed in range(STREAMS)]
        for name, extra in (("plain", {}), ("under a JSON schema", GUIDED))
    }
    with serve(arguments.model, "--no-enable-prefix-caching", *flags) as server:
        speed(server, [Call("Bookings:", 2, GUIDED)])  # waits for the vocabulary's index
        print(in_turns(ROUNDS, {name: partial(speed, server, calls) for name, calls in work.items()}))
        print(f"{server.live()['stats']['late_masks']} masks came late")


if __name__ == "__main__":
    main()
