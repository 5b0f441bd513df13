"""Optimized transformer pipelines give the stock pipeline's output, whatever is done to them."""

import copy

import accelerate
import diffusers
import pytest
import torch
from diffusers import hooks
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, attention_backend
from torch.testing import assert_close

import opbuild
from tests.models.families.dit import pipelines
from tests.models.families.dit.models import FAMILIES, TEXT
from tests.models.families.test_results import error, noise
from tests.models.twins import count

pytestmark = pytest.mark.usefixtures("inference")

TOLERANCE = 1e-4
SCALE_KEYWORDS = {"flux": "joint_attention_kwargs", "sd3": "joint_attention_kwargs"}


class Twins:
    """A stock pipeline and an optimized one. They stop at the latents unless told otherwise."""

    def __init__(self, family, device, task=""):
        self.family, self.task, self.last = family, task, None
        self.stock, self.ours = (pipelines.pipeline(family, task, device) for _ in range(2))
        opbuild.optimize(self.ours)

    def do(self, change):
        for pipe in (self.stock, self.ours):
            change(pipe)

    def generate(self, pipe, **options):
        options = {"output_type": "latent", "steps": 2} | options
        return pipelines.generate(pipe, self.family, self.task, **options)

    def agree(self, **options):
        self.last = self.generate(self.stock, **options)
        assert error(self.generate(self.ours, **options), self.last) < TOLERANCE
        return self.last

    def differ(self, **options):
        """`agree`, on an output that is not the last one: a change that was missed would show."""
        before, after = self.last, self.agree(**options)
        assert before.shape != after.shape or error(after, before) > 4 * TOLERANCE
        return after


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def twins(family, device):
    """On a GPU the transformer already has a graph, which a missed change would replay."""
    pair = Twins(family, device)
    pair.agree()
    return pair


@pytest.fixture
def graphed(family, graph_device):
    """The same, with graphs on a CPU too, where a capture is slow."""
    pair = Twins(family, graph_device)
    pair.agree()
    pair.agree()
    assert count(pair.ours, "transformer", "replays") > 0 or family == "qwen"
    return pair


@pytest.fixture
def stays_fused(stock_calls):
    def check(pair, but=()):
        with stock_calls(pair.ours.transformer) as calls:
            pair.generate(pair.ours, steps=1)
        assert calls <= set(but)

    return check


TASKS = [
    *((family, "") for family in FAMILIES),
    *((family, "ControlNet") for family in ("flux", "sd3", "qwen")),
    *[("flux", "Kontext"), ("wan", "ImageToVideo"), ("wan", "VACE")],
]


@pytest.mark.parametrize(("family", "task"), TASKS)
def test_every_kind_of_pipeline_gives_the_stock_output(device, family, task, caplog):
    pair = Twins(family, device, task)
    pair.agree(steps=3, output_type="pt")
    report = opbuild.optimization_report(pair.ours)
    assert not [path for path in report.left if "blocks" in path and "vae" not in path]
    models = {path.partition(".")[0] for path in report.replaced}
    assert models >= {"transformer", "controlnet"} & pair.ours.components.keys()
    assert not [record for record in caplog.records if record.name == "opbuild.graphs"]


def test_batches_sizes_and_prompt_lengths_may_change(graphed):
    twins = graphed
    first = twins.last
    twins.differ(steps=1, batch=3)
    twins.differ(steps=1, height=48, width=16)
    twins.differ(steps=1, length=9)
    assert torch.equal(twins.differ(), first)


