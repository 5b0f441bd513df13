"""Each wrapper behaves as the model that it wraps."""

import copy
import inspect
import pickle
import types

import numpy as np
import pytest
import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLTemporalDecoder,
    AutoencoderTiny,
    StableVideoDiffusionPipeline,
)
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch.testing import assert_close

import opbuild
from opbuild import compat
from opbuild.errors import InputError
from opbuild.models import GraphedClipEncoder, GraphedUNet, GraphedVAE
from tests.models import pipelines

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=["wrappers", "optimize"])
def pair(request, graph_device):
    """Return a function that makes a stock model and a sped-up twin."""

    def make(wrapper, build, *args):
        stock, ours = (build(*args).to(graph_device) for _ in range(2))
        return stock, wrapper(ours) if request.param == "wrappers" else opbuild.optimize(ours)

    return make


def totals(model):
    stats = getattr(model, "graph_stats", None) or opbuild.optimization_report(model).graphs
    assert not [reason for each in stats.values() for reason in each.reasons]
    return sum(s.captures for s in stats.values()), sum(s.replays for s in stats.values())


def test_encode_gives_a_distribution_that_honours_its_generator(pair, graph_device):
    stock, ours = pair(GraphedVAE, pipelines.vae)
    for seed in range(4):
        x = torch.randn(1, 3, 16, 16, device=graph_device)
        expected, got = stock.encode(x), ours.encode(x)
        assert (type(got), type(got[0])) == (type(expected), DiagonalGaussianDistribution)
        assert got["latent_dist"] is got.latent_dist
        results = [
            (each.sample(torch.Generator().manual_seed(seed)), each.mode(), each.kl())
            for each in (got.latent_dist, expected.latent_dist)
        ]
        assert_close(*results, **CLOSE)
    assert totals(ours) == (1, 2)


def test_decode_and_forward_take_a_generator_and_still_replay(pair, graph_device):
    stock, ours = pair(GraphedVAE, pipelines.vae)
    for seed in range(4):
        x, z = (torch.randn(1, n, 8, 8, device=graph_device) for n in (3, 4))
        results = [
            (
                vae(x, sample_posterior=True, generator=torch.Generator().manual_seed(seed)).sample,
                vae.decode(z, return_dict=False, generator=torch.Generator())[0],
            )
            for vae in (ours, stock)
        ]
        assert_close(*results, **CLOSE)
    assert totals(ours) == (3, 6)


def test_another_kind_of_vae_keeps_its_own_outputs(graph_device):
    sizes = {"encoder_block_out_channels": (8, 8), "decoder_block_out_channels": (8, 8)}
    stock = AutoencoderTiny(**sizes, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1))
    ours = GraphedVAE(stock.to(graph_device))
    for x in torch.randn(3, 1, 3, 8, 8, device=graph_device):
        latents = ours.encode(x).latents
        assert_close(latents, stock.encode(x).latents)
        assert_close(ours.decode(x=latents).sample, stock.decode(latents).sample)
    assert totals(ours) == (2, 2)


@pytest.mark.parametrize("projection", [False, True])
def test_clip_honours_masks_and_gives_hidden_states(pair, graph_device, projection):
    stock, ours = pair(GraphedClipEncoder, pipelines.text_encoder, projection)
    generator = torch.Generator().manual_seed(0)
    # The calls that are captured see no padding, which transformers takes a short cut for.
    for hidden in (0, 0, 0, 3, 5):
        ids = torch.randint(54, (2, 12), generator=generator).to(graph_device)
        mask = torch.ones_like(ids)
        mask[1, 2 : 2 + hidden] = 0
        expected = stock(ids, attention_mask=mask, output_hidden_states=True)
        got = ours(ids, attention_mask=mask, output_hidden_states=True)
        assert (type(got), list(got)) == (type(expected), list(expected))
        assert_close(got.to_tuple(), expected.to_tuple(), **CLOSE)
    assert (expected.last_hidden_state - stock(ids).last_hidden_state).abs().max() > 1e-2
    assert totals(ours)[1] >= 2


def test_one_graph_serves_every_timestep_in_any_form(pair, graph_device):
    stock, ours = pair(GraphedUNet, pipelines.unet)
    x, text = torch.randn(2, 4, 8, 8, device=graph_device), torch.randn(2, 5, 32).to(graph_device)
    whole = [900, np.int64(700), torch.tensor(500), torch.tensor(300, device=graph_device), 1]
    fractional = [900.5, np.float64(70.25), torch.tensor(5.5, dtype=torch.float64), 0.5]
    for step in whole + fractional:
        assert_close(ours(x, step, text).sample, stock(x, step, text).sample, **CLOSE)
    assert totals(ours) == (2, 5)
    for step in (3, 4, 5):
        got = ours(sample=x, timestep=step, encoder_hidden_states=text).sample
        assert_close(got.view(-1), stock(x, step, text).sample.view(-1), **CLOSE)
    assert totals(ours) == (3, 6)


@pytest.mark.parametrize("extra", ["controlnet", "adapter", "mask"])
def test_every_argument_of_the_unet_arrives(pair, graph_device, extra):
    stock, ours = pair(GraphedUNet, pipelines.unet, "sdxl")

    def call(unet, seed):
        generator = torch.Generator().manual_seed(seed)

        def noise(*shape):
            return torch.randn(2, *shape, generator=generator).to(graph_device)

        arguments = {"added_cond_kwargs": {"text_embeds": noise(32), "time_ids": noise(6)}}
        if extra == "controlnet":
            shapes = [(32, 8, 8), (32, 8, 8), (32, 4, 4), (64, 4, 4)]
            arguments["down_block_additional_residuals"] = [noise(*shape) for shape in shapes]
            arguments["mid_block_additional_residual"] = noise(64, 4, 4)
        elif extra == "adapter":
            arguments["down_intrablock_additional_residuals"] = [noise(32, 4, 4), noise(64, 4, 4)]
        else:
            arguments["encoder_attention_mask"] = noise(5) > -0.5
        return unet(noise(4, 8, 8), 10, noise(5, 64), return_dict=False, **arguments)

    for seed in range(4):
        assert_close(call(ours, seed), call(stock, seed), **CLOSE)
    assert totals(ours) == (1, 2)


