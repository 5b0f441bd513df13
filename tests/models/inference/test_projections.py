import pytest
import torch

from opbuild.errors import InputError, UnsupportedError
from opbuild.models import InferenceConfig, LinearOp, PadTransformOp
from tests.ops.inference.helpers import FLOATS, assert_near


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
