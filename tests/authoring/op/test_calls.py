"""Defining a decorated op, and calling it."""

import copy
import inspect
import pickle
import pydoc
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, Optional

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import opbuild
from opbuild.errors import ArgumentTypeError, InputError, KernelError, UnsupportedError
from opbuild.ops.overlap import in_memory
from tests.authoring.op.samples import accumulate, make, norm, offering, product, stats, weigh


def test_the_schema_is_what_torch_would_infer():
    def every(
        x: Tensor,
        out: Tensor,
        xs: Sequence[Tensor],
        some: list[Tensor | None],
        dtype: torch.dtype,
        device: torch.device,
        sizes: list[int] | None = None,
        bias: Optional[Tensor] = None,  # noqa: UP045
        mode: str = "mean",
        flag: bool = True,
        eps: float = 1e-6,
    ) -> tuple[Tensor, Tensor]: ...

    wanted = torch.library.infer_schema(every, mutates_args=["out"])
    assert repr(make(every, mutates_args=["out"])).endswith(f"::every{wanted}>")


def test_it_looks_like_its_function():
    op = make(norm)
    assert (op.__name__, op.__doc__, op.reference) == ("norm", "Normalises rows.", norm)
    assert inspect.signature(op) == inspect.signature(norm)
    assert "Normalises rows." in pydoc.render_doc(op)
    with pytest.raises(TypeError, match=r"norm.*missing 1 required positional argument: 'weight'"):
        op(torch.ones(2))


def test_keywords_defaults_tuples_and_literals(run):
    def spread(
        x: Tensor,
        /,
        more: tuple[int, ...] = (2,),
        *,
        by: Tensor,
        how: Literal["add", "mul"] = "add",
        limit: float = float("inf"),
    ) -> Tensor:
        return getattr(x, how)(by).clamp(max=limit).expand(more + tuple(x.shape)).contiguous()

    op = make(spread, lambda x, more, by, how, limit: spread(x, tuple(more), by=by, how=how))
    x = torch.full((1,), 3.0)
    assert run(lambda x: op(x, by=x))(x).tolist() == [[6], [6]]
    assert run(lambda x: op(x, (1, 1), how="mul", by=x))(x).tolist() == [[[9]]]
    assert len(op.calls) == 2


def unannotated(x) -> Tensor: ...
def starred(*xs: Tensor) -> Tensor: ...
def mapping(x: dict[str, Tensor]) -> Tensor: ...
def counted(x: Tensor) -> int: ...
def unknown(x: "Missing") -> Tensor: ...  # noqa: F821


@pytest.mark.parametrize(
    ("body", "options", "said"),
    [
        (unannotated, {}, "x has no annotation"),
        (starred, {}, r"cannot take \*xs"),
        (mapping, {}, "cannot take x: dict"),
        (counted, {}, "annotate the result"),
        (unknown, {}, "Missing"),
        (accumulate, {}, "returns nothing and writes nothing"),
        (accumulate, {"mutates_args": ["totl"]}, "'totl' cannot be written"),
        (norm, {"gpu": "norm.cu"}, "'gpu' is no device type"),
        (norm, {"mutates": ["x"]}, "The options are"),
        (norm, {"cuda": []}, "Pass a path"),
    ],
)
def test_a_wrong_definition_says_why(body, options, said):
    with pytest.raises(InputError, match=said):
        make(body, **options)


def test_a_wrong_or_taken_name_says_why():
    for name in ("norm", "a::b::c", norm):
        with pytest.raises(InputError, match="cannot name an op"):
            opbuild.op(name)
    with pytest.raises(InputError, match="another library"):
        opbuild.op("aten::relu")(norm)


