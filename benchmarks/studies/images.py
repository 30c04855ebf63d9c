"""Measures image requests: TTFT against transformers, their effect on another stream's ITL, and scaling."""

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
from pagemill.benchmarks.client import Call, Messages, Record
from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.studies.common import interference, run_study, spread, succeeded
from pagemill.engine.checkpoint import hub

ROUNDS = 3
QUESTION, PAD = "What does this show?", "<|image_pad|>"
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}, "return_token_ids": True}
SEEDS = count()


def picture(width: int = 1024, height: int = 768) -> bytes:
    """Returns a new random PNG, so that no server has it cached."""
    coarse = np.random.default_rng(next(SEEDS)).integers(0, 256, (height // 24, width // 24, 3), np.uint8)
    PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BILINEAR).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def shown(png: bytes) -> Messages:
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(png).decode()}}
    return [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]


def answered(server: Server, messages: Messages) -> Record:
    """Sends a chat that asks for one output token."""
    return succeeded(load.run(server.url, [Call(messages, 1, PLAIN)]).records)[0]


def transformers_timer(model: str, dtype: str, device: str) -> Callable[[bytes], float]:
    """Returns a function that times transformers in this process, from a PNG's bytes to the first token."""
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
    """Measures the TTFT for a 1024 by 768 image, and then for a follow-up question about it."""
    rounds = []
    with serve(model) as server:
        info = server.live()["info"]
        theirs = transformers_timer(model, info["dtype"], info["device"])
        answered(server, shown(picture(256, 256))), theirs(picture(256, 256))
        for _ in range(ROUNDS):
            messages = shown(png := picture())
            later = [*messages, {"role": "assistant", "content": "A map."}, {"role": "user", "content": "Of what?"}]
            rounds.append((theirs(png), answered(server, messages).e2e, answered(server, later).e2e))
    peer, ours, again = map(median, zip(*rounds))
    print(f"TTFT: transformers {peer:.2f} s, pagemill {ours:.2f} s, and in a later turn {again:.2f} s.")
    print(f"Sooner than transformers: {spread([each[0] / each[1] for each in rounds])}.")
    print(f"A later turn, sooner than the first: {spread([each[1] / each[2] for each in rounds])}.")


def gaps(model: str) -> None:
    """Compares a stream's longest ITL while a 1024 by 768 image arrives with its median ITL before that."""

    call = Call("Once upon a time", 4000, {"return_token_ids": True, "temperature": 1})
    with serve(model, "--speculation", "off") as server:
        rounds = [interference(server, [call], Call(shown(picture()), 1, PLAIN))[:2] for _ in range(ROUNDS)]
    print("; ".join(f"usual {usual * 1000:.0f} ms, longest {longest * 1000:.0f} ms" for usual, longest in rounds))
    print(f"Longest ITL: {spread([longest / usual for usual, longest in rounds])} the usual one.")


def many(model: str) -> None:
    """Sends distinct 256 by 256 images all at once, one per request."""
    # A small pool fills quickly, so its page faults do not hide a leak.
    with serve(model, "--kv-cache-memory-bytes", "256MiB") as server:
        family = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
        seconds = {}
        for images in (2, 10, 100):
            calls = [Call(shown(picture(256, 256)), 1, PLAIN) for _ in range(images)]
            seconds[images] = max(record.ended for record in succeeded(load.run(server.url, calls).records))
            held = " and ".join(f"{process.memory_info().rss / 2**20:.0f}" for process in family)
            print(f"{images} images: {seconds[images]:.1f} s; the server and the engine then hold {held} MiB")
    print(f"Ten times the images take {seconds[100] / seconds[10]:.1f} times as long.")


if __name__ == "__main__":
    run_study(__doc__, first, gaps, many)
