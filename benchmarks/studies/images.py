"""Images: the first token against transformers, a later turn, a live stream's gaps, and ten times as many images."""

import asyncio
import base64
import io
import time
from collections.abc import Callable
from itertools import count
from statistics import median

import numpy as np
import PIL.Image
import psutil

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call, Client, Messages, Record
from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.studies.turns import choose, spread, succeeded
from pagemill.engine.checkpoint import hub

ROUNDS = 3
QUESTION, PAD = "What does this show?", "<|image_pad|>"
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}, "return_token_ids": True}
SEEDS = count()


def picture(width: int = 1024, height: int = 768) -> bytes:
    """A PNG that no server has seen."""
    coarse = np.random.default_rng(next(SEEDS)).integers(0, 256, (height // 24, width // 24, 3), np.uint8)
    PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BILINEAR).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def shown(png: bytes) -> Messages:
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(png).decode()}}
    return [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]


def answered(server: Server, messages: Messages) -> Record:
    """With a reply of one token."""
    return succeeded(load.run(server.url, [Call(messages, 1, PLAIN)]).records)[0]


def transformers_timer(model: str, dtype: str, device: str) -> Callable[[bytes], float]:
    """From a file's bytes to the first token, in this process."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen2VLImageProcessorPil

    folder = hub.fetch(model)
    network = AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device).eval()
    words, processor = AutoTokenizer.from_pretrained(folder), Qwen2VLImageProcessorPil.from_pretrained(folder)

    @torch.inference_mode()
    def seconds(png: bytes) -> float:
        messages, began = shown(png), time.perf_counter()
        pixels = processor(images=[PIL.Image.open(io.BytesIO(png))], return_tensors="pt").to(device)
        text = words.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        ids = torch.tensor([words(text.replace(PAD, PAD * (len(pixels.pixel_values) // 4))).input_ids], device=device)
        kinds = (ids == network.config.image_token_id).int()
        int(network(ids, **pixels, mm_token_type_ids=kinds, logits_to_keep=1).logits.argmax())
        return time.perf_counter() - began

    return seconds


def first(model: str) -> None:
    """An image of 1024 by 768, and then a further question about it."""
    rounds = []
    with serve(model) as server:
        info = server.live()["info"]
        theirs = transformers_timer(model, info["dtype"], info["device"])
        answered(server, shown(picture(256, 256))), theirs(picture(256, 256))
        for _ in range(ROUNDS):
            messages = shown(png := picture())
            later = [*messages, {"role": "assistant", "content": "A map."}, {"role": "user", "content": "Of what?"}]
            rounds.append((theirs(png), answered(server, messages).total, answered(server, later).total))
    peer, ours, again = map(median, zip(*rounds))
    print(f"First token: transformers {peer:.2f} s, pagemill {ours:.2f} s, and in a later turn {again:.2f} s.")
    print(f"Sooner than transformers: {spread([each[0] / each[1] for each in rounds])}.")
    print(f"A later turn, sooner than the first: {spread([each[1] / each[2] for each in rounds])}.")


def gaps(model: str) -> None:
    """One stream's longest gap while an image of 1024 by 768 arrives, against its median gap before that."""

    async def one_round(url: str) -> tuple[float, float]:
        async with Client(url) as client:
            records: asyncio.Queue[Record] = asyncio.Queue()
            call = Call("Once upon a time", 4000, {"return_token_ids": True, "temperature": 1})
            stream = asyncio.create_task(client.send(call, on_chunk=records.put_nowait))
            messages = shown(picture())
            for _ in range(40):
                live = await asyncio.wait_for(records.get(), 60)
            before = live.gaps
            succeeded([await client.send(Call(messages, 1, PLAIN))])
            stream.cancel()
            return median(before), max(live.gaps[len(before) :])

    with serve(model, "--speculation", "off") as server:
        rounds = [asyncio.run(one_round(server.url)) for _ in range(ROUNDS)]
    print("; ".join(f"usual {usual * 1000:.0f} ms, longest {longest * 1000:.0f} ms" for usual, longest in rounds))
    print(f"Longest gap: {spread([longest / usual for usual, longest in rounds])} the usual one.")


def many(model: str) -> None:
    """Distinct images of 256 by 256, each in a request of its own, all sent at once."""
    with serve(model, "--kv-cache-memory-bytes", "256MiB") as server:  # a pool that is soon full, and hides no growth
        family = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
        seconds = {}
        for images in (2, 10, 100):
            calls = [Call(shown(picture(256, 256)), 1, PLAIN) for _ in range(images)]
            seconds[images] = max(record.ended for record in succeeded(load.run(server.url, calls).records))
            held = " and ".join(f"{process.memory_info().rss / 2**20:.0f}" for process in family)
            print(f"{images} images: {seconds[images]:.1f} s; the server and the engine then hold {held} MiB")
    print(f"Ten times the images take {seconds[100] / seconds[10]:.1f} times as long.")


if __name__ == "__main__":
    choose(__doc__, first, gaps, many)
