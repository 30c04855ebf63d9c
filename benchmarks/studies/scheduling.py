"""Measures prefix caching, chunked prefill and admission control, each against the same server without it."""

import math
import random

from tokenizers import Tokenizer

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call, Messages
from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.common import interference, run_study, speed, spread, succeeded
from pagemill.benchmarks.workloads import token_calls, words
from pagemill.engine.checkpoint import hub

PLAIN = ("--speculation", "off")
STREAMS = 4


def chats(model: str) -> None:
    """Runs ten turns after a 2,000-token system prompt. The replies are synthetic, so each turn adds 100 tokens."""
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
    ttfts = []
    for flag in ("--enable-prefix-caching", "--no-enable-prefix-caching"):
        with serve(model, *PLAIN, flag) as server:
            first, *later = succeeded(load.run(server.url, calls, concurrency=1).records)
        ttfts.append(sum(record.ttft for record in later) / len(later))
        computed = [record.prompt_tokens - record.cached_tokens for record in later]
        print(f"{flag}: prompts of {first.prompt_tokens} to {later[-1].prompt_tokens} tokens")
        print(f"  later turns computed {min(computed)} to {max(computed)}; mean TTFT {ttfts[-1]:.2f} s")
    print(f"Later turns start {ttfts[1] / ttfts[0]:.1f} times sooner.")


def gaps(model: str) -> None:
    """Sends a 2,000-token prompt while four streams decode, with and without chunked prefill, three times each."""
    flags, delays = (*PLAIN, "--max-model-len", "4096"), []
    with serve(model, *flags) as chunking, serve(model, *flags, "--no-enable-chunked-prefill") as whole:
        for _ in range(3):
            ttfts = []
            for name, server in (("in chunks", chunking), ("whole", whole)):
                usual, longest, ttft = interference(server, token_calls(STREAMS, 64, 2000), token_calls(1, 2000, 3)[0])
                print(f"{name}: usual ITL {usual:.3f} s, longest {longest / usual:.1f} times; TTFT {ttft:.1f} s")
                ttfts.append(ttft)
            delays.append(ttfts[0] / ttfts[1])
    print(f"In chunks, the TTFT is {spread(delays)} as long.")


def pressure(model: str) -> None:
    """Sends 24 requests at once to a pool that holds a third of the blocks that they need."""
    draw = random.Random(0)
    calls = [Call(call.prompt, draw.randint(40, 160)) for call in token_calls(24, 60, 0, seed=0)]
    with serve(model, *PLAIN, "--kv-cache-memory-bytes", "256MiB") as server:
        info = server.live()["info"]
    wanted = sum(info["state_blocks"] + math.ceil((60 + call.max_tokens) / info["block_tokens"]) for call in calls)
    pool = ("--kv-cache-memory-bytes", str((wanted // 3 + 1) * info["block_bytes"]))
    print(f"The requests need {wanted} blocks, and the pool has {wanted // 3}.")
    speeds = []
    for flags in ((), *(("--max-num-seqs", str(slots)) for slots in (6, 7, 8))):
        with serve(model, *PLAIN, *pool, *flags) as server:
            speeds.append(speed(server, calls))
            stats = server.live()["stats"]
        print(
            f"{' '.join(flags) or 'default'}: {speeds[-1]:.1f} tokens/s, {stats['preemptions']} preemptions, "
            f"{stats['recomputed_tokens'] / stats['computed_tokens']:.1%} of tokens computed twice"
        )
    print(f"The default reaches {speeds[0] / max(speeds[1:]):.2f} of the best fixed batch.")


if __name__ == "__main__":
    run_study(__doc__, chats, gaps, pressure)
