import copy
import pickle
import random

import pytest
import torch
from diffusers.models import attention_processor as stock

from benchmarks.attention_layer import LAYERS, build
from opbuild import compat, models
from opbuild.errors import InputError, UnsupportedError
from opbuild.models import DiffusersAttention, InferenceConfig
from opbuild.models.fused import fuse
from tests.ops.inference.helpers import FLOATS, assert_near

convert = DiffusersAttention.from_diffusers


def stock_layer(device="cpu", **settings):
    layer = stock.Attention(**{"query_dim": 32, "heads": 2, "dim_head": 16, **settings})
    return layer.to(device).requires_grad_(False).eval()


def exact(layer, *arguments):
    """A stock layer's result in float64."""
    wide = [x.double() if x is not None and x.is_floating_point() else x for x in arguments]
    return copy.deepcopy(layer).double()(*wide)


@pytest.mark.parametrize("shape", LAYERS, ids=str)
def test_matches_diffusers_on_stable_diffusions_layers(device, shape):
    # The CPU keeps each layer's widths, and shortens the long sequences.
    if device == "cpu":
        shape = shape._replace(batch=1, tokens=min(shape.tokens, 96))
    layer, arguments = build(shape, torch.float32 if device == "cpu" else torch.float16, device)
    out, truth = convert(layer)(*arguments), exact(layer, *arguments)
    assert_near(out, truth)
    assert (out - truth).norm() <= 2 * (layer(*arguments) - truth).norm()


@pytest.mark.parametrize("seed", range(18))
def test_matches_diffusers_for_any_head_size_bias_and_mask(device, seed):
    rng, dtype = random.Random(seed), FLOATS[seed % 3]
    heads, width, cross = rng.randint(1, 3), rng.choice([8, 30]), rng.choice([None, 20])
    layer = stock_layer(
        device,
        query_dim=width,
        heads=heads,
        dim_head=rng.choice([5, 64, 160]),
        cross_attention_dim=cross,
        bias=rng.random() < 0.5,
        out_bias=rng.random() < 0.5,
        scale_qk=rng.random() < 0.8,
    ).to(dtype)
    x = torch.randn(2, width, 9, device=device).to(dtype).mT
    # A self-attention layer takes a context too.
    given = cross or rng.choice([None, width])
    context = given and torch.randn(2, 7, given, device=device).to(dtype)
    keys = 7 if given else 9
    mask_shape = rng.choice([None, (2, 1, keys), (2, 9, keys), (2 * heads, 9, keys)])
    mask = mask_shape and torch.randn(mask_shape, device=device).to(dtype)
    assert_near(convert(layer)(x, context, mask), exact(layer, x, context, mask))


def test_every_form_of_padding_mask_hides_the_padding(device):
    layer = convert(stock_layer(device, cross_attention_dim=32))
    x, context = torch.randn(2, 2, 6, 32, device=device)
    keep = torch.arange(6, device=device) < torch.tensor([[4], [6]], device=device)
    additive = torch.where(keep, 0, -torch.inf)
    alone = torch.cat([layer(x[:1], context[:1, :4]), layer(x[1:], context[1:])])
    for mask in (keep, keep.long(), additive, additive.double()[:, None], keep[:, None, None]):
        assert_near(layer(x, context, mask), alone)
    assert_near(layer(x), layer(x, x))


def by_hand(x, context, q, k, v, heads, scale):
    source = x if context is None else context
    split = [
        (rows.double() @ weight.double() + bias).unflatten(2, (heads, -1)).transpose(1, 2)
        for rows, (weight, bias) in zip((x, source, source), (q, k, v), strict=True)
    ]
    return ((split[0] @ split[1].mT * scale).softmax(-1) @ split[2]).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("inverse", [False, True])
def test_weights_and_scaling_have_deepspeeds_meaning(device, inverse):
    config = compat.DeepSpeedInferenceConfig(
        hidden_size=32, heads=2, dtype=torch.float32, scale_attn_by_inverse_layer_idx=inverse
    )
    first, layer = (compat.DeepSpeedDiffusersAttention(config).to(device) for _ in range(2))
    assert (layer.config.layer_id, config.layer_id) == (first.config.layer_id + 1, -1)
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    scale = 16**-0.5 / (layer.config.layer_id + 1 if inverse else 1)
    x, context = torch.randn(2, 2, 5, 32, device=device)
    fused = zip(layer.attn_qkvw.chunk(3, 1), layer.attn_qkvb.chunk(3), strict=True)
    merged = by_hand(x, None, *fused, 2, scale)
    assert_near(layer(x), merged @ layer.attn_ow.double() + layer.attn_ob)
    layer.do_out_bias = False
    separate = [(weight, 0) for weight in (layer.attn_qw, layer.attn_kw, layer.attn_vw)]
    merged = by_hand(x, context, *separate, 2, scale)
    assert_near(layer(x, context), merged @ layer.attn_ow.double())