def test_wrong_arguments_never_reach_the_kernel(caplog):
    op, x = make(norm), torch.ones(2, 4)
    op(x, x[0])
    for arguments, error, said in [
        ((x, [1.0]), ArgumentTypeError, "weight must be a tensor"),
        ((None, x[0]), ArgumentTypeError, "x must be a tensor, and is None"),
        ((x, x[0], "small"), ArgumentTypeError, "eps must be a float"),
        ((x, x[0].to("meta")), InputError, "x is on cpu and weight is on meta"),
        ((x.to_sparse(), x[0]), InputError, "x is sparse"),
        ((x, torch.ones(5)), RuntimeError, "normalized_shape"),
    ]:
        with pytest.raises(error, match=said):
            op(*arguments)
    assert len(op.calls) == 1 and not caplog.records


def test_the_kernel_gets_dense_values_unless_it_asks_for_strides(run):
    op, strided = make(product), make(product, strided=True)
    x = torch.randn(3, 4)
    for y in (x.T.contiguous().T, x[:1].expand(3, 4), (x * 1j).conj().imag, (x * 1j).conj()):
        for _ in range(2):
            assert_close(op(x, y), product(x, y))
            given = op.calls.pop()[1]
            assert given.is_contiguous() and not given.is_neg() and not given.is_conj()
    assert run(op)(x.T, x.T).stride() == (3, 1)
    assert run(strided)(x.T, x.T).stride() == strided.calls.pop()[0].stride() == (1, 4)


def test_the_body_serves_other_devices_and_empty_tensors(run):
    op, x = make(product, device="cuda"), torch.randn(3, 4)
    assert_close(run(op)(x.T, x.T), product(x.T, x.T).contiguous(), check_stride=True)
    op = make(product)
    assert run(op)(x[:0], x[:0]).shape == (0, 4)
    assert op(x.to("meta"), x.to("meta")).is_meta and not op.calls


def test_a_result_never_shares_memory_with_an_argument(run):
    def same(x: Tensor) -> Tensor:
        return x.float()

    x = torch.ones(2)
    for op in (make(same, device="cuda"), make(same, torch.clone)):
        run(op)(x).zero_()
        assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda x: x[:1].clone(), r"wrong shape: it has \[1, 4\].* has \[3, 4\]"),
        (lambda x: x.double(), "wrong dtype: it has torch.float64.* has torch.float32"),
        (lambda x: x.T.contiguous().T, r"wrong layout: it has strides \(1, 3\).* \(4, 1\)"),
        (
            lambda x: (x + 1, x + 1),
            r"returned \(a tensor, a tensor\), and the reference returns a tensor",
        ),
        (lambda x: None, "returned None"),
        (lambda x: x.to("meta"), "returned a tensor on meta"),
        (lambda x: x, "returned memory of an argument"),
    ],
)
def test_a_result_unlike_the_references_is_an_error(run, spoil, said):
    op, x = make(product, lambda x, y: spoil(x)), torch.ones(3, 4)
    for _ in range(2):
        with pytest.raises(KernelError, match=f"product: the cpu kernel .*{said}"):
            run(op)(x, x)


def test_a_call_that_differs_from_an_earlier_one_in_any_way_is_not_taken_for_it():
    def square(x: Tensor, y: Tensor) -> Tensor:
        return x @ y

    op, x, y = make(square), torch.randn(2, 2), torch.randn(2, 2)
    for other in (torch._neg_view(y), y.T, y[:, :1], y.clone().requires_grad_()):
        op(x, y), op(x, y)
        out = op(x, other)
        assert_close(out, x @ other)
        given = op.calls.pop()[1]
        assert given.is_contiguous() and not given.is_neg()
        assert out.requires_grad == other.requires_grad
    with torch.autocast("cpu"):
        assert op(x, y).dtype == torch.bfloat16
    assert op(x, y).dtype == torch.float32
    with pytest.raises(RuntimeError, match="dtype"):
        op(x, y.double())
    op.calls.clear()
    for other in (y[:1], y.to("meta"), y.to_sparse()):
        with pytest.raises(RuntimeError):
            op(x, other)
    assert not op.calls


def test_every_call_is_checked():
    results = iter([torch.ones(2), torch.ones(2), torch.ones(3)])
    op, x = make(product, lambda x, y: next(results)), torch.ones(2)
    op(x, x), op(x, x)
    with pytest.raises(KernelError, match="wrong shape"):
        op(x, x)


