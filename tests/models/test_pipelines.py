"""Wrapped and optimized pipelines give the stock pipeline's image, whatever is done to them."""

import json

import pytest
import torch
from diffusers import StableDiffusionImg2ImgPipeline, UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from diffusers.models.unets import unet_2d_blocks
from torch.testing import assert_close

from tests.models import adapters
from tests.models.pipelines import FAMILIES, TASKS, generate, pipeline
from tests.models.twins import TOLERANCE, Twins, count, speed_up


@pytest.fixture(params=["wrappers", "optimize"])
def way(request):
    return request.param


@pytest.fixture
def twins(way, graph_device):
    """A pair whose UNet already has a graph, which a missed change would replay."""
    pair = Twins(way, graph_device)
    pair.agree()
    return pair


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_pipeline_gives_the_stock_image(way, graph_device, family, task, caplog):
    pair = Twins(way, graph_device, family, task)
    if task == "controlnet":
        pair.agree(replays=("unet", "controlnet"))
        pair.differ(controlnet_conditioning_scale=0.3, guess_mode=True, replays=("controlnet",))
    elif family == "sd2":
        pair.agree()
    else:
        pair.agree(runs=4 if family == "sdxl" else 3, replays=("unet", "vae", "text_encoder"))
    assert not [record for record in caplog.records if record.name == "opbuild.graphs"]


def test_batches_and_sizes_may_change(twins):
    twins.differ(num_images_per_prompt=4)
    twins.differ(height=24, width=8)
    twins.differ(guidance_scale=1.0)
    captures = count(twins.ours, "unet", "captures")
    twins.differ()
    assert count(twins.ours, "unet", "captures") == captures == 4


def test_a_prompts_embedding_survives_the_next_prompt(way, graph_device):
    pair = Twins(way, graph_device)
    for prompts in [("a cat", "ugly"), ("a dog", "dark"), ("a fox", "blur")]:
        stock, ours = (
            pipe.encode_prompt(prompts[0], graph_device, 1, True, prompts[1]) for pipe in pair
        )
        assert_close(ours, stock, rtol=0, atol=1e-4)
    assert count(pair.ours, "text_encoder", "replays") == 4


def test_each_step_in_a_loras_life_takes_effect(twins):
    plain = twins.last
    first, second = adapters.lora(twins.stock, 1), adapters.lora(twins.stock, 2)
    steps = [
        lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="a"),
        lambda pipe: pipe.set_adapters("a", 0.4),
        lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="b"),
        lambda pipe: pipe.set_adapters(["a", "b"], [1.0, 0.5]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: (pipe.enable_lora(), pipe.set_adapters("a", 1.0)),
        lambda pipe: pipe.fuse_lora(lora_scale=0.5),
        lambda pipe: (pipe.unfuse_lora(), pipe.set_adapters("b", 1.0)),
        lambda pipe: pipe.unload_lora_weights(),
    ]
    for step in steps:
        for pipe in twins:
            step(pipe)
        # After so many graphs that were soon dropped, the runner waits longer to capture.
        twins.differ(runs=2 if step is steps[-1] else 1)
    assert_close(twins.last, plain, rtol=0, atol=TOLERANCE)


def test_a_lora_fused_and_unloaded_stays_in_the_weights(twins):
    weights = adapters.lora(twins.stock, 1)
    for pipe in twins:
        pipe.load_lora_weights(dict(weights))
    twins.differ(cross_attention_kwargs={"scale": 0.5})
    twins.differ(cross_attention_kwargs={"scale": 0.25})
    for pipe in twins:
        pipe.fuse_lora()
        pipe.unload_lora_weights()
    twins.differ()


