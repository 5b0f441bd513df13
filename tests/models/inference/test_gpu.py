"""Decoding and the attention layer under real CUDA graphs."""

import pytest
import torch

from opbuild.models import DiffusersAttention, GraphRunner
from tests.models.inference.test_decoding import decoder, expected, sequence, step
from tests.ops.inference.helpers import assert_near, captured

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]


def test_one_graph_decodes_every_step_even_after_release_and_retake(device):
    op, qkv = decoder(), sequence(8, device)
    token, count = qkv[:, 3:4].clone(), torch.tensor(4, device=device)
    step(op, qkv[:, :3])
    graph, out = captured(lambda: step(op, token, token_idx=count)[0])
    for _ in range(2):
        for n in range(4, 9):
            token.copy_(qkv[:, n - 1 : n])
            count.fill_(n)
            graph.replay()
            assert_near(out, expected(op, qkv)[:, n - 1 : n])
        op.workspace.release_workspace()
        assert op.workspace.retake_workspace()
        step(op, qkv.normal_()[:, :3])
    count.fill_(9)
    graph.replay()
    assert out.isnan().all()


@pytest.mark.parametrize("graphs", ["runner", "reduce-overhead"])
def test_automatic_graphs_follow_the_cache_when_it_is_replaced(device, graphs):
    from torch._dynamo.utils import counters

    op, skips = decoder(), counters["inductor"]["cudagraph_skips"]
    graphed = GraphRunner(op) if graphs == "runner" else torch.compile(op, mode=graphs)
    for batch in (1, 2, 1):
        qkv = sequence(8, device, batch)
        step(op, qkv[:, :3])
        for n in range(4, 9):
            count = torch.tensor(n, device=device)
            with torch.no_grad():
                out = step(graphed, qkv[:, n - 1 : n].clone(), token_idx=count)[0]
            assert_near(out, expected(op, qkv)[:, n - 1 : n])
    if graphs == "runner":
        assert graphed.stats.replays > 0
    assert counters["inductor"]["cudagraph_skips"] == skips
    torch.compiler.reset()


def test_the_graph_runner_leaves_steps_that_the_host_counts_eager(device):
    op = decoder()
    graphed = GraphRunner(op)
    for _ in range(3):
        qkv = sequence(8, device)
        for _ in range(3):
            parts = [step(graphed, qkv[:, :3].clone())[0]]
        parts += [step(graphed, token.clone())[0] for token in qkv[:, 3:].split(1, 1)]
        assert_near(torch.cat(parts, 1), expected(op, qkv))


@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_the_layer_replays_with_new_inputs(device, dtype):
    from diffusers.models.attention_processor import Attention

    layer = DiffusersAttention.from_diffusers(
        Attention(320, dim_head=40).cuda().half(), dtype=dtype
    )
    x, mask = torch.randn(2, 256, 320).cuda().half(), torch.randn(2, 256).cuda().half()
    graph, out = captured(lambda: layer(x, None, mask))
    x.normal_(), mask.normal_()
    graph.replay()
    assert_near(out, layer(x, None, mask))
