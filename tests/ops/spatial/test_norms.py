import pytest
import torch
import torch.nn.functional as F

import opbuild
from tests.ops.spatial.exact import Draw, assert_exact, wide

IMAGES = [
    # Batch, channels, height, width, groups.
    (2, 320, 16, 16, 32),  # Ten channels to a group, so packs straddle groups.
    (1, 128, 33, 17, 32),  # Two groups to a pack.
    (3, 21, 5, 7, 3),
    (2, 32, 1, 2, 32),
    (2, 64, 9, 9, 1),
    (1, 96, 40, 40, 32),
    (1, 4100, 2, 1, 1),  # One group is wider than a block.
    (1, 12, 150, 151, 2),  # Long enough for two passes, with single elements.
]
LARGE_IMAGES = [
    (2, 960, 64, 64, 32),
    (1, 128, 300, 256, 32),
    (2, 1280, 8, 8, 32),
    (70000, 8, 2, 2, 1),
]


def check_group_norm(op, draw, images, channels, height, width, groups):
    x = draw(images, channels, height, width)
    weight, bias, added = draw(channels), draw(channels), draw(channels)
    shift = draw(images, channels)
    wide_x, wide_added, wide_shift, *affine = wide(x, added, shift, weight, bias)
    assert_exact(op.group_norm(x, groups), F.group_norm(wide_x, groups), 4)
    total = wide_x + (wide_added + wide_shift)[..., None, None]
    out = op.group_norm(x, groups, weight, bias, 1e-3, input_bias=added, shift=shift, silu=True)
    assert_exact(out, F.silu(F.group_norm(total, groups, *affine, 1e-3)), 4)


@pytest.mark.parametrize("sizes", IMAGES, ids=str)
def test_group_norm_adds_normalises_and_activates(op, draw, sizes):
    check_group_norm(op, draw, *sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("sizes", LARGE_IMAGES, ids=str)
def test_group_norm_of_large_images(draw, sizes):
    check_group_norm(opbuild.load_op("spatial_inference"), draw, *sizes)


@pytest.mark.parametrize(("head", "tail", "groups"), [(64, 32, 8), (640, 320, 32), (5, 7, 3)])
def test_group_norm_joins_a_skip_connection(op, draw, head, tail, groups):
    x, skip, weight = draw(2, head, 6, 5), draw(2, tail, 6, 5, mean=1), draw(head + tail)
    expected = F.group_norm(torch.cat(wide(x, skip), 1), groups, *wide(weight))
    assert_exact(op.group_norm(x, groups, weight, skip=skip), expected, 2)


def test_group_norm_takes_any_strides_and_a_shared_or_sliced_shift(op, draw):
    x = draw(2, 65, 6, 14).contiguous()[:, 1:, :, ::2]
    for shift in (draw(1, 64), draw(2, 192)[:, 64:128], draw(2, 67)[:, 3:], draw(64, 2).T):
        wide_x, wide_shift = wide(x, shift)
        expected = F.group_norm(wide_x + wide_shift[..., None, None], 8)
        assert_exact(op.group_norm(x, 8, shift=shift), expected, 2)


@pytest.mark.parametrize("side", [12, 200])
def test_a_large_mean_costs_the_norms_no_variance(device, side):
    op, x = (
        opbuild.load_op("spatial_inference"),
        Draw(device, torch.float32)(1, 32, side, side, mean=3e3),
    )
    # Summing squares in float32 would be off by about one here.
    assert (op.group_norm(x, 2).cpu() - F.group_norm(*wide(x), 2)).abs().max() < 2e-3
    rows = x.reshape(-1, 384 if side == 12 else 320)
    expected = F.layer_norm(*wide(rows), rows.shape[-1:])
    assert (op.layer_norm(rows).cpu() - expected).abs().max() < 2e-3


@pytest.mark.parametrize("mean", [1000.1, -30000.7])
@pytest.mark.parametrize("spread", [0, 1e-5, 1e-2])
class TestValuesThatLieCloseTogether:
    """Constant or nearly so: the mean's own rounding would show, as eps is all that divides it."""

    @pytest.mark.parametrize("sizes", IMAGES, ids=str)
    def test_group_norm(self, op, draw, mean, spread, sizes):
        x, bias = draw(*sizes[:4], mean=mean, scale=spread * abs(mean)), draw(sizes[1])
        centred = wide(x)[0] - x.flatten()[0].item()
        expected = F.group_norm(centred, sizes[4], None) + wide(bias)[0][:, None, None]
        assert_exact(op.group_norm(x, sizes[4], None, bias), expected, 4)

    @pytest.mark.parametrize("width", [37, 320, 2560, 4096, 100_000])
    def test_layer_norm(self, draw, mean, spread, width):
        op, bias = opbuild.load_op("spatial_inference"), draw(width)
        x = draw(3, width, mean=mean, scale=spread * abs(mean))
        for total, out in (
            (x, op.layer_norm(x, None, bias)),
            op.add_layer_norm(x, x / 3, None, bias),
        ):
            centred = wide(total)[0] - total[0, 0].item()
            assert_exact(out, F.layer_norm(centred, (width,)) + wide(bias)[0], 4)


def test_an_outlier_at_the_start_of_a_row_does_not_spoil_its_other_values(device):
    x = Draw(device, torch.float32)(4, 4096)
    x[:, 0] = 1e5
    out = opbuild.load_op("spatial_inference").layer_norm(x)
    assert_exact(out[:, 1:].contiguous(), F.layer_norm(*wide(x), (4096,))[:, 1:], 2)


def test_an_outlier_in_the_corner_does_not_spoil_the_statistics(device):
    x = Draw(device, torch.float32)(1, 16, 100, 100)
    x[0, :, 0, 0] = 1e4
    out = opbuild.load_op("spatial_inference").group_norm(x, 2)
    assert_exact(out, F.group_norm(*wide(x), 2), 16)


def test_values_near_the_top_of_float16_do_not_overflow(op, device):
    x = Draw(device, torch.float16)(1, 32, 8, 8, scale=1e4)
    assert_exact(op.group_norm(x, 4), F.group_norm(*wide(x), 4))


def test_a_nan_spoils_its_own_group_and_no_other(op, draw):
    x = draw(2, 40, 4, 4)
    x[1, 12, 2, 2] = torch.nan
    expected = torch.zeros(x.shape, dtype=torch.bool)
    expected[1, 10:20] = True
    assert torch.equal(op.group_norm(x, 4, silu=True).isnan().cpu(), expected)


@pytest.mark.parametrize(
    "shape", [(2, 77, 768), (4200, 320), (130, 1280), (3, 8), (5, 37), (2, 6000), (9,)], ids=str
)
def test_layer_norm_with_and_without_a_residual(op, draw, shape):
    x, residual, weight, bias = draw(*shape), draw(*shape), draw(shape[-1]), draw(shape[-1])
    assert_exact(op.layer_norm(x), F.layer_norm(*wide(x), shape[-1:]), 2)
    total, out = op.add_layer_norm(x, residual, weight, bias, 1e-3)
    assert torch.equal(total, x + residual)
    assert_exact(out, F.layer_norm(*wide(total), shape[-1:], *wide(weight, bias), 1e-3), 2)
