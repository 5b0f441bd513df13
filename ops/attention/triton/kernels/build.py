"""What is fixed when a variant is compiled. variants.py, beside this folder, gives the values."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

# How a variant reads the mask.
NO_MASK = tl.constexpr(0)
KEY_MASK = tl.constexpr(1)  # the same for every query
FULL_MASK = tl.constexpr(2)
ANY_MASK = tl.constexpr(3)  # absent or of any dtype, as `Terms.mask_bytes` says

# An option is compiled out (0), compiled in (1), or left to its argument.
ASK = tl.constexpr(2)


class Build(NamedTuple):
    """The constants that a kernel hands to its device functions."""

    DTYPE: tl.constexpr
    HEAD: tl.constexpr
    """The columns of q and k that it has room for. They are held HEAD_PART at a time."""
    HEAD_PART: tl.constexpr
    VALUE: tl.constexpr
    """The same for v."""
    VALUE_PART: tl.constexpr
    COLUMNS: tl.constexpr
    """The most columns of a result that a program sums in registers, or 0 to sum all in memory."""
    CHUNK: tl.constexpr
    """How many columns of its own rows a program reads again at a time, or 0 to keep them all."""
    BLOCK_M: tl.constexpr
    """The rows that a program owns."""
    BLOCK_N: tl.constexpr
    """The rows of the other sequence in a step of its loop."""
    TAIL: tl.constexpr
    """The same for a second loop over the tiles that need checks, or 0 for one loop over all."""
    MASK: tl.constexpr
    NATURAL: tl.constexpr
    """Whether scores are scaled at once. If not, the scale is positive and joins the exponent."""
    SOFTCAP: tl.constexpr
    DROPOUT: tl.constexpr
    PACKED: tl.constexpr


@triton.jit
def in_use(OPTION: tl.constexpr, argument):
    """Triton folds this to a constant, unless the option is left to its argument."""
    return argument != 0 if OPTION == ASK else tl.full([], OPTION, tl.int1)
