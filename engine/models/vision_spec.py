"""The vision tower's shape, how an image becomes its tokens, and how its work is cut up. No torch."""

import math
from dataclasses import dataclass, replace

MOST_ASPECT = 200
# A piece has at most so many tokens, and so many pairs of one of those and one of its image.
PIECE_BOUNDS = {"cpu": (64, 2**17), "cuda": (2048, 2**23)}
LEAST_PIECE = 16


@dataclass(frozen=True)
class VisionSpec:
    depth: int
    hidden_size: int
    heads: int
    intermediate_size: int
    out_width: int  # the text model's
    patch: int  # pixels along a side
    merge: int  # patches along a token's side
    frames: int  # in a patch; a still image fills them all
    table_side: int  # of the square of learned positions
    mean: tuple[float, ...]
    std: tuple[float, ...]
    least_pixels: int
    most_pixels: int
    markup: tuple[int, int, int]  # the tokens before an image, in place of each of its own, and after it
    sections: tuple[int, ...]  # how many of the text model's rotary pairs follow time, height and width

    @property
    def side(self) -> int:
        """Of a token, in pixels."""
        return self.patch * self.merge

    @property
    def most_tokens(self) -> int:
        """`grid` rounds a small image's sides up, and a thin one's short side, so either may pass its area."""
        least, most = (-(-pixels // self.side**2) for pixels in (self.least_pixels, self.most_pixels))
        return max(most, least + math.isqrt((MOST_ASPECT + 3) * most) + 2)

    def within(self, pixels: int) -> "VisionSpec":
        return replace(self, least_pixels=min(self.least_pixels, pixels), most_pixels=min(self.most_pixels, pixels))

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens that an image is resized to."""
        side = self.side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.most_pixels:
            shrink = math.sqrt(height * width / self.most_pixels)
            return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
        if rows * columns * side**2 < self.least_pixels:
            stretch = math.sqrt(self.least_pixels / (height * width))
            return math.ceil(height * stretch / side), math.ceil(width * stretch / side)
        return rows, columns

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tower's tensors, by their names after `visual.`"""
        width, merged = self.hidden_size, self.merge**2 * self.hidden_size
        block = {
            **{"norm1": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width)},
            **{
                "norm2": (width,),
                "mlp.linear_fc1": (self.intermediate_size, width),
                "mlp.linear_fc2": (width, self.intermediate_size),
            },
        }
        modules: dict[str, tuple[int, ...]] = {
            "patch_embed.proj": (width, 3, self.frames, self.patch, self.patch),
            **{f"blocks.{index}.{name}": shape for index in range(self.depth) for name, shape in block.items()},
            "merger.norm": (width,),
            "merger.linear_fc1": (merged, merged),
            "merger.linear_fc2": (self.out_width, merged),
        }
        weights = {f"{name}.weight": shape for name, shape in modules.items()}
        biases = {f"{name}.bias": shape[:1] for name, shape in modules.items()}
        return weights | biases | {"pos_embed.weight": (self.table_side**2, width)}

    def pieces(self, tokens: int, device: str) -> "Pieces":
        most, pairs = PIECE_BOUNDS.get(device, PIECE_BOUNDS["cuda"])
        runs = -(-tokens // max(LEAST_PIECE, min(most, pairs // tokens)))
        return Pieces(self, tokens, runs)

    def peak_bytes(self, kept: int, encoding: int, device: str, item_bytes: int) -> int:
        """A bound on the memory for embeddings of `kept` tokens, and for `encoding` tokens of unfinished images."""
        patches, piece = self.merge**2, min(encoding, PIECE_BOUNDS.get(device, PIECE_BOUNDS["cuda"])[0])
        activation = 4 if device == "cpu" else item_bytes
        state = (
            patches * (self.hidden_size * (activation + 6 * item_bytes) + 4 * self.hidden_size // self.heads + 8)
            + 6 * self.side**2
        )
        passing = (
            patches * ((2 * self.intermediate_size + 4 * self.hidden_size) * activation + 12 * self.hidden_size)
            + 30 * self.side**2
        )
        return kept * self.out_width * item_bytes + encoding * state + piece * passing


@dataclass(frozen=True)
class Pieces:
    """An image is encoded in pieces of bounded time, between which other steps may run.

    A piece takes one run of the image's tokens through one stage. A stage begins at a block's attention, which needs
    the keys of every run, and ends with the next block's queries, keys and values. The first begins at the pixels, and
    the last ends with the merger. The cuts depend on the image alone, and so do its embeddings' bits.
    """

    spec: VisionSpec
    tokens: int
    runs: int

    def __len__(self) -> int:
        return (self.spec.depth + 1) * self.runs

    def __getitem__(self, index: int) -> tuple[int, slice]:
        """A piece's stage and tokens."""
        stage, run = divmod(index, self.runs)
        return stage, slice(run * self.tokens // self.runs, (run + 1) * self.tokens // self.runs)

    @property
    def gigaflops(self) -> tuple[float, ...]:
        """Of each piece."""
        spec, patches = self.spec, self.spec.merge**2
        first = 3 * spec.patch**2 + 3 * spec.hidden_size
        later = 4 * spec.hidden_size + 2 * spec.intermediate_size + 2 * patches * self.tokens
        each = 2e-9 * spec.hidden_size * patches * self.tokens / self.runs
        return (each * first,) * self.runs + (each * later,) * (spec.depth * self.runs)
