import random

import pytest
import torch

import opbuild
from tests.ops.inference.helpers import FLOATS, assert_near, awkward, rotated, small_cache


@pytest.fixture
def op(device, portable):
    return opbuild.load_op("inference", portable=portable)


@pytest.mark.parametrize("seed", range(3))
def test_split_heads_transposes_and_pads(op, device, seed):
    rng = random.Random(seed)
    for _ in range(20):
        batch, heads, dtype = rng.randint(0, 3), rng.randint(1, 5), rng.choice(FLOATS)
        size, pad_to = rng.choice([1, 5, 8, 40, 64, 160]), rng.choice([0, 7, 64, 128])
        shapes = [(batch, rng.choice([0, 1, 9, 130]), heads * size) for _ in range(3)]
        given = [awkward(rng, shape, dtype, device) for shape in shapes]
        for x, out in zip(given, op.split_heads(*given, heads, pad_to), strict=True):
            split = x.unflatten(2, (heads, size)).transpose(1, 2)
            assert torch.equal(out, torch.nn.functional.pad(split, (0, max(0, pad_to - size))))
            assert out.is_contiguous()


@pytest.mark.parametrize("seed", range(4))
def test_rotate_append_matches_complex_rotation(op, workspace, device, seed):
    rng = random.Random(seed)
    for _ in range(20):
        batch, kv_heads, group = rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 2, 8])
        size, dtype = rng.choice([2, 7, 16, 40, 64, 128]), rng.choice(FLOATS)
        heads, count, start = kv_heads * group, rng.choice([1, 2, 5, 180]), rng.randint(0, 4)
        rotary = {
            "rotary_dim": rng.choice([0, size // 2 * 2, size // 4 * 2, 2]),
            "interleaved": rng.random() < 0.5,
            "theta": rng.choice([10000.0, 500000.0]),
        }
        sizes = {"batch": 3, "heads": kv_heads, "head_size": size, "max_tokens": start + count}
        cache = small_cache(workspace, device, dtype=dtype, **sizes)
        past = torch.randn(batch, kv_heads, start, size, device=device).to(dtype)
        cache.append(0, past, past)
        qkv = awkward(rng, (batch, count, (heads + 2 * kv_heads) * size), dtype, device)
        given = rng.choice([None, torch.randint(0, 1 << 20, (count, batch), device=device).t()])
        end = rng.choice([None, torch.tensor([start + count], device=device)])

        query, keys, values = op.rotate_append(qkv, cache, 0, end=end, positions=given, **rotary)

        q, k, v = qkv.unflatten(2, (-1, size)).transpose(1, 2).split([heads, kv_heads, kv_heads], 1)
        rows = torch.arange(start, start + count, device=device)[None]
        positions = rows if given is None else given
        assert_near(query, rotated(q, positions, **rotary))
        assert_near(keys[:, :, start:], rotated(k, positions, **rotary))
        assert torch.equal(keys[:, :, :start], past)
        assert torch.equal(values, torch.cat([past, v], 2))


def test_a_counter_out_of_range_gives_nan_queries_and_leaves_the_cache(op, device):
    block, query = torch.zeros(2, 1, 1, 4, 8, device=device), torch.zeros(1, 2, 1, 8, device=device)
    qkv, counter = torch.ones(1, 4, 1, 8, device=device), torch.tensor([5], device=device)
    op.kernels.rotate_append(qkv, query, block, 0, counter, None, 8, False, 10000.0)
    assert query.isnan().all() and not block.any()


@pytest.mark.parametrize("seed", range(2))
def test_dequantize_scales_each_column(op, device, seed):
    rng = random.Random(seed)
    for _ in range(20):
        shape, dtype = (rng.choice([0, 1, 70]), rng.choice([0, 1, 8, 13, 960])), rng.choice(FLOATS)
        weight = awkward(rng, shape, torch.int8, device)
        absmax = awkward(rng, (2, shape[1]), dtype, device)[1]
        out = op.dequantize(weight, absmax)
        torch.testing.assert_close(out, (weight.double() * absmax.double() / 127).to(dtype))


def test_rotate_append_can_read_the_cache_that_it_writes(op, workspace, device):
    def run(prepare):
        torch.manual_seed(0)
        cache = small_cache(workspace, device, batch=1, heads=1, max_tokens=600)
        keys, _ = cache.append(0, *torch.randn(2, 1, 1, 600, 8, device=device))
        return op.rotate_append(prepare(keys.view(1, 200, 24)), cache, 0, end=500, rotary_dim=8)

    assert all(map(torch.equal, run(lambda view: view), run(torch.clone)))
