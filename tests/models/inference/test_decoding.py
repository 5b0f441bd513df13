import copy
import logging
import random

import pytest
import torch

import opbuild
from opbuild.errors import InputError, UnsupportedError
from opbuild.models import InferenceConfig, SoftmaxContextOp, WorkspaceOp
from tests.ops.inference.helpers import FLOATS, assert_near, whole_sequence


def decoder(**settings):
    settings = {"dtype": torch.float32, "max_out_tokens": 8, "rotary_dim": 8, **settings}
    return SoftmaxContextOp(InferenceConfig(**settings))


def step(op, qkv, **changes):
    """A call for one layer with 4 query heads and 2 KV heads."""
    arguments = {"attn_mask": None, "heads": 4, "num_kv": 2, "norm_factor": 0.6, "layer_id": 0}
    arguments = {**arguments, "no_masking": "attn_mask" not in changes, "num_layers": 1, **changes}
    return op(qkv, **arguments)


def sequence(length, device, batch=2):
    return torch.randn(batch, length, 8 * 16, device=device)


def expected(op, qkv):
    return whole_sequence(op.config, qkv, 4, 2, 0.6)[0]


@pytest.mark.parametrize("seed", range(24))
def test_decoding_in_steps_equals_causal_attention_over_the_whole_sequence(device, seed):
    rng = random.Random(seed)
    batch, kv_heads, length = rng.randint(1, 3), rng.randint(1, 2), rng.randint(8, 20)
    heads, dtype = kv_heads * rng.choice([1, 4]), FLOATS[seed % 3]
    size = 64 if dtype == torch.float16 else 16
    op = decoder(
        dtype=dtype,
        max_out_tokens=length + rng.randint(0, 5),
        rotary_dim=rng.choice([-1, size, size // 2]),
        rotate_half=rng.random() < 0.5,
        rope_theta=rng.choice([10000, 500000.0]),
        local_attention=rng.random() < 0.3,
        window_size=rng.randint(1, 6),
    )
    layers = torch.randn(2, batch, length, (heads + 2 * kv_heads) * size, device=device).to(dtype)
    rows, bias = torch.arange(length, device=device), torch.zeros(1, device=device)
    mask = alibi = positions = None
    if rng.random() < 0.5:
        # Left padding, in one of the forms that callers have.
        padding = torch.randint(0, 3, (batch, 1), device=device)
        positions = (rows - padding).clamp(min=0)
        bias = torch.where(rows >= padding, 0, -torch.inf)[:, None, None]
        mask = rng.choice([rows >= padding, (rows >= padding).long(), bias.to(dtype)])
    if rng.random() < 0.4:
        alibi = (torch.rand(batch * heads, 1, 1, device=device) * rows).to(dtype)
        bias = bias + alibi.view(batch, heads, 1, length)
    counter = rng.choice([lambda n: None, int, lambda n: torch.tensor([n], device=device)])
    whole = [
        whole_sequence(op.config, x, heads, kv_heads, size**-0.25, bias, positions) for x in layers
    ]

    start, contexts = 0, ([], [])
    while start < length:
        end = min(length, start + rng.choice([1, 1, 1, 4]))
        for layer, qkv in enumerate(layers):
            context, keys, values = op(
                qkv[:, start:end],
                None if mask is None else mask[..., :end],
                heads,
                kv_heads if kv_heads < heads else -1,
                size**-0.25,
                mask is None,
                layer,
                2,
                None if alibi is None else alibi[..., :end],
                start == 0,
                counter(end),
                None if positions is None else positions[:, start:end],
            )
            contexts[layer].append(context)
            assert_near(keys[:, :, :end], whole[layer][1][:, :, :end])
            assert torch.equal(values[:, :, :end].double(), whole[layer][2][:, :, :end])
        start = end
    for layer in range(2):
        assert_near(torch.cat(contexts[layer], 1), whole[layer][0])


def test_decoding_reproduces_a_llama_layer(device):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

    config = LlamaConfig(hidden_size=64, num_attention_heads=4, num_key_value_heads=2)
    config._attn_implementation = "sdpa"
    layer = LlamaAttention(config, 0).to(device).requires_grad_(False)
    x = torch.randn(2, 8, 64, device=device)
    angles = LlamaRotaryEmbedding(config).to(device)(x, torch.arange(8, device=device)[None])
    qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], -1)
    op = decoder(rotary_dim=16, rotate_half=True, rotate_every_two=False)
    parts = [step(op, part, norm_factor=0.5)[0] for part in qkv.split([5, 1, 1, 1], 1)]
    assert_near(layer.o_proj(torch.cat(parts, 1)), layer(x, angles, None)[0])


