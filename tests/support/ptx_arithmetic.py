"""PTX's arithmetic instructions, for `ptx_emulator.py`. A register is a uint64 array with an entry for each thread."""

import re

import numpy as np

U64 = np.uint64
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
ON_ANY_NUMBER = {"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "min": np.fmin, "max": np.fmax}
ON_FLOATS = ON_ANY_NUMBER | {
    "mul": np.multiply,
    "fma": lambda a, b, c: a * b + c,
    "div": np.divide,
    "ex2": np.exp2,
    "rcp": np.reciprocal,
}
ON_INTEGERS = ON_ANY_NUMBER | {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "shl": np.left_shift,
    "shr": np.right_shift,
}


def width_of(kind):
    if kind == "pred":
        return 1
    return int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)


def low_bits(register, width):
    return register.view(U64) & U64(2**width - 1)


def sign_extended(register, width):
    return (register << U64(64 - width)).view(np.int64) >> (64 - width)


def decoded(register, kind):
    """Returns the numbers that a register holds, as float64, int64 or uint64."""
    if kind == "f16":
        return register.astype(np.uint16).view(np.float16).astype(np.float64)
    if kind in ("f32", "bf16"):
        return (register.astype(np.uint32) << 32 - width_of(kind)).view(np.float32).astype(np.float64)
    return sign_extended(register, width_of(kind)) if kind[0] == "s" else low_bits(register, width_of(kind))


def encoded(values, kind):
    """Rounds to the nearest float, with ties to even, or wraps an integer."""
    if "f" not in kind:
        return low_bits(values, width_of(kind))
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16).astype(U64)
    word = values.astype(np.float32).view(np.uint32).astype(U64)
    if kind == "f32":
        return word
    return np.where(np.isnan(values), U64(0x7FFF), word + U64(0x7FFF) + (word >> U64(16) & U64(1)) >> U64(16))


def computed(words, kinds, sources):
    """Returns an instruction's result. `words` is its name split at the dots, and `kinds` are the types among those."""
    name, kind = words[0], kinds[-1]
    if name == "cvt":
        return _converted(kinds[0], kind, sources)
    if name == "selp":
        return np.where(sources[2] & U64(1), sources[0], sources[1])
    if kind.endswith("x2"):
        shifts = U64(0), U64(width_of(kind) // 2)
        return sum(computed(words, [kind[:-2]], [each >> shift for each in sources]) << shift for shift in shifts)
    values = [decoded(each, kind) for each in sources]
    if name == "setp":
        return COMPARISONS[words[1]](*values).astype(U64)
    if "f" in kind:
        return encoded(ON_FLOATS[name](*values), kind)
    if name in ("mul", "mad"):
        product = values[0] * values[1]
        if "hi" in words:
            assert width_of(kind) <= 32
            product >>= width_of(kind)
        return low_bits(product.view(U64) + sum(sources[2:]), width_of(kind) * (2 if "wide" in words else 1))
    if name in ON_INTEGERS:
        return encoded(ON_INTEGERS[name](*values), kind)
    return encoded(_rearranged_bits(words, kind, *(each.view(U64) for each in values)), kind)


def _converted(target, kind, sources):
    values = [decoded(each, kind) for each in sources]
    if target.endswith("x2"):
        return encoded(values[0], target[:-2]) << U64(16) | encoded(values[1], target[:-2])
    if "f" in target:
        return encoded(values[0], target)
    assert "f" not in kind
    # The result may go to a register that is wider than its type.
    return decoded(values[0].view(U64), target).view(U64)


def _rearranged_bits(words, kind, a, b, c, d=None):
    result = np.zeros_like(a)
    match words:
        case ["prmt", _]:
            for byte in map(U64, range(4)):
                selector = c >> U64(4) * byte
                chosen = (a | b << U64(32)) >> (selector & U64(7)) * U64(8) & U64(255)
                result |= np.where(selector & U64(8), (chosen >> U64(7)) * U64(255), chosen) << U64(8) * byte
        case ["lop3", _]:
            for row in range(8):
                if int(d[0]) >> row & 1:
                    result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        case ["shf", side, "wrap", _]:
            both, shift = a | b << U64(32), c & U64(31)
            result = both << shift >> U64(32) if side == "l" else both >> shift
        case ["bfe", _]:
            result = sign_extended(a >> b, int(c[0])) if kind[0] == "s" else low_bits(a >> b, int(c[0]))
        case ["bfi", _]:
            mask = (U64(1) << d) - U64(1) << c
            result = b & ~mask | a << c & mask
        case _:
            raise NotImplementedError(".".join(words))
    return result
