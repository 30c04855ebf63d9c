"""Synthetic prompts. They share no prefixes, so a prefix cache cannot inflate the results."""

import random

from pagemill.benchmarks.client import Call

# Each of these common words is one token in the usual vocabularies.
WORDS = """
about after again air answer back bird black blue boat book bring call car change city close cold come country dark day
door down early earth end eye face family far field find fire first fish food friend give good great green ground grow
hand hard head hear help high hold home horse house idea keep king land large last learn leave letter life light line
little long look make map money moon morning move music name near never new night number old open order page paper
people picture place plant play point power question rain read red right river road rock room run school sea ship show
small snow song sound stand star start stone story street sun table talk think time town tree turn under voice walk
""".split()  # noqa: SIM905


def words(count: int, draw: random.Random) -> str:
    return " ".join(draw.choices(WORDS, k=max(1, count)))


def token_calls(count: int, prompt_tokens: int, output_tokens: int, seed: int | None = None) -> list[Call]:
    """Returns prompts of an exact length, using token ids that every vocabulary has.

    Without a seed, they differ on each call.
    """
    draw = random.Random(seed)
    return [Call(draw.choices(range(32, 256), k=prompt_tokens), output_tokens) for _ in range(count)]


def text_calls(
    count: int, prompt_words: int, output_tokens: int, seed: int | None = None, *, chat: bool = False
) -> list[Call]:
    draw = random.Random(seed)
    texts = [words(prompt_words, draw) for _ in range(count)]
    return [Call([{"role": "user", "content": text}] if chat else text, output_tokens) for text in texts]
