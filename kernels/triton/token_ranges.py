"""The ranges of a step's number of tokens. Kernels, tiles and PDL are chosen for each range."""

from bisect import bisect_left

# A GEMM's kernel and tile are chosen separately for the ranges of token counts that end at these numbers.
GEMM_STEPS = (8, 16, 32, 64, 256, 512)
LEAST_TOKENS = (1, *(most + 1 for most in GEMM_STEPS))
PDL_STEPS = (32, 256)  # PDL is chosen separately for the ranges of token counts that end at these numbers.
LEAST_PDL_TOKENS = (1, *(most + 1 for most in PDL_STEPS))
# Up to this many tokens a GEMM is memory-bound, so FP8 arithmetic would only lose precision.
MEMORY_BOUND_TOKENS = 64
# The tiles of a mixture of experts are chosen separately for the ranges of token counts that end at these numbers.
EXPERT_STEPS = (8, 16, 256, 512, 1536)
LEAST_EXPERT_TOKENS = (1, *(most + 1 for most in EXPERT_STEPS))
# Up to this many tokens fit one tile, so no launch is needed to group them by expert.
UNGROUPED_TOKENS = 16


def pdl_range(tokens: int) -> int:
    return LEAST_PDL_TOKENS[bisect_left(PDL_STEPS, tokens)]
