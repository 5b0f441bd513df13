"""The ways in which kernels.py is compiled, and what each may assume of a call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
MASK_DTYPES = {torch.bool: "u8", **DTYPES}
ITEM_BYTES = {name: dtype.itemsize for dtype, name in DTYPES.items()}
MAX_SPLITS = 32
COMBINED_COLUMNS = 128

# "full16" is a full mask that is read 16 entries at a time. "any" marks the general variant.
_MASK_MODES = {"none": 0, "keys": 1, "full": 2, "full16": 2, "any": 3}


class Variant(NamedTuple):
    """One compilation of `attend`."""

    dtype: str
    head: int
    """The largest head size that it takes: a power of two, or the sum of two."""
    mask: str
    mask_dtype: str
    align: int
    """Every row of q, k, v and the result starts and ends at a multiple of this many bytes."""
    # The fields of a Tile.
    block_m: int
    block_n: int
    warps: int
    stages: int
    tail: int
    values: int
    chunk: int
    registers: int


def declare_attend(variant: Variant) -> dict[str, Any]:
    """The fields of the variant's `TritonKernel`."""
    wide = 1 << (variant.head.bit_length() - 1)
    constants: dict[str, int | str] = {
        "WIDE": wide,
        "NARROW": variant.head - wide,
        "VALUES": min(wide, variant.values),
        "BLOCK_M": variant.block_m,
        "BLOCK_N": variant.block_n,
        "MASK": _MASK_MODES[variant.mask],
        # Six GEMMs of bfloat16 parts keep all of float32's bits. 16-bit inputs ignore this.
        "PRECISION": "bf16x6" if variant.dtype == "fp32" else "tf32",
        "TAIL": variant.tail,
        "CHUNK": variant.chunk,
    }
    general = variant.mask == "any"
    start, step = f":{variant.align}", f":{variant.align // ITEM_BYTES[variant.dtype]}"
    row = "i64" if general else "i32"
    signature = dict.fromkeys(("q", "k", "v", "out"), f"*{variant.dtype}{start}")
    for name in ("q", "k", "v", "out"):
        signature |= {f"{name}_batch": "i64" + step, f"{name}_head": "i64" + step}
        signature[f"{name}_row"] = row + step
    for name in ("q_column", "k_column", "v_column", "mask_column"):
        if general:
            signature[name] = "i64"
        else:
            constants[name] = 1
    whole = ":16" if variant.mask == "full16" else ""
    signature |= {
        "mask": f"*{variant.mask_dtype}{whole}",
        "mask_batch": "i64" + whole,
        "mask_head": "i64" + whole,
        "mask_row": row + whole,
        "kv_len": "i32" + whole,
        "partial": "*fp32:16",
        "head_dim": "i32" + step,
        "value_dim": "i32" + step,
        "scale": "fp32",
        "split_len": "i32:16",
    }
    signature |= dict.fromkeys(("heads", "group", "q_len", "causal", "mask_bytes", "splits"), "i32")
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": True}
    if variant.registers:
        options["maxnreg"] = variant.registers
    return {
        "function": "attend",
        "signature": signature,
        "constants": constants,
        "options": options,
    }


def declare_combine(dtype: str) -> dict[str, Any]:
    """The fields of `combine`'s `TritonKernel`."""
    signature = {"partial": "*fp32:16", "out": f"*{dtype}", "unit": "fp32"}
    signature |= dict.fromkeys(("out_batch", "out_head", "out_row"), "i64")
    signature |= dict.fromkeys(("heads", "q_len", "value_dim", "splits"), "i32")
    constants = {"SPLITS": MAX_SPLITS, "COLUMNS": COMBINED_COLUMNS}
    options = {"num_warps": 1}
    return {
        "function": "combine",
        "signature": signature,
        "constants": constants,
        "options": options,
    }
