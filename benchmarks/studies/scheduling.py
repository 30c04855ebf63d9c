"""The prefix cache, chunks by time, and admission, each against the same server without it."""

import asyncio
import random
from itertools import pairwise
from statistics import median

from tokenizers import Tokenizer

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call, Client, Messages, Record
from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.turns import choose, speed, spread, succeeded
from pagemill.benchmarks.workloads import token_calls, words
from pagemill.engine.checkpoint import hub

PLAIN = ("--speculation", "off")
STREAMS = 4


def chats(model: str) -> None:
    """Ten turns over a system prompt of 2,000 tokens. Replies are made up, so that each turn adds 100 tokens."""
    tokenizer = Tokenizer.from_file(str(hub.fetch(model, weights=False) / "tokenizer.json"))
    draw = random.Random(0)

    def say(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": tokenizer.decode(tokenizer.encode(words(tokens, draw)).ids[:tokens])}

    markup = len(tokenizer.encode("<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n").ids)
    messages: Messages = [say("system", 2000), say("user", 50)]
    calls = []
    for _ in range(10):
        calls.append(Call(messages, 2))
        messages = [*messages, say("assistant", 50 - markup), say("user", 50)]
    waits = []
    for flag in ("--enable-prefix-caching", "--no-enable-prefix-caching"):
        with serve(model, *PLAIN, flag) as server:
            first, *later = succeeded(load.run(server.url, calls, concurrency=1).records)
        waits.append(sum(record.first_token for record in later) / len(later))
        computed = [record.prompt_tokens - record.cached_tokens for record in later]
        print(f"{flag}: prompts of {first.prompt_tokens} to {later[-1].prompt_tokens} tokens")
        print(f"  later turns computed {min(computed)} to {max(computed)}; mean first token {waits[-1]:.2f} s")
    print(f"Later turns start {waits[1] / waits[0]:.1f} times sooner.")


async def _intrude(url: str) -> tuple[float, float, float]:
    """The streams' usual gap, their longest while a long prompt is computed, and its time to the first token."""
    async with Client(url) as client:
        streams: dict[int, Record] = {}
        tasks = [
            asyncio.create_task(client.send(call, on_chunk=lambda record: streams.setdefault(id(record), record)))
            for call in token_calls(STREAMS, 64, 2000)
        ]
        while len(streams) < STREAMS or min(len(record.chunks) for record in streams.values()) < 40:
            succeeded([task.result() for task in tasks if task.done()])
            await asyncio.sleep(0.1)
        (long,) = succeeded([await client.send(token_calls(1, 2000, 3)[0])])
        for task in tasks:
            task.cancel()
    spans = [span for record in streams.values() for span in pairwise(at for at, _ in record.chunks)]
    usual = median(after - before for before, after in spans if after < long.sent)
    return usual, max(after - before for before, after in spans if after >= long.sent), long.first_token


def gaps(model: str) -> None:
    """A prompt of 2,000 tokens arrives among four live streams. The two servers take turns, three times."""
    flags, delays = (*PLAIN, "--max-model-len", "4096"), []
    with serve(model, *flags) as chunking, serve(model, *flags, "--no-enable-chunked-prefill") as whole:
        for _ in range(3):
            waits = []
            for name, server in (("in chunks", chunking), ("whole", whole)):
                usual, longest, first = asyncio.run(_intrude(server.url))
                print(f"{name}: usual gap {usual:.3f} s, longest {longest / usual:.1f} times; first {first:.1f} s")
                waits.append(first)
            delays.append(waits[0] / waits[1])
    print(f"In chunks, the first token comes {spread(delays)} as late.")


def pressure(model: str) -> None:
    """24 requests at once, in a pool a third of what they want."""
    draw = random.Random(0)
    calls = [Call(call.prompt, draw.randint(40, 160)) for call in token_calls(24, 60, 0, seed=0)]
    with serve(model, *PLAIN, "--kv-cache-memory-bytes", "256MiB") as server:
        info = server.live()["info"]
    wanted = sum(info["state_blocks"] - (60 + call.max_tokens) // -info["block_tokens"] for call in calls)
    pool = ("--kv-cache-memory-bytes", str((wanted // 3 + 1) * info["block_bytes"]))
    print(f"The flood wants {wanted} blocks, and the pool has {wanted // 3}.")
    speeds = []
    for flags in ((), *(("--max-num-seqs", str(seats)) for seats in (6, 7, 8))):
        with serve(model, *PLAIN, *pool, *flags) as server:
            speeds.append(speed(server, calls))
            stats = server.live()["stats"]
        print(
            f"{' '.join(flags) or 'default'}: {speeds[-1]:.1f} tokens/s, {stats['preemptions']} preemptions, "
            f"{stats['recomputed_tokens'] / stats['computed_tokens']:.1%} of tokens computed twice"
        )
    print(f"The default reaches {speeds[0] / max(speeds[1:]):.2f} of the best fixed batch.")


if __name__ == "__main__":
    choose(__doc__, chats, gaps, pressure)