def test_a_chosen_layer_id_does_not_depend_on_earlier_layers():
    config = InferenceConfig(hidden_size=32, heads=2, scale_attn_by_inverse_layer_idx=True)
    assert DiffusersAttention(config, layer_id=3).norm_factor == 16**0.25 * 2


def test_converted_layers_replace_those_of_a_transformer_block(device):
    from diffusers.models.attention import BasicTransformerBlock

    block = BasicTransformerBlock(32, 2, 16, cross_attention_dim=20).to(device).eval()
    arguments = [
        torch.randn(s, device=device) for s in [(2, 9, 32), (2, 1, 9), (2, 7, 20), (2, 1, 7)]
    ]
    before = block(*arguments)
    block.attn1, block.attn2 = convert(block.attn1), convert(block.attn2)
    assert_near(block(*arguments), before)


@pytest.mark.parametrize("cross", [None, 32])
def test_fused_projections_are_read_where_the_processor_reads_them(cpu, cross):
    layer, x = stock_layer(cross_attention_dim=cross, bias=True), torch.randn(1, 5, 32)
    layer.fuse_projections()
    layer.set_processor(stock.FusedAttnProcessor2_0())
    layer.to_k.weight.zero_()
    assert_near(convert(layer)(x, cross and x), layer(x, cross and x))


@pytest.mark.parametrize("cross", [None, 32])
@pytest.mark.parametrize("dtype", FLOATS)
def test_int8_keeps_each_output_channels_own_precision(device, cross, dtype):
    layer = stock_layer(device, cross_attention_dim=cross, out_bias=False)
    layer.to_out[0].weight *= torch.logspace(-2, 2, 32, device=device)[:, None]
    layer.to_v.weight[3] = 0
    small = convert(layer.to(dtype), dtype=torch.int8)
    assert {p.dtype for p in small.parameters()} == {torch.int8}
    x = torch.randn(2, 9, 32, device=device).to(dtype)
    truth = exact(layer, x)
    assert ((small(x) - truth).norm(dim=(0, 1)) / truth.norm(dim=(0, 1))).max() < 0.04


def test_state_dicts_convert_between_floats_and_int8(cpu):
    layer, x = stock_layer(), torch.randn(1, 5, 32)
    floats, small = convert(layer), convert(layer, dtype=torch.int8)
    other_floats, other_small = convert(stock_layer()), convert(stock_layer(), dtype=torch.int8)
    other_small.load_state_dict(floats.state_dict())
    other_floats.load_state_dict(small.state_dict())
    assert torch.equal(other_small(x), small(x))
    assert_near(other_floats(x), small(x))


def test_an_int8_config_computes_in_float16_and_takes_float32_input(device):
    layer = DiffusersAttention(InferenceConfig(hidden_size=32, heads=2, dtype=torch.int8))
    weights = {"attn_qkvw": torch.randn(32, 96) / 6, "attn_ow": torch.randn(32, 32)}
    layer.to(device).load_weights(**weights)
    x = torch.randn(2, 5, 32, device=device)
    thirds = [(weight.to(device), 0) for weight in weights["attn_qkvw"].chunk(3, 1)]
    truth = by_hand(x, None, *thirds, 2, 0.25) @ weights["attn_ow"].to(device).double()
    out = layer(x)
    assert out.dtype == torch.float16 and (out - truth).norm() < 0.03 * truth.norm()


def test_a_used_layer_can_be_copied_pickled_moved_and_cast(device):
    source, x = stock_layer(), torch.randn(2, 5, 32)
    with torch.inference_mode():
        layer = convert(source)
    before = source(x)
    source.to_out[0].weight.zero_()
    assert_near(layer(x), before)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_near(other.to(device, torch.bfloat16)(x.to(device)).cpu(), before)


