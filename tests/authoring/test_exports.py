"""What an exported function can take, return and say about itself."""

import gc
import inspect
import pydoc
import random
import re
import subprocess
import sys
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode

import opbuild
from opbuild import _binding
from opbuild.authoring.exports import describe, exports_of
from opbuild.errors import ArgumentTypeError, BuildError, CompileError, InputError, KernelError
from tests import ROOT

SOURCE = r"""
#include <opbuild/float8.h>
#include <array>
#include <complex>
using namespace opbuild;

NewTensor scale(Tensor x, double by, std::optional<double> shift, bool negate) {
  auto out = empty(x.sizes(), x.dtype());
  dispatch<float, Half, BFloat16>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    for (int64_t i = 0; i < x.numel(); ++i) {
      out.data<T>()[i] = x.data<T>()[i] * (negate ? -by : by);
      if (shift) out.data<T>()[i] += *shift;
    }
  });
  return out;
}
OPBUILD_EXPORT(scale, "x, /, by=2.0, shift=None, *, negate=False", "Multiplies x.\n\nIn 100% C++.");

NewTensor like(Tensor x) { return empty_like(x); }
NewTensor make(std::vector<int64_t> sizes, DType dtype) { return empty(sizes, dtype); }
OPBUILD_EXPORT(make, "sizes=(2, 3), dtype=torch.float16");
std::tuple<NewTensor, Tensor, int, std::optional<NewTensor>> several(Tensor x) {
  return {empty({x.size(0), 4}, DType::Int64), empty({}, x.dtype()), 7, std::nullopt};
}
std::vector<NewTensor> many(int count, bool fail) {
  std::vector<NewTensor> all;
  for (int i = 0; i < count; ++i) all.push_back(empty({i}, DType::Float32));
  OPBUILD_CHECK(!fail, "as asked.");
  return all;
}
MutableTensor fill(MutableTensor x, const std::vector<MutableTensor>& more,
                   std::optional<MutableTensor> last, std::optional<Tensor>) {
  x.data<float>()[0] = 100;
  for (const auto& tensor : more) tensor.data<float>()[0] = 100;
  if (last) last->data<float>()[0] = 100;
  return x;
}
OPBUILD_EXPORT(fill, "x, more=(), last=None, read=None");
template <class T, int>
T same(T value) { return value; }
using Nested = std::vector<std::pair<std::string, std::optional<std::array<double, 2>>>>;
OPBUILD_EXPORT_AS(nested, same<Nested, 0>, "items");
OPBUILD_EXPORT_AS(flags, same<std::vector<bool>, 0>);
OPBUILD_EXPORT_AS(tensors, same<std::vector<std::optional<Tensor>>, 0>);
OPBUILD_EXPORT_AS(limit, same<double, 0>, "to=-inf");
OPBUILD_EXPORT_AS(label, same<std::string, 0>, "text='é, or (so)'");
std::pair<DType, const char*> kind(Tensor x) { return {x.dtype(), dtype_name(x.dtype())}; }
int64_t width(DType dtype) {
  return dispatch<uint16_t, uint32_t, uint64_t, std::complex<float>, std::complex<double>>(
      dtype, [](auto zero) -> int64_t { return sizeof zero; });
}
NewTensor cast(Tensor x, DType to) {
  const auto each = [](DType dtype, auto body) {
    dispatch<float, Float8_e4m3fn, Float8_e4m3fnuz, Float8_e5m2, Float8_e5m2fnuz>(dtype, body);
  };
  auto out = empty_like(x, to);
  each(x.dtype(), [&](auto in) {
    each(to, [&](auto zero) {
      for (int64_t i = 0; i < x.numel(); ++i)
        out.data<decltype(zero)>()[i] = float(x.data<decltype(in)>()[i]);
    });
  });
  return out;
}
Tensor mistake(int which) {
  if (which == 0) empty({2}, DType::Int32).data<float>();
  if (which == 1) empty({2}, DType::Other);
  if (which == 2) empty_strided({2}, {}, DType::Int32);
  if (which == 3) std::async(std::launch::async, [] { empty({2}, DType::Int32); }).get();
  return {};
}
"""
NAMES = ["like", "several", "many", "kind", "width", "cast", "mistake"]


