"""Attention on NVIDIA GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opbuild.authoring.builder import OpBuilder
from opbuild.builders.cuda._hopper_attention import HopperAttentionBuilder
from opbuild.builders.cuda._hopper_attention_backward import HopperAttentionBackwardBuilder
from opbuild.builders.cuda._packed_attention import PackedAttentionBuilder
from opbuild.builders.cuda._triton_attention import TritonAttentionBuilder
from opbuild.jit import targets

if TYPE_CHECKING:
    from opbuild.ops.attention import Attention


class AttentionBuilder(OpBuilder):
    """Attention in CUDA C++ on Hopper, and in Triton for other GPUs and other calls."""

    NAME = "attention"

    def parts(self) -> list[OpBuilder]:
        triton = TritonAttentionBuilder()
        if any(targets.split_arch(arch)[0] == (9, 0) for arch in triton.cuda_archs()):
            hopper = [HopperAttentionBuilder(), HopperAttentionBackwardBuilder()]
            return [triton, PackedAttentionBuilder(), *hopper]
        return [triton, PackedAttentionBuilder()]

    def bind(self) -> Attention:
        from opbuild.ops.attention import Attention
        from opbuild.ops.attention.cuda import CudaKernels

        kernels = CudaKernels(
            HopperAttentionBuilder().load(),
            TritonAttentionBuilder().load(),
            hopper_backward=HopperAttentionBackwardBuilder().load(),
            packed_module=PackedAttentionBuilder().kernels,
        )
        return Attention("cuda", kernels, "cuda")