def test_each_step_in_a_loras_life_takes_effect(twins, stays_fused):
    plain, scale = twins.last, SCALE_KEYWORDS.get(twins.family, "attention_kwargs")
    weights = [pipelines.lora(twins.stock, seed) for seed in range(3)]

    def load(pipe, index, name, **options):
        # On a CPU the pipeline would keep these very tensors, and a swap writes to them.
        pipe.load_lora_weights(copy.deepcopy(weights[index]), adapter_name=name, **options)

    twins.do(lambda pipe: load(pipe, 0, "a"))
    twins.differ()
    twins.differ(**{scale: {"scale": 0.5}})
    stays_fused(twins)
    for change in [
        # Before peft 0.22, a swap goes wrong beside a second adapter.
        lambda pipe: load(pipe, 1, "a", hotswap=True),
        lambda pipe: load(pipe, 2, "b"),
        lambda pipe: pipe.set_adapters(["a", "b"], [1.0, 0.5]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: (pipe.enable_lora(), pipe.set_adapters("a", 1.0)),
        lambda pipe: pipe.fuse_lora(lora_scale=0.5),
        lambda pipe: (pipe.unfuse_lora(), pipe.set_adapters("b", 1.0)),
        lambda pipe: pipe.unload_lora_weights(),
    ]:
        twins.do(change)
        twins.differ()
    assert error(twins.last, plain) < TOLERANCE


def test_an_ip_adapter_loads_scales_and_unloads(graph_device):
    pair = Twins("flux", graph_device)
    plain = pair.agree(steps=3)
    projection = {"proj.weight": noise(4 * TEXT, 8), "proj.bias": noise(4 * TEXT)}
    projection |= {"norm.weight": noise(TEXT), "norm.bias": noise(TEXT)}
    layers = {
        f"0.to_{kind}_ip.{name}": value
        for kind in "kv"
        for name, value in {"weight": noise(32, TEXT) / 4, "bias": noise(32)}.items()
    }
    weights = {"image_proj": projection, "ip_adapter": layers}
    image = [noise(1, 1, 8).to(graph_device)]
    embeds = {"ip_adapter_image_embeds": image, "negative_ip_adapter_image_embeds": image}
    pair.do(lambda pipe: pipe.transformer._load_ip_adapter_weights([weights]))
    pair.differ(**embeds)
    assert "its processor is FluxIPAdapter" in str(opbuild.optimization_report(pair.ours))
    pair.do(lambda pipe: pipe.set_ip_adapter_scale(0.3))
    pair.differ(**embeds)
    pair.do(lambda pipe: pipe.unload_ip_adapter())
    assert torch.equal(pair.differ(steps=3), plain)


def cache_config(name, pipe):
    now = {"current_timestep_callback": lambda: pipe.current_timestep}
    return {
        "first block": lambda: hooks.FirstBlockCacheConfig(threshold=0.9),
        "magnitude": lambda: hooks.MagCacheConfig(1.0, 1, 0.2, 4, [1.0] * 4),
        "broadcast": lambda: hooks.PyramidAttentionBroadcastConfig(
            2, spatial_attention_timestep_skip_range=(-1, 1001), **now
        ),
        "faster": lambda: hooks.FasterCacheConfig(
            2, None, (-1, 700), is_guidance_distilled=True, **now
        ),
        "taylor": lambda: hooks.TaylorSeerCacheConfig(
            2, 1, taylor_factors_dtype=torch.float32, cache_identifiers=[r".*blocks\.\d+\.attn1?"]
        ),
    }[name]()


# diffusers has no step caches for SD 3.
@pytest.mark.parametrize("family", ["flux", "wan", "qwen"])
@pytest.mark.parametrize("name", ["first block", "magnitude", "broadcast", "faster", "taylor"])
def test_a_step_cache_skips_what_it_skips_in_stock_and_the_rest_is_fused(
    family, device, name, stays_fused
):
    pair = Twins(family, device)
    plain = pair.agree(steps=4)
    pair.do(lambda pipe: pipe.transformer.enable_cache(cache_config(name, pipe)))
    pair.differ(steps=4)
    opbuild.optimize(opbuild.restore(pair.ours))
    pair.agree(steps=4)
    stays_fused(pair)
    pair.do(lambda pipe: pipe.transformer.disable_cache())
    assert torch.equal(pair.differ(steps=4), plain)
    stays_fused(pair)


@pytest.mark.parametrize("part", ["attention_scores", "ff"])
def test_a_skipped_layer_is_skipped(device, part):
    pair = Twins("qwen", device)
    pair.agree()
    skips = {f"skip_{each}": each == part for each in ("attention", "attention_scores", "ff")}
    config = hooks.LayerSkipConfig([0], "transformer_blocks", **skips)
    pair.do(lambda pipe: hooks.apply_layer_skip(pipe.transformer, config))
    pair.differ()


def offload(pipe, how, device, folder):
    if how == "model":
        return pipe.enable_model_cpu_offload(device=device)
    if how == "sequential":
        # The pipeline's own method asks for "cpu:0", which accelerate cannot load to.
        models = pipe.transformer, pipe.vae
        return [
            accelerate.cpu_offload(m, torch.device(device), offload_buffers=True) for m in models
        ]
    options = {
        "blocks": {"num_blocks_per_group": 2},
        "disk": {"num_blocks_per_group": 1, "offload_to_disk_path": str(folder)},
        "leaves": {"offload_type": "leaf_level", "use_stream": device != "cpu"},
    }[how]
    return pipe.transformer.enable_group_offload(torch.device(device), **options)


@pytest.mark.parametrize("how", ["model", "sequential", "blocks", "disk", "leaves"])
def test_offloading_may_come_before_or_after(twins, device, how, tmp_path, stays_fused):
    pair, expected = twins, twins.last
    offload(pair.stock, how, device, tmp_path / "first")
    offload(pair.ours, how, device, tmp_path / "second")
    for pipe in (pair.ours, opbuild.optimize(pair.stock)):
        pair.ours = pipe
        assert error(pair.generate(pipe), expected) < TOLERANCE
        # A norm whose own hook fetches its weight has to be called.
        stays_fused(pair, ["RMSNorm", "FP32LayerNorm"] if how in ("sequential", "leaves") else [])


def test_weights_may_be_stored_in_fp8(twins, stays_fused):
    if twins.family in ("flux", "wan"):
        twins.do(lambda pipe: pipe.load_lora_weights(pipelines.lora(pipe, 1)))
        twins.differ()
    twins.do(lambda p: p.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32))
    twins.differ()
    stays_fused(twins)