def load():
    functions = dict.fromkeys(NAMES, "") | {"like": 'Like "x".'}
    flags = ["-O0", "-Wall", "-Wextra", "-Werror"]
    return opbuild.load_inline(
        "exports", ["#include <future>", SOURCE], None, functions, extra_cflags=flags
    )


@pytest.fixture(scope="module")
def op():
    return load()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_function_returns_an_ordinary_tensor(op, dtype):
    x = torch.nn.Parameter(torch.arange(6, dtype=dtype).view(2, 3))
    out = op.scale(x, 3, 1)
    torch.testing.assert_close(out, x * 3 + 1, rtol=0, atol=0)
    assert (type(out), out.requires_grad) == (torch.Tensor, False)
    assert out.resize_(1000)[:2].tolist() == [1, 4]


def test_empty_like_lays_out_as_torch_does(op):
    chance, memory = random.Random(0), torch.empty(1 << 16)
    for _ in range(3000):
        sizes = [chance.choice([0, *[1, 2, 3] * 4]) for _ in range(chance.randrange(6))]
        x = memory.as_strided(sizes, [chance.choice([0, 1, 2, 3, 4, 6, 12]) for _ in sizes])
        for x in (x, torch.empty(sizes).permute(chance.sample(range(len(sizes)), len(sizes)))):  # noqa: B020
            out = op.like(x)
            assert (out.shape, out.stride()) == (x.shape, torch.empty_like(x).stride()), x.stride()


def test_empty_lays_out_as_torch_does(op):
    for sizes in ([], [5], torch.Size([2, 0, 3]), (2,) + (1,) * 40):
        assert op.make(sizes).stride() == torch.empty(sizes).stride()
    with pytest.raises(InputError, match="cannot have the size or stride -1"):
        op.make([2, -1])
    with pytest.raises(InputError, match=r"more than 2\^63"):
        op.make([2**40, 2**40])
    with pytest.raises(RuntimeError, match="allocate"):
        op.make([2**60])


def test_allocation_ignores_modes_and_follows_inference_mode(op):
    x = torch.ones(2)
    with torch.device("meta"), FakeTensorMode():
        out = op.scale(x)
    assert out.tolist() == [2, 2]
    with torch.inference_mode():
        assert op.scale(x).is_inference()


def test_results_can_be_tuples_lists_and_none(op):
    first, second, *rest = op.several(torch.ones(3))
    assert (first.shape, first.dtype, second.shape, rest) == ((3, 4), torch.int64, (), [7, None])
    assert [len(tensor) for tensor in op.many(100, False)] == list(range(100))


def test_a_call_keeps_nothing_alive(op):
    def count():
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    x = torch.ones(2)
    watched = [weakref.ref(item) for item in (x, op.fill(x, [x] * 40), *op.many(40, False))]
    del x
    assert not any(ref() is not None for ref in watched)
    before = count()
    with pytest.raises(InputError, match="as asked"):
        op.many(40, True)
    assert count() <= before


def test_containers_make_the_round_trip(op):
    assert op.nested((["a\0é", [1, 2]], ("", None))) == [("a\0é", (1.0, 2.0)), ("", None)]
    assert (op.flags([True, False]), op.flags(())) == ([True, False], [])
    x = torch.ones(2)
    same, none = op.tensors([x, None])
    assert same is x and none is None


def test_keywords_and_defaults_bind_as_in_python(op):
    x = torch.ones(1)
    assert op.scale(x).item() == 2
    assert op.scale(x, shift=1).item() == 3
    assert op.scale(x, negate=True, **{"".join("by"): 5}).item() == -5
    assert (op.make().shape, op.make().dtype) == ((2, 3), torch.float16)
    assert (op.limit(), op.label()) == (-float("inf"), "é, or (so)")