def test_a_float_needs_no_new_rehearsal_unless_it_changes_a_shape():
    seen = []

    def stretch(x: Tensor, by: float) -> Tensor:
        seen.append(by)
        return x.repeat(int(by))

    op = make(stretch, lambda x, by: x.repeat(int(by)))
    assert [len(op(torch.ones(1), by)) for by in (1.0, 1.5, 2.0)] == [1, 1, 2]
    assert seen == [1.0, 2.0]


@pytest.mark.parametrize("options", [{}, {"strided": True}], ids=["dense", "strided"])
def test_ever_new_sizes_stop_costing_rehearsals_and_are_still_checked(options):
    seen, spoiled = [], 57

    def pairs(x: Tensor, weight: Tensor, skip: int) -> tuple[Tensor, Tensor]:
        seen.append(x)
        if x.size(0) > 500:
            raise ValueError("too long")
        return norm(x, weight)[skip:], x.new_zeros(x.size(0) // 2, 3).T

    def kernel(x, weight, skip):
        return x.new_empty(len(x) - skip + (len(x) == spoiled), 8), x.new_empty(len(x) // 2, 3).T

    op, weight = make(pairs, kernel, **options), torch.ones(8)
    for rows in range(30, spoiled):
        with torch.autocast("cpu"):
            op(torch.ones(rows, 8), weight, rows - 20)
    assert len(seen) <= 9
    for arguments, error, said in [
        ((torch.ones(spoiled, 8), weight, 11), KernelError, "wrong shape"),
        ((torch.ones(501, 8), weight, 11), ValueError, "too long"),
        ((torch.ones(60, 8), torch.ones(9), 11), RuntimeError, "normalized_shape"),
    ]:
        with pytest.raises(error, match=said):
            op(*arguments)


def test_a_body_that_is_tied_to_its_sizes_gets_no_wrong_formula():
    def repeated(x: Tensor) -> Tensor:
        return torch.cat([x for _ in range(len(x) % 3 + 1)])

    op = make(repeated)
    assert [len(op(torch.ones(n))) for n in range(2, 16)] == [n * (n % 3 + 1) for n in range(2, 16)]


def test_a_body_that_reads_values_works_and_traces_with_a_fake():
    def positive(x: Tensor) -> Tensor:
        return torch.tensor([value for value in x.tolist() if value > 0])

    op = make(positive)
    assert [len(op(torch.tensor(x))) for x in ([1.0, -1.0], [1.0, 1.0])] == [1, 2]
    op.fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor([3.0, -1.0])).tolist() == [3]


def test_a_body_that_cannot_be_a_reference_is_refused():
    def noisy(x: Tensor) -> Tensor:
        return torch.dropout(x, 0.5, train=True)

    def sly(x: Tensor) -> Tensor:
        return x[0].add_(1) * 2

    def mislabelled(x: Tensor) -> Tensor:
        return x + 1, x + 2

    def attend(x: Tensor) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(x, x, x).contiguous()

    def closed(x: Tensor) -> Tensor:
        return x * weight

    x, weight = torch.zeros(1, 1, 2, 8), torch.nn.Parameter(torch.ones(8))
    with pytest.raises(InputError, match="reads a parameter that is not one of its arguments"):
        make(closed)(x)
    with pytest.raises(UnsupportedError, match="draws random numbers"):
        make(noisy)(x)
    with pytest.raises(InputError, match=r'writes to x.*mutates_args=\["x"\]'):
        make(sly)(x)
    with pytest.raises(InputError, match="annotated to return Tensor"):
        make(mislabelled)(x)
    assert not make(attend)(x).any()


def test_several_results_optional_tensors_and_lists(run):
    x, bias = torch.randn(3, 4), torch.randn(4)
    op, listed = make(stats), make(weigh)
    for arguments in [(x,), (x, bias), (x, None, 0), (x,)]:
        assert_close(run(op)(*arguments), stats(*arguments))
    arguments = [x, x.T], [2.0, 3.0], [bias, None]
    assert_close(run(listed)(*arguments), weigh(*arguments))
    assert (len(op.calls), len(listed.calls)) == (4, 1)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(
    ("views", "by_kernel"),
    [
        (lambda m: (m[0], m[1]), True),
        (lambda m: (m[:, :2], m[:, 2:]), True),
        (lambda m: (m[0], m[0]), False),
        (lambda m: (m[:, 0], m[:, 0]), False),
    ],
    ids=["rows", "columns", "the same", "the same column"],
)
def test_a_write_means_what_the_body_does(run, views, by_kernel, strided):
    op = make(accumulate, mutates_args=["total"], strided=strided)
    found = torch.randn(4, 4)
    wanted = found.clone()
    run(lambda m: op(*views(m)))(found)
    accumulate(*views(wanted))
    assert_close(found, wanted)
    assert bool(op.calls) == by_kernel


def test_overlap_is_seen_in_inference_mode_and_with_dynamic_shapes():
    op, found, wanted = make(accumulate, mutates_args=["total"]), torch.ones(3, 6), torch.ones(3, 6)

    def both(function, m):
        function(m[:, :3], m[:, 3:])
        function(m[1], m[1])

    both(accumulate, wanted)
    with torch.inference_mode():
        torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")(op, found)
    assert torch.equal(found, wanted) and len(op.calls) == 1


def test_autograd_notices_a_write_that_the_kernel_hides():
    op = make(accumulate, lambda total, x: total.numpy().fill(7), mutates_args="total")
    saved = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * saved).sum()
    op(saved, torch.ones(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_overlap_is_missed():
    rng, memory = random.Random(0), torch.arange(400)

    def view():
        rank = rng.randint(0, 3)
        sizes, strides = (
            [rng.choice(c) for _ in range(rank)] for c in ([1, 2, 3], [0, 1, 2, 6, 12])
        )
        return memory.as_strided(sizes, strides, rng.randint(0, 12))

    apart = 0
    for _ in range(3000):
        a, b = view(), view()
        if not in_memory(a, b):
            apart += 1
            assert not set(a.flatten().tolist()) & set(b.flatten().tolist())
    assert apart > 1000


def test_a_definition_that_is_run_again_reaches_old_holders_and_compiled_callers():
    def cell(factor, annotation=""):
        scope = {"opbuild": opbuild, "Tensor": Tensor, "__name__": "__main__"}
        scope["kernels"] = offering(scale=lambda x, *_: x * factor)
        source = f"def scale(x: Tensor{annotation}) -> Tensor: return x * {factor}"
        exec(f"@opbuild.op('notebook::scale', cpu=kernels)\n{source}", scope)
        return scope["scale"]

    held = cell(2)
    compiled = torch.compile(lambda x: held(x), fullgraph=True, backend="aot_eager")
    for factor, annotation in [(2, ""), (3, ""), (4, ", unused: int = 0")]:
        assert cell(factor, annotation) is held
        for call in (held, compiled):
            x = torch.ones((), requires_grad=True)
            (y := call(x)).backward()
            assert (y.item(), x.grad.item()) == (factor, factor)


def test_an_op_whose_name_another_function_took_raises():
    first = opbuild.op("twice::named")(product)
    opbuild.op("twice::named")(norm)
    with pytest.raises(UnsupportedError, match=r"product is no longer .*norm took that name"):
        first(torch.ones(1), torch.ones(1))


def test_threads_that_meet_new_shapes_leave_torch_compile_working():
    def slow(x: Tensor) -> Tensor:
        time.sleep(0.05 * len(x))
        return x + 1

    op, graphs = make(slow, lambda x: x + 1), []
    with ThreadPoolExecutor(3) as pool:
        assert [*map(len, pool.map(op, map(torch.ones, (1, 2, 3))))] == [1, 2, 3]
    torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)(
        torch.ones(1)
    )
    assert graphs


def test_a_module_that_holds_an_op_is_copied_and_pickled():
    layer = torch.nn.Module()
    layer.op = make(product)
    assert copy.deepcopy(layer).op is pickle.loads(pickle.dumps(layer)).op is layer.op
