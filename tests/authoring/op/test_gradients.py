"""A decorated op under autograd."""

import weakref

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opbuild.errors import InputError, KernelError, UnsupportedError
from tests.authoring.op.samples import accumulate, make, norm, product, randn, stats, weigh


def gradients(loss, *inputs):
    return torch.autograd.grad(loss(*inputs).sum(), inputs, materialize_grads=True)


def with_kernel_backward(scale=1, **options):
    def both(grad, x, y):
        assert grad.is_contiguous() and x.is_contiguous()
        return scale * grad * x.cos() * y, grad * x.sin()

    op = make(product, exports={"both": both}, **options)
    op.backward(lambda grad, x, y, *, kernels: kernels.both(grad, x, y))
    return op


@pytest.mark.parametrize(
    ("body", "use"),
    [
        (norm, lambda f, x, w: f(x, w)),
        (product, lambda f, x, w: f(x.T, x.T)),
        (product, lambda f, x, w: f(x, x * w).mul_(2)),
        (product, lambda f, x, w: f(x.detach(), w)),
        (stats, lambda f, x, w: f(x, w)[0]),
        (weigh, lambda f, x, w: sum(f([x, x], [2.0, 3.0], [None, w]))),
    ],
    ids=["plain", "one tensor twice", "related", "frozen", "unused results", "lists"],
)
def test_the_gradient_is_the_bodys(run, body, use):
    op, x, w = make(body), randn(3, 4), randn(4)
    found = gradients(run(lambda x, w: use(op, x, w)), x, w)
    assert_close(found, gradients(lambda x, w: use(body, x, w), x, w))
    assert len(op.calls) == 1


def test_a_body_may_read_values_that_decide_no_shape(run):
    def masked(x: Tensor, scale: Tensor) -> Tensor:
        return x[x > 0].square().sum() * scale.item()

    op, x, scale = make(masked), randn(6), torch.tensor(3.0)
    assert_close(gradients(run(lambda x: op(x, scale)), x)[0], 6 * x.relu())


