"""The ways in which kernels.py is compiled, and what each may assume of a call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
MASK_DTYPES = {torch.bool: "u8", **DTYPES}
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
    block_m: int
    block_n: int
    warps: int
    stages: int
    tail: int
    values: int
    fused: int = 0
    precision: str = "tf32x3"
    maxnreg: int = 0
    exact: int = 0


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
        "PRECISION": variant.precision if variant.dtype == "fp32" else "tf32",
        "TAIL": variant.tail,
        "FUSED": variant.fused,
    }
    general = variant.mask == "any"
    start, step = ("", "") if general else (":16", ":4" if variant.dtype == "fp32" else ":8")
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
    if variant.maxnreg:
        options["maxnreg"] = variant.maxnreg
    if variant.exact:
        for name in ("head_dim", "value_dim"):
            del signature[name]
            constants[name] = variant.exact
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
