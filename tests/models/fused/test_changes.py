"""Whatever is done to a fused model takes effect as it does on a stock one."""

import copy
import gc
import inspect
import io
import logging
import os
import weakref
from pathlib import Path

import pytest
import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.resnet import ResnetBlock2D
from peft import LoraConfig
from torch import nn
from torch.autograd import forward_ad

from opbuild.errors import InputError, ToolchainError
from opbuild.jit import process
from opbuild.models.families import block_named
from opbuild.models.families.stable_diffusion import batching
from opbuild.models.fused import fuse, fusion_of, ops
from opbuild.models.fused.forward import stock_name
from opbuild.ops.spatial import SpatialInference
from tests.models import pipelines
from tests.models.families.test_results import clip_call, error, noise, unet_call

call = unet_call()
RESNET = "up_blocks.1.resnets.0"
BLOCK = "up_blocks.1.attentions.0.transformer_blocks.0"


pytestmark = pytest.mark.usefixtures("exact_inference")


@pytest.fixture
def twins(device):
    stock, fused = pipelines.unet().to(device), pipelines.unet().to(device)
    fuse(fused)
    return stock, fused


class Halving(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) / 2


def add_lora(model):
    torch.manual_seed(0)
    targets = [
        "to_k",
        "to_out.0",
        "proj",
        "conv1",
        "conv2",
        "conv_shortcut",
        "time_emb_proj",
        "conv",
    ]
    model.add_adapter(LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


def fuse_lora(model):
    add_lora(model)
    model.fuse_lora()
    model.unload_lora()


def scale_weights_unseen(model):
    for weight in model.parameters():
        weight.data.mul_(1.1)


def tile_seamlessly(model):
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.padding_mode = "circular"


def drop_out(model):
    model.train()
    model.get_submodule(f"{RESNET}.dropout").p = 1.0
    model.get_submodule(f"{BLOCK}.ff.net.1").p = 1.0
    model.get_submodule(f"{BLOCK}.attn1.to_out.1").p = 1.0


def change_a_later_weight_from_a_hook(model):
    def hook(*_):
        model.get_submodule(f"{BLOCK}.attn2.to_v").weight.zero_()

    model.mid_block.register_forward_hook(hook)


def swap_class(model):
    class Doubling(ResnetBlock2D):
        def forward(self, x, temb):
            return 2 * super().forward(x, temb)

    model.get_submodule(RESNET).__class__ = Doubling


def setting(path, name, value):
    return lambda model: setattr(model.get_submodule(path), name, value)


CHANGES = {
    "lora": add_lora,
    "fused lora": fuse_lora,
    "weights": scale_weights_unseen,
    "processor": lambda model: model.set_attn_processor(Halving()),
    "freeu": lambda model: model.enable_freeu(0.5, 0.5, 1.5, 1.5),
    "circular padding": tile_seamlessly,
    "dropout": drop_out,
    "a hook that edits a weight": change_a_later_weight_from_a_hook,
    "class": swap_class,
    "activation": setting(RESNET, "nonlinearity", nn.Tanh()),
    "output scale": setting(RESNET, "output_scale_factor", 2.0),
    "gelu": setting(f"{BLOCK}.ff.net.0", "gelu", torch.relu),
    "eps": setting(f"{BLOCK}.norm2", "eps", 1.0),
    "forward of a layer": setting(
        f"{BLOCK}.attn2.to_k", "forward", lambda x: x[..., :1].expand(2, 5, 32)
    ),
    "parametrisation": lambda model: nn.utils.parametrize.register_parametrization(
        model.get_submodule(f"{RESNET}.conv2"), "weight", nn.ReLU()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_takes_effect(twins, change):
    stock, fused = twins
    before = call(fused)
    for model in twins:
        CHANGES[change](model)
    expected = call(stock)
    assert error(before, expected) > 1e-3
    assert error(call(fused), expected) < 2e-5


@pytest.mark.parametrize(
    "switch",
    [
        lambda model: model.set_default_attn_processor(),
        lambda model: model.set_attention_slice(1),
        lambda model: model.fuse_qkv_projections(),
        lambda model: model.get_submodule(BLOCK).set_chunk_feed_forward(1),
        lambda model: model.to(memory_format=torch.contiguous_format),
        lambda model: nn.Module.to(model, torch.float64),
    ],
)
def test_the_switches_of_diffusers_still_work(twins, switch):
    stock, fused = twins
    switch(fused)
    assert error(call(fused), call(stock)) < 2e-5


@pytest.mark.parametrize("name", ["unet", "vae", "text_encoder"])
def test_a_hook_on_any_one_module_sees_what_it_sees_in_a_stock_model(name):
    stock, fused = getattr(pipelines, name)(), getattr(pipelines, name)()
    run = {"unet": call, "text_encoder": clip_call(), "vae": lambda m: m(noise(1, 3, 8, 8))}[name]
    fuse(fused)
    # One module of each role: the last whose path ends in the same two names.
    paths = {tuple(path.split(".")[-2:]): path for path, _ in stock.named_modules()}.values()

    def watch(model, path, seen):
        def hook(module, args, out):
            out = out if isinstance(out, torch.Tensor) else out[0]
            seen.append(out.clone())

        return model.get_submodule(path).register_forward_hook(hook)

    expected = {path: [] for path in paths}
    for path in paths:
        watch(stock, path, expected[path])
    run(stock)
    for path in paths:
        seen = []
        with watch(fused, path, seen):
            run(fused)
        # diffusers shares some activations between blocks, so compare whole lists.
        torch.testing.assert_close(seen, expected[path], rtol=1e-3, atol=1e-4, msg=path)


def test_a_patched_class_or_attention_function_takes_effect(twins, monkeypatch):
    stock, fused = twins
    forward, attention = ResnetBlock2D.forward, nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(ResnetBlock2D, "forward", lambda *args: forward(*args) / 2)
    monkeypatch.setattr(
        nn.functional, "scaled_dot_product_attention", lambda *a, **k: -attention(*a, **k)
    )
    assert error(call(fused), call(stock)) < 2e-5


@pytest.mark.parametrize(
    "trained", ["", "conv_in", f"{BLOCK}.attn2.to_k", f"{RESNET}.time_emb_proj"]
)
def test_gradients_are_those_of_the_stock_model(twins, trained):
    gradients = []
    for model in twins:
        weight = next(
            model.requires_grad_(False).get_submodule(trained).requires_grad_().parameters()
        )
        with torch.enable_grad():
            gradients += torch.autograd.grad(call(model).square().sum(), weight)
    assert error(*gradients) < 1e-4


def test_autocast_runs_the_stock_layers(twins, device):
    with torch.autocast(device, torch.bfloat16):
        expected, out = map(call, twins)
    assert out.dtype == torch.bfloat16
    assert error(out, expected) < 5e-2


def test_torch_compile_traces_a_fused_block_in_one_graph():
    stock, fused = (pipelines.unet().get_submodule(RESNET) for _ in range(2))
    fuse(fused)
    inputs = noise(2, stock.in_channels, 4, 4), noise(2, 128)
    traced = torch.compile(fused, backend="eager", fullgraph=True)
    assert error(traced(*inputs), stock(*inputs)) < 2e-5


def test_small_gemms_are_batched_within_one_call_only(twins, monkeypatch):
    stock, fused = twins
    op, counts = ops.spatial_op(fused.conv_in.bias), []
    linears = op.linears
    monkeypatch.setattr(op, "linears", lambda x, w, b: counts.append(len(w)) or linears(x, w, b))
    assert error(call(fused), call(stock)) < 2e-5
    names = [name for name, _ in fused.named_modules()]
    assert sum(name.endswith("time_emb_proj") for name in names) in counts
    assert 2 * sum(name.endswith("attn2") for name in names) in counts
    assert batching._current.get() is None


def test_undo_gives_back_the_stock_model_bit_for_bit(twins):
    stock, fused = twins
    fusion = fusion_of(fused)
    assert fuse(fused) is fusion
    add_lora(stock)
    add_lora(fused)
    fusion.undo()
    fusion.undo()
    assert fusion_of(fused) is None
    assert not any("forward" in vars(module) for module in fused.modules())
    assert [w.stride() for w in fused.parameters()] == [w.stride() for w in stock.parameters()]
    assert torch.equal(call(fused), call(stock))
    assert fuse(fused).replaced.keys() >= {"", RESNET, BLOCK}


def test_undo_reaches_under_an_offload_hook():
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    stock, fused = pipelines.unet(), pipelines.unet()
    fusion = fuse(fused)
    for module in (fused, fused.get_submodule(RESNET), fused.conv_in):
        add_hook_to_module(module, ModelHook())
    assert error(call(fused), call(stock)) < 2e-5
    fusion.undo()
    assert torch.equal(call(fused), call(stock))
    remove_hook_from_module(fused, recurse=True)
    assert fuse(fused).left == {}


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_computes_with_its_own_weights_and_has_its_own_undo(duplicate):
    stock, fused = pipelines.unet(), pipelines.unet()
    fuse(fused)
    twin = duplicate(fused)
    scale_weights_unseen(fused)
    assert 0 < error(call(twin), call(stock)) < 2e-5
    fusion_of(twin).undo()
    assert torch.equal(call(twin), call(stock))
    assert fusion_of(fused) is not None


def test_classes_signatures_and_saved_files_stay_as_they_were(tmp_path):
    stock, fused = pipelines.unet(), pipelines.unet()
    fuse(fused)
    assert [type(m) for m in fused.modules()] == [type(m) for m in stock.modules()]
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    files = []
    for name, model in (("stock", stock), ("fused", fused)):
        model.save_pretrained(tmp_path / name)
        files.append({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()})
    assert files[0] == files[1]


def test_deleting_a_fused_model_frees_it_without_the_garbage_collector():
    model = pipelines.unet()
    fuse(model)
    call(model)
    weight = weakref.ref(model.get_submodule(RESNET).conv1.weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_an_unknown_block_stays_stock_and_meets_row_major_images():
    class Flattening(ResnetBlock2D):
        def forward(self, x, temb):
            return super().forward(x.view(-1).view(x.shape), temb)

    stock, fused = pipelines.unet(), pipelines.unet()
    block = fused.get_submodule(RESNET)
    block.__class__ = Flattening
    fused.mid_block.resnets[0].extra = nn.Identity()
    fusion = fuse(fused)
    assert "Flattening" in fusion.left[RESNET]
    assert "extra" in fusion.left["mid_block.resnets.0"]
    assert "forward" not in vars(block)
    assert block.conv1.weight.is_contiguous()
    assert error(call(fused), call(stock)) < 2e-5


@pytest.mark.parametrize("path", ["up_blocks.1.attentions.0", "decoder.mid_block"])
def test_an_unknown_block_inside_a_fused_one_meets_row_major_images(path):
    is_vae = path.startswith("decoder")
    model = pipelines.vae() if is_vae else pipelines.unet()
    run = (lambda model: model.decode(noise(1, 4, 4, 4))[0]) if is_vae else call
    expected, block = run(model), model.get_submodule(path)

    class Flattening(type(block)):
        def forward(self, x, *args, **kwargs):
            return super().forward(x.view(-1).view(x.shape), *args, **kwargs)

    block.__class__ = Flattening
    fuse(model)
    assert 0 < error(run(model), expected) < 2e-5


def test_a_class_that_only_shares_a_name_with_a_known_one_is_unknown():
    from diffusers.models.autoencoders import autoencoder_dc, vae

    assert block_named(stock_name(vae.Decoder)).kind == "VAE decoder"
    assert block_named(stock_name(autoencoder_dc.Decoder)) is None
    assert stock_name(torch.ao.nn.qat.Linear) != stock_name(nn.Linear)


def test_a_unet_of_another_family_keeps_its_results():
    torch.manual_seed(0)
    config = dict(pipelines.unet().config) | {
        "down_block_types": ("SimpleCrossAttnDownBlock2D", "ResnetDownsampleBlock2D"),
        "up_block_types": ("ResnetUpsampleBlock2D", "SimpleCrossAttnUpBlock2D"),
        "attention_head_dim": 16,
    }
    for scale_shift in ("default", "scale_shift"):
        config["resnet_time_scale_shift"] = scale_shift
        model = UNet2DConditionModel(**{k: v for k, v in config.items() if k[0] != "_"}).eval()
        expected = call(model)
        fusion = fuse(model)
        assert "SimpleCrossAttnDownBlock2D" in fusion.left["down_blocks.0"]
        assert ("mid_block.resnets.0" in fusion.replaced) == (scale_shift == "default")
        assert error(call(model), expected) < 2e-5


def test_without_a_compiler_the_stock_layers_run_and_say_so_once(monkeypatch, caplog):
    def refuse(name, device):
        raise ToolchainError(f"no compiler for {name}")

    stock, fused = pipelines.unet(), pipelines.unet()
    fuse(fused)
    monkeypatch.setattr(ops, "load_op", refuse)
    for name in ("_op", "_attention"):
        monkeypatch.setattr(ops, name, ops.cache(getattr(ops, name).__wrapped__))
    with caplog.at_level(logging.WARNING, "opbuild"):
        for _ in range(2):
            assert error(call(fused), call(stock)) < 2e-5
    assert caplog.text.count("no compiler for spatial_inference") == 1
    assert caplog.text.count("no compiler for attention") == 1


def test_fuse_refuses_what_is_not_a_module():
    with pytest.raises(InputError, match="not str"):
        fuse("unet")


def test_a_function_mode_sees_the_stock_calls():
    class HalvingNorms(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result / 2 if function is nn.functional.group_norm else result

    stock, fused = pipelines.unet(), pipelines.unet()
    fuse(fused)
    with HalvingNorms():
        found, expected = call(fused), call(stock)
    assert error(found, expected) < 2e-5 < error(call(stock), expected)


def test_forward_mode_derivatives_are_those_of_the_stock_block():
    stock, fused = (pipelines.unet().get_submodule(f"{BLOCK}.ff") for _ in range(2))
    fuse(fused)
    with forward_ad.dual_level():
        x = forward_ad.make_dual(*torch.randn(2, 1, 5, 32))
        found, expected = (forward_ad.unpack_dual(block(x)).tangent for block in (fused, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_torch_export_takes_a_fused_block():
    stock, fused = (pipelines.vae().decoder.mid_block.resnets[0] for _ in range(2))
    fuse(fused)
    x = torch.randn(1, 32, 4, 4)
    exported = torch.export.export(fused, (x, None)).module()
    torch.testing.assert_close(exported(x, None), stock(x, None), rtol=1e-4, atol=1e-4)


def test_the_sample_is_row_major_after_the_last_layer_is_replaced():
    model = pipelines.unet()
    fuse(model)
    model.conv_out = nn.Conv2d(32, 4, 3, padding=1)
    assert model(torch.randn(1, 4, 4, 4), 1, torch.randn(1, 2, 32)).sample.is_contiguous()


def test_ctrl_c_stops_the_builds_and_is_not_remembered_as_a_failure(monkeypatch, caplog):
    def build():
        # The tool presses Ctrl-C for us, and would then run on.
        tool = f"sleep 0.3; kill -INT {os.getpid()}; exec sleep 600"
        process.run(["sh", "-c", tool], Path.cwd(), os.environ)
        raise ToolchainError("the compiler was killed")

    model = pipelines.unet()
    fuse(model)
    monkeypatch.setattr(ops, "_op", ops.cache(ops._op.__wrapped__))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SpatialInference, "build_jobs", lambda *_: [build])
        call(model)
    assert ops.spatial_op(model.conv_in.bias) is not None
    assert "stock layers" not in caplog.text