def test_without_triangular_masking_a_prompt_sees_all_its_tokens(device):
    op, qkv = decoder(triangular_masking=False), sequence(6, device)
    assert_near(step(op, qkv)[0], expected(op, qkv))


def test_no_masking_ignores_the_placeholder_mask(device):
    op, qkv = decoder(), sequence(6, device)
    assert_near(step(op, qkv, attn_mask=torch.empty(1), no_masking=True)[0], expected(op, qkv))


@pytest.mark.parametrize("on_device", [False, True])
def test_token_idx_drops_a_prompts_right_padding(device, on_device):
    op, qkv = decoder(), sequence(5, device)
    count = (lambda n: torch.tensor(n, device=device)) if on_device else int
    padded = torch.cat([qkv[:, :3], sequence(4, device)], 1)
    context, keys, _ = step(op, padded, token_idx=count(3))
    assert keys.size(2) == (8 if on_device else 3)
    rest = [step(op, qkv[:, n - 1 : n], token_idx=count(n))[0] for n in (4, 5)]
    assert_near(torch.cat([context[:, :3], *rest], 1), expected(op, qkv))


def test_a_new_prompt_forgets_even_the_nans_of_the_last(device):
    op, qkv = decoder(), sequence(4, device)
    step(op, sequence(8, device) * torch.nan)
    step(op, qkv[:, :3])
    last = step(op, qkv[:, 3:], token_idx=torch.tensor(4, device=device))[0]
    assert_near(last, expected(op, qkv)[:, 3:])


def test_a_prompt_with_a_larger_batch_gets_a_larger_cache(device):
    op = decoder()
    for batch in (1, 3, 0, 2):
        qkv = sequence(4, device, batch)
        parts = [step(op, part)[0] for part in qkv.split([3, 1], 1)]
        assert_near(torch.cat(parts, 1), expected(op, qkv))


def test_running_past_max_out_tokens_is_an_error_that_loses_nothing(device):
    op, qkv = decoder(), sequence(8, device)
    step(op, qkv[:, :7])
    with pytest.raises(InputError, match="max_out_tokens"):
        step(op, sequence(9, device))
    with pytest.raises(InputError, match="max_out_tokens"):
        step(op, sequence(2, device), is_prompt=False)
    assert_near(step(op, qkv[:, 7:])[0], expected(op, qkv)[:, 7:])
    for token_idx in (None, 9, torch.tensor(9, device=device)):
        with pytest.raises(InputError, match=r"reach 9 tokens.*max_out_tokens"):
            step(op, qkv[:, 7:], token_idx=token_idx)


def test_workspace_op_allocates_releases_retakes_and_resets_the_shared_cache(device):
    op, qkv = decoder(), sequence(12, device)
    control = WorkspaceOp(InferenceConfig(dtype=torch.float32, num_kv=2))
    assert not control.is_allocated()
    control.allocate_workspace(64, 4, 10, 2, 1, 1, False, 0, 12, 1)
    assert control.is_allocated()
    _, keys, _ = step(op, qkv[:, :10])
    kept = keys.clone()
    control.allocate_workspace(64, 4, 1, 2, 1, 1, False, 0, 12, 1)
    assert_near(step(op, qkv[:, 10:11])[0], expected(op, qkv)[:, 10:11])

    control.release_workspace()
    assert not control.is_allocated()
    assert control.retake_workspace() and control.is_allocated()
    with pytest.raises(InputError, match="was released"):
        step(op, qkv[:, 11:])
    control.reset_cache()
    assert_near(step(op, qkv[:, 11:])[0], expected(op, qkv[:, 11:]))
    assert torch.equal(keys, kept)

    control.release_workspace()
    assert_near(step(op, qkv)[0], expected(op, qkv))


def test_an_external_cache_takes_no_memory(device, workspace):
    control, before = WorkspaceOp(), workspace.nbytes()
    control.allocate_workspace(64, 4, 10, 2, 1, 1, True, 0, 12, 1)
    assert control.is_allocated() and workspace.nbytes() <= before


def test_the_cache_shrinks_to_the_free_memory_down_to_min_out_tokens(device, monkeypatch, caplog):
    accelerator = opbuild.get_accelerator()
    monkeypatch.setattr(accelerator, "available_memory", lambda index: 6000)
    monkeypatch.setattr(accelerator, "memory_reserved", lambda index: 0)
    with pytest.raises(InputError, match=r"512 bytes a token.*hold 10.*needs 11"):
        step(decoder(max_out_tokens=100, min_out_tokens=11), sequence(2, device))
    op = decoder(max_out_tokens=100)
    with caplog.at_level(logging.WARNING, "opbuild.inference"):
        step(op, sequence(10, device))
    assert "10 tokens" in caplog.text
    with pytest.raises(InputError, match="holds 10"):
        step(op, sequence(1, device))