def test_autocast_gives_its_dtype(device):
    source, x = stock_layer(device), torch.randn(2, 5, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        outputs = [convert(source)(given) for given in (x, x.bfloat16())]
    for out in outputs:
        assert out.dtype == torch.bfloat16
        assert_near(out, source(x))


@pytest.mark.parametrize("shape", [(0, 5, 32), (2, 0, 32)])
def test_empty_input_gives_empty_output(device, shape):
    assert convert(stock_layer(device))(torch.empty(shape, device=device)).shape == shape


@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_traces_in_one_graph_on_its_first_call(device, dtype):
    layer = convert(stock_layer(device), dtype=dtype)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    x, mask = torch.randn(2, 5, 32, device=device), torch.randn(2, 1, 5, device=device)
    context = x.flip(1) if dtype else None
    assert_near(compiled(x, context, mask), layer(x, context, mask))


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_is_refused(device, compiled):
    layer = convert(stock_layer(device))
    layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    out = layer(torch.randn(1, 5, 32, device=device, requires_grad=True))
    with pytest.raises(UnsupportedError, match="DiffusersAttention is for inference only"):
        out.sum().backward()


@pytest.mark.parametrize(
    "feature",
    [
        {"norm_num_groups": 4},
        {"spatial_norm_dim": 4},
        {"cross_attention_norm": "layer_norm"},
        {"qk_norm": "rms_norm"},
        {"added_kv_proj_dim": 8},
        {"residual_connection": True},
        {"rescale_output_factor": 2.0},
        {"kv_heads": 1},
        {"out_dim": 64},
        {"pre_only": True},
        {"is_causal": True},
        {"processor": stock.IPAdapterAttnProcessor2_0(32, 32)},
    ],
    ids=lambda feature: next(iter(feature)),
)
def test_a_feature_that_the_layer_lacks_is_refused_by_name(feature):
    with pytest.raises(UnsupportedError, match=next(iter(feature))):
        convert(stock_layer(**feature))


def test_a_lora_a_hook_and_live_dropout_are_all_named():
    import peft

    layer = stock_layer(dropout=0.1)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["to_v"]), layer)
    layer.to_q.register_forward_hook(lambda *arguments: None)
    with pytest.raises(UnsupportedError, match=r"dropout.*hook on to_q.*to_v of type peft.*LoRA"):
        convert(layer.train())


def test_a_layer_that_is_fused_or_no_longer_offloaded_converts():
    from accelerate import cpu_offload, hooks

    layer, x = stock_layer(), torch.randn(1, 5, 32)
    truth = exact(layer, x)
    cpu_offload(layer, "cpu")
    with pytest.raises(UnsupportedError, match="hook on to_q"):
        convert(layer)
    hooks.remove_hook_from_module(layer, recurse=True)
    assert fuse(layer).replaced
    assert_near(convert(layer)(x), truth)


def made(**settings):
    return DiffusersAttention(InferenceConfig(**{"hidden_size": 32, "heads": 2, **settings}))


BAD_USES = {
    r"input must be \[batch, tokens, 32\]": lambda layer, x: layer(x[0]),
    r"context must be \[batch, tokens, 32\]": lambda layer, x: layer(x, x[..., :8]),
    "input is torch.float64": lambda layer, x: layer(x.double()),
    "on meta": lambda layer, x: layer(x.to("meta")),
    "input must be a tensor": lambda layer, x: layer(None),
    r"input_mask is \[5\]": lambda layer, x: layer(x, None, x.new_ones(5)),
    "does not broadcast": lambda layer, x: layer(x, None, x.new_ones(2, 4)),
    "the same argument": lambda layer, x: layer(x, x, encoder_hidden_states=x),
    r"attn_ow must be \[32, 32\]": lambda layer, x: layer.load_weights(
        attn_ob=x[0, 0], attn_ow=x[0]
    ),
    "no weight 'to_q'": lambda layer, x: layer.load_weights(to_q=x),
    "not finite": lambda layer, x: made(dtype=torch.int8).load_weights(
        attn_ow=torch.full((32, 32), 1e6)
    ),
    "multiple of heads": lambda layer, x: made(heads=5),
    "multiple of mp_size": lambda layer, x: made(mp_size=4),
    "hidden_size must be a positive": lambda layer, x: made(hidden_size=-1),
    "dtype must be": lambda layer, x: made(dtype="fp16"),
    "init_process_group": lambda layer, x: made(mp_size=2)(x),
    "not Linear": lambda layer, x: convert(torch.nn.Linear(2, 2)),
    "from_diffusers": lambda layer, x: DiffusersAttention(stock_layer()),
    "no setting hiden_size": lambda layer, x: compat.DeepSpeedInferenceConfig(hiden_size=8),
}


@pytest.mark.parametrize("cause", BAD_USES)
def test_bad_input_is_refused_and_changes_nothing(device, cause):
    source, x = stock_layer(device), torch.randn(2, 5, 32, device=device)
    layer = convert(source)
    with pytest.raises(InputError, match=cause):
        BAD_USES[cause](layer, x)
    assert_near(layer(x), source(x))


def test_deepspeeds_names_and_argument_order_work():
    config = compat.DeepSpeedInferenceConfig(64, 256, 4, 12, pre_layer_norm=False, mp_size=2)
    assert (config.hidden_size, config.heads, config.num_hidden_layers) == (64, 4, 12)
    layer = compat.DeepSpeedDiffusersAttention(config)
    assert (layer.attn_qkvw.shape, layer.attn_ow.shape) == ((64, 96), (32, 64))
    for name in ("LinearOp", "PadTransformOp", "SoftmaxContextOp", "WorkspaceOp"):
        assert getattr(compat, name) is getattr(models, name)
