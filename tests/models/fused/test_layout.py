"""Tools that expect row-major weights work on an optimized model, which then is fast again."""

import copy

import peft
import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D
from safetensors.torch import load_file, save_file
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.testing import assert_close

import opbuild
from opbuild.models import GraphedUNet
from opbuild.models.fused import fuse, layers
from tests.models import pipelines
from tests.models.families.test_results import error, noise, unet_call

call = unet_call()
CONV = "up_blocks.1.resnets.0.conv1"


@pytest.fixture
def twins(graph_device, monkeypatch):
    monkeypatch.setattr(layers, "fuses_gemms", lambda x: True)
    stock, ours = (pipelines.unet().to(graph_device) for _ in range(2))
    call(opbuild.optimize(ours))
    return stock, ours


def row_major(model):
    return [name for name, w in model.named_parameters() if w.is_contiguous() and w.dim() == 4]


def test_safetensors_saves_the_state_dict_and_the_graphs_still_serve(twins, tmp_path):
    stock, ours = twins
    before = row_major(ours)
    assert f"{CONV}.weight" not in before
    call(ours)
    for model in (ours, copy.deepcopy(ours)):
        save_file(model.state_dict(), tmp_path / "unet")
        assert_close(load_file(tmp_path / "unet"), stock.state_dict(), check_device=False)
    for _ in range(4):
        assert error(call(ours), call(stock)) < 2e-5
    assert row_major(ours) == before
    stats = opbuild.optimization_report(ours).graphs["UNet2DConditionModel"]
    assert (stats.captures, stats.replays) == (1, 4)


def test_a_state_dict_that_is_kept_still_writes_to_the_weights(twins):
    stock, ours = twins
    kept = [model.state_dict() for model in twins]
    before = [call(ours) for _ in range(3)][-1]
    for state in kept:
        state[f"{CONV}.weight"].neg_()
    assert error(call(ours), call(stock)) < 2e-5 < error(before, call(stock))
    assert "shares its weights" in str(opbuild.optimization_report(ours))
    del kept, state
    assert error(call(ours), call(stock)) < 2e-5
    assert f"{CONV}.weight" not in row_major(ours)


def test_a_state_dict_leaves_a_graph_of_the_users_own_right(twins):
    stock, ours = (model.mid_block.resnets[0] for model in twins)
    accelerator = opbuild.get_accelerator()
    inputs = [x.to(ours.conv1.weight) for x in (noise(2, 64, 4, 4), noise(2, 128))]
    ours(*inputs)
    with accelerator.capture_to_graph(graph := accelerator.create_graph()):
        result = ours(*inputs)
    layout = ours.conv1.weight.stride()
    assert ours.state_dict()["conv1.weight"].stride() == layout
    if result.is_cuda:  # The CPU's kernels are invisible to the replaying accelerator.
        accelerator.replay_graph(graph)
        assert error(result, stock(*inputs)) < 2e-5


