"""A decorated op under torch's compilers, transforms, modes and autocast."""

import io
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tests.authoring.op.samples import accumulate, make, norm, product, randn, stats, weigh
from tests.authoring.op.test_gradients import gradients, with_kernel_backward


class Layer(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.weight = op, torch.nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.op(x, self.weight) + 1


@pytest.mark.parametrize(
    "sample",
    [
        lambda: (make(norm), (randn(4, 3).T.detach().requires_grad_(), randn(4))),
        lambda: (with_kernel_backward(), (randn(3), randn(3))),
        lambda: (make(stats), (torch.randn(3, 4), None, 0)),
        lambda: (make(weigh), ([randn(2), randn(2)], [1.0, 2.0], [None, randn(2)])),
        lambda: (make(accumulate, mutates_args=["total"]), (torch.randn(3), torch.randn(3))),
    ],
)
def test_opcheck_passes(sample):
    op, arguments = sample()
    assert set(torch.library.opcheck(op.overload, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("autocast", [False, True])
def test_dynamic_shapes_compile_once(autocast):
    torch.compiler.reset()
    op, second = make(norm), with_kernel_backward()

    def loss(f, g, x, w):
        with torch.autocast("cpu", enabled=autocast):
            return g(f(x, w), x)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, shape in enumerate([(3, 5), (7, 6), (2, 9)]):
        x, w = randn(*shape), randn(shape[1])
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = gradients(lambda x, w: compiled(op, second, x, w), x, w)
        assert_close(found, gradients(lambda x, w: loss(norm, product, x, w), x, w))
    assert (len(op.calls), len(second.calls)) == (3, 6)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_op(strict):
    layer, file = Layer(make(norm)), io.BytesIO()
    shapes = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(layer, (torch.randn(3, 4),), dynamic_shapes=shapes, strict=strict)
    program = program.run_decompositions()
    targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert targets == [layer.op.overload, torch.ops.aten.add.Tensor] and not layer.op.calls
    torch.export.save(program, file)
    x = torch.randn(9, 4)
    assert_close(torch.export.load(file).module()(x), norm(x, layer.weight) + 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: torch.fx.symbolic_trace(layer),
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: make_fx(layer, pre_dispatch=True)(x),
        lambda layer, x: torch.jit.trace(layer, x),
    ],
)
def test_tracers_see_a_call_that_has_run_before(trace):
    layer, x = Layer(make(norm)), torch.randn(3, 4)
    layer(x), layer(x)
    traced = trace(layer, x)
    layer.op.calls.clear()
    assert_close(traced(x + 1), norm(x + 1, layer.weight) + 1)
    assert len(layer.op.calls) == 1


def test_subclasses_the_profiler_and_a_default_device_keep_their_meaning():
    class Tagged(Tensor):
        pass

    op, x = make(product), torch.randn(3)
    for _ in range(3):
        assert type(op(x.as_subclass(Tagged), x)) is Tagged and type(op(x, x)) is Tensor
    with torch.profiler.profile() as profile:
        op(x, x)
    assert op.overload.name() in [event.name for event in profile.events()]
    with torch.device("meta"):
        assert_close(op(x[:2], x[:2]), product(x[:2], x[:2]))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: func.vmap(f, (1, None)),
        lambda f: func.vmap(func.grad(lambda x, y: f(x, y).sum())),
        lambda f: lambda x, y: func.jvp(f, (x, y), (y, x)),
        func.jacrev,
    ],
    ids=["vmap", "per-sample gradients", "jvp", "jacrev"],
)
def test_transforms_give_the_bodys_result(run, transform):
    op, x, y = with_kernel_backward(), torch.randn(3, 3), torch.randn(3, 3)
    op(x, y), op(x, y)
    assert_close(run(transform(op))(x, y), transform(product)(x, y))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


def turned(x: Tensor, angles: Tensor) -> Tensor:
    return (x @ x * angles.cos()).to(x.dtype)


def error(x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(x, y, reduction="none")


LOW, HIGH = torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("body", "given", "inner"),
    [
        (linear, (HIGH, HIGH), LOW),
        (linear, (LOW, HIGH), LOW),
        (product, (LOW, LOW), LOW),
        (product, (LOW, HIGH), HIGH),
        (turned, (LOW, HIGH), HIGH),
        (error, (LOW, LOW), HIGH),
    ],
)
def test_autocast_gives_the_kernel_one_dtype_and_the_caller_the_bodys(run, body, given, inner):
    def under_autocast(function, *inputs):
        with torch.autocast("cpu", LOW):
            return function(*inputs)

    op, inputs = make(body), [randn(4, 4, dtype=dtype) for dtype in given]
    outs = run(lambda *x: under_autocast(op, *x))(*inputs), under_autocast(body, *inputs)
    found, wanted = ((out, *torch.autograd.grad(out.sum(), inputs)) for out in outs)
    assert_close(found, wanted, atol=0.06, rtol=0.03)
    assert [x.dtype for x in op.calls.pop()] == [inner, inner]


def test_an_op_may_opt_out_of_autocast():
    op, x = make(linear, autocast=False), torch.randn(2, 2)
    with torch.autocast("cpu"):
        assert op(x, x).dtype == torch.float32


def test_an_edited_helper_is_not_served_from_the_compilers_cache(tmp_path):
    program = """if True:
        import torch, opbuild
        from torch._dynamo.utils import counters

        for operand in "w", "w", "w.T":
            exec(f"def helper(x, w): return x @ {operand}")

            @opbuild.op("cached::scale")
            def scale(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
                return helper(x, w)

            torch.compiler.reset()
            x, w = torch.ones(2, 2, requires_grad=True), torch.tensor([[1.0, 1], [2, 0]])
            torch.compile(scale, fullgraph=True)(x, w).sum().backward()
            print(x.grad[0, 0].item(), counters["aot_autograd"]["autograd_cache_hit"])
    """
    variables = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert said.splitlines() == ["2.0 0", "2.0 1", "3.0 1"]


@pytest.mark.gpu
def test_inductor_keeps_writes_layouts_and_gradients_right():
    def model(add, multiply, x, y):
        packed = x.detach().T * 2
        add(packed[:2], packed[2:])
        add(packed[0], packed[0])
        return multiply(x.T + 1, y) * packed

    add = make(accumulate, device="cuda", mutates_args=["total"])
    multiply = with_kernel_backward(device="cuda")
    compiled = torch.compile(model, fullgraph=True)
    x, y = randn(5, 4, device="cuda"), randn(4, 5, device="cuda")
    found = gradients(lambda x, y: compiled(add, multiply, x, y), x, y)
    assert_close(found, gradients(lambda x, y: model(accumulate, product, x, y), x, y))
    assert (len(add.calls), len(multiply.calls)) == (1, 2)
