"""The causal video VAEs give stock's result, whatever users do to them."""

import copy
import pickle

import pytest
import torch
from accelerate.hooks import attach_align_device_hook
from diffusers.hooks import apply_group_offloading
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import nn
from torch.testing import assert_close

import opbuild
from opbuild.models.fused import library_code
from opbuild.ops.video import Video
from tests.models.families.wan_vaes import NAMES, make, round_trip

SMALL = {"frames": 5, "height": 16, "width": 16}


@pytest.fixture(autouse=True)
def convolutions(monkeypatch):
    """The weight of each call of the op, which shows what was fused."""
    weights, conv3d = [], Video.conv3d

    def counted(op, x, weight, *args, **kwargs):
        weights.append(weight.data_ptr())
        return conv3d(op, x, weight, *args, **kwargs)

    monkeypatch.setattr(Video, "conv3d", counted)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield weights


def twins(name, device="cpu"):
    return make(name).to(device), opbuild.optimize(make(name).to(device))


def agree(stock, ours, **size):
    for got, expected in zip(round_trip(ours, **size), round_trip(stock, **size), strict=True):
        assert_close(got, expected, rtol=0, atol=1e-4, check_stride=True)


def error(results, exact):
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)])


@pytest.mark.parametrize("in_epilogue", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_every_convolution_is_fused(name, in_epilogue, device, convolutions, monkeypatch):
    monkeypatch.setattr(Video, "norms_in_epilogue", lambda op, weight: in_epilogue)
    stock, ours = twins(name, device)
    agree(stock, ours, batch=2, frames=13, height=16, width=32)
    agree(stock, ours, frames=1, height=48, width=16)
    layers = [*ours.encoder.modules(), *ours.decoder.modules()]
    weights = {m.weight.data_ptr() for m in layers if isinstance(m, nn.Conv2d | nn.Conv3d)}
    assert set(convolutions) == weights
    assert opbuild.optimization_report(ours).left == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_exact_as_stock(dtype, device):
    stock, ours = (nn.Module.to(vae, dtype) for vae in twins("wan2.1", device))
    exact = round_trip(copy.deepcopy(stock).float())
    assert (error(round_trip(ours), exact) <= 1.5 * error(round_trip(stock), exact)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "widths"),
    [("wan2.1", {"base_dim": 96}), ("wan2.2", {"base_dim": 40, "decoder_base_dim": 64})],
)
def test_wide_models_are_as_exact_and_a_new_size_compiles_nothing(name, widths, monkeypatch):
    reference = make(name, **widths).cuda()
    stock = nn.Module.bfloat16(copy.deepcopy(reference))
    ours = opbuild.optimize(copy.deepcopy(stock))
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    for size in {"frames": 1}, {"batch": 2}, {"height": 240, "width": 400}:
        exact = round_trip(reference, **size)
        errors = [error(round_trip(vae, **size), exact) for vae in (ours, stock)]
        assert (errors[0] <= 1.5 * errors[1]).all()
    assert not torch.equal(*errors)


@pytest.mark.parametrize("name", NAMES)
def test_tiling_and_slicing(name, device, convolutions):
    stock, ours = twins(name, device)
    for vae in stock, ours:
        vae.enable_tiling(48, 48, 32, 32)
        vae.enable_slicing()
    # No tile is a single latent pixel, on which the stock attention raises on a GPU.
    scale = stock.spatial_compression_ratio
    agree(stock, ours, batch=2, frames=5, height=2 * scale, width=8 * scale)
    assert convolutions


def test_a_frame_of_odd_size_is_encoded_as_by_stock():
    video = torch.randn(1, 3, 6, 21, 27)
    assert_close(*(vae.encode(video).latent_dist.mean for vae in twins("wan2.1")))


def test_halves_run_without_a_cache():
    stock, ours = twins("wan2.1")
    video, latents = torch.randn(1, 3, 3, 16, 16), torch.randn(1, 4, 3, 2, 2)
    assert_close(ours.encoder(video), stock.encoder(video))
    assert_close(ours.decoder(latents), stock.decoder(latents))


def test_stock_and_fused_calls_share_one_cache():
    stock, ours = twins("wan2.1")
    latents = torch.randn(1, 4, 5, 2, 2)
    for order in [(stock, ours), (ours, stock)]:
        cache = [None] * 40
        frames = [order[i % 2].decoder(z, cache, [0]) for i, z in enumerate(latents.split(1, 2))]
        cache = [None] * 40
        expected = [stock.decoder(z, cache, [0]) for z in latents.split(1, 2)]
        assert_close(frames, expected)


