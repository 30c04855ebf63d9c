"""Measures the quality lost to `--quantization`, compared with llama.cpp's rounding. Try it on SmolLM2-135M-Instruct.

Both are scored by their mean KL divergence from transformers in float32. Ours is the engine with the `cpu` kernels. The
peer is transformers with every matrix in Q8_0 or Q4_0 and each GEMM's input in Q8_0, as the `gguf` package rounds them.
With `--llama`, the engine and llama.cpp itself both run the given GGUF file instead.
"""

import ctypes
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.studies.common import study_parser
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.engine import Engine
from pagemill.engine.ipc.messages import Request
from pagemill.engine.options import EngineOptions
from pagemill.kernels.weights import Matrix

PASSAGES, PASSAGE_TOKENS = 8, 512
PEERS: dict[Literal["int8", "int4"], str] = {"int8": "Q8_0", "int4": "Q4_0"}

# A scorer maps a passage to the logits after each of its tokens but the last.
Scorer = Callable[[Tensor], Tensor]


def passages(folder: Path) -> list[Tensor]:
    """Returns tokenised passages, spaced evenly through the prose of Python's language reference."""
    paragraphs = (paragraph for topic in sorted(topics) for paragraph in topics[topic].split("\n\n"))
    plain = (" ".join(text.split()) for text in paragraphs if len(text) > 300 and "\n " not in text)
    prose = "\n\n".join(dict.fromkeys(plain))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(prose, verbose=False).input_ids)
    whole = [piece for piece in tokens.split(PASSAGE_TOKENS) if len(piece) == PASSAGE_TOKENS]
    return whole[:: len(whole) // PASSAGES][:PASSAGES]


def transformers_scorer(folder: Path, rounding: str | None = None) -> tuple[Scorer, int]:
    """Returns a scorer that uses transformers, and the bytes of the matrices that it rounded to a GGUF format."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    size = 0
    if rounding:
        for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
            values, stored = _gguf_round(matrix, rounding)
            matrix.copy_(values)
            size += stored
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: _gguf_round(inputs[0], "Q8_0")[0])
    return lambda tokens: model(tokens[None]).logits[0, :-1], size


def engine_scorer(folder: Path, quantization: Literal["int8", "int4"] | None) -> tuple[Scorer, int]:
    """Returns a scorer that uses the engine, and its weight bytes.

    The engine reports only the top logprobs, so the logits are captured at the LM head.
    """
    options = EngineOptions(
        str(folder),
        device="cpu",
        kernels="cpu",
        quantization=quantization,
        speculation="off",
        max_model_len=2 * PASSAGE_TOKENS,
    )
    engine, caught = Engine(options), []
    linear = engine.runner.kernels.linear

    def catching(x: Tensor, matrix: Matrix, **fused: Any) -> Tensor:
        out = linear(x, matrix, **fused)
        if matrix is engine.runner.model.head:
            caught.append(out.clone())
        return out

    def score(tokens: Tensor) -> Tensor:
        caught.clear()
        engine.add(Request(0, tokens.tolist(), max_tokens=0, prompt_logprobs=0))
        while engine.busy:
            engine.step()
        return torch.cat(caught)

    engine.runner.kernels.linear = catching  # type: ignore[method-assign]
    return score, engine.info.weight_bytes


class _Params(ctypes.Structure):
    """This has room for llama.cpp's parameters, which are passed back to it unread."""

    _fields_ = (("words", ctypes.c_int64 * 128),)


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", ctypes.c_int32),
        *((name, ctypes.c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")),
    )


def llama_scorer(library: str, file: str, vocabulary: int) -> tuple[Scorer, int]:
    """Returns a scorer that calls llama.cpp's library, since its server does not return a prompt's logits."""
    llama = ctypes.CDLL(library)

    def call(name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(llama, f"llama_{name}")
        function.restype = result
        return ctypes.c_void_p(function(*arguments)) if result is ctypes.c_void_p else function(*arguments)

    model = call("model_load_from_file", ctypes.c_void_p, file.encode(), call("model_default_params", _Params))
    context = call("init_from_model", ctypes.c_void_p, model, call("context_default_params", _Params))

    def score(tokens: Tensor) -> Tensor:
        ids = tokens[:-1].int()
        wanted = torch.ones_like(ids, dtype=torch.int8)
        call("memory_clear", None, call("get_memory", ctypes.c_void_p, context), True)
        if call("decode", ctypes.c_int32, context, _Batch(len(ids), ids.data_ptr(), logits=wanted.data_ptr())):
            raise BenchError(f"llama.cpp could not run {file}.")
        logits = call("get_logits", ctypes.POINTER(ctypes.c_float * (len(ids) * vocabulary)), context)
        return torch.frombuffer(logits.contents, dtype=torch.float32).view(len(ids), -1)

    return score, Path(file).stat().st_size


def _gguf_round(values: Tensor, name: str) -> tuple[Tensor, int]:
    kind = gguf.GGMLQuantizationType[name]
    blocks = gguf.quantize(values.numpy(), kind)
    return torch.from_numpy(gguf.dequantize(blocks, kind)), blocks.nbytes


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--llama", nargs=2, metavar=("LIBRARY", "GGUF"), help="libllama.so, and a file of the model")
    arguments = parser.parse_args()
    folder = fetch(arguments.model)
    texts, (oracle, _) = passages(folder), transformers_scorer(folder)
    reference = [oracle(tokens).log_softmax(-1) for tokens in texts]

    def report(name: str, score: Scorer, size: int) -> None:
        pairs = ((wanted, score(tokens).float().log_softmax(-1)) for wanted, tokens in zip(reference, texts))
        divergences = torch.cat([(wanted.exp() * (wanted - got)).sum(-1) for wanted, got in pairs])
        print(f"{name}: mean KL {divergences.mean():.5f} nats, {size:,} bytes", flush=True)

    if arguments.llama:
        library, file = arguments.llama
        report("llama.cpp", *llama_scorer(library, file, reference[0].shape[1]))
        report("pagemill", *engine_scorer(fetch(file), None))
        return
    for ours, peer in PEERS.items():
        report(peer, *transformers_scorer(folder, peer))
        report(ours, *engine_scorer(folder, ours))


if __name__ == "__main__":
    main()
