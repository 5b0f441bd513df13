"""What optimize() patches, what it reports, and what restore() gives back."""

import copy
import gc
import inspect
import io
import runpy
import weakref

import diffusers
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import opbuild
from opbuild.errors import InputError
from opbuild.models import GraphedUNet
from tests import ROOT
from tests.models import adapters, pipelines
from tests.models.pipelines import generate, pipeline
from tests.models.twins import TOLERANCE, Twins, count

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def models_of(pipe):
    return {name: x for name, x in pipe.components.items() if isinstance(x, torch.nn.Module)}


def unet_inputs(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    x, text = (torch.randn(shape, generator=generator) for shape in [(2, 4, 8, 8), (2, 5, 32)])
    return x.half().to(device, dtype), 7, text.half().to(device, dtype)


def test_classes_keys_and_signatures_stay_as_they_were():
    def outline(pipe):
        return [
            (
                [(path, type(module)) for path, module in model.named_modules()],
                list(model.state_dict()),
                inspect.signature(model.forward),
            )
            for model in models_of(pipe).values()
        ]

    pipe = pipeline("sdxl", "controlnet")
    before = outline(pipe)
    assert opbuild.optimize(pipe) is pipe
    assert outline(pipe) == before


def test_a_second_call_keeps_the_graphs_and_one_restore_undoes_both(graph_device):
    pair = Twins("optimize", graph_device)
    expected = pair.agree()
    graph = weakref.ref(next(iter(pair.ours.unet._compiled_call_impl._recordings.values())).graph)
    opbuild.optimize(pair.ours)
    opbuild.optimize(pair.ours.unet)
    pair.agree()
    assert count(pair.ours, "unet", "captures") == 1

    assert opbuild.restore(pair.ours) is pair.ours
    assert graph() is None
    assert torch.equal(generate(pair.ours), expected)
    for ours, stock in zip(*(models_of(p).values() for p in (pair.ours, pair.stock)), strict=True):
        assert [w.stride() for w in ours.parameters()] == [w.stride() for w in stock.parameters()]
        assert not any({"forward", "_compiled_call_impl"} & set(vars(m)) for m in ours.modules())
    opbuild.optimize(opbuild.restore(pair.ours))
    pair.agree()


def test_restore_keeps_what_was_loaded_in_between(graph_device):
    pair = Twins("optimize", graph_device)
    pair.agree()
    weights = adapters.lora(pair.stock, 1)
    for pipe in pair:
        pipe.load_lora_weights(dict(weights))
    opbuild.restore(pair.ours)
    pair.differ(replays=())


def test_a_pipeline_may_be_optimized_with_a_lora_loaded_and_before_it_moves(graph_device):
    pair = Twins("optimize", "cpu")
    opbuild.restore(pair.ours)
    weights = adapters.lora(pair.stock, 1)
    for pipe in pair:
        pipe.load_lora_weights(dict(weights))
    opbuild.optimize(pair.ours)
    for pipe in pair:
        pipe.to(graph_device)
    pair.agree()
    for pipe in pair:
        pipe.unload_lora_weights()
    pair.differ()


@pytest.mark.gpu
@pytest.mark.parametrize("leave", [opbuild.restore, lambda pipe: pipe.to("cpu")])
def test_the_graphs_memory_goes_back_to_the_device(leave):
    def reserved():
        torch.cuda.empty_cache()
        return sum(
            s["total_size"] for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"])
        )

    # The first capture sets aside cuBLAS's workspace for good.
    generate(opbuild.optimize(pipeline(device="cuda")))
    gc.collect()
    before = reserved()
    pipe = opbuild.optimize(pipeline(device="cuda"))
    for _ in range(2):
        generate(pipe, height=128, width=128)
    assert reserved() > before
    leave(pipe)
    assert reserved() <= before


def test_a_deleted_model_frees_its_weights(graph_device):
    unet = opbuild.optimize(pipelines.unet().to(graph_device))
    for _ in range(3):
        unet(*unet_inputs(graph_device))
    memory = weakref.finalize(unet.conv_in.weight.untyped_storage(), int)
    gc.disable()
    try:
        del unet
        assert not memory.alive
    finally:
        gc.enable()


def test_several_controlnets_each_get_graphs(graph_device):
    pair = Twins("optimize", graph_device, task="controlnet")
    for pipe in pair:
        nets = [pipe.controlnet, pipelines.controlnet().to(graph_device)]
        pipe.controlnet = diffusers.MultiControlNetModel(nets)
    opbuild.optimize(pair.ours)
    images = list(torch.rand(2, 1, 3, 16, 16))
    pair.agree(image=images, controlnet_conditioning_scale=[1.0, 0.5])
    graphs = opbuild.optimization_report(pair.ours).graphs
    assert [graphs[f"controlnet.nets.{index}"].replays for index in (0, 1)] == [1, 1]


def test_another_family_gets_what_is_known_and_a_reason_for_the_rest(graph_device):
    def dit():
        torch.manual_seed(0)
        transformer = diffusers.DiTTransformer2DModel(
            num_attention_heads=2, attention_head_dim=8, num_layers=1, sample_size=8, out_channels=4
        )
        pipe = diffusers.DiTPipeline(transformer.eval(), pipelines.vae(), diffusers.DDIMScheduler())
        pipe.set_progress_bar_config(disable=True)
        return pipe.to(graph_device)

    stock, ours = dit(), opbuild.optimize(dit())
    for seed in range(3):
        images = [
            pipe([1], 1.0, torch.Generator().manual_seed(seed), 2, output_type="np").images
            for pipe in (ours, stock)
        ]
        assert_close(*images, rtol=0, atol=TOLERANCE)
    report = opbuild.optimization_report(ours)
    assert report.graphs["vae.decoder"].replays == 1
    assert {path.partition(".")[0] for path in report.replaced} == {"vae", "transformer"}
    ours.vae = diffusers.AutoencoderTiny()
    report = opbuild.optimization_report(opbuild.optimize(ours))
    assert "vae: AutoencoderTiny is not a model that optimize() knows" in str(report)


def test_a_block_that_is_not_recognised_exactly_stays_stock(graph_device):
    class Doubling(diffusers.models.resnet.ResnetBlock2D):
        def forward(self, x, *args, **kwargs):
            return 2 * super().forward(x, *args, **kwargs).view(len(x), -1).view(x.shape)

    stock, ours = (pipelines.unet().to(graph_device) for _ in range(2))
    for unet in (stock, ours):
        unet.mid_block.resnets[0].__class__ = Doubling
    opbuild.optimize(ours)
    inputs = unet_inputs(graph_device)
    for _ in range(3):
        assert_close(ours(*inputs).sample, stock(*inputs).sample, **CLOSE)
    report = opbuild.optimization_report(ours)
    assert "Doubling" in report.left["UNet2DConditionModel.mid_block.resnets.0"]
    assert report.replaced["UNet2DConditionModel.mid_block.resnets.1"] == "resnet"
    assert "eager because a replay would skip the Python code of" in str(report)


def test_a_device_that_the_kernels_do_not_support_falls_back_and_says_so_once(
    graph_device, monkeypatch, caplog
):
    # A new accelerator object, for which no op has been loaded yet.
    accelerator = type(opbuild.get_accelerator())()
    opbuild.set_accelerator(accelerator)
    for name in ("spatial_inference", "attention"):
        builder = accelerator.get_op_builder(name)
        monkeypatch.setattr(builder, "is_compatible", lambda self, verbose=False: False)
    Twins("optimize", graph_device).agree(runs=2)
    said = [record.message for record in caplog.records if record.name.startswith("opbuild")]
    assert 1 <= len(said) == len(set(said)) <= 2
    assert any("spatial_inference" in message for message in said)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_accurate_as_stock(graph_device, dtype):
    stock = torch.nn.Module.to(pipelines.unet(), graph_device, dtype)
    exact = copy.deepcopy(stock).float()(*unet_inputs(graph_device)).sample
    ours = opbuild.optimize(copy.deepcopy(stock))
    inputs = unet_inputs(graph_device, dtype)
    errors = [(unet(*inputs).sample - exact).norm() for unet in (stock, ours, ours, ours)]
    assert max(errors[1:]) <= 1.5 * errors[0]


def test_copies_and_pickles_are_independent_and_can_be_restored(graph_device):
    unet = opbuild.optimize(pipelines.unet().to(graph_device))
    inputs = unet_inputs(graph_device)
    expected = [unet(*inputs).sample for _ in range(3)][-1]
    file = io.BytesIO()
    torch.save(unet, file)
    twins = [copy.deepcopy(unet), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    unet.conv_out.bias.add_(1)
    for twin in twins:
        assert_close(twin(*inputs).sample, expected, **CLOSE)
        assert_close(opbuild.restore(twin)(*inputs).sample, expected, **CLOSE)
    assert_close(unet(*inputs).sample, expected + 1, **CLOSE)


def test_wrappers_and_optimize_go_together(graph_device):
    stock, inputs = pipelines.unet().to(graph_device), unet_inputs(graph_device)
    first, second = (copy.deepcopy(stock) for _ in range(2))
    for unet in (GraphedUNet(opbuild.optimize(first)), opbuild.optimize(GraphedUNet(second))):
        for _ in range(3):
            assert_close(unet(*inputs).sample, stock(*inputs).sample, **CLOSE)
        assert opbuild.optimization_report(unet).graphs["UNet2DConditionModel"].replays == 1


def test_torch_compile_may_come_before_or_after(graph_device):
    stock = pipelines.text_encoder().to(graph_device)
    ids = torch.arange(12, device=graph_device)[None]
    before = opbuild.optimize(torch.compile(copy.deepcopy(stock), backend="eager"))
    assert list(opbuild.optimization_report(before).left.values()) == ["torch.compile has it"]
    after = torch.compile(opbuild.optimize(copy.deepcopy(stock)), backend="eager")
    for _ in range(3):
        assert_close(after(ids)[0], stock(ids)[0], **CLOSE)


@pytest.mark.parametrize("how", ["compile", "compile_repeated_blocks"])
def test_compiling_in_place_needs_no_more_graphs_than_a_stock_model(device, how):
    def run(unet):
        torch.compiler.reset()
        traced = []
        getattr(unet, how)(fullgraph=True, backend=lambda graph, _: traced.append(graph) or graph)
        with torch.no_grad():
            return [unet(*unet_inputs(device)).sample for _ in range(3)], len(traced)

    stock = pipelines.unet().to(device)
    found, traced = run(ours := opbuild.optimize(copy.deepcopy(stock)))
    expected, needed = run(stock)
    assert_close(found, expected, rtol=1e-2, atol=1e-2)
    assert traced <= needed
    assert "compile" in str(opbuild.optimization_report(ours))


def test_without_graphs_the_report_says_so():
    before = opbuild.get_accelerator()
    opbuild.set_accelerator("cpu")
    try:
        pipe = opbuild.optimize(pipeline())
        assert_close(generate(pipe), generate(pipeline()), rtol=0, atol=TOLERANCE)
        assert "the cpu accelerator has none" in str(opbuild.optimization_report(pipe))
    finally:
        opbuild.set_accelerator(before)


def test_an_unknown_model_is_left_alone_with_a_warning(caplog):
    model = torch.nn.Conv2d(2, 2, 3)
    assert opbuild.optimize(model) is model
    assert model.weight.is_contiguous()
    assert "Conv2d is not a model that optimize() knows" in caplog.text


@pytest.mark.parametrize("call", ["optimize", "restore", "optimization_report"])
@pytest.mark.parametrize("x", [None, "some/model", diffusers.StableDiffusionPipeline])
def test_what_is_not_a_pipeline_or_a_model_is_refused(call, x):
    with pytest.raises(InputError, match=rf"{call}\(\) takes a diffusers pipeline"):
        getattr(opbuild, call)(x)


def test_the_example_writes_an_image(tmp_path, capsys):
    pipeline().save_pretrained(tmp_path / "model")
    script = runpy.run_path(str(ROOT / "examples" / "text_to_image.py"))
    output = tmp_path / "fox.png"
    script["main"]([str(tmp_path / "model"), "a fox", "--steps=3", f"--output={output}"])
    assert Image.open(output).size == (16, 16)
    assert "resnet" in capsys.readouterr().out
