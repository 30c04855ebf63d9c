"""The experiments. Each varies one setting and yields a point per value, which `findings` plots and describes."""

import asyncio
import random
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pagemill.benchmarks.client import Call, Client, Messages, Record
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.load import Run
from pagemill.benchmarks.results import Point
from pagemill.benchmarks.summary import summarise
from pagemill.benchmarks.wall.lab import Lab
from pagemill.benchmarks.wall.settings import Table
from pagemill.benchmarks.workloads import token_calls, words

TASKS = ("copying", "prose")


def load(lab: Lab, workload: Table) -> Iterator[Point]:
    lab.use()
    for share in workload["shares"]:
        rate = share * lab.baseline.offline.summary.requests_per_second
        yield lab.load(
            lab.standard_calls(max(workload["least_requests"], round(rate * workload["seconds"]))), rate=rate
        )


def steps(lab: Lab, workload: Table) -> Iterator[Point]:
    """Measures the decode step time at each batch size. With no prefill in the batch, TPOT equals the step time."""

    async def generate(batch: int, client: Client) -> Point:
        async with lab.streams(client, batch) as streams:
            await streams.advance(2)
            start = client.now()
            await streams.advance(workload["steps"] + 1)
            return Point(summarise(streams.since(start), lab.limits), concurrency=batch)

    lab.use()
    # The first streams keep decoding while the last are prefilled, so each is budgeted at twice its length.
    length = 2 * (lab.workloads["request"]["prompt_tokens"] + workload["steps"])
    slots = min(lab.info["max_num_seqs"], lab.info["pool_blocks"] // lab.blocks(length))
    for batch in workload["batches"]:
        if batch <= slots:
            lab.say(f"a batch of {batch}")
            yield lab.connected(partial(generate, batch))


def long_prompt(lab: Lab, workload: Table) -> Iterator[Point]:
    async def interfere(variant: str, client: Client) -> Point:
        length = min(workload["prompt_tokens"], lab.info["max_model_len"] - 1)
        async with lab.streams(client, min(workload["streams"], lab.info["max_num_seqs"] - 1)) as streams:
            start = client.now()
            await streams.advance(16)
            usual = summarise(streams.since(start)).itl.p50
            start, ttfts = client.now(), []
            for call in token_calls(workload["prompts"], length, 1):
                await streams.advance(4)
                record = await client.send(call)
                if record.error:
                    raise BenchError(f"A long prompt failed: {record.error}")
                ttfts.append(record.ttft)
            await streams.advance(2)
            measures = {"usual_gap": usual, "prompt_tokens": length, "prompt_seconds": statistics.median(ttfts)}
            summary = summarise(streams.since(start), lab.limits)
            return Point(summary, concurrency=summary.requests, variant=variant, measures=measures)

    for variant, flags in (("chunked", []), ("whole", ["--no-enable-chunked-prefill"])):
        lab.use(*flags)
        if lab.info["max_num_seqs"] < 2:
            raise BenchError("A prompt among live streams needs at least two slots.")
        lab.say(f"long prompts, {variant}")
        yield lab.connected(partial(interfere, variant))


def slots(lab: Lab, workload: Table) -> Iterator[Point]:
    for count in workload["max_num_seqs"]:
        lab.use("--max-num-seqs", count)
        point = lab.load(lab.standard_calls(max(4, count * workload["rounds"])))
        yield _with(point, max_num_seqs=lab.info["max_num_seqs"])
        # The pool has no room for more slots, so larger values would repeat this run.
        if lab.info["max_num_seqs"] < count:
            return


def pool(lab: Lab, workload: Table) -> Iterator[Point]:
    lab.use()
    one = lab.blocks(workload["prompt_tokens"] + workload["output_tokens"])
    count = max(1, min(workload["requests"], lab.info["pool_blocks"] // one))
    # The warm-up request must fit in the pool too.
    longest = max(one, lab.blocks(lab.workloads["request"]["prompt_tokens"] + 8))
    block_bytes = lab.info["block_bytes"]
    for share in workload["shares"]:
        # One block is added because block 0 is never allocated.
        blocks = max(longest + 1, round(share * count * one)) + 1
        lab.use("--kv-cache-memory-bytes", blocks * block_bytes)
        point = lab.load(token_calls(count, workload["prompt_tokens"], workload["output_tokens"]))
        blocks = lab.info["pool_blocks"]
        yield _with(point, pool_bytes=blocks * block_bytes, pool_share=blocks / (count * one))


def quantization(lab: Lab, workload: Table) -> Iterator[Point]:
    for kind in (None, *workload["kinds"]):
        flags = ["--quantization", kind] if kind else []
        lab.use(*flags)
        variant, size = kind or lab.info["dtype"], lab.info["weight_bytes"]
        yield _with(lab.load(lab.standard_calls(3), variant, concurrency=1), weight_bytes=size)
        yield _with(lab.load(lab.standard_calls(lab.baseline.offline.summary.requests), variant), weight_bytes=size)


def speculation(lab: Lab, workload: Table) -> Iterator[Point]:
    """Compares the speculation methods. Every method gets the same prompts and seeds, so all generate the same text."""

    def call(task: str, number: int) -> Call:
        passage = workload["passages"][number % len(workload["passages"])]
        if task == "copying":
            opening = " ".join(passage.split()[:4])
            text = f"{number}. Original:\n{passage}\n\nThe same text again, word for word:\n{opening}"
            return Call(text, workload["output_tokens"])
        text = f"{number}. {passage}\n\nA short story that this brings to mind:\n"
        return Call(text, workload["output_tokens"], {"temperature": 0.8, "seed": number})

    methods = ["auto", "ngram", "off"]
    for method in methods:
        lab.use("--speculation", method)
        if method == "auto" and lab.info["speculation"] == "mtp":
            methods.append("mtp")
        for task in TASKS:
            for concurrency in workload["concurrency"]:
                first = 1000 * concurrency
                calls = [call(task, first + index) for index in range(max(workload["least_requests"], concurrency))]
                yield lab.load(calls, f"{method} {task}", concurrency=concurrency)


def prefix(lab: Lab, workload: Table) -> Iterator[Point]:
    async def chat(client: Client, system: str, draw: random.Random) -> list[Record]:
        messages: Messages = [{"role": "system", "content": system}]
        records = []
        for _ in range(workload["turns"]):
            messages = [*messages, {"role": "user", "content": words(workload["turn_words"], draw)}]
            call = Call(messages, workload["output_tokens"], {"chat_template_kwargs": {"enable_thinking": False}})
            records.append(await client.send(call))
            messages = [*messages, {"role": "assistant", "content": records[-1].text}]
        return records

    async def chats(client: Client) -> list[list[Record]]:
        system = words(workload["system_words"], random.Random(-1))
        return await asyncio.gather(*(chat(client, system, random.Random(2 + n)) for n in range(workload["chats"])))

    for variant, flags in (("cache on", []), ("cache off", ["--no-enable-prefix-caching"])):
        lab.use(*flags)
        lab.say(f"chats, {variant}")
        for turn, records in enumerate(zip(*lab.connected(chats)), 1):
            summary = summarise(Run(list(records)), lab.limits)
            yield Point(summary, concurrency=workload["chats"], variant=variant, measures={"turn": turn})


def _with(point: Point, **measures: float) -> Point:
    return replace(point, measures=point.measures | measures)