class Int8Linear(torch.nn.Linear):
    """Like those of bitsandbytes and GGUF: a subclass with integer weights."""

    def forward(self, x):
        return x @ (self.weight.T.to(x.dtype) / 32) + self.bias


class Coarse(torch.Tensor):
    """Like those of torchao and quanto: a plain layer's weight, which decides what a GEMM does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            x, weight, bias = args
            return function(x, (weight.as_subclass(torch.Tensor) * 16).round() / 16, bias)
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("kind", [Int8Linear, Coarse])
def test_quantised_layers_run_their_own_code(twins, kind, stays_fused):
    def quantise(pipe):
        for name, layer in pipe.transformer.named_modules():
            if isinstance(layer, torch.nn.Linear) and "blocks" in name:
                weight = layer.weight.data.as_subclass(Coarse)
                if kind is Int8Linear:
                    layer.__class__, weight = kind, (32 * layer.weight).to(torch.int8)
                layer.weight = torch.nn.Parameter(weight, requires_grad=False)

    twins.do(quantise)
    twins.differ()
    stays_fused(twins)


@pytest.mark.parametrize("family", ["flux", "wan", "qwen"])
def test_the_attention_back_end_that_the_user_chose_runs(graphed, monkeypatch, stays_fused):
    twins = graphed

    def doubled(query, key, value, attn_mask=None):
        assert query.is_contiguous()
        return 2 * native(query, key, value, attn_mask)

    registry, name = _AttentionBackendRegistry, diffusers.AttentionBackendName._NATIVE_MATH
    plain, native = twins.last, registry._backends["native"]
    monkeypatch.setitem(registry._backends, name, doubled)
    monkeypatch.setitem(registry._supported_arg_names, name, {"query", "key", "value", "attn_mask"})
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)
    with attention_backend(name):
        chosen = twins.differ()
    assert torch.equal(twins.differ(), plain)
    twins.do(lambda pipe: pipe.transformer.set_attention_backend(name.value))
    assert torch.equal(twins.differ(), chosen)
    stays_fused(twins, ["attention"])


def test_tiling_casting_and_saving_work_as_before(twins, tmp_path):
    # No tile is a single latent, which the stock VAE's attention refuses on a GPU.
    tiles = {"tile_sample_min_height": 32, "tile_sample_min_width": 32}
    tiles |= {"tile_sample_stride_height": 16, "tile_sample_stride_width": 16}
    tiles = tiles if twins.family in ("wan", "qwen") else {}
    twins.do(lambda pipe: (pipe.vae.enable_slicing(), pipe.vae.enable_tiling(**tiles)))
    twins.agree(output_type="pt", height=48, width=32)
    twins.do(lambda pipe: pipe.to(torch.bfloat16).to(torch.float32))
    twins.agree()
    twins.ours.transformer.save_pretrained(tmp_path)
    loaded = type(twins.stock.transformer).from_pretrained(tmp_path).state_dict()
    assert_close(loaded, twins.stock.transformer.state_dict(), check_device=False, rtol=0, atol=0)
