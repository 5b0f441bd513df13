"""The ways in which the kernels are compiled, and what each may assume of a call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
MASK_DTYPES = {torch.bool: "u8", **DTYPES}
ITEM_BYTES = {name: dtype.itemsize for dtype, name in MASK_DTYPES.items()}
FEW_SPLITS, MAX_SPLITS = 4, 32
MERGED_COLUMNS = 128
PADDED_TILE = 8, 256
# The options that cost something in the loop or before it. The others are plain arguments.
OPTIONS = ("softcap", "dropout", "packed")
PASSES = ("queries", "keys", "bias")

# "full16" is a full mask that is read 16 entries at a time. "any" marks the general variant.
_MASK_MODES = {"none": 0, "keys": 1, "full": 2, "full16": 2, "any": 3}
_BACKWARD_RESULTS = ("out", "d_out", "dq", "dk", "dv")


class Variant(NamedTuple):
    """One compilation of `attend` or `differentiate`."""

    kernel: str
    """One of "forward", "folded" (a forward for decoding), or the backward's `PASSES`."""
    dtype: str
    head: int
    """The largest head size that it takes: a power of two, or the sum of two."""
    value_head: int
    mask: str
    mask_dtype: str
    align: int
    """Every row of q, k, v and the results starts and ends at a multiple of this many bytes."""
    options: str
    """Names from `OPTIONS`, joined by "_"; "none"; or "any", which leaves them to the call."""
    # The fields of a Tile.
    block_m: int
    block_n: int
    warps: int
    stages: int
    tail: int
    columns: int
    part: int
    chunk: int
    registers: int
    apart: int
    dependent: int = 0
    """1 where it may start while the kernel before it ends, which GPUs from 9.0 on allow."""

    @property
    def natural(self) -> bool:
        """Whether scores are scaled before the softmax, which allows any scale."""
        capped = self.options == "any" or "softcap" in self.options
        return capped or self.mask == "any" or self.mask_dtype != "u8"

    @property
    def shared(self) -> bool:
        """Whether several programs share the columns of a result."""
        summed = self.value_head if self.kernel in ("forward", "folded") else self.head
        return max(summed, self.value_head if self.kernel == "keys" else 0) > self.columns > 0


class Helper(NamedTuple):
    """One compilation of a small kernel that runs before or after those."""

    kernel: str
    """One of "combine", "add_parts" or "pad_mask"."""
    dtype: str
    dependent: int = 0
    splits: int = MAX_SPLITS
    """The most that `combine` merges. Its registers grow with that."""


class Declaration(NamedTuple):
    """The fields of a `TritonKernel`, which an op may not import."""

    function: str
    signature: Mapping[str, str]
    constants: Mapping[str, int | str]
    options: Mapping[str, int]


def declare(variant: Variant | Helper) -> Declaration:
    if isinstance(variant, Helper):
        return _declare_helper(variant)
    forward = variant.kernel not in PASSES
    signature, constants = _arguments(variant, ("out",) if forward else _BACKWARD_RESULTS)
    constants |= {
        "HEAD": variant.head,
        "HEAD_PART": _part(variant, variant.head),
        "VALUE_PART": _part(variant, variant.value_head),
        "SHARED": int(variant.shared),
        "BLOCK_M": variant.block_m,
        "BLOCK_N": variant.block_n,
        "TAIL": variant.tail,
        "CHUNK": variant.chunk,
        "VALUE": variant.value_head,
        "COLUMNS": variant.columns,
        "MASK": _MASK_MODES[variant.mask],
        "NATURAL": int(variant.natural),
    }
    for name in OPTIONS:
        constants[name.upper()] = 2 if variant.options == "any" else int(name in variant.options)
    if forward:
        signature |= _typed("*fp32", "sinks") | _typed("i32", "has_lse has_sinks")
        signature["partial"] = "*fp32:16"
        constants |= {"FOLD": int(variant.kernel == "folded"), "DEPENDENT": variant.dependent}
        if variant.kernel == "folded":
            signature["fold"] = "i32"
        else:
            constants["fold"] = 1
    else:
        signature |= _typed("*fp32", "d_mask d_lse delta") | _typed("i32", "has_d_lse has_delta")
        signature |= _typed("i64", "d_mask_batch d_mask_head d_mask_row d_mask_column")
        signature |= _typed("*fp32:16", "stats dq_parts dk_parts dv_parts") | {
            "stats_len": "i64:16"
        }
        constants |= {"PASS": variant.kernel, "APART": variant.apart}
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": True}
    if variant.registers:
        options["maxnreg"] = variant.registers
    options["launch_pdl"] = bool(variant.dependent)
    function = "attend" if forward else "differentiate"
    return Declaration(function, signature, constants, options)


