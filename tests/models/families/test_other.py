"""Transformers that have no family of their own get our attention, and nothing else."""

import contextlib
import copy

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import opbuild
from opbuild.models.families import other
from opbuild.ops.attention import Attention

PADDED = torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def inputs(*shape, mask=None, **others):
    given = {"hidden_states": noise(2, *shape), "timestep": torch.tensor([3, 500])}
    masks = {} if mask is None else {mask: PADDED}
    return given | {"encoder_hidden_states": noise(2, 8, 16)} | masks | others


# A class's configuration, its inputs, and how often one call attends.
MODELS = {
    # The older processors, which call torch themselves.
    "PixArtTransformer2DModel": (
        HEADS
        | {"num_layers": 1, "sample_size": 8, "cross_attention_dim": 32, "caption_channels": 16},
        inputs(4, 8, 8, mask="encoder_attention_mask", added_cond_kwargs={}),
        2,
    ),
    "CogVideoXTransformer3DModel": (
        HEADS
        | {"num_layers": 2, "in_channels": 4, "time_embed_dim": 8, "text_embed_dim": 16}
        | {"sample_width": 8, "sample_height": 8, "sample_frames": 5, "max_text_seq_length": 8},
        inputs(2, 4, 8, 8),
        2,
    ),
    # Grouped heads, and a mask over the keys.
    "Lumina2Transformer2DModel": (
        {"hidden_size": 64, "num_attention_heads": 4, "num_kv_heads": 2, "cap_feat_dim": 16}
        | {"num_layers": 1, "num_refiner_layers": 1, "in_channels": 4, "multiple_of": 16}
        | {"axes_dim_rope": (8, 4, 4), "axes_lens": (32, 32, 32)},
        inputs(4, 8, 8, encoder_attention_mask=PADDED.bool()),
        3,
    ),
    # Its layer is of no common class, and it attends once for each prompt, and once to pool them.
    "MochiTransformer3DModel": (
        HEADS
        | {"num_layers": 1, "pooled_projection_dim": 16, "in_channels": 4, "text_embed_dim": 16}
        | {"time_embed_dim": 8},
        inputs(4, 2, 8, 8, encoder_attention_mask=PADDED.bool()),
        3,
    ),
    # Its self-attention is linear.
    "SanaTransformer2DModel": (
        HEADS
        | {"num_layers": 1, "in_channels": 4, "sample_size": 8, "caption_channels": 16}
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16}
        | {"cross_attention_dim": 32},
        inputs(4, 8, 8, mask="encoder_attention_mask"),
        1,
    ),
    # Through the dispatcher.
    "LTXVideoTransformer3DModel": (
        HEADS
        | {"num_layers": 1, "in_channels": 4, "cross_attention_dim": 32, "caption_channels": 16},
        inputs(32, 4, mask="encoder_attention_mask", num_frames=2, height=4, width=4),
        2,
    ),
    "HunyuanVideoTransformer3DModel": (
        HEADS
        | {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1, "in_channels": 4}
        | {"text_embed_dim": 16, "pooled_projection_dim": 8, "rope_axes_dim": (8, 4, 4)}
        | {"guidance_embeds": False},
        inputs(4, 2, 8, 8, mask="encoder_attention_mask", pooled_projections=noise(2, 8)),
        3,
    ),
    "ChromaTransformer2DModel": (
        HEADS
        | {"num_layers": 1, "num_single_layers": 1, "in_channels": 4, "joint_attention_dim": 16}
        | {"axes_dims_rope": (8, 4, 4), "approximator_hidden_dim": 16, "approximator_layers": 1},
        inputs(16, 4, img_ids=noise(16, 3), txt_ids=noise(8, 3))
        | {"attention_mask": F.pad(PADDED, (0, 16), value=1).bool()},
        2,
    ),
}
OLD, DISPATCHED = "PixArtTransformer2DModel", "LTXVideoTransformer3DModel"


def make(name, device="cpu"):
    torch.manual_seed(0)
    model = getattr(diffusers, name)(**MODELS[name][0]).eval()
    for parameter in model.parameters():  # Some are left empty, or zero.
        parameter.data.normal_(std=0.2)
    return model.to(device)