X = torch.ones(1)


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "message"),
    [
        ("scale", (), {}, r"no value for 'x'. It takes \(x, /, by=2.0"),
        ("scale", (), {"x": X}, "unexpected keyword 'x'"),
        ("scale", (X,), {"bye": 1}, "unexpected keyword 'bye'"),
        ("scale", (X, 1), {"by": 1}, "two values for 'by'"),
        ("scale", (X, 1, 1, True), {}, "takes 3 arguments by position, but got 4"),
        ("scale", (X,), {"shift": "a"}, r"argument 3 \(shift\) must be a number, not str"),
        ("like", (), {"x": X}, "takes no keywords"),
        ("make", (3,), {}, "must be a list or a tuple, not int"),
        ("make", ([3.0],), {}, "has an item that must be an integer, not float"),
        ("make", ([3], "float32"), {}, r"\(dtype\) must be a torch.dtype, not str"),
        ("nested", ([("a", (1, 2, 3))],), {}, "needs 2 items, but has 3"),
        ("tensors", (torch.ones(2, 2),), {}, "must be a list or a tuple, not Tensor"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(op, name, args, kwargs, message):
    with pytest.raises(ArgumentTypeError, match=rf"{name}\(\): .*{message}"):
        getattr(op, name)(*args, **kwargs)


@pytest.mark.parametrize(
    ("which", "kind", "message"),
    [
        (0, InputError, "a new tensor must be float32, but is int32.$"),
        (1, KernelError, "stands for no dtype"),
        (2, InputError, "1 sizes, but 0 strides"),
        (3, KernelError, "only the thread that Python called"),
        (4, KernelError, "neither an argument nor from empty"),
    ],
)
def test_a_mistake_in_allocating_is_an_error(op, which, kind, message):
    with pytest.raises(kind, match=message):
        op.mistake(which)


def test_help_and_inspect_show_the_signature(op):
    assert str(inspect.signature(op.scale)) == "(x, /, by=2.0, shift=None, *, negate=False)"
    assert str(inspect.signature(op.many)) == "(arg1, arg2, /)"
    assert str(inspect.signature(op.make)) == "(sizes=(2, 3), dtype=Ellipsis)"
    assert inspect.signature(op.limit).parameters["to"].default == op.limit()
    assert inspect.signature(op.label).parameters["text"].default == op.label()
    shown = pydoc.plain(pydoc.render_doc(op))
    for line in (
        "scale(x: Tensor, /, by: float = 2.0, shift: float | None = None, *, negate: bool = False)",
        "In 100% C++.",
        "make(sizes: list[int] = (2, 3), dtype: dtype = torch.float16) -> Tensor",
        "several(Tensor) -> tuple[Tensor, Tensor, int, Tensor | None]",
        'Like "x".',
    ):
        assert line in shown


def test_python_can_ask_what_a_function_takes(op):
    fill = describe(op.fill)
    assert fill == exports_of(op)["fill"]
    assert [(p.name, p.written) for p in fill.parameters] == [
        *((name, True) for name in ("x", "more", "last")),
        ("read", False),
    ]
    assert (fill.result, fill.device, fill.named) == ("Tensor", "cpu", True)
    (items,) = describe(op.nested).parameters
    assert items.type == "list[tuple[str, tuple[float, float] | None]]"
    assert (describe(len), describe(lambda: 0), exports_of(torch.ops)) == (None, None, {})


def test_a_write_bumps_the_version_and_a_read_does_not(op):
    x, first, second, last, read = tensors = [torch.ones(1) for _ in range(5)]
    assert op.fill(x, [first, second], last, read) is x
    assert [tensor._version for tensor in tensors] == [1, 1, 1, 1, 0]
    with pytest.raises(ArgumentTypeError):
        op.fill(x, read=1)
    assert x._version == 1
    with torch.inference_mode():
        assert op.fill(torch.ones(1)).item() == 100


def test_autograd_notices_a_write_to_what_it_saved(op):
    saved = torch.ones(2, requires_grad=True) * 2
    loss = (saved * saved).sum()
    op.fill(saved.detach()[1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


DTYPES = sorted({value for value in vars(torch).values() if type(value) is torch.dtype}, key=str)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_has_its_name_or_a_clear_refusal(op, dtype):
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("q", "bits")):
        with pytest.raises(InputError, match="quantized, bits"):
            op.kind(torch.empty(2, dtype=dtype))
    elif name[-1] in "1234567" and name[:-1] in ("int", "uint"):  # Torch keeps one in each byte.
        assert op.kind(torch.empty(2, dtype=dtype))[1] == f"{name[:-1]}8"
    else:
        assert op.kind(op.make([3], dtype)) == (dtype, name)
        return
    with pytest.raises(InputError, match=f"is {dtype}, which has no opbuild::DType"):
        op.make([3], dtype)


def test_dispatch_returns_the_value_or_lists_what_it_serves(op):
    for dtype in (torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128):
        assert op.width(dtype) == dtype.itemsize
    with pytest.raises(InputError, match="takes float32, float16 or bfloat16, not float64"):
        op.scale(torch.ones(2).double())


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_float8_types_convert_as_torch_does(op, name):
    dtype = getattr(torch, f"float8_{name}")
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    widened = op.cast(every, torch.float32)
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)

    seeded = torch.Generator().manual_seed(0)
    noise = torch.randint(-(2**31), 2**31, (200_000,), generator=seeded).int().view(torch.float32)
    x = torch.cat([widened, (widened[1:] + widened[:-1]) / 2, noise])
    # Some releases of torch overflow this one to NaN. We saturate, as GPUs do.
    expected = (x.clamp(-448, 448) if name == "e4m3fn" else x).to(dtype)
    narrowed = op.cast(x, dtype)
    torch.testing.assert_close(narrowed.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_two_exports_of_one_name_are_an_error(tmp_path):
    for number in (1, 2):
        (tmp_path / f"{number}.cpp").write_text(
            "#include <opbuild/op.h>\nstatic int run() { return 0; }\nOPBUILD_EXPORT(run);"
        )

    class Twice(opbuild.OpBuilder):
        NAME = "twice"

        def sources(self):
            return sorted(tmp_path.glob("*.cpp"))

    with pytest.raises(BuildError, match=r"run\(\): .* twice, at \S*1.cpp:3 and at \S*2.cpp:3"):
        Twice().load()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nint mine(int, float*) { return 0; }\n\n", r"cpp_sources:2:.*mine\(\) has a parameter"),
        ("void* mine() { return 0; }\n\nOPBUILD_EXPORT(mine);", r"cpp_sources:3:.* has a result"),
    ],
)
def test_an_unsupported_type_names_the_function_and_its_line(text, message):
    with pytest.raises(CompileError, match=rf"^{message}"):
        opbuild.load_inline("unsupported", text, functions="mine")


def test_a_signature_of_the_wrong_length_fails_the_load():
    with pytest.raises(BuildError, match=r"f\(\) takes 2 arguments \(int, float\).* names 1"):
        opbuild.load_inline("short", 'void f(int, double) {}\nOPBUILD_EXPORT(f, "x");')


@pytest.mark.parametrize(
    "text", ["Adds one.", "x: int", "*xs", "x=true", "x=1e-6f", "x=torch.nope"]
)
def test_a_signature_that_is_not_python_is_explained(text):
    with pytest.raises(BuildError, match="Give names and defaults as in Python"):
        _binding.declare("f", "(int) -> None", text, "")


def test_the_manuals_example_runs(tmp_path):
    page = (ROOT / "docs/binding.md").read_text()
    for name, text in re.findall(r"```\w+\n(?://|#) (shift\.\w+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    printed = subprocess.check_output([sys.executable, tmp_path / "shift.py"], text=True)
    assert f"# {printed}" in page