def _typed(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


def _part(variant: Variant, size: int) -> int:
    return min(1 << (size.bit_length() - 1), variant.part, variant.columns or size)


def _arguments(
    variant: Variant, results: tuple[str, ...]
) -> tuple[dict[str, str], dict[str, int | str]]:
    """The parameters that the forward and the backward share: their types, or their values."""
    general = variant.mask == "any"
    start, step = f":{variant.align}", f":{variant.align // ITEM_BYTES[variant.dtype]}"
    row, whole = "i64" if general else "i32", ":16" if variant.mask == "full16" else ""
    signature = {"mask": f"*{variant.mask_dtype}{whole}", "mask_row": row + whole}
    signature |= _typed("i64" + whole, "mask_batch mask_head") | {"mask_len": "i32" + whole}
    for name in ("q", "k", "v", *results):
        signature |= {name: f"*{variant.dtype}{start}", f"{name}_row": row + step}
        signature |= _typed("i64" + step, f"{name}_batch {name}_head")
    signature |= _typed("i32" + step, "head_dim value_dim") | _typed("*i32", "seed cu_q cu_k")
    signature |= {"lse": "*fp32", "threshold": "u32"}
    signature |= _typed("fp32", "scale softcap dropout_scale")
    signature |= _typed("i32", "heads group q_len kv_len left right lower_right packed mask_bytes")
    signature |= _typed("i32", "pairs tiles section splits")
    columns = "q_column k_column v_column mask_column"
    if general:
        return signature | _typed("i64", columns), {}
    return signature, dict.fromkeys(columns.split(), 1)


def _declare_helper(helper: Helper) -> Declaration:
    constants, warps = {"COLUMNS": MERGED_COLUMNS}, 1
    if helper.kernel == "combine":
        signature = _typed("*fp32", "lse sinks") | _typed("fp32", "unit dropout_scale")
        signature |= {"partial": "*fp32:16", "out": f"*{helper.dtype}", "cu_q": "*i32"}
        signature |= _typed("i64", "out_batch out_head out_row")
        signature |= _typed("i32", "heads q_len value_dim splits packed has_lse has_sinks")
        constants |= {"SPLITS": helper.splits, "DEPENDENT": helper.dependent}
    elif helper.kernel == "add_parts":
        signature = {"parts": "*fp32:16", "result": f"*{helper.dtype}", "starts": "*i32"}
        signature |= _typed("i64", "result_batch result_head result_row")
        signature |= _typed("i32", "heads length width splits packed")
    else:
        signature = {"mask": f"*{helper.dtype}", "padded": f"*{helper.dtype}:16", "width": "i32:16"}
        signature |= _typed("i64", "mask_batch mask_head mask_row mask_column")
        signature |= _typed("i32", "heads q_len kv_len rows")
        constants, warps = dict(zip(("ROWS", "COLUMNS"), PADDED_TILE, strict=True)), 4
    options = {"num_warps": warps, "launch_pdl": bool(helper.dependent)}
    return Declaration(helper.kernel, signature, constants, options)
