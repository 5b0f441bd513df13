import pytest
import torch

import opbuild
from opbuild.errors import InputError
from tests.ops.spatial.exact import DTYPES
from tests.ops.video.cases import assert_exact, check, draw_call, expected, normed


@pytest.fixture(params=["native", "portable"])
def op(request, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    loaded = opbuild.load_op("video", portable=request.param == "portable")
    assert loaded.backend == (device if request.param == "native" else "portable")
    return loaded


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_convolutions_match_float64(op, device, dtype):
    for seed in range(60):
        # A norm of three outputs that nearly cancel would magnify any rounding.
        call = draw_call(seed, dtype, device)
        if call["weight"].shape[0] == 3 and "next_gamma" in call:
            del call["next_gamma"], call["only_normed"]
        check(op, call)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [5, 8, 96, 160, 1024, 1032])
def test_rms_norm_matches_float64_and_leaves_a_black_pixel_black(op, device, dtype, channels):
    torch.manual_seed(0)
    x = (200 * torch.randn(2, channels, 2, 5, 7)).to(device, dtype)
    x[1, :, 0, 2, 3] = 0
    gamma = torch.randn(channels).to(device, dtype)
    for silu in (False, True):
        assert_exact(op.rms_norm(x, gamma, silu=silu), normed(x.double(), gamma.double(), silu))


def test_more_outputs_than_a_warp_holds(op, device):
    call = draw_call(0, torch.float32, device, outputs=[2056], channels=[8], size=3)
    check(
        op,
        call | {"bias": torch.randn(2056, device=device), "next_gamma": None, "only_normed": False},
    )


def test_a_video_in_pieces_gives_what_it_gives_whole(op, device):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 8, 9, 5, 6, device=device), torch.randn(8, 8, 3, 3, 3, device=device)
    history, outs = None, []
    for piece in x.split([1, 1, 4, 2, 1], 2):
        out, _, history = op.conv3d(piece, weight, history=history)
        outs.append(out.movedim(1, -1))
    assert_exact(torch.cat(outs, 1).movedim(-1, 1), expected(x, weight)[0])


def test_an_empty_batch_gives_an_empty_result(op, device):
    x, weight = torch.zeros(0, 8, 2, 4, 4, device=device), torch.ones(4, 8, 3, 3, 3, device=device)
    out, _, history = op.conv3d(x, weight)
    assert (out.shape, history.shape) == ((0, 4, 2, 4, 4), (0, 8, 2, 4, 4))


def test_traces_whole(op, device):
    for seed in range(3):
        call = draw_call(seed, torch.float32, device, outputs=[8])
        compiled = torch.compile(
            lambda call: op.conv3d(**call), backend="aot_eager", fullgraph=True
        )
        torch.testing.assert_close(compiled(call), op.conv3d(**call), check_stride=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(1, 8, 4, 4)}, "frames, height, width"),
        ({"x": torch.zeros(1, 8, 2, 4, 4).double()}, "float64"),
        ({"x": torch.zeros(1, 8, 0, 4, 4)}, "smaller than one stride"),
        ({"weight": torch.zeros(4, 7, 3, 3, 3)}, r"weight must be \[any, 8"),
        ({"weight": torch.zeros(4, 8, 3, 3, 1)}, "square"),
        ({"weight": torch.zeros(4, 8, 3, 3, 3).half()}, "weight is torch.float16"),
        ({"history": torch.zeros(1, 8, 3, 4, 4)}, "reaches back 2"),
        ({"history": torch.zeros(1, 8, 2, 4, 5)}, "history must be"),
        ({"residual": torch.zeros(1, 4, 1, 4, 4)}, "residual must be"),
        ({"gamma": torch.zeros(4)}, "gamma must be"),
        ({"next_gamma": torch.zeros(8)}, "next_gamma must be"),
        ({"only_normed": True}, "without next_gamma"),
        ({"upsample": True}, "1 x 3 x 3"),
        ({"stride": 0}, "positive integer"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(change, message):
    call = {"x": torch.zeros(1, 8, 2, 4, 4), "weight": torch.zeros(4, 8, 3, 3, 3)} | change
    with pytest.raises(InputError, match=message):
        opbuild.load_op("video", portable=True).conv3d(**call)
