"""An engine's inputs and outputs. They are plain dataclasses, which msgspec serialises between processes."""

from dataclasses import dataclass, field
from typing import Literal

from pagemill.engine.errors import Fault
from pagemill.engine.options import Adapter

# These are the default of --max-logprobs, and its highest value.
DEFAULT_TOP_LOGPROBS, MAX_TOP_LOGPROBS = 20, 1024


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0  # A temperature of 0 means greedy sampling.
    top_k: int = 0  # A value of 0 or -1 turns top-k off.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None  # A seed lies between 0 and 2**64 - 1.
    logit_bias: dict[int, float] = field(default_factory=dict)

    @property
    def penalised(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)


@dataclass(frozen=True, slots=True)
class Reasoning:
    """The output starts with reasoning. This is given only when the engine must act where the reasoning ends."""

    end_token: int
    closing: list[int]  # These tokens, which include `end_token`, are forced once the budget is spent.
    budget: int | None = None


@dataclass(frozen=True, slots=True)
class Image:
    """An image's embeddings replace those of `rows * columns` tokens of a prompt, from `start` on."""

    start: int
    rows: int
    columns: int
    key: bytes  # This is a hash of the image's size and pixels, and of the request's salt.
    pixels: bytes = field(repr=False)  # The pixels are RGB, row by row, and cover whole tokens.

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def shift(self) -> int:
        """The offset of later tokens' M-RoPE positions. An image takes one position per token of its longer side."""
        return max(self.rows, self.columns) - self.rows * self.columns


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt. Its `n` choices are the sequences `id` to `id + n - 1`."""

    id: int
    prompt: list[int]
    max_tokens: int  # The engine lowers this to fit the context. With 0, the prompt is only scored.
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1
    stop_tokens: list[int] = field(default_factory=list)  # These include the EOS tokens, unless those are ignored.
    min_tokens: int = 0
    logprobs: int | None = None  # This many alternatives are returned beside each token's own logprob.
    # If there are any, these are an output token's alternatives, instead of the most likely tokens.
    logprob_token_ids: list[int] = field(default_factory=list)
    # If true, the output's logprobs are those that it was sampled from, and not the raw logits'. A prompt's stay raw.
    processed_logprobs: bool = False
    prompt_logprobs: int | None = None
    grammar: str | None = None  # The grammar is in llguidance's format, and applies after any reasoning.
    reasoning: Reasoning | None = None
    allowed_mask: bytes | None = None  # This has a bit for each token, lowest first, padded to whole 32-bit words.
    # Each of these has two or more tokens, and must not appear in the output.
    bad_words: list[list[int]] = field(default_factory=list)
    priority: int = 0  # A lower number runs first.
    group: int | None = None  # The prompts of one API request share a group, and groups take turns.
    cache_salt: str = ""
    adapter: Adapter | None = None
    hints: list[int] = field(default_factory=list)  # Later prompts are likely to share prefixes of these lengths.
    images: list[Image] = field(default_factory=list)  # The images are in the order of the prompt.


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's logprob, and those of its alternatives."""

    value: float
    rank: int  # This many tokens are at least as likely, counting the token itself.
    top_tokens: list[int]
    top_values: list[float]


@dataclass(slots=True)
class Output:
    """What one step added to one sequence. An empty one says that its request's grammar has compiled."""

    id: int
    tokens: list[int]  # A stop token is included.
    finish: Literal["stop", "length", "error"] | None = None
    cached_tokens: int = 0  # This many prompt tokens came from the prefix cache or from another choice.
    logprobs: list[Logprob] | None = None
    # The first choice gets these in parts, starting at the prompt's second token. All arrive by its first output token.
    prompt_logprobs: list[Logprob] | None = None
    error: str | None = None
    fault: Fault | None = None  # This says who is to blame for `error`.
    # The output with the first token carries the time since the sequence was first admitted.
    prefill_seconds: float = field(default=0.0, compare=False)


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """The configuration and sizes that the engine chose at start."""

    device: str  # This is "cuda" or "cpu".
    device_name: str
    dtype: str
    kernels: str
    speculation: str  # The source of drafts is "off", "ngram", "mtp" or "dflash".
    vocab_size: int
    weight_bytes: int
    pool_blocks: int  # This leaves out block 0, which is never allocated.
    block_bytes: int
    block_tokens: int
    state_blocks: int  # Each sequence's recurrent state takes this many blocks, or 0 in a dense model.
    max_model_len: int  # This is the longest context that the model, the pool and the flags all allow.
    max_num_seqs: int
    max_num_batched_tokens: int
    bandwidth: float  # The memory bandwidth is measured at start, in bytes per second.
    fallbacks: list[str] = field(default_factory=list)  # These kernels, or "graphs", failed their self-test.
    warnings: list[str] = field(default_factory=list)
    phases: dict[str, float] = field(default_factory=dict)  # Each phase of the start took this many seconds.
    # These lines go to the log. They describe the autotuning winners and the candidates that failed.
    autotuning: list[str] = field(default_factory=list)
    adaptive_drafts: bool = False  # If True, each step chooses its number of draft tokens, which may be zero.
    step_bytes: int = 0  # One token reads this many bytes of weights.
    ranks: int = 1  # All bytes and bandwidths, here and in the statistics, are those of one rank.
    max_pixels: int = 0  # The limit for one image is lower on a GPU with little memory, and 0 for text only.
    # These are the limits of the tiers, or 0 for one that is off. The disk's is that of all ranks together.
    host_cache_bytes: int = 0
    disk_cache_bytes: int = 0
    max_loras: int | None = None  # This is None if LoRA is off.
    max_lora_rank: int | None = None
    quantization: Literal["int8", "int4", "fp8"] | None = None  # The weights were rounded to this while loading.
    host_weight_bytes: int = 0  # This much of `weight_bytes` is in host memory.
    link_bandwidth: float = 0  # The GPU reads those at this many bytes per second, as measured at start.
