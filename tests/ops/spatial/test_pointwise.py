import pytest
import torch
import torch.nn.functional as F

from tests.ops.spatial.exact import assert_exact, wide

MEANINGS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "geglu": lambda x: x.chunk(2, -1)[0] * F.gelu(x.chunk(2, -1)[1]),
}


@pytest.mark.parametrize("name", MEANINGS)
@pytest.mark.parametrize("shape", [(2, 33, 640), (7, 26)], ids=str)
def test_activations(op, draw, name, shape):
    x = draw(*shape, scale=3)
    assert_exact(op.activation(x, name), MEANINGS[name](*wide(x)), 2)


@pytest.mark.parametrize("name", ["silu", "gelu", "quick_gelu"])
def test_activations_of_extreme_values(op, draw, name):
    x = torch.tensor([-3e4, -200, -0.0, 200, 3e4, torch.nan, 0, 0]).to(draw.device, draw.dtype)
    torch.testing.assert_close(op.activation(x, name), x.relu(), rtol=0, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("shape", [(2, 64, 5, 3), (1, 3, 7, 7), (2, 9, 40), (4, 5)], ids=str)
def test_bias_add_runs_along_channels_or_features(op, draw, shape):
    x, residual = draw(*shape), draw(*shape)
    width = shape[1] if len(shape) == 4 else shape[-1]
    bias, other = draw(width), draw(width)
    a, b, c, d = wide(x, residual, bias, other)
    c, d = (t[:, None, None] if len(shape) == 4 else t for t in (c, d))
    assert_exact(op.bias_add(x, bias), a + c)
    assert_exact(op.bias_add(x, bias, residual.contiguous(), other), a + b + c + d, 2)
    assert torch.equal(x.cpu().double(), a)


@pytest.mark.parametrize("size", [None, (9, 13), (5, 7), (3, 30), (41, 23)], ids=str)
@pytest.mark.parametrize("channels", [3, 32])
def test_upsampling_picks_the_pixels_that_torch_does(op, draw, size, channels):
    x = draw(2, channels, 5, 7)
    assert torch.equal(op.upsample_nearest(x, size), F.interpolate(x, size or (10, 14)))


@pytest.mark.parametrize(("cos_first", "shift", "scale"), [(True, 0, 1), (False, 1, 0.5)])
def test_timestep_embedding_is_that_of_diffusers(op, device, cos_first, shift, scale):
    embeddings = pytest.importorskip("diffusers.models.embeddings")
    for steps in (
        torch.tensor([0, 17, 999], device=device),
        torch.ones(1, device=device).expand(2),
    ):
        out = op.timestep_embedding(steps, 320, cos_first=cos_first, shift=shift, scale=scale)
        expected = embeddings.get_timestep_embedding(steps, 320, cos_first, shift, scale)
        torch.testing.assert_close(out, expected, rtol=0, atol=1e-4)
