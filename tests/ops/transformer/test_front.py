"""What the front refuses, and how it meets autograd, autocast and torch.compile."""

import pickle

import pytest
import torch

import opbuild
from opbuild.errors import InputError
from opbuild.ops.transformer import Linear, Norm
from tests.ops.spatial.exact import Draw
from tests.ops.transformer.exact import angles, check

X, W, V = torch.zeros(2, 5, 16), torch.zeros(32, 16), torch.zeros(16)
OTHER = torch.zeros(2, 6, 16)

REFUSED = {
    "x must be a tensor": [Norm(None)],
    "sparse or nested": [Norm(X.to_sparse())],
    "fp16, bf16 or fp32": [Norm(X.double())],
    r"x must be \[batch, length, width\]": [Norm(W)],
    r"scale must be \[2 or 1, 5 or 1, 16\]": [Norm(X, X[:, 0])],
    "shift must be torch.float32": [Norm(X, shift=X.half())],
    r"weight must be \[16\]": [Norm(X, weight=V[:8])],
    "on cpu, not .* on meta": [Norm(X), Norm(X.to("meta"))],
    "eps must be": [Norm(X, eps=None)],
    r"weight must be \[any, 32\]": [Linear(X, W, tail=X)],
    r"bias must be \[32\]": [Linear(X, W, V)],
    "needs a weight": [Linear(X, None, V)],
    "one epilogue": [Linear(X, gelu=True, residual=X)],
    r"residual must be \[2, 5, 32\]": [Linear(X, W, residual=X)],
    "does not divide": [Linear(X, norm=V[:5])],
    r"rotary must be \[5, head size": [Linear(X, rotary=torch.zeros(6, 4, 2))],
    "list of op.Linear": [Linear(X), Norm(X)],
    "elements that share memory": [Norm(X, out=V.expand(2, 5, 16))],
    "out of layer 0 overlaps": [Linear(X, W[:16], out=X)],
    "out of layer 1 overlaps": [Norm(X), Norm(X, out=X)],
    "overlaps another": [Norm(OTHER[:, 1:], out=OTHER[:, :5])],
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_call_is_refused_with_its_cause(message):
    op, layers = opbuild.load_op("diffusion_transformer", portable=True), REFUSED[message]
    with pytest.raises(InputError, match=message):
        (op.norms if isinstance(layers[0], Norm) else op.linears)(layers)


def test_a_call_like_an_accepted_one_is_still_checked(op, device):
    x, other = torch.zeros(2, 1, 6, 16, device=device).unbind()
    op.norms([Norm(x[:, :3], out=x[:, 3:])])
    with pytest.raises(InputError, match="overlaps"):
        op.norms([Norm(x[:, :3], out=x[:, 2:5])])
    x, other = x.clone(), other.clone()
    op.norms([Norm(x[:, :3], out=other[:, 2:5])])
    with pytest.raises(InputError, match="overlaps"):
        op.norms([Norm(x[:, :3], out=x[:, 2:5])])
    op.norms([Norm(x)])
    assert op.norms([Norm(x.clone().requires_grad_())])[0].requires_grad
    x.untyped_storage().resize_(16)
    with pytest.raises(InputError, match="freed or shrunk"):
        op.norms([Norm(x)])


def test_empty_calls_and_empty_streams(op, device):
    draw = Draw(device, torch.float32)
    x, weight = draw(2, 0, 16), draw(32, 16)
    assert op.norms([]) == op.linears([]) == op.modulations(weight, []) == []
    assert op.norms([Norm(x)])[0].shape == (2, 0, 16)
    layer = Linear(x, weight, norm=weight[0], rotary=angles(draw, 0, 16))
    assert op.linears([layer])[0].shape == (2, 0, 32)


def test_a_result_is_never_its_input(op, device):
    x = torch.ones(1, 2, 8, device=device)
    op.linears([Linear(x)])[0].zero_()
    assert x.all()


def test_gradients_flow_through_the_reference(op, device):
    x = torch.randn(2, 3, 16, device=device, requires_grad=True)
    op.linears([Linear(op.norms([Norm(x)])[0], gelu=True)])[0].sum().backward()
    stock = torch.nn.functional.gelu(torch.layer_norm(x, [16], eps=1e-6), approximate="tanh")
    torch.testing.assert_close(x.grad, torch.autograd.grad(stock.sum(), x)[0])


def test_autograd_notices_that_a_saved_tensor_was_written(op, device):
    x, out = torch.ones(2, 1, 2, 8, device=device)
    product = torch.ones_like(x, requires_grad=True) * out
    op.norms([Norm(x, out=out)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_autocast_and_inference_mode_change_nothing(op, device):
    draw = Draw(device, torch.float32)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        check(op, [Linear(draw(1, 4, 16), draw(8, 16), gelu=True, out=draw(1, 4, 8))])


def test_a_call_compiles_into_one_graph_and_a_loaded_op_pickles(device):
    op = pickle.loads(pickle.dumps(opbuild.load_op("diffusion_transformer")))
    draw = Draw(device, torch.float32)

    def block(x, weight):
        (normed,) = op.norms([op.Norm(x, x[:, :1])])
        return op.linears([op.Linear(normed, weight, gate=x[:, :1], residual=x)])[0]

    arguments = draw(2, 5, 16), draw(16, 16)
    compiled = torch.compile(block, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), block(*arguments), atol=1e-4, rtol=1e-4)