def call(model):
    given = MODELS[type(model).__name__][1]
    moved = {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in given.items()}
    return model(**moved).sample


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    made, attention = [], Attention.attention

    def counted(op, q, k, *args, **kwargs):
        out = attention(op, q, k, *args, **kwargs)
        made.append((q.shape[1], k.shape[1]))
        return out

    monkeypatch.setattr(Attention, "attention", counted)
    monkeypatch.setattr(other, "_FEWEST_VALUES", 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield made


@pytest.mark.parametrize("name", MODELS)
def test_each_call_of_attention_is_ours_until_restore(name, device, calls):
    stock, ours = make(name, device), opbuild.optimize(make(name, device))
    expected = call(stock)
    assert not calls
    assert_close(call(ours), expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == MODELS[name][2]
    assert set(opbuild.optimization_report(ours).replaced.values()) == {"attention"}
    calls.clear()
    assert_close(call(opbuild.restore(ours)), expected, rtol=0, atol=0)
    assert not calls
    assert not any("forward" in vars(module) for module in ours.modules())


def test_the_op_takes_grouped_heads_and_leaves_torch_what_it_must(calls):
    q, k = noise(1, 4, 8, 16), noise(1, 2, 8, 16)
    expected = F.scaled_dot_product_attention(q, k, k, enable_gqa=True, is_causal=True, scale=0.1)
    with other._OurAttention():
        out = F.scaled_dot_product_attention(q, k, k, enable_gqa=True, is_causal=True, scale=0.1)
        with pytest.raises(RuntimeError):
            F.scaled_dot_product_attention(q, k, k)
        assert F.scaled_dot_product_attention(q, q, q, dropout_p=1.0).count_nonzero() == 0
        assert F.scaled_dot_product_attention(q[0], q[0], q[0]).shape == q.shape[1:]
    assert_close(out, expected)
    assert calls == [(4, 2)]


def test_the_report_names_a_layer_that_does_not_attend_through_torch():
    report = opbuild.optimization_report(opbuild.optimize(make("SanaTransformer2DModel")))
    block = "SanaTransformer2DModel.transformer_blocks.0"
    assert report.replaced == {f"{block}.attn2": "attention"}
    reason = "SanaLinearAttnProcessor2_0 does not use torch's attention"
    assert report.left == {f"{block}.attn1": reason}


class OwnProcessor(AttnProcessor2_0):
    pass


@contextlib.contextmanager
def processor(model, kind):
    model.set_attn_processor(kind())
    yield
    model.set_attn_processor(AttnProcessor2_0())


@contextlib.contextmanager
def backend(model, name):
    with attention_backend("native"):  # Some releases change the default too.
        model.set_attention_backend(name)
        yield
        model.reset_attention_backend()


@pytest.mark.parametrize(
    ("name", "choose", "reason"),
    [
        (OLD, lambda model: processor(model, OwnProcessor), "OwnProcessor is not one of"),
        (OLD, lambda model: processor(model, AttnProcessor), "does not use torch's"),
        (OLD, lambda model: sdpa_kernel(SDPBackend.MATH), "kernel was chosen"),
        (DISPATCHED, lambda model: backend(model, "native"), "back end was chosen"),
        (DISPATCHED, lambda model: attention_backend("_native_math"), "back end was chosen"),
    ],
)
def test_the_users_choice_holds_for_as_long_as_it_stands(name, choose, reason, calls):
    model = opbuild.optimize(make(name))
    with choose(model):
        expected, report = call(model), opbuild.optimization_report(model)
    assert not calls
    assert not report.replaced
    assert [reason in each for each in report.left.values()] == [True, True]
    assert_close(call(model), expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == 2


def test_a_device_that_would_wait_for_the_host_keeps_torchs_attention(monkeypatch):
    layer, lengths = opbuild.optimize(make(OLD, "meta")).transformer_blocks[0].attn1, []
    monkeypatch.setattr(other, "_FEWEST_VALUES", 100 * 32)
    monkeypatch.setattr(other, "attention_op", lambda q, *_: lengths.append(q.size(2)))
    for length in (99, 100):
        layer(torch.empty(1, length, 32, device="meta"))
    assert lengths == [100]


def test_an_error_inside_a_layer_leaves_torch_as_it_was(calls):
    layer = opbuild.optimize(make(OLD)).transformer_blocks[0].attn1
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(noise(1, 4, 7))
    F.scaled_dot_product_attention(*[noise(1, 2, 4, 16)] * 3)
    assert not calls


def test_copies_offloading_and_compiling(calls):
    expected, model = call(make(DISPATCHED)), opbuild.optimize(make(DISPATCHED))
    offloaded, compiled = copy.deepcopy(model), copy.deepcopy(model)
    offloaded.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    assert_close(call(offloaded), expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == 2
    compiled.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert_close(call(compiled), expected)
