import random

import pytest
import torch

import opbuild
from opbuild.builders.cuda.inference import InferenceBuilder
from opbuild.builders.cuda.workspace import WorkspaceBuilder
from opbuild.errors import InputError, UnsupportedError
from opbuild.models import InferenceConfig, LinearOp, PadTransformOp
from tests.inference.helpers import FLOATS, assert_near, awkward, rotated, small_cache


@pytest.fixture
def op(device, portable):
    return opbuild.load_op("inference", portable=portable)


@pytest.mark.parametrize("builder", [WorkspaceBuilder, InferenceBuilder])
def test_cuda_sources_compile_for_ampere_and_hopper(builder, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    library = builder().build().read_bytes()
    assert b"sm_80" in library and b"sm_90" in library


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


@pytest.mark.parametrize("dtype", FLOATS)
def test_linear_op_multiplies_adds_and_splits(device, dtype):
    x, weight, bias = (torch.randn(s, device=device).to(dtype) for s in [(2, 5, 16), (16, 36), 36])
    linear, product = LinearOp(InferenceConfig(dtype=dtype)), x.double() @ weight.double()
    assert_near(linear(x, weight, bias, True, False, 3), product + bias)
    # DeepSpeed's callers pass any tensor as the bias when there is none.
    assert_near(linear(x, weight, weight, False, False, 3), product)
    assert_near(LinearOp(InferenceConfig(transposed_mode=True))(x, weight.t()), product)
    expected = (product + bias).view(2, 5, 3, 3, 4).permute(2, 0, 3, 1, 4)
    assert_near(torch.stack(linear(x, weight, bias, True, True, 3)), expected)


def test_linear_op_takes_int8_weights_with_their_ranges(device):
    x, absmax = torch.randn(3, 16, device=device), torch.rand(8, device=device)
    weight = torch.randint(-127, 128, (16, 8), dtype=torch.int8, device=device)
    assert_near(LinearOp()(x, weight, absmax=absmax), x.double() @ (weight * absmax.double() / 127))


@pytest.mark.parametrize(
    ("size", "padded"), [(8, 32), (32, 32), (40, 64), (64, 64), (80, 128), (128, 128), (160, 160)]
)
def test_pad_transform_pads_only_for_flash_attention(device, size, padded):
    given = [torch.randn(2, length, 3 * size, device=device) for length in (5, 7, 7)]
    plain, flash = (PadTransformOp()(*given, 3, flag) for flag in (False, True))
    for x, exact, wide in zip(given, plain, flash, strict=True):
        assert torch.equal(exact, x.view(2, -1, 3, size).transpose(1, 2))
        assert wide.size(3) == padded
        assert torch.equal(wide[..., :size], exact) and not wide[..., size:].any()


def test_projections_trace_in_one_graph_on_their_first_call(device):
    linear, transform = LinearOp(), PadTransformOp()

    def both(x, weight, absmax):
        return *linear(x, weight, None, False, True, 2, absmax=absmax), *transform(x, x, x, 2, True)

    weight = torch.randint(-127, 128, (12, 36), dtype=torch.int8, device=device)
    arguments = torch.randn(2, 5, 12, device=device), weight, torch.rand(36, device=device)
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), both(*arguments))


def test_backward_through_the_head_transform_is_refused(device):
    x = torch.randn(1, 2, 8, device=device, requires_grad=True)
    with pytest.raises(UnsupportedError, match="inference only"):
        PadTransformOp()(x, x, x, 2)[1].sum().backward()


BAD_CALLS = {
    r"\[in, out\]": lambda x: LinearOp()(x, x.new_ones(6, 12)),
    r"bias must be \[6\]": lambda x: LinearOp()(x, x.new_ones(12, 6), x.new_ones(5)),
    "one dtype and device": lambda x: LinearOp()(x, x.new_ones(12, 6).half()),
    "needs absmax": lambda x: LinearOp()(x, x.new_ones(12, 6).char()),
    r"absmax \[out\]": lambda x: LinearOp()(x, x.new_ones(12, 6).char(), absmax=x.new_ones(5)),
    "3 does not divide": lambda x: LinearOp()(x, x.new_ones(12, 8), None, False, True, 2),
    "input must be a tensor": lambda x: LinearOp()([1.0], x),
    "5 heads do not divide": lambda x: PadTransformOp()(x, x, x, 5),
    "heads must be a positive": lambda x: PadTransformOp()(x, x, x, 0),
    "key is .*float16": lambda x: PadTransformOp()(x, x.half(), x, 2),
    "value is .*meta": lambda x: PadTransformOp()(x, x, x.to("meta"), 2),
    r"\[batch, tokens, features\]": lambda x: PadTransformOp()(x, x[0], x, 2),
    "must be an InferenceConfig": lambda x: LinearOp({"heads": 2}),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_bad_input_is_refused(device, cause):
    with pytest.raises(InputError, match=cause):
        BAD_CALLS[cause](torch.ones(2, 3, 12, device=device))