def test_second_derivatives_and_forward_mode_are_right():
    x, y = randn(3, dtype=torch.float64), randn(3, dtype=torch.float64)
    for op in (make(product), with_kernel_backward()):
        assert torch.autograd.gradcheck(op, (x, y), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(op, (x, y))
        assert torch.autograd.gradgradcheck(lambda x, op=op: op(x, x * 2), (x,))


def test_a_backward_calls_the_other_exports(run):
    op, x, y = with_kernel_backward(), randn(3, 4), randn(4, 3)
    found = gradients(run(lambda x, y: op(x.T, y)), x, y)
    assert_close(found, gradients(lambda x, y: product(x.T, y), x, y))
    assert [len(call) for call in op.calls] == [2, 3]


def test_a_backward_of_kernels_leaves_other_devices_and_empty_tensors_to_the_body(run):
    for op, size in [(with_kernel_backward(device="cuda"), 3), (with_kernel_backward(), 0)]:
        x, y = randn(size), randn(size)
        assert_close(gradients(run(op), x, y), gradients(product, x, y))
        assert not op.calls


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_backward_in_pytorch_serves_with_or_without_a_kernel(run, device):
    op, x, y = make(product, device=device), randn(2), torch.ones(2)
    op.backward("cuda")(lambda grad, x, y: (None, None))

    @op.backward
    def _(grad, x, y, *, result, needed):
        assert needed == {"x"}
        return grad * result, None

    assert_close(gradients(run(lambda x: op(x, y)), x)[0], x.sin())


def test_a_backward_given_later_reaches_a_compiled_caller(run):
    op, x = make(product), randn(2)
    call = run(lambda x: op(x, x))
    gradients(call, x)
    op.backward(lambda grad, x, y, *, kernels: (grad, grad))
    assert gradients(call, x)[0].tolist() == [2, 2]


def test_a_backward_of_several_results_and_of_lists(run):
    op, listed, x, w = make(stats), make(weigh), randn(3, 4), randn(4)
    op.backward(lambda a, b, c, x, bias, dim, *, kernels: (a[:, None] + b, None, None))
    assert_close(gradients(run(lambda x: op(x)[0]), x)[0], torch.ones(3, 4))
    listed.backward(lambda grads, xs, weights, extras, *, kernels: (grads, [None, grads[1] * 5]))
    found = gradients(run(lambda x, w: listed([x, w], [1.0, 1.0], [None, w])[1]), x, w)
    assert_close(found, (torch.zeros(3, 4), torch.full((4,), 6.0)))


@pytest.mark.parametrize("given", [False, True], ids=["the body's", "a given backward"])
def test_a_result_may_be_none(run, given):
    def maybe(x: Tensor, both: bool) -> tuple[Tensor | None, Tensor]:
        return x * 3 if both else None, x * 2

    op, x = make(maybe), randn(2)
    if given:
        op.backward(lambda a, b, x, both, *, kernels, result: b * 2 + (0 if a is None else a * 3))
    for both in (False, True):
        first, second = run(op)(x, both)
        assert (first is not None) == both
        (grad,) = torch.autograd.grad((second + first if both else second).sum(), x)
        assert grad.tolist() == [2 + 3 * both] * 2


def test_a_wrong_backward_says_why():
    op, x = make(product), randn(2, 2)
    for wrong in (lambda ctx, grad: None, lambda grad, x, y, kernels=None: None):
        with pytest.raises(InputError, match=r"must take \(grad, x, y\)"):
            op.backward(wrong)
    for returned, said in [(x, "for each of x, y"), ((x, x[0]), r"gave y.* of shape \[2\]")]:
        op.backward(lambda grad, x, y, returned=returned: returned)
        with pytest.raises(KernelError, match=said):
            gradients(op, x, x)
    with pytest.raises(UnsupportedError, match="writes to its arguments"):
        make(accumulate, mutates_args=["total"]).backward(lambda total, x: None)


def test_a_write_is_differentiated(run):
    def loss(function, x):
        function(total := torch.ones(3), x)
        return total

    op, x = make(accumulate, mutates_args=["total"]), randn(3)
    assert_close(gradients(run(lambda x: loss(op, x)), x)[0], 1 + 2 * x)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        op(x, torch.ones(3))
    with torch.no_grad():
        op(x, torch.ones(3))
    assert len(op.calls) == 1


def test_an_argument_changed_before_backward_is_an_error():
    x, y = randn(2), torch.ones(2)
    out = make(product)(x, y)
    y.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_checkpointing_frees_the_arguments():
    op, x, kept = make(product), randn(3), []

    def block(x: Tensor):
        kept.append(weakref.ref(hidden := x * 2))
        return op(hidden, x)

    out = checkpoint(block, x, use_reentrant=False)
    op.calls.clear()
    assert kept[0]() is None
    assert_close(torch.autograd.grad(out.sum(), x), gradients(lambda x: product(x * 2, x), x))


def test_check_passes_a_right_op_and_changes_nothing():
    x, total = torch.randn(3, 4), torch.ones(3, 4)
    with torch.inference_mode():
        with_kernel_backward().check(x.T.clone(), y=x.T)
    make(stats).check(x, dim=0)
    make(accumulate, mutates_args=["total"]).check(total, x)
    assert total.eq(1).all() and not x.requires_grad


def test_check_allows_for_rounding_and_no_more():
    def total(x: Tensor) -> Tensor:
        return x[0] + x[1] - x[2]

    x = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    better = make(total, lambda x: total(x.float()).bfloat16())
    better.check(x)
    with pytest.raises(AssertionError):
        better.check(x, atol=0)
    with pytest.raises(AssertionError):
        make(total, lambda x: total(x) * 1.05).check(x)


@pytest.mark.parametrize(
    ("faulty", "said"),
    [
        (lambda: make(product, lambda x, y: x.cos() * y), "its result"),
        (lambda: make(product, lambda x, y: product(x, y) + 0 * y.zero_()), "y, which it only"),
        (lambda: make(accumulate, lambda *_: None, mutates_args=["total"]), "the argument total"),
        (lambda: with_kernel_backward(scale=1.01), "the gradient of x"),
    ],
)
def test_check_names_what_differs(faulty, said):
    with pytest.raises(KernelError, match=f"on cpu differs from its reference in {said}"):
        faulty().check(torch.randn(8), torch.randn(8))


def test_there_is_nothing_to_compare_without_a_kernel():
    op, x = make(product, device="cuda"), torch.ones(2)
    for compare in (op.check, op.benchmark):
        with pytest.raises(UnsupportedError, match="no kernel for cpu"):
            compare(x, x)


def test_benchmark_times_both_and_changes_nothing():
    op, total = make(accumulate, mutates_args=["total"]), torch.ones(2)
    timing = op.benchmark(total, x=torch.ones(2))
    assert timing.speedup == timing.reference / timing.kernel and "kernel" in str(timing)
    assert len(op.calls) > 10 and total.tolist() == [1, 1]