@pytest.mark.parametrize(
    "path",
    [
        "decoder",
        "decoder.conv_in",
        "decoder.nonlinearity",
        "decoder.mid_block.attentions.0.to_qkv",
        "decoder.up_blocks.1",
        "decoder.up_blocks.1.resnets.0.norm2",
        "decoder.up_blocks.1.upsampler.resample.0",
        "decoder.up_blocks.0.avg_shortcut",
        "encoder.down_blocks.1.resnets.0",
        "encoder.down_blocks.1.downsampler.time_conv",
    ],
)
def test_a_hook_sees_and_changes_what_it_would_in_stock(path, convolutions):
    stock, ours = twins("wan2.2")
    seen = {stock: [], ours: []}
    for vae, inputs in seen.items():

        def hook(module, args, result, inputs=inputs):
            inputs.append(args[0].clone())
            return 0.5 * result

        vae.get_submodule(path).register_forward_hook(hook)
    agree(stock, ours, **SMALL)
    assert_close(seen[ours], seen[stock], rtol=0, atol=1e-4)
    for got, expected in zip(seen[ours], seen[stock], strict=True):
        assert got.is_contiguous() or not expected.is_contiguous()
    assert ours.decoder.up_blocks[3].resnets[1].conv1.weight.data_ptr() in convolutions


@torch.enable_grad()
def test_the_report_names_the_blocks_around_a_hook_while_it_is_there():
    vae = opbuild.optimize(make("wan2.1").requires_grad_())
    with vae.decoder.mid_block.resnets[1].conv2.register_forward_hook(lambda *_: None):
        left = opbuild.optimization_report(vae).left
    paths = "decoder", "decoder.mid_block", "decoder.mid_block.resnets.1"
    assert list(left) == [f"AutoencoderKLWan.{path}" for path in paths]
    assert opbuild.optimization_report(vae).left == {}


def _pad_by_wrapping(vae):
    conv = vae.decoder.up_blocks[3].resnets[0].conv1
    conv.padding_mode, conv.padding, conv._padding = "circular", (0, 1, 1), (0, 0, 0, 0, 2, 0)
    conv._reversed_padding_repeated_twice = (1, 1, 1, 1, 0, 0)


@pytest.mark.parametrize(
    "change",
    [
        _pad_by_wrapping,
        lambda vae: setattr(vae.decoder.mid_block.resnets[0], "nonlinearity", nn.GELU()),
        lambda vae: setattr(vae.decoder.norm_out, "bias", 0.5),
        lambda vae: setattr(vae.encoder.down_blocks[0].norm1, "scale", 1.0),
        lambda vae: setattr(vae.decoder.up_blocks[0].upsamplers[0].resample[0], "mode", "bilinear"),
        lambda vae: vae.decoder.up_blocks[2].resnets[1].conv2.weight.data.mul_(-3),
        lambda vae: vae.decoder.up_blocks[0].upsamplers[0].resample[1].weight.data.mul_(-3),
        lambda vae: vae.decoder.up_blocks[3].resnets.pop(1),
    ],
)
def test_a_change_between_calls_takes_effect(change):
    stock, ours = twins("wan2.1")
    before = round_trip(ours, **SMALL)
    for vae in stock, ours:
        change(vae)
    agree(stock, ours, **SMALL)
    assert error(round_trip(ours, **SMALL), before).max() > 1e-3


@pytest.mark.parametrize(
    ("owner", "name"), [(wan.WanRMS_norm, "forward"), (nn.Conv3d, "_conv_forward")]
)
def test_a_patched_layer_class_runs(owner, name, monkeypatch):
    stock, ours = twins("wan2.1")
    round_trip(ours, **SMALL)
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: 0.5 * original(*args))
    agree(stock, ours, **SMALL)


def test_code_that_was_never_checked_stays_stock_and_says_so(monkeypatch, convolutions):
    monkeypatch.setattr(library_code, "_CHECKED", ())
    monkeypatch.setattr(library_code, "_codes", {})
    stock, ours = twins("qwen")
    agree(stock, ours, **SMALL)
    report = opbuild.optimization_report(ours)
    assert not convolutions
    assert "not a version that opbuild has checked" in report.left["AutoencoderKLQwenImage.decoder"]


def _offload(level):
    def offload(vae, device):
        groups = {"num_blocks_per_group": 1} if level == "block_level" else {}
        apply_group_offloading(vae, torch.device(device), offload_type=level, **groups)

    return offload


def _offload_each_layer(vae, device):
    attach_align_device_hook(vae, device, offload=True, weights_map=vae.state_dict())


def _store_in_fp8(vae, device):
    vae.to(device).enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


@pytest.mark.parametrize("first", [False, True], ids=["after", "before"])
@pytest.mark.parametrize(
    "apply", [_offload("block_level"), _offload("leaf_level"), _offload_each_layer, _store_in_fp8]
)
def test_offloading(apply, first, device):
    stock, ours = make("wan2.1"), make("wan2.1") if first else opbuild.optimize(make("wan2.1"))
    for vae in stock, ours:
        apply(vae, device)
    agree(stock, opbuild.optimize(ours), device=device, **SMALL)


def test_gradients_are_stocks():
    gradients = []
    for vae in twins("wan2.1"):
        with torch.enable_grad():
            latents = torch.ones(1, 4, 2, 2, 2, requires_grad=True)
            gradients += torch.autograd.grad(vae.decode(latents).sample.sum(), latents)
    assert_close(*gradients)


def test_weights_stay_as_they_are_and_restore_leaves_nothing(convolutions):
    stock, ours = twins("wan2.1")
    for vae in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours:
        convolutions.clear()
        agree(stock, vae, **SMALL)
        assert convolutions
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0, check_stride=True)
    opbuild.restore(ours)
    assert not any("forward" in vars(module) for module in ours.modules())
