"""The vision tower's shapes, the resizing of an image to tokens, and the chunking of its encoding, without torch."""

import math
from dataclasses import dataclass, replace

MOST_ASPECT = 200
# An image is encoded in pieces of bounded size. For each kind of device, this gives the most tokens and the most
# query-key pairs in one piece.
PIECE_BOUNDS = {"cpu": (64, 2**17), "cuda": (2048, 2**23)}
LEAST_PIECE = 16


@dataclass(frozen=True)
class VisionSpec:
    depth: int
    hidden_size: int
    heads: int
    intermediate_size: int
    out_width: int  # This is the text model's hidden size.
    patch: int  # A patch is a square with this many pixels on a side.
    merge: int  # A token is a square with this many patches on a side.
    frames: int  # A patch spans this many video frames. A still image is repeated in all of them.
    table_side: int  # The learned position embeddings form a square with this many on a side.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    least_pixels: int
    most_pixels: int
    markup: tuple[int, int, int]  # These are the ids of the vision start, image placeholder and vision end tokens.
    sections: tuple[int, ...]  # M-RoPE gives this many rotary pairs to time, to height and to width.

    @property
    def side(self) -> int:
        """The side of one token's square, in pixels."""
        return self.patch * self.merge

    @property
    def most_tokens(self) -> int:
        """An upper bound on an image's tokens. `grid` rounds up the sides of small or thin images, which adds some."""
        least, most = (-(-pixels // self.side**2) for pixels in (self.least_pixels, self.most_pixels))
        return max(most, least + math.isqrt((MOST_ASPECT + 3) * most) + 2)

    def within(self, pixels: int) -> "VisionSpec":
        return replace(self, least_pixels=min(self.least_pixels, pixels), most_pixels=min(self.most_pixels, pixels))

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Returns the rows and columns of tokens that an image is resized to."""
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
        """The shapes of the tower's tensors, by their names after `visual.`"""
        width, merged, mlp = self.hidden_size, self.merge**2 * self.hidden_size, self.intermediate_size
        attention = {"norm1": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width)}
        block = attention | {"norm2": (width,), "mlp.linear_fc1": (mlp, width), "mlp.linear_fc2": (width, mlp)}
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
        """Bounds the memory for `kept` tokens of cached embeddings and `encoding` tokens of unfinished images."""
        patches, piece = self.merge**2, min(encoding, PIECE_BOUNDS.get(device, PIECE_BOUNDS["cuda"])[0])
        hidden, activation = self.hidden_size, 4 if device == "cpu" else item_bytes
        # These are bytes per token. The first are held until the image is fully encoded, and the second only while one
        # piece of it runs.
        held = patches * (hidden * (activation + 6 * item_bytes) + 4 * hidden // self.heads + 8) + 6 * self.side**2
        temporary = patches * ((2 * self.intermediate_size + 4 * hidden) * activation + 12 * hidden) + 30 * self.side**2
        return kept * self.out_width * item_bytes + encoding * held + piece * temporary


@dataclass(frozen=True)
class Pieces:
    """An image is encoded in pieces of bounded time, so that other steps can run between them.

    A piece takes one range ("run") of the image's tokens through one stage. A stage begins at a block's attention,
    which needs the keys of every run, and ends with the next block's queries, keys and values. The first stage begins
    at the pixels, and the last ends with the merger. The split depends only on the image, so the embeddings are bitwise
    reproducible.
    """

    spec: VisionSpec
    tokens: int
    runs: int

    def __len__(self) -> int:
        return (self.spec.depth + 1) * self.runs

    def __getitem__(self, index: int) -> tuple[int, slice]:
        """Returns a piece's stage and its range of tokens."""
        stage, run = divmod(index, self.runs)
        return stage, slice(run * self.tokens // self.runs, (run + 1) * self.tokens // self.runs)

    @property
    def gigaflops(self) -> tuple[float, ...]:
        """The GFLOPs of each piece into which the image's encoding is split."""
        spec, patches = self.spec, self.spec.merge**2
        first = 3 * spec.patch**2 + 3 * spec.hidden_size
        later = 4 * spec.hidden_size + 2 * spec.intermediate_size + 2 * patches * self.tokens
        each = 2e-9 * spec.hidden_size * patches * self.tokens / self.runs
        return (each * first,) * self.runs + (each * later,) * (spec.depth * self.runs)
