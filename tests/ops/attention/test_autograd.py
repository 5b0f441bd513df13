"""Gradients of attention under each of torch's ways to run a backward."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import opbuild
from opbuild.errors import UnsupportedError
from opbuild.ops.attention import Attention, Kernel, reference
from opbuild.ops.attention.checks import Options
from tests.ops.attention import harness
from tests.ops.attention.cases import strided
from tests.ops.attention.harness import check, compare, make_case, make_packed, results

EVERYTHING = {"window": (20, 0), "softcap": 5.0, "sinks": True, "dropout": 0.2, "kv_heads": 1}


@pytest.fixture
def op(device):
    torch.compiler.reset()
    return opbuild.load_op("attention")


def everything(device, **more):
    return make_case(device=device, mask="additive", mask_grad=True, **EVERYTHING | more)


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("returns_lse", [False, True])
def test_it_trains_as_one_graph_with_dynamic_sizes(op, device, returns_lse):
    options = {"causal": "lower_right", "window": (20, 0), "softcap": 5.0, "dropout": 0.2}

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def attend(q, k, v, mask, sinks):
        result = op.attention(q, k, v, mask, sinks=sinks, return_lse=returns_lse, **options)
        return result if returns_lse else (result, None)

    for q_len, kv_len, stance in [(37, 53, "default"), (41, 47, "fail_on_recompile")]:
        more = {"q_len": q_len, "kv_len": kv_len, "return_lse": returns_lse, **options}
        case = everything(device, **more)
        with torch.compiler.set_stance(stance):
            compare(results(lambda _, *tensors: attend(*tensors), case), case)


def test_packed_sequences_train_as_one_graph(op, device):
    case = make_packed([30, 0, 41], device=device, causal=True, padding=3)
    cu = torch.tensor([0, 30, 30, 71], device=device)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(*qkv):
        rows = [t[0].transpose(0, 1) for t in qkv]
        return op.attention_varlen(*rows, cu, cu, 41, 41, True).transpose(0, 1)[None]

    compare(results(lambda _, q, k, v, *__: (attend(q, k, v), None), case), case)


def test_inductor_recomputes_a_checkpoint_with_the_same_dropout(op, device):
    q, k = torch.randn(2, 1, 2, 64, 64, device=device)
    v = torch.eye(64, device=device).repeat(1, 2, 1, 1).requires_grad_()
    attend = partial(op.attention, dropout=0.5)
    compiled = torch.compile(lambda *t: checkpoint(attend, *t, use_reentrant=False), fullgraph=True)
    weights = compiled(q, k, v)  # With the identity for v, they are the result.
    torch.testing.assert_close(torch.autograd.grad(weights, v, v.detach())[0], weights.mT)
    assert 0.4 < weights.eq(0).float().mean() < 0.6
    assert not torch.equal(compiled(q, k, v), weights)


@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_checkpointing_repeats_the_dropout(op, device, kind):
    case = everything(device)
    inputs = harness.leaves(case)
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        saved = [torch.ops.opbuild.attention_forward.default]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, saved)

    def gradients(run):
        torch.manual_seed(0)
        run(lambda *t: harness.call(op, case, *t)[0].sin(), *inputs.values()).sum().backward()
        found = [t.grad for t in inputs.values()]
        for t in inputs.values():
            t.grad = None
        return found

    wanted = gradients(lambda function, *t: function(*t))
    torch.testing.assert_close(gradients(partial(checkpoint, **options)), wanted)


def test_saved_tensors_may_come_back_with_other_strides(op, device):
    case = everything(device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        check(op, case)


@pytest.mark.parametrize("layout", ["offset", "stepped", "transposed", "padded"])
def test_the_results_gradient_may_have_any_layout(op, device, layout):
    leaves = list(harness.leaves(make_case(dtype=torch.bfloat16, device=device)).values())[:3]
    out = op.attention(*leaves)
    d_out = torch.randn_like(out)
    wanted = torch.autograd.grad(out, leaves, d_out, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(out, leaves, strided(d_out, layout)), wanted)


def test_autocast_gives_gradients_in_the_inputs_own_dtype(op, device):
    case = make_case(device=device, causal=True)
    leaves = list(harness.leaves(case).values())[:3]
    with torch.autocast(device, torch.bfloat16):
        got = torch.autograd.grad(op.attention(*leaves, causal=True).sum(), leaves)
    out = op.attention(*(t.bfloat16() for t in leaves), causal=True)
    torch.testing.assert_close(got, torch.autograd.grad(out.sum(), leaves), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("bias", [False, True])
def test_deterministic_mode_repeats_every_bit(op, device, bias):
    options = {"mask": "additive", "mask_shape": (1, 600), "mask_grad": True} if bias else {}
    case = make_case(2, 4, 600, 600, kv_heads=1, dtype=torch.bfloat16, device=device, **options)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = [results(partial(harness.call, op), case) for _ in range(4)]
    finally:
        torch.use_deterministic_algorithms(False)
    compare(first, case)
    assert_equal(others, [first] * 3)


def test_a_gradient_is_laid_out_as_its_input_is(op, device):
    case = make_case(device=device, layouts=("bhsd", "bshd", "bhsd"))
    got = results(partial(harness.call, op), case)
    assert [got[f"d{n}"].stride() for n in "qkv"] == [t.stride() for t in (case.q, case.k, case.v)]


def test_torch_func_gives_gradients_for_each_sample(op, device):
    case = make_case(device=device)

    def loss(attend, q):
        return attend(q[None], case.k[:1], case.v[:1]).square().sum()

    got, wanted = (
        torch.func.vmap(torch.func.grad(partial(loss, attend)))(case.q)
        for attend in (op.attention, reference.attention)
    )
    torch.testing.assert_close(got, wanted)


def test_a_graph_that_was_exported_for_inference_can_be_trained(op, device):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return op.attention(q, k, v, causal=True)

    case = make_case(device=device, causal=True)
    layer = torch.export.export(Layer(), (case.q, case.k, case.v)).module()
    compare(results(lambda _, q, k, v, *__: (layer(q, k, v), None), case), case)


def test_other_derivatives_are_refused_rather_than_left_out(op, device):
    q, k, v, *_ = harness.leaves(make_case(device=device)).values()
    (dq,) = torch.autograd.grad(op.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(UnsupportedError, match="no second derivative"):
        dq.sum().backward()
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        op.attention(forward_ad.make_dual(q, q), k, v)


def test_the_registered_ops_describe_their_results_truly(op, device):
    case = everything(device)
    seed = torch.ones(2, dtype=torch.int32, device=device)
    inputs = (case.q[:1], case.k, case.v, case.mask, case.sinks, seed, None, None)
    inputs += Options(left=9, dropout=0.1)
    check_op = partial(torch.library.opcheck, test_utils=("test_schema", "test_faketensor"))
    inputs = [t.nan_to_num().clone() if torch.is_tensor(t) else t for t in inputs]
    check_op(torch.ops.opbuild.attention_forward, (*inputs, True, op.backend))
    out, lse = torch.ops.opbuild.attention_forward(*inputs, True, op.backend)
    rest = (out, lse, out.clone(), None, True, True, op.backend)
    check_op(torch.ops.opbuild.attention_backward, (*inputs, *rest))


class Released:
    """Kernels as a plugin that knows no options has them."""

    def plan(self, problem):
        def run(q, k, v, mask, out):
            out.copy_(reference.attention(q, k, v, mask, problem.causal, problem.scale))

        return Kernel("plugin", run)


def test_kernels_that_know_no_options_are_never_given_one():
    op = Attention("released", Released())
    for seed in range(40):
        check(op, harness.random_case(seed, longest=40, head_dims=(8,), chance=0.15))


def test_kernels_without_a_backward_still_do_the_forward_of_training():
    op = Attention("released", Released())
    assert check(op, make_case(causal=True))[0] == ["plugin", "reference"]
    case = make_case(q_len=1, causal="lower_right", window=(99, 0))
    assert check(op, case, backward=False)[0] == ["plugin"]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_captured_step_draws_new_dropout_and_reads_new_bounds(op, device):
    x = torch.randn(300, 2, 64, dtype=torch.bfloat16, device=device)
    cu = torch.tensor([0, 100, 300], dtype=torch.int32, device=device)

    def step():
        leaf = x.detach().requires_grad_()
        out = op.attention_varlen(leaf, leaf, leaf, cu, cu, 200, 200, dropout=0.3)
        return out.detach(), *torch.autograd.grad(out, leaf, x)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for seed, ends in enumerate([(100, 300), (170, 250)]):
        cu[1:] = torch.tensor(ends)
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(captured, step(), atol=0.05, rtol=0.02)
    before = captured[0].clone()
    graph.replay()
    assert not torch.equal(captured[0], before)
