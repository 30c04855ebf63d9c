"""What goes into an engine and what comes out. Plain dataclasses, which msgspec carries between processes."""

from dataclasses import dataclass, field
from typing import Literal

from pagemill.engine.errors import Fault
from pagemill.engine.options import Adapter

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None  # 0 to 2**64 - 1
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Reasoning:
    """The reply starts inside a thought. Given only when the engine has to act on its end."""

    end_token: int
    closing: list[int]  # forced once the budget is spent; holds `end_token`
    budget: int | None = None


@dataclass(frozen=True, slots=True)
class Image:
    """Its embeddings replace those of `rows * columns` tokens of a prompt, from `start` on."""

    start: int
    rows: int
    columns: int
    key: bytes  # a hash of its size and pixels, and of the request's salt
    pixels: bytes = field(repr=False)  # RGB, row by row, in whole tokens

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def shift(self) -> int:
        """What it adds to the rotary positions of later tokens: it takes only as many as its longer side has tokens."""
        return max(self.rows, self.columns) - self.rows * self.columns


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt. Its `n` choices are the sequences `id` to `id + n - 1`."""

    id: int
    prompt: list[int]
    max_tokens: int  # cut down to the room that is left; 0 only scores the prompt
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1
    stop_tokens: list[int] = field(default_factory=list)  # the model's end tokens too, unless they are to be ignored
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives to give beside each token's own logprob
    prompt_logprobs: int | None = None
    grammar: str | None = None  # in llguidance's form; starts after the thought, if there is one
    reasoning: Reasoning | None = None
    allowed_mask: bytes | None = None  # a bit for each token, lowest first, padded to whole 32-bit words
    bad_words: list[list[int]] = field(default_factory=list)  # of two tokens or more, which the output may not complete
    priority: int = 0  # lower runs first
    group: int | None = None  # the prompts of one call share a group, and groups take turns
    cache_salt: str = ""
    adapter: Adapter | None = None
    hints: list[int] = field(default_factory=list)  # prompt lengths likely to recur, where a state is worth saving
    images: list[Image] = field(default_factory=list)  # in the prompt's order


@dataclass(frozen=True, slots=True)
class Logprob:
    """Taken from the raw logits, before temperature, penalties and masks."""

    value: float
    top_tokens: list[int]
    top_values: list[float]


@dataclass(slots=True)
class Output:
    """What one step added to one sequence. An empty one says that its request's grammar has compiled."""

    id: int
    tokens: list[int]  # a stop token is included
    finish: Literal["stop", "length", "error"] | None = None
    cached_tokens: int = 0  # prompt tokens that were not computed for this sequence
    logprobs: list[Logprob] | None = None
    # The next stretch of the prompt, from its second token on; complete by the first output token. First choice only.
    prompt_logprobs: list[Logprob] | None = None
    error: str | None = None
    fault: Fault | None = None  # given with `error`
    prefill_seconds: float = field(default=0.0, compare=False)  # with the first token: since it first had a seat


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What the engine settled on at start."""

    device: str  # "cuda" or "cpu"
    device_name: str
    dtype: str
    kernels: str
    speculation: str  # where drafts come from: "off", "ngram" or "mtp"
    vocab_size: int
    weight_bytes: int
    pool_blocks: int  # that can be handed out
    block_bytes: int
    block_tokens: int
    state_blocks: int  # for each sequence; 0 for a dense model
    max_model_len: int  # the longest context that the model, the pool and the operator allow
    max_num_seqs: int
    max_num_batched_tokens: int
    bandwidth: float  # bytes a second, measured at start
    fallbacks: list[str] = field(default_factory=list)  # kernels, or "graphs", that failed their check at start
    warnings: list[str] = field(default_factory=list)
    phases: dict[str, float] = field(default_factory=dict)  # seconds for each phase of the start, in order
    autotuning: list[str] = field(default_factory=list)  # The log gets these lines about winners and failed candidates.
    adaptive_drafts: bool = False  # each step picks its number of drafts, none included
    step_bytes: int = 0  # of the weights that one token reads
    ranks: int = 1  # bytes and bandwidth, here and in the statistics, are those of one rank
    max_pixels: int = 0  # of an image, which a GPU with little room has lowered; 0 for text only
    max_loras: int | None = None  # None without adapters
    max_lora_rank: int | None = None
