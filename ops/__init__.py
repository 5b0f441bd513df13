"""The built-in ops. A folder holds one op: its front, its PyTorch reference and its kernels."""

from pathlib import Path


def op_source(relative: str) -> Path:
    """The path of a file that ships with a built-in op."""
    return Path(__file__).parent / relative
