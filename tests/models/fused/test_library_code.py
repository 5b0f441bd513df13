"""A fused block never outlives a change to the library's code, and survives a harmless one."""

import functools
import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import activations, attention, attention_processor, embeddings, resnet
from diffusers.models.transformers import transformer_2d
from diffusers.models.unets import unet_2d_blocks
from diffusers.models.upsampling import Upsample2D
from torch import nn
from transformers import AttentionInterface
from transformers.activations import QuickGELUActivation
from transformers.integrations import sdpa_attention
from transformers.models.clip import modeling_clip

import opbuild
from opbuild.models.fused import fuse, library_code, trial
from tests.models import pipelines
from tests.models.families.test_results import clip_call, error, noise, unet_call
from tests.models.fused import check_release

Resnet = resnet.ResnetBlock2D
Transformer = transformer_2d.Transformer2DModel
UNET, CLIP = (pipelines.unet, unet_call()), (pipelines.text_encoder, clip_call())


pytestmark = pytest.mark.usefixtures("exact_inference")


def halved(result):
    return f"return {result}", f"return 0.5 * {result}"


RELEASES = {
    "forward": (UNET, Resnet, "forward", halved("output_tensor"), "resnets.0"),
    "private method": (
        *(UNET, Transformer, "_get_output_for_continuous_inputs"),
        *(halved("output"), "attentions.0"),
    ),
    "helper": (UNET, embeddings, "get_timestep_embedding", halved("emb"), "time_proj"),
    "processor": (
        *(UNET, attention_processor.AttnProcessor2_0, "__call__"),
        *(("is_causal=False", "is_causal=False, scale=2.0"), "attn1"),
    ),
    "inlined layer": (UNET, activations.GEGLU, "gelu", ("F.gelu", "F.silu"), "ff"),
    "swapped views": (
        *(UNET, activations.GEGLU, "forward"),
        *(("hidden_states, gate =", "gate, hidden_states ="), "ff"),
    ),
    "clip": (CLIP, modeling_clip.CLIPMLP, "forward", halved("hidden_states"), "layers.0"),
    "activation": (CLIP, QuickGELUActivation, "forward", ("1.702", "0.3"), None),
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", RELEASES)
def test_a_release_that_changes_the_result_runs_stock_and_says_why(device, name, order, release):
    (make, call), owner, function, change, path = RELEASES[name]
    stock, ours = make().to(device), make().to(device)
    before = call(stock)
    if order == "after":
        fuse(ours)
        call(ours)
    release(owner, function, change)
    fusion = fuse(ours)
    assert error(call(ours), call(stock)) < 2e-5
    assert error(before, call(stock)) > 1e-3
    assert path is None or any(each.endswith(path) for each in fusion.left)
    assert all("not a version that opbuild has checked" in why for why in fusion.left.values())
    assert fusion.replaced and fusion.replaced.keys().isdisjoint(fusion.left)


def one_resnet():
    stock, ours = (pipelines.unet().mid_block.resnets[0] for _ in range(2))
    return stock, ours, fuse(ours)


@pytest.mark.parametrize(
    "result",
    [
        "output_tensor.clamp(-1e3, 1e3)",
        "output_tensor if len(output_tensor) < 3 else -output_tensor",
        "-output_tensor if output_tensor.max() > 1e3 else output_tensor",
        "output_tensor * 1.0001",
        "(output_tensor.view_as(output_tensor).clamp_(-1e3, 1e3), output_tensor)[1]",
    ],
)
def test_a_change_that_the_first_inputs_do_not_show_is_found(release, result):
    release(Resnet, "forward", ("return output_tensor", f"return {result}"))
    stock, ours, fusion = one_resnet()
    for x in (noise(2, 64, 4, 4), 1e4 * noise(2, 64, 4, 4), noise(3, 64, 4, 4)):
        assert error(ours(x, noise(1, 128)), stock(x, noise(1, 128))) < 2e-5
    assert "computes something else" in fusion.left[""]


def test_a_release_that_changes_nothing_that_matters_stays_fused(device, release, monkeypatch):
    renamed = (
        "    hidden_states = input_tensor\n",
        '    logger = "x"; hidden_states = input_tensor\n',
    )
    swapped = ("(input_tensor + hidden_states)", "torch.add(hidden_states, input_tensor).clone()")
    in_place = ("hidden_states = hidden_states + temb", "hidden_states += temb")
    release(Resnet, "forward", renamed, swapped, in_place, ("output_tensor", "result"))
    for owner, name in [
        (Upsample2D, "forward"),
        (Transformer, "_operate_on_continuous_inputs"),
        (attention.BasicTransformerBlock, "forward"),
        (attention_processor.AttnProcessor2_0, "__call__"),
        (activations.GEGLU, "forward"),
        (unet_2d_blocks.CrossAttnUpBlock2D, "forward"),
    ]:
        release(owner, name, ("    return ", "    _ = None; return "))
    stock, ours = (pipelines.unet().to(device) for _ in range(2))
    expected, fusion = UNET[1](stock), fuse(ours)
    assert error(UNET[1](ours), expected) < 2e-5
    assert fusion.left == {}
    # Neither a trial nor a stock block could do without these.
    for name in ("group_norm", "layer_norm"):
        monkeypatch.setattr(torch, name, None)
    assert error(UNET[1](ours), expected) < 2e-5


def test_a_trial_runs_no_hook_twice(release):
    release(Resnet, "forward", ("output_tensor", "result"))
    _, ours, fusion = one_resnet()
    calls = []
    ours.conv1.register_forward_hook(lambda *_: calls.append(1))
    ours(noise(1, 64, 4, 4), noise(1, 128))
    assert calls == [1]
    assert "hooks" in fusion.left[""]


def negated(function):
    return functools.wraps(function)(lambda *args, **kwargs: -function(*args, **kwargs))


PATCHES = [
    *[(UNET, F, n) for n in ("group_norm", "layer_norm", "linear", "conv2d", "silu", "gelu")],
    *[(UNET, F, "interpolate"), (UNET, F, "dropout"), (UNET, nn.Conv2d, "_conv_forward")],
    (UNET, embeddings, "get_timestep_embedding"),
    (UNET, Transformer, "_get_output_for_continuous_inputs"),
    (CLIP, F, "linear"),
]


@pytest.mark.parametrize(("model", "owner", "name"), PATCHES, ids=[each[2] for each in PATCHES])
def test_a_replaced_function_takes_effect_in_graphs_until_it_is_put_back(
    graph_device, model, owner, name
):
    make, call = model
    stock, ours = make().to(graph_device), opbuild.optimize(make().to(graph_device))
    before = [call(ours) for _ in range(2)][-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, negated(getattr(owner, name)))
        assert error(call(ours), call(stock)) < 2e-5
        assert error(before, call(stock)) > 1e-3
    assert error(call(ours), before) < 2e-5
    assert opbuild.optimization_report(ours).left == {}


def test_the_report_names_what_was_replaced(monkeypatch):
    model = opbuild.optimize(pipelines.unet())
    monkeypatch.setattr(F, "interpolate", negated(F.interpolate))
    block = model.mid_block.attentions[0]
    block._operate_on_continuous_inputs = lambda x: None
    report = str(opbuild.optimization_report(model))
    assert "upsamplers.0: torch.nn.functional.interpolate has been replaced" in report
    assert "attentions.0: _operate_on_continuous_inputs has been replaced" in report


def test_another_function_registered_as_sdpa_runs(monkeypatch):
    def attend(*args, **kwargs):
        return -sdpa_attention.sdpa_attention_forward(*args, **kwargs)[0], None

    (stock, ours), call = (CLIP[0]() for _ in range(2)), CLIP[1]
    fuse(ours)
    before = call(ours)
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", attend)
    assert error(call(ours), call(stock)) < 2e-5 < error(before, call(stock))


def test_a_gelu_that_was_given_another_function_runs_it():
    stock, ours = (pipelines.text_encoder(True, "gelu") for _ in range(2))
    fuse(ours)
    for model in (stock, ours):
        model.text_model.encoder.layers[0].mlp.activation_fn.act = torch.tanh
    assert error(CLIP[1](ours), CLIP[1](stock)) < 2e-5


def test_a_digest_is_of_the_loaded_function_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    text = "def half(x):\n    return x / 2\nclass A:\n    def forward(self, x): return half(x)\n"

    def digest(loaded, on_disk=None):
        (tmp_path / "some_library.py").write_text(loaded)
        module = importlib.import_module("some_library")
        del sys.modules["some_library"]
        (tmp_path / "some_library.py").write_text(on_disk or loaded)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "some_library", module)
            return library_code.code_of(module.A).digest

    changed = text.replace("/ 2", "* 2")
    assert digest(text) == digest(f"import os\n{text}\ndef other(): pass\n") != digest(changed)
    assert digest(changed, on_disk=text) is None


def test_every_block_passes_a_trial_against_the_installed_libraries(monkeypatch):
    monkeypatch.setattr(library_code, "_codes", {})
    agreed = {name for name, code in check_release.check() if code.agreed}
    assert agreed >= {"ResnetBlock2D", "Attention", "CLIPAttention", "FluxAttention"}


def test_checked_code_needs_no_trial(monkeypatch):
    monkeypatch.setattr(trial, "_try", None)
    _, ours, _ = one_resnet()
    if library_code.code_of(Resnet).digest not in library_code._CHECKED:
        pytest.skip("this diffusers is newer than fused/checked.py: run check_release")
    ours(noise(1, 64, 5, 3), noise(1, 128))
