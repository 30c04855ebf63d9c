"""Measures how a PDF's cost grows with its pages, and sends damaged attachments while a stream decodes."""

import asyncio
import base64
import io
import random
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import median

import PIL.Image
import pillow_heif
import psutil
from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from pagemill.benchmarks import load
from pagemill.benchmarks.client import Call, Client, Messages
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.studies.common import run_study, succeeded
from pagemill.benchmarks.studies.images import answered, picture
from pagemill.benchmarks.workloads import token_calls

FUZZ_SECONDS, FUZZ_CLIENTS, FUZZ_BYTES = 120, 3, 6 * 2**30
WORDS = ("the", "invoice", "total", "is", "due", "within", "thirty", "days", "of", "delivery")


def report(pages: int) -> bytes:
    """Returns a new PDF of US Letter pages, each with a chart and 200 words in an embedded font."""
    with rc_context({"pdf.fonttype": 42}), PdfPages(file := io.BytesIO()) as document:
        for _ in range(pages):
            figure = Figure(figsize=(8.5, 11))
            figure.add_axes((0.1, 0.1, 0.8, 0.3)).plot([random.random() for _ in range(50)])
            figure.text(0.1, 0.5, "\n".join(" ".join(random.choices(WORDS, k=10)) for _ in range(20)))
            document.savefig(figure)
    return file.getvalue()


def attached(content: bytes) -> Messages:
    file = {"type": "file", "file": {"file_data": base64.b64encode(content).decode()}}
    return [{"role": "user", "content": [file, {"type": "text", "text": "What is the total?"}]}]


def resident(server: Server) -> int:
    """Returns the memory of the server and of all its child processes."""
    total = 0
    for process in (psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


@contextmanager
def sampled(server: Server) -> Iterator[list[int]]:
    """Appends the server's memory to a list every 20 ms."""
    samples, done = [resident(server)], threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(resident(server))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def pages(model: str) -> None:
    """Measures the time and the peak memory for a PDF of 2 pages and of 20, each on a new server.

    The model's attention is quadratic in any prompt, so the time for as many tokens of text is shown too.
    """
    costs = []
    for count in (2, 20):
        with serve(model, "--speculation", "off") as server:
            answered(server, attached(b"Warm up."))
            messages = attached(report(count))
            with sampled(server) as samples:
                first = answered(server, messages)
            later = [*messages, {"role": "assistant", "content": "Ten."}, {"role": "user", "content": "Why?"}]
            later_ttft = answered(server, later).ttft
            [text] = succeeded(load.run(server.url, token_calls(1, first.prompt_tokens, 1)).records)
            costs.append((first.ttft, first.ttft - text.ttft, (max(samples) - samples[0]) / 2**20))
            print(
                f"{count} pages, {first.prompt_tokens} tokens: TTFT {first.ttft:.2f} s, {costs[-1][2]:.0f} MiB more. "
                f"As text: {text.ttft:.2f} s. A later turn: {later_ttft:.2f} s."
            )
    ttft, beyond, memory = (many / few for few, many in zip(*costs))
    print(f"Ten times the pages: {ttft:.1f} times the TTFT, {beyond:.1f} beyond the text's, {memory:.1f} the memory.")


def samples_of_every_kind() -> list[bytes]:
    pillow_heif.register_heif_opener()
    files = [report(2), "item;total\r\nCafé;7,50\r\n".encode("utf-16")]
    kinds: list[tuple[str, dict[str, str]]]
    kinds = [(format, {}) for format in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF", "HEIF", "PDF")]
    kinds += [("TIFF", {"compression": each}) for each in ("raw", "tiff_lzw", "tiff_adobe_deflate", "jpeg")]
    for format, options in kinds:
        first, second = (PIL.Image.open(io.BytesIO(picture(96, 72))) for _ in range(2))
        frames = {"save_all": True, "append_images": [second]} if format in ("TIFF", "PDF", "GIF") else {}
        first.save(file := io.BytesIO(), format, **options, **frames)
        files.append(file.getvalue())
    return files


def damaged(content: bytes, rng: random.Random) -> bytes:
    """Overwrites, deletes or repeats a few short runs of bytes, mostly in the headers at either end."""
    data = bytearray(content)
    for _ in range(rng.randint(1, 5)):
        offset = min(int(rng.expovariate(1 / 150)), len(data))
        at, size = rng.choice((offset, len(data) - offset, rng.randint(0, len(data)))), rng.choice((1, 1, 2, 4))
        run = data[at : at + size]
        data[at : at + size] = rng.choice((rng.randbytes(size), b"\xff" * size, bytes(size), b"9" * size, b"", run * 2))
    return bytes(data)


def fuzz(model: str) -> None:
    """Sends damaged files for two minutes, or until the server holds 6 GiB. Each must get an answer or a 400."""
    rng, files, outcomes = random.Random(0), samples_of_every_kind(), Counter[str]()
    small = {"mm_processor_kwargs": {"max_pixels": 2**16}, "return_token_ids": True}

    async def send_files(client: Client) -> None:
        while client.now() < FUZZ_SECONDS and max(samples) < FUZZ_BYTES:
            record = await client.send(Call(attached(damaged(rng.choice(files), rng)), 1, small))
            outcomes[record.error or "answered"] += 1

    async def scenario(client: Client) -> list[float]:
        senders, itls = asyncio.gather(*(send_files(client) for _ in range(FUZZ_CLIENTS))), []
        while not senders.done():
            stream = await client.send(Call("Once upon a time", 1000, {"return_token_ids": True}))
            if stream.error:
                raise BenchError(f"The stream failed: {stream.error}")
            itls += stream.itls
        await senders
        return itls

    with serve(model, "--speculation", "off") as server, sampled(server) as samples:
        itls = load.with_client(server.url, scenario)
    for outcome, count in outcomes.most_common():
        print(f"{count:6}  {outcome}")
    print(f"The stream's ITL: median {median(itls) * 1000:.1f} ms, longest {max(itls) * 1000:.0f} ms.")
    print(f"Memory: {samples[0] >> 20} MiB at first, {max(samples) >> 20} at most, and {samples[-1] >> 20} at the end.")
    if max(samples) >= FUZZ_BYTES or any(each != "answered" and not each.startswith("HTTP 400") for each in outcomes):
        raise BenchError("The server took too much memory, or a file got neither an answer nor a 400.")


if __name__ == "__main__":
    run_study(__doc__, pages, fuzz)
