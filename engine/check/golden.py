"""Reads a golden file: prompts, the tokens that were forced after each, and the top logprobs at every step."""

from dataclasses import dataclass

from safetensors import SafetensorError, safe_open
from torch import Tensor

from pagemill.engine.errors import StartupError

NAMES = ("prompt_lens", "prompt_tokens", "decode_tokens", "topk_ids", "topk_logprobs")
# This many top tokens are compared at each step. The tolerances in the published files assume this number.
BEST = 8


@dataclass(frozen=True)
class Golden:
    prompts: list[list[int]]
    replies: list[list[int]]
    tokens: Tensor  # int64 [sequences, 1 + reply, best]
    logprobs: Tensor
    mean_limit: float
    p99_limit: float

    @staticmethod
    def read(path: str) -> "Golden":
        try:
            with safe_open(path, "pt") as file:
                lengths, prompts, replies, tokens, logprobs = map(file.get_tensor, NAMES)
                notes = file.metadata() or {}
            if tokens.shape != logprobs.shape or tokens.shape[:-1] != (len(lengths), 1 + replies.shape[1]):
                raise ValueError("its tensors' shapes do not agree")
            return Golden(
                [prompt.tolist() for prompt in prompts.split(lengths.tolist())],
                replies.tolist(),
                tokens[..., :BEST].long(),
                logprobs[..., :BEST].float(),
                float(notes.get("mean_tol", 0.06)),
                float(notes.get("p99_tol", 0.2)),
            )
        except (OSError, SafetensorError, ValueError, RuntimeError, IndexError) as error:
            raise StartupError(
                f"{path} cannot be read ({error}). --golden takes a safetensors file with {', '.join(NAMES)}."
            ) from None

    @property
    def greatest_token(self) -> int:
        return max(int(self.tokens.max()), *(token for tokens in self.prompts + self.replies for token in tokens))