CONVS = {"target_modules": ["conv1", "conv2", "conv", "conv_shortcut", "proj_in", "conv_out"]}
ADAPTERS = {
    "DoRA": lambda: peft.LoraConfig(r=2, use_dora=True, init_lora_weights=False, **CONVS),
    "LoHa": lambda: peft.LoHaConfig(r=2, init_weights=False, **CONVS),
    "LoKr": lambda: peft.LoKrConfig(r=2, init_weights=False, **CONVS),
    "OFT": lambda: peft.OFTConfig(r=2, oft_block_size=0, init_weights=False, **CONVS),
    "HRA": lambda: peft.HRAConfig(r=2, init_weights=False, **CONVS),
    "IA3": lambda: peft.IA3Config(feedforward_modules=[], init_ia3_weights=False, **CONVS),
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", ADAPTERS)
@torch.no_grad()
def test_an_adapter_on_the_convolutions_runs_and_merges(device, name, order, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stock, ours = (pipelines.unet().to(device) for _ in range(2))
    plain = call(stock)
    if order == "after":
        fuse(ours)
    for model in (stock, ours):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(ADAPTERS[name](), model).eval()
    fuse(ours)
    assert error(call(ours), call(stock)) < 1e-4 < error(plain, call(stock))
    for model in (stock, ours):
        model.get_submodule(CONV).merge()
        model.conv_out.merge()
    assert error(call(ours), call(stock)) < 1e-4


def flatten_by_hand(conv):
    def forward(x):
        weight = conv.weight.view(len(conv.weight), -1).roll(1, 1).view_as(conv.weight)
        return nn.functional.conv2d(x.view(-1).view(x.shape), weight, conv.bias, padding=1)

    conv.forward = forward


@pytest.mark.parametrize(
    "change",
    [
        flatten_by_hand,
        lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
        lambda conv: nn.utils.parametrizations.weight_norm(conv),
    ],
    ids=["patched forward", "prune", "weight norm"],
)
def test_code_that_flattens_a_weight_finds_it_row_major(twins, change):
    for model in twins:
        change(model.get_submodule(CONV))
    assert error(*map(call, twins)) < 2e-5


@torch.no_grad()
def test_forward_mode_derivatives_pass_through_convolutions():
    stock, ours = (pipelines.vae().decoder.mid_block.resnets[0] for _ in range(2))
    fuse(ours)
    with forward_ad.dual_level():
        x = forward_ad.make_dual(*noise(2, 1, 32, 4, 4))
        found, expected = (forward_ad.unpack_dual(m(x, None)).tangent for m in (ours, stock))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_wrapped_unet_is_saved_and_goes_back_to_channels_last(tmp_path):
    unet = GraphedUNet(pipelines.unet())
    save_file(unet.state_dict(), tmp_path / "unet")
    call(unet)
    assert f"{CONV}.weight" not in row_major(unet)


def test_a_layout_that_the_user_chose_is_kept():
    model = pipelines.vae().to(memory_format=torch.channels_last)
    fusion = fuse(model)
    assert not model.state_dict()["decoder.conv_in.weight"].is_contiguous()
    fusion.undo()
    assert not model.decoder.conv_in.weight.is_contiguous()


def flatten(module, args, result=None):
    for image in (*args, *(result if isinstance(result, tuple) else [result])):
        if isinstance(image, torch.Tensor) and image.dim() == 4:
            image.view(-1)


@pytest.mark.parametrize("name", ["unet", "vae"])
@torch.no_grad()
def test_a_hook_that_is_added_later_may_flatten_what_it_could_in_a_stock_model(
    device, name, monkeypatch
):
    monkeypatch.setattr(layers, "fuses_gemms", lambda x: True)
    stock, ours = (getattr(pipelines, name)().to(device) for _ in range(2))
    run = call if name == "unet" else lambda model: model(noise(1, 3, 8, 8).to(device))[0]
    fuse(ours)
    # One module of each role, leaving out attention, whose images stock transposes too.
    roles = {tuple(path.split(".")[-2:]): path for path, _ in stock.named_modules()}
    checked = 0
    for path in [each for each in roles.values() if "attentions." not in each.rpartition(".")[0]]:
        with stock.get_submodule(path).register_forward_hook(flatten):
            try:
                run(stock)
            except RuntimeError:
                continue
        with ours.get_submodule(path).register_forward_hook(flatten):
            run(ours)
        checked += 1
    assert checked > 20


@torch.no_grad()
def test_a_block_that_is_added_later_may_flatten_its_images(twins):
    class Flattening(ResnetBlock2D):
        def forward(self, x, temb):
            flatten(self, [x], self.conv1(x))
            return super().forward(x, temb)

    for model in twins:
        model.get_submodule(CONV.removesuffix(".conv1")).__class__ = Flattening
    assert error(*map(call, twins)) < 2e-5
