"""Offsets past 2^31, which only a GPU has room for."""

import pytest
import torch

import opbuild
from tests.ops.inference.helpers import assert_near, rotated, small_cache

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]


def test_cache_offsets_past_two_to_the_31(workspace, device):
    capacity = (1 << 21) + 64
    sizes = {"layers": 1, "batch": 2, "heads": 4, "head_size": 64, "max_tokens": capacity}
    cache = small_cache(workspace, device, dtype=torch.float16, **sizes)
    qkv = torch.randn(2, 3, 12 * 64, device=device).half()
    _, k, v = qkv.view(2, 3, 3, 4, 64).permute(2, 0, 3, 1, 4)
    end = torch.tensor(capacity, device=device)
    cache.append(0, v, k, end - 3)
    _, keys, values = opbuild.load_op("inference").rotate_append(
        qkv, cache, 0, end=end, rotary_dim=64
    )
    assert values[-1, -1, -6].storage_offset() > 1 << 31
    positions = torch.arange(capacity - 3, capacity, device=device)[None]
    assert_near(keys[:, :, -3:], rotated(k, positions, 64, False))
    assert torch.equal(values[:, :, -6:], torch.cat([k, v], 2))
    assert torch.equal(keys[:, :, -6:-3], v)
    assert not keys[:, :, :-6].any() and not values[:, :, :-6].any()


def test_head_transform_and_dequantize_past_two_to_the_31(device):
    op, rows = opbuild.load_op("inference"), (1 << 21) + 8
    weight = torch.randint(-127, 128, (rows, 1024), dtype=torch.int8, device=device)
    floats = op.dequantize(weight, torch.full((1024,), 127, dtype=torch.float16, device=device))
    assert torch.equal(floats[-4096:], weight[-4096:].half())
    del weight
    x, small = floats.view(2, rows // 2, 1024), floats[None, :1]
    out = op.split_heads(x, small, small, 8)[0]
    assert out.numel() > 1 << 31
    assert torch.equal(out[1, :, -4096:], x[1, -4096:].view(-1, 8, 128).transpose(0, 1))
    del floats, x, small, out
    torch.cuda.empty_cache()