def test_an_ip_adapter_loads_scales_and_unloads(twins, graph_device):
    plain = twins.last
    weights = adapters.ip_adapter(twins.stock.unet, image_width=16)
    embeds = {"ip_adapter_image_embeds": [torch.randn(2, 1, 16, device=graph_device)]}
    for pipe in twins:
        pipe.load_ip_adapter(dict(weights), "", "", image_encoder_folder=None)
    twins.differ(**embeds)
    for pipe in twins:
        pipe.set_ip_adapter_scale(0.3)
    twins.differ(**embeds)
    for pipe in twins:
        pipe.unload_ip_adapter()
    assert_close(twins.differ(), plain, rtol=0, atol=TOLERANCE)


@pytest.mark.filterwarnings("ignore:.*upcast_vae")
def test_a_vae_that_is_cast_on_every_call_is_not_captured_on_every_call(way, graph_device):
    pair = Twins(way, graph_device, "sdxl", dtype=torch.float16)
    assert pair.ours.vae.config.force_upcast
    pair.agree(runs=4, steps=1)
    assert pair.ours.vae.dtype == torch.float16
    assert count(pair.ours, "vae", "captures") == 0
    assert count(pair.ours, "unet", "captures") == 1


def test_the_vae_tiles_and_slices(way, graph_device):
    pair = Twins(way, graph_device)
    options = {"height": 32, "width": 24, "num_images_per_prompt": 2, "steps": 1, "runs": 3}
    pair.agree(replays=("vae",), **options)
    for pipe in pair:
        pipe.vae.enable_tiling()
    pair.differ(replays=("vae",), **options)
    for pipe in pair:
        pipe.vae.disable_tiling()
        pipe.vae.enable_slicing()
    pair.differ(replays=("vae",), **options)


@pytest.mark.parametrize(
    ("graph_device", "kind"),
    # accelerate cannot offload layer by layer when the CPU is the device.
    [("cpu", "model")]
    + [pytest.param("cuda", kind, marks=pytest.mark.gpu) for kind in ("model", "sequential")],
    indirect=["graph_device"],
)
@pytest.mark.parametrize("order", ["before", "after"])
def test_offloading_works_as_before(way, graph_device, kind, order):
    expected = generate(pipeline(device=graph_device), steps=2)
    pipe = pipeline()
    if order == "after":
        generate(speed_up(pipe, way).to(graph_device))
    getattr(pipe, f"enable_{kind}_cpu_offload")(device=graph_device)
    if order == "before":
        speed_up(pipe, way)
    for _ in range(2):
        assert_close(generate(pipe, steps=2), expected, rtol=0, atol=TOLERANCE)
    assert {weight.device.type for weight in pipe.unet.parameters()} <= {"cpu", "meta"}
    pipe.remove_all_hooks()
    if kind == "model":
        replays = count(pipe, "unet", "replays")
        generate(pipe.to(graph_device), steps=3)
        assert count(pipe, "unet", "replays") > replays


def test_the_pipeline_may_be_moved_and_cast(twins, graph_device):
    for pipe in twins:
        pipe.to("cpu", torch.bfloat16)
    assert twins.ours.unet.dtype == twins.ours.vae.dtype == torch.bfloat16
    assert count(twins.ours, "unet", "graphs") == 0
    for pipe in twins:
        pipe.to(graph_device, torch.float32)
    twins.agree()


def test_another_pipeline_may_be_made_from_its_parts(twins):
    twins.stock, twins.ours = (StableDiffusionImg2ImgPipeline.from_pipe(pipe) for pipe in twins)
    twins.differ()


def test_saved_files_are_the_stock_pipelines(twins, tmp_path):
    saved = []
    for name, pipe in zip(("stock", "ours"), twins, strict=True):
        pipe.save_pretrained(tmp_path / name)
        files = [path for path in (tmp_path / name).rglob("*") if path.is_file()]
        saved.append({str(path.relative_to(tmp_path / name)): path.read_bytes() for path in files})
    assert saved[0].keys() == saved[1].keys()
    assert [name for name in saved[0] if saved[0][name] != saved[1][name]] == []
    assert json.loads(saved[1]["model_index.json"])["vae"] == ["diffusers", "AutoencoderKL"]