def test_private_workspaces_keep_two_models_apart(device):
    config = decoder().config
    first = SoftmaxContextOp(config, workspace=WorkspaceOp(config, private=True))
    inputs = [sequence(4, device) for _ in range(3)]
    step(first, inputs[0])
    ops = [first, copy.deepcopy(first), copy.deepcopy(decoder())]
    for op, qkv in zip(ops, inputs, strict=True):
        step(op, qkv[:, :3])
    # A copy of a shared op still shares.
    for op, qkv in zip([*ops[:2], decoder()], inputs, strict=True):
        assert_near(step(op, qkv[:, 3:])[0], expected(op, qkv)[:, 3:])


def test_decoding_compiles_once_for_the_prompt_and_once_for_all_steps(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    op, qkv = decoder(num_kv=2), sequence(8, device)
    op.workspace.allocate_workspace(64, 4, 3, 2, 1)
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(
        lambda x, n: step(op, x, token_idx=n)[0], fullgraph=True, backend=backend, dynamic=False
    )
    parts = [compiled(qkv[:, :3], None)]
    for n in range(4, 9):
        parts.append(compiled(qkv[:, n - 1 : n], torch.tensor(n, device=device)))
    assert_near(torch.cat(parts, 1), expected(op, qkv))
    assert backend.frame_count == 2


def test_backward_is_refused(device):
    qkv = sequence(3, device).requires_grad_()
    context = step(decoder(), qkv)[0]
    assert_near(context, expected(decoder(), qkv))
    with pytest.raises(UnsupportedError, match="inference only"):
        context.sum().backward()


BAD_STEPS = {
    r"\[batch, tokens, features\]": lambda op, x: step(op, x[0]),
    "float64": lambda op, x: step(op, x.double()),
    "keys are .*float16": lambda op, x: step(op, x.half()),
    "multiple of heads": lambda op, x: step(op, x[..., :100]),
    "multiple of num_kv": lambda op, x: step(op, x, num_kv=3),
    "layer_id": lambda op, x: step(op, x, layer_id=1),
    "holds 2 sequences": lambda op, x: step(op, x.repeat(2, 1, 1)),
    "covers 3 keys": lambda op, x: step(op, x, attn_mask=x.new_ones(2, 3)),
    "covers 2 keys": lambda op, x: step(
        op, x, attn_mask=x.new_ones(2, 2), token_idx=x.new_tensor(4).long()
    ),
    r"attn_mask is \[3, 4\]": lambda op, x: step(op, x, attn_mask=x.new_ones(3, 4)),
    "for every head": lambda op, x: step(op, x, alibi=x.new_ones(2, 1, 4)),
    "token_idx must be one integer": lambda op, x: step(op, x, token_idx=x.new_tensor(4.0)),
    "holds 3 tokens": lambda op, x: step(op, x, token_idx=6),
    "Positions must be": lambda op, x: step(op, x, position_ids=x.new_ones(2, 4).long()),
    "rotary_dim must be even": lambda op, x: step(decoder(rotary_dim=18), x),
    "theta": lambda op, x: step(decoder(rope_theta=0), x),
    "norm_factor": lambda op, x: step(op, x, norm_factor=float("nan")),
}


@pytest.mark.parametrize("cause", BAD_STEPS)
def test_a_bad_step_is_refused_and_leaves_the_sequence_whole(device, cause):
    op, qkv = decoder(), sequence(4, device)
    step(op, qkv[:, :3])
    with pytest.raises(InputError, match=cause):
        BAD_STEPS[cause](op, sequence(1, device))
    assert_near(step(op, qkv[:, 3:])[0], expected(op, qkv)[:, 3:])


def test_one_dynamic_graph_serves_prompts_of_any_length(cpu):
    op = decoder(num_kv=2, max_out_tokens=32)
    op.workspace.allocate_workspace(64, 4, 3, 2, 1)
    compiled = torch.compile(
        lambda x, mask, positions: step(op, x, attn_mask=mask, position_ids=positions)[0],
        fullgraph=True,
        backend="aot_eager",
        dynamic=True,
    )
    for length in (3, 5, 9):
        qkv = sequence(length + 1, cpu)
        with torch.compiler.set_stance("default" if length == 3 else "fail_on_recompile"):
            first = compiled(qkv[:, :-1].clone(), torch.zeros(2, length), torch.arange(length))
        last = step(op, qkv[:, -1:])[0]
        assert_near(torch.cat([first, last], 1), expected(op, qkv))
