"""The one wrapper whose default differs under DeepSpeed's name."""

import torch

from opbuild.models.wrappers import GraphedClipEncoder

__all__ = ["DSClipEncoder"]


class DSClipEncoder(GraphedClipEncoder):
    """`GraphedClipEncoder`, with graphs off unless asked for."""

    def __init__(self, enc: torch.nn.Module, enable_cuda_graph: bool = False) -> None:
        super().__init__(enc, enable_cuda_graph)
