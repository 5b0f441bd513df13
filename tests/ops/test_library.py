"""What the built-in fronts share: `operator`, and finding a front again."""

import copy
import inspect
import pickle
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import opbuild
from opbuild.errors import InputError, UnsupportedError
from opbuild.ops.attention import Attention
from opbuild.ops.library import Op, operator


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


def check_pad(call):
    if call.x.dim() != 1:
        raise InputError("x must be a vector.")
    return call._replace(by=(call.by, call.by)) if isinstance(call.by, int) else None


class Front(Op):
    @operator("test_pad", check=check_pad, types={"by": "SymInt[]"})
    def pad(
        self, x: Tensor, by: int | tuple[int, int] = 1, *, affine: Affine | None = None
    ) -> Tensor:
        """Pads."""
        return torch.nn.functional.pad(x if affine is None else x * affine.weight, by)

    @operator("test_fill", mutates_args=["out"], has_kernel=False, fake=lambda call: None)
    def fill(self, out: Tensor, value: float) -> None:
        out.fill_(value)


class Kernels:
    def __init__(self):
        self.calls = []

    def pad(self, call):
        self.calls.append(call)
        return NotImplemented if call.affine else call.x.new_full((len(call.x) + sum(call.by),), 7)


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


def test_an_operator_keeps_its_signature():
    assert Front.pad.__doc__ == "Pads."
    parameters = inspect.signature(Front.pad).parameters
    assert [str(p.replace(annotation=p.empty)) for p in parameters.values()] == [
        *("self", "x", "by=1", "affine=None")
    ]
    assert parameters["affine"].kind is inspect.Parameter.KEYWORD_ONLY


def test_a_kernel_gets_the_checked_call(run):
    front = Front("test", Kernels())
    assert run(lambda x: front.pad(x, 2))(torch.ones(1)).tolist() == [7] * 5
    assert [call.by for call in front.kernels.calls] == [(2, 2)]
    with pytest.raises(InputError, match="vector"):
        front.pad(torch.ones(1, 1))


def test_the_body_serves_what_the_kernels_do_not(run):
    front, x = Front("test", Kernels()), torch.full((1,), 3.0)
    assert run(lambda x: front.pad(x, affine=Affine(x)))(x).tolist() == [0, 9, 0]
    assert isinstance(front.kernels.calls.pop().affine, Affine)
    assert run(front.pad)(torch.ones(0)).tolist() == [0, 0]
    assert run(Front("bare", None).pad)(x).tolist() == [0, 3, 0]
    run(front.fill)(x, 5.0)
    assert x.tolist() == [5]


def test_backward_through_a_records_tensor_is_refused():
    weight = torch.ones(1, requires_grad=True)
    out = Front("test", Kernels()).pad(torch.ones(1), affine=Affine(weight))
    with pytest.raises(UnsupportedError, match="inference only"):
        out.sum().backward()


def test_a_namesake_does_not_replace_a_front():
    ours = opbuild.load_op("attention", portable=True)
    type("Attention", (Op,), {})("portable", None)
    assert Attention.of("portable") is ours


def test_a_module_that_holds_a_front_is_copied_and_opens_in_a_fresh_process(tmp_path):
    layer, q = torch.nn.Module(), torch.randn(1, 1, 4, 8)
    layer.op = opbuild.load_op("attention", device="cpu")
    expected = layer.op.attention(q, q, q)
    assert copy.deepcopy(layer).op is layer.op
    assert torch.equal(pickle.loads(pickle.dumps(layer)).op.attention(q, q, q), expected)
    torch.save((layer, q, expected), tmp_path / "layer.pt")
    program = (
        "import torch; layer, q, expected = torch.load('layer.pt', weights_only=False);"
        "assert torch.allclose(layer.op.attention(q.requires_grad_(), q, q), expected)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_front_that_no_builder_loaded_is_found_after_unpickling():
    twin = pickle.loads(pickle.dumps(Front("by hand", Kernels())))
    assert Front.of("by hand") is twin
