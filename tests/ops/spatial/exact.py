"""Random inputs, and the comparison of a result with one in float64."""

import pytest
import torch

DTYPES = [
    pytest.param(dtype, id=str(dtype).removeprefix("torch."))
    for dtype in (torch.float16, torch.bfloat16, torch.float32)
]
_EPSILON = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 2**-18}


class Draw:
    """Draws seeded normal tensors of one dtype on one device; images are channels-last."""

    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, scale=1.0, mean=0.0):
        x = (mean + scale * torch.randn(shape, generator=self._generator)).to(
            self.device, self.dtype
        )
        return x.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else x


def wide(*tensors):
    return [None if tensor is None else tensor.cpu().double() for tensor in tensors]


def assert_exact(out, expected, roundings=1.0):
    """Every element is within some roundings of its own size, or of a typical element's."""
    assert out.shape == expected.shape
    bound = roundings * _EPSILON[out.dtype] * (expected.abs() + expected.square().mean().sqrt())
    excess = (out.cpu().double() - expected).abs() / (bound + 1e-30)
    assert excess.max() <= 1, f"{(~(excess <= 1)).sum()} elements are up to {excess.max():.3g}x off"
    layout = torch.channels_last if out.dim() == 4 else torch.contiguous_format
    assert out.is_contiguous(memory_format=layout)