def test_training_gets_the_stock_gradients(pair, graph_device):
    x, text = torch.randn(1, 4, 8, 8, device=graph_device), torch.randn(1, 5, 32).to(graph_device)
    gradients = []
    for unet in pair(GraphedUNet, pipelines.unet):
        for _ in range(3):
            unet(x, 1, text)
        with torch.enable_grad():
            unet(x, 1, text).sample.square().mean().backward()
        gradients.append({name: weight.grad for name, weight in unet.named_parameters()})
    assert_close(*gradients, **CLOSE)


def test_a_wrapper_passes_for_its_model():
    vae = pipelines.vae()
    wrapper = GraphedVAE(vae)
    assert isinstance(wrapper, AutoencoderKL)
    assert isinstance(wrapper, GraphedVAE)
    assert wrapper.post_quant_conv is vae.post_quant_conv
    assert (wrapper.config, wrapper.vae, wrapper.device) == (vae.config, vae, vae.device)
    assert not any(weight.requires_grad for weight in vae.parameters())
    assert wrapper.double().eval() is wrapper
    assert wrapper.dtype == torch.float64
    wrapper.enable_tiling()
    wrapper.tile_overlap_factor = 0.5
    assert (vae.use_tiling, vae.tile_overlap_factor) == (True, 0.5)
    assert {"enable_tiling", "release_graphs"} <= set(dir(wrapper))
    assert not hasattr(wrapper, "nonsense")

    parents = [torch.nn.ModuleDict({"vae": each}) for each in (wrapper, pipelines.vae())]
    assert list(parents[0].state_dict()) == list(parents[1].state_dict())
    parents[0].load_state_dict({k: v + 1 for k, v in parents[1].state_dict().items()})
    assert_close(vae.quant_conv.bias.float(), parents[1].vae.quant_conv.bias + 1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_wrapped_and_independent(graph_device, duplicate):
    wrapper = GraphedVAE(pipelines.vae().to(graph_device))
    z = torch.randn(1, 4, 4, 4, device=graph_device)
    expected = [wrapper.decode(z).sample for _ in range(3)][-1]
    twin = duplicate(wrapper)
    wrapper.decoder.conv_out.bias.add_(1)
    assert_close([twin.decode(z).sample for _ in range(3)], [expected] * 3)
    assert totals(twin) == (1, 1)


def test_graphs_can_be_switched_off_and_released(graph_device):
    ids = torch.zeros(1, 12, dtype=torch.long, device=graph_device)
    wrapper = compat.DSClipEncoder(pipelines.text_encoder().to(graph_device))
    for _ in range(3):
        wrapper(ids)
    assert totals(wrapper) == (0, 0)
    wrapper.enable_cuda_graph = True
    for _ in range(3):
        wrapper(ids)
    assert totals(wrapper) == (1, 1)
    wrapper.release_graphs()
    assert wrapper.graph_stats["forward"].graphs == 0


def test_deepspeeds_names_and_helpers():
    assert (compat.DSVAE, compat.DSUNet) == (GraphedVAE, GraphedUNet)
    weight = compat.DSUNet(pipelines.unet()).unet.conv_in.weight
    assert weight.is_contiguous(memory_format=torch.channels_last)
    mask = compat.DSClipEncoder(pipelines.text_encoder())._build_causal_attention_mask(
        3, 2, torch.float16
    )
    assert (mask.dtype, mask.tolist()) == (torch.float16, [[[[0, -65504], [0, 0]]]] * 3)


def test_wrapping_a_pipeline_is_refused_with_the_next_step():
    with pytest.raises(InputError, match=r"opbuild\.optimize"):
        GraphedUNet(pipelines.pipeline())


@torch.no_grad()
def test_a_pipeline_that_reads_a_methods_signature_finds_the_models():
    stock = AutoencoderKLTemporalDecoder(block_out_channels=(32,))
    ours, latents = GraphedVAE(stock), torch.randn(1, 2, 4, 4, 4)
    for name in ("forward", "encode", "decode"):
        assert inspect.signature(getattr(ours, name)) == inspect.signature(getattr(stock, name))
    frames, expected = (
        StableVideoDiffusionPipeline.decode_latents(types.SimpleNamespace(vae=vae), latents, 2)
        for vae in (ours, stock)
    )
    assert_close(frames, expected)


def test_a_unet_wrapped_in_inference_mode_can_still_be_trained():
    model = pipelines.unet()
    with torch.inference_mode():
        ours = GraphedUNet(model)
    ours(torch.randn(1, 4, 4, 4), 1, torch.randn(1, 2, 32)).sample.sum().backward()
    assert model.conv_in.weight.grad.abs().max() > 0


@torch.no_grad()
def test_torch_compile_traces_the_model_beneath_a_wrapper():
    stock, ids, graphs = pipelines.text_encoder(), torch.arange(12)[None], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(GraphedClipEncoder(stock), backend=backend)
    assert_close(compiled(ids)[0], stock(ids)[0], **CLOSE)
    assert graphs