def swap_weights(pipe):
    weights = pipe.unet.state_dict()
    pipe.unet.load_state_dict({name: 1.1 * value for name, value in weights.items()})


def scale_attention(pipe):
    pipe.unet.set_attn_processor(AttnProcessor())
    pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn2.scale = -5.0


def invert_text(pipe):
    embedding = torch.randn(32, generator=torch.Generator().manual_seed(0))
    pipe.load_textual_inversion({"cat": embedding})


def fuse_projections(pipe):
    pipe.fuse_qkv_projections()
    pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn1.to_qkv.weight.mul_(3)


def tile_seamlessly(pipe):
    for module in (*pipe.unet.modules(), *pipe.vae.modules()):
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"


def change_activation(pipe):
    pipe.unet.mid_block.resnets[0].nonlinearity = torch.nn.Tanh()


CHANGES = {
    "other weights": swap_weights,
    "attention scale": scale_attention,
    "textual inversion": invert_text,
    "fused projections": fuse_projections,
    "circular padding": tile_seamlessly,
    "activation": change_activation,
    "FreeU": lambda pipe: pipe.enable_freeu(s1=0.9, s2=0.2, b1=1.5, b2=1.6),
    "config": lambda pipe: pipe.unet.register_to_config(center_input_sample=True),
    "config attribute": lambda pipe: setattr(pipe.unet.config, "center_input_sample", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_change_takes_effect(twins, change):
    for pipe in twins:
        CHANGES[change](pipe)
    twins.differ()


def test_attention_slicing_and_clip_skip_work(way, graph_device):
    pair = Twins(way, graph_device, "sdxl")
    pair.agree()
    for pipe in pair:
        pipe.enable_attention_slicing()
    pair.differ(clip_skip=1, runs=3, replays=("unet", "text_encoder", "text_encoder_2"))


def test_a_users_processor_and_hook_run_on_every_step(twins, caplog):
    class Counting(AttnProcessor2_0):
        def __call__(self, *args, **kwargs):
            calls.append("processor")
            return super().__call__(*args, **kwargs)

    calls = []
    block = twins.ours.unet.mid_block
    attention = block.attentions[0].transformer_blocks[0].attn1
    attention.set_processor(Counting())
    twins.agree(replays=())
    assert "Counting" in caplog.text
    attention.set_processor(AttnProcessor2_0())
    with block.resnets[0].norm1.register_forward_hook(lambda *_: calls.append("hook")):
        twins.agree(replays=())
    assert "mid_block.resnets.0.norm1 has the hook" in caplog.text
    assert calls == ["processor"] * 3 + ["hook"] * 3
    twins.agree()


def test_a_patch_to_the_librarys_code_takes_effect(twins, monkeypatch):
    def shifted(self, sample, timestep):
        return stock(self, sample, timestep) + shift

    stock, plain = UNet2DConditionModel.get_time_embed, twins.last
    with monkeypatch.context() as patch:
        patch.setattr(UNet2DConditionModel, "get_time_embed", shifted)
        for shift in (1.0, 2.0):  # noqa: B007
            twins.differ(replays=())
    for pipe in twins:
        pipe.enable_freeu(s1=0.9, s2=0.2, b1=1.5, b2=1.6)
    twins.differ()
    monkeypatch.setattr(unet_2d_blocks, "apply_freeu", lambda _, x, skip, **scales: (x, skip))
    assert_close(twins.differ(), plain, rtol=0, atol=TOLERANCE)


def test_a_callback_may_change_the_model_between_steps(twins):
    def callback(pipe, step, timestep, tensors):
        pipe.unet.mid_block.resnets[0].output_scale_factor = 0.2 if step == 2 else 1.0
        return tensors

    twins.differ(steps=5, callback_on_step_end=callback)
