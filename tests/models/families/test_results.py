"""Fused models give the stock result, whatever is done to them afterwards."""

import copy

import pytest
import torch

from opbuild.models.fused import fuse, layers
from opbuild.ops.spatial import SpatialInference
from tests.models import pipelines


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def unet_call(family="sd15", size=(8, 8), **extras):
    width = pipelines.TEXT_WIDTH * (2 if family == "sdxl" else 1)

    def call(model):
        like = model.conv_out.weight if hasattr(model, "conv_out") else model.conv_in.weight
        inputs = {"encoder_hidden_states": noise(2, 5, width).to(like)}
        if family == "sdxl":
            added = {"text_embeds": noise(2, pipelines.TEXT_WIDTH), "time_ids": noise(2, 6)}
            inputs["added_cond_kwargs"] = {name: value.to(like) for name, value in added.items()}
        for name, value in extras.items():
            inputs[name] = value.to(like) if isinstance(value, torch.Tensor) else value
        out = model(noise(2, 4, *size).to(like), 500, **inputs, return_dict=False)
        return out[0] if len(out) == 1 else torch.cat([x.flatten() for x in (*out[0], out[1])])

    return call


def clip_call(mask=None):
    def call(model):
        ids = torch.arange(24, device=model.device).view(2, 12) + 30
        padding = None if mask is None else mask.to(model.device)
        return torch.stack(model(ids, padding, output_hidden_states=True).hidden_states)

    return call


PADDING = (torch.arange(12) < torch.tensor([[12], [3]])).long()
MODELS = {
    "sd15": (pipelines.unet, unet_call()),
    "sd15 at an odd size": (pipelines.unet, unet_call(size=(7, 9))),
    "sd15 with a padded prompt": (pipelines.unet, unet_call(encoder_attention_mask=PADDING[:, :5])),
    "sd2": (lambda: pipelines.unet("sd2"), unet_call("sd2")),
    "sdxl": (lambda: pipelines.unet("sdxl"), unet_call("sdxl")),
    "controlnet": (pipelines.controlnet, unet_call(controlnet_cond=noise(2, 3, 16, 16))),
    "decoder": (pipelines.vae, lambda m: m.decode(noise(2, 4, 17, 16).to(m.device, m.dtype))[0]),
    "encoder": (
        pipelines.vae,
        lambda m: m.encode(noise(1, 3, 15, 18).to(m.device, m.dtype))[0].parameters,
    ),
    "clip": (pipelines.text_encoder, clip_call()),
    "padded clip": (lambda: pipelines.text_encoder(True, "gelu"), clip_call(PADDING)),
}


def error(out, expected):
    assert out.shape == expected.shape
    return ((out.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.fixture(autouse=True)
def _exact_inference(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("gemms", [False, True], ids=["norms only", "GEMMs too"])
def test_a_fused_model_gives_the_stock_result(device, name, gemms, monkeypatch):
    make, call = MODELS[name]
    monkeypatch.setattr(layers, "fuses_gemms", lambda x: gemms)
    monkeypatch.setattr(SpatialInference, "has_epilogues", lambda op, x: gemms)
    model = make().to(device)
    expected = call(model)
    assert fuse(model).left == {}
    monkeypatch.setattr(torch, "group_norm", None)
    out = call(model)
    assert 0 < error(out, expected) < 2e-5
    assert out.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["sd15", "sdxl", "controlnet", "decoder", "encoder", "clip"])
def test_half_precision_is_as_close_to_float32_as_stock_is(device, name, dtype):
    make, call = MODELS[name]
    stock = torch.nn.Module.to(make(), device, dtype)
    exact, fused = call(copy.deepcopy(stock).float()), copy.deepcopy(stock)
    fuse(fused)
    assert error(call(fused), exact) <= 1.5 * error(call(stock), exact)
