"""Measures how much a JSON schema slows the streams that use it. Other flags go to the server."""

from functools import partial

from pagemill.benchmarks.client import Call
from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.common import compare_speeds, speed, study_parser

STREAMS, TOKENS, ROUNDS = 32, 48, 5
# Short fields change the mask at nearly every token. The array is too long to end within a round.
FIELDS = {
    "name": {"type": "string", "maxLength": 12},
    "count": {"type": "integer", "minimum": 1, "maximum": 999},
    "cabin": {"enum": ["economy", "business", "first"]},
    "paid": {"type": "boolean"},
}
ITEM = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"json": {"type": "array", "items": ITEM, "minItems": 100}}
STRUCTURED = {"structured_outputs": SCHEMA, "ignore_eos": False}


def main() -> None:
    arguments, flags = study_parser(__doc__).parse_known_args()
    work = {
        name: [Call("Bookings:", TOKENS, {"temperature": 1, "seed": seed, **extra}) for seed in range(STREAMS)]
        for name, extra in (("plain", {}), ("under a JSON schema", STRUCTURED))
    }
    with serve(arguments.model, "--no-enable-prefix-caching", *flags) as server:
        # This request waits until the vocabulary has been indexed.
        speed(server, [Call("Bookings:", 2, STRUCTURED)])
        print(compare_speeds(ROUNDS, {name: partial(speed, server, calls) for name, calls in work.items()}))
        print(f"{server.live()['stats']['late_masks']} masks came late")


if __name__ == "__main__":
    main()
