"""A soak test: mixed requests against a small pool, with disconnects, bad and costly input, and engine kills.

It exits with 1 on a failure, and is sized for the tests' `checkpoint("hybrid")` in float32. A sample of the greedy
answers is checked against transformers.
"""

import asyncio
import io
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.load import allow_connections, run
from pagemill.benchmarks.studies import costly
from pagemill.benchmarks.studies.common import study_parser
from pagemill.benchmarks.studies.costly import CHAT, COMPLETIONS
from pagemill.benchmarks.workloads import token_calls, words

# The engine is killed at these fractions of the run. They are early, so that the last engine can show a leak.
KILLS_AT = (0.1, 0.2, 0.3)
# Each wave has this many requests, of which the last LULL are sent at low concurrency.
WAVE, LULL = 500, 100
COSTLY_EVERY = 25
# The pool is smaller than the users need, and than the model's longest context.
USERS, POOL = 48, "24MiB"
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
BAD_BODIES = [
    b"",
    b'{"prompt": "cut off',
    b"\xff\xfe\x00",
    b"[1, 2]",
    b'{"prompt": []}',
    b'{"prompt": [-1]}',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "max_tokens": -5}',
    b'{"prompt": "a", "temperature": "warm"}',
    b'{"prompt": "a", "n": 0}',
    b'{"prompt": "a", "model": "another"}',
    b'{"prompt": "a", "logit_bias": {"99999999": 1}}',
    json.dumps({"prompt": [40] * 40_000}).encode(),
]
# A served token's logprob may be this far below the best one in transformers.
TOLERANCE = 0.005


@dataclass
class Tally:
    # This is the longest context that the pool holds.
    context: int
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    # Each entry holds the token ids of a prompt and of its greedy answer.
    greedy: list[tuple[list[int], list[int]]] = field(default_factory=list)
    # Each entry holds the resident bytes of the server and of the last engine.
    memory: list[tuple[int, int]] = field(default_factory=list)


def synthetic(number: int) -> tuple[str, str, dict[str, Any]]:
    """Returns a request's kind, route and body. Prompts share prefixes, to exercise the prefix cache."""
    draw, shared = random.Random(number), random.Random(number % 7)
    prompt = shared.choices(range(32, 256), k=draw.choice([0, 0, 50, 110]))
    prompt += draw.choices(range(32, 256), k=draw.randint(1, 30))
    messages = [{"role": "system", "content": words(20, shared)}, {"role": "user", "content": words(4, draw)}]
    body = {"max_tokens": draw.choices([1, 3, 6, 12, 70], [15, 30, 30, 22, 3])[0], "stream": draw.random() < 0.5}
    greedy = body | {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    sampled = {"n": 2, "seed": number, "top_p": 0.9, "presence_penalty": 0.5, "logprobs": 2, "stop": ["e"]}
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    unforeseen = {"max_tokens": 1100, "stop_token_ids": draw.sample(range(32, 256), 12)}
    # These three run far longer than the scheduler expects, so together they cause preemptions.
    if number % 1000 in (600, 601, 602):
        return "greedy", COMPLETIONS, greedy | {"max_tokens": 1100, "prompt": prompt}
    kinds: list[tuple[int, str, str, dict[str, Any]]] = [
        (4, "greedy", COMPLETIONS, greedy | unforeseen | {"prompt": prompt}),
        (36, "greedy", COMPLETIONS, greedy | {"prompt": prompt, "priority": draw.randint(0, 1)}),
        (15, "greedy", CHAT, greedy | {"messages": messages, "stream": False}),
        (10, "sampled", COMPLETIONS, body | sampled | {"prompt": prompt}),
        (5, "schema", COMPLETIONS, body | {"prompt": prompt, "response_format": schema}),
        (15, "leaves", COMPLETIONS, greedy | {"prompt": prompt, "max_tokens": 200}),
        (15, "bad", COMPLETIONS, {}),
    ]
    return draw.choices([kind[1:] for kind in kinds], [kind[0] for kind in kinds])[0]


async def outcome_of(session: aiohttp.ClientSession, number: int, tally: Tally) -> str:
    """Raises if the reply is neither a whole answer nor a clear error."""
    kind, route, body = synthetic(number)
    data = random.Random(number).choice(BAD_BODIES) if kind == "bad" else json.dumps(body).encode()
    try:
        async with asyncio.timeout(None) as leaving:
            if kind == "leaves" and not body["stream"]:
                leaving.reschedule(asyncio.get_running_loop().time() + random.Random(number).random())
            async with session.post(route, data=data) as reply:
                if kind == "leaves" and body["stream"] and reply.ok:
                    await reply.content.readany()
                    reply.close()
                    return "left"
                text = await reply.text()
    except TimeoutError:
        if leaving.expired():
            return "left"
        raise
    if reply.ok and body.get("stream"):
        assert text.endswith("data: [DONE]\n\n"), "no [DONE]"
        events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    else:
        events = [json.loads(text)]
    if error := events[-1].get("error"):
        expected = kind == "bad" and reply.status in (400, 404)
        assert error["message"] and (expected or error["code"] in ("engine_lost", "engine_starting")), error
        return "refused as bad" if expected else error["code"]
    choices = [choice for event in events for choice in event["choices"]]
    assert kind != "bad" and sum(bool(choice.get("finish_reason")) for choice in choices) == body.get("n", 1), text
    if kind == "greedy":
        answer = [token for choice in choices for token in choice.get("token_ids") or []]
        prompt = body.get("prompt") or events[0]["prompt_token_ids"]
        room = min(body["max_tokens"], tally.context - len(prompt))
        assert len(answer) == room or answer[-1] in body.get("stop_token_ids", ()), text
        tally.greedy.append((prompt, answer))
    return "answered"


async def costly_outcome(session: aiohttp.ClientSession, url: str, kind: int) -> str:
    if kind >= len(costly.BODIES):
        await costly.send_unfinished(url, kind)
        return "costly, refused"
    route, data = costly.body_of(kind)
    async with session.post(route, data=io.BytesIO(data)) as reply:
        answer = await reply.json()
    if reply.ok:
        assert all(choice["finish_reason"] for choice in answer["choices"]), answer
        return "costly, answered"
    error, refused = answer["error"], reply.status in (400, 429)
    assert error["message"] and (refused or error["code"] in ("engine_lost", "engine_starting")), error
    return "costly, refused" if refused else error["code"]


async def soak(server: Server, count: int) -> Tally:
    tally, process = Tally(server.live()["info"]["max_model_len"]), psutil.Process(server.pid)

    async def user(numbers: Iterator[int]) -> None:
        for number in numbers:
            if number in [int(share * count) + USERS for share in KILLS_AT]:
                process.children()[0].kill()
            if number > 0.4 * count and number % 20 == 0:
                tally.memory.append((process.memory_info().rss, process.children()[0].memory_info().rss))
            try:
                if number % COSTLY_EVERY == COSTLY_EVERY // 2:
                    outcome = await costly_outcome(session, server.url, number // COSTLY_EVERY % costly.KINDS)
                else:
                    outcome = await outcome_of(session, number, tally)
            except (AssertionError, LookupError, ValueError, OSError, aiohttp.ClientError) as error:
                outcome = "fault"
                tally.faults.append(f"request {number}: {error!r:.300}")
            tally.outcomes[outcome] += 1
            while outcome.startswith("engine") and not await healthy():
                await asyncio.sleep(0.5)

    async def healthy() -> bool:
        async with session.get("/health") as reply:
            return reply.ok

    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        # High concurrency fills the pool with running sequences, and the lull after it fills it with cached prefixes.
        for first in range(0, count, WAVE):
            last = first + WAVE
            for numbers, many in ((iter(range(first, last - LULL)), USERS), (iter(range(last - LULL, last)), 4)):
                await asyncio.gather(*(user(numbers) for _ in range(many)))
    return tally


async def crowd(server: Server, count: int) -> tuple[int, int]:
    """Returns how many connections the server held at once, and how many of their streams succeeded."""
    allow_connections(count)
    body = {"prompt": [40, 41], "max_tokens": 3, "ignore_eos": True, "stream": True}
    everyone, held = asyncio.Barrier(count), 0

    async def one() -> bool:
        nonlocal held
        async with (
            # Each request has its own session, so its connection stays open until the block ends.
            aiohttp.ClientSession(server.url) as session,
            session.post(COMPLETIONS, json=body) as reply,
        ):
            if await everyone.wait() == 0:
                held = sum(each.status == "ESTABLISHED" for each in psutil.Process(server.pid).net_connections())
            await everyone.wait()
            return '"length"' in await reply.text()

    served = sum(await asyncio.gather(*(one() for _ in range(count))))
    return held, served


def worst_regret(model: str, answers: list[tuple[list[int], list[int]]]) -> float:
    """Returns the largest margin by which transformers prefers another token to one that was served."""
    tokens = len(AutoTokenizer.from_pretrained(model))
    oracle, worst = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval(), 0.0
    for prompt, answer in answers:
        with torch.no_grad():
            rows = oracle(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0, :, :tokens]
        worst = max(worst, (rows.max(-1).values - rows[range(len(answer)), answer]).max().item())
    return worst


def main() -> int:
    parser = study_parser(__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    arguments = parser.parse_args()
    if arguments.requests <= 0 or arguments.requests % WAVE:
        parser.error(f"--requests must be a multiple of {WAVE}")
    with serve(arguments.model, "--dtype", "float32", "--kv-cache-memory-bytes", POOL) as server:
        began = time.perf_counter()
        tally = asyncio.run(soak(server, arguments.requests))
        print(f"{arguments.requests:,} requests in {time.perf_counter() - began:.0f} s: {dict(tally.outcomes)}")
        held, served = asyncio.run(crowd(server, 1000))
        metrics = server.metrics()
        # The longest context needs the whole of a small pool, so it cannot run if a block has leaked.
        whole = not run(server.url, token_calls(1, tally.context - 2, 2)).records[0].error
    for name in ("pagemill:engine_restarts_total", "vllm:num_preemptions_total", "vllm:prefix_cache_hits_total"):
        print(f"{name} {metrics[name]:,.0f}")
    sample = random.Random(0).sample(tally.greedy, min(200, len(tally.greedy)))
    # The longest answers are added, because the preempted requests are among them.
    sample += sorted(tally.greedy, key=lambda each: len(each[1]))[-20:]
    regret = worst_regret(arguments.model, sample)
    leaked = metrics["pagemill:kv_blocks"] + metrics["pagemill:state_blocks"]
    checks = {
        f"every request got an answer or a clear error ({len(tally.faults)} did not)": not tally.faults,
        f"{len(sample)} greedy answers are transformers' (worst regret {regret:.1e})": regret < TOLERANCE,
        f"no block is held when idle ({leaked:.0f}), and one sequence can take the whole pool": whole and not leaked,
        f"1,000 connections at once: {held:,} held, {served:,} served": min(held, served) >= 1000,
    }
    for name, sizes in zip(("server", "engine"), zip(*tally.memory)):
        fifth = max(1, len(sizes) // 5)
        early, late = (statistics.median(part) / 2**20 for part in (sizes[:fifth], sizes[-fifth:]))
        checks[f"the {name}'s memory is flat: {early:.1f} MiB, then {late:.1f}"] = late < 1.03 * early
    for line in [*tally.faults[:10], *(f"{'ok  ' if passed else 'FAIL'} {text}" for text, passed in checks.items())]:
        print(line)
    return int(not all(checks.values()))


if __name__ == "__main__":
    raise SystemExit(main())
