"""Where a decorated op's kernels come from, and who finds its builders."""

import importlib
import pickle

import pytest
import torch

import opbuild
from opbuild.errors import BuildError, CompileError, InputError
from opbuild.plugin import builder_lookup
from tests.authoring.op.samples import make, offering, product
from tests.cli.conftest import cache, cli  # noqa: F401
from tests.plugin.conftest import site, unchosen  # noqa: F401

# ruff: noqa: F811

LIBRARY = {
    "mylib/__init__.py": '''
import opbuild
from torch import Tensor

@opbuild.op("mylib::fill", cpu=["fill.cpp"], cuda="fill.cu", mutates_args=["out"])
def fill(out: Tensor) -> None:
    """Writes ones."""
    out.fill_(1)

''',
    "mylib/fill.cpp": """
#include <opbuild/op.h>
void fill(opbuild::MutableTensor out) { *out.data<float>() = 1; }
OPBUILD_EXPORT(fill);
""",
}


@pytest.fixture
def mylib(site):
    site.install("mylib", LIBRARY, builders=["cpu = mylib", "cuda = mylib"])
    return importlib.import_module("mylib")


def test_nothing_compiles_before_a_call_and_a_failed_build_never_falls_back(mylib, cache):
    source = mylib.fill.builders["cpu"]().spec().sources[0]
    right, x = source.read_text(), torch.zeros(1)
    mylib.fill(x.to("meta"))
    assert not cache.exists()
    source.write_text("mistake")
    for call in (mylib.fill, torch.ops.mylib.fill):
        with pytest.raises(CompileError, match=r"fill\.cpp"):
            call(x)
    assert x.item() == 0
    source.write_text(right)
    mylib.fill(x)
    assert x.item() == 1


def test_a_kernel_whose_parameters_are_not_the_ops_is_refused(mylib):
    def undeclared(out: torch.Tensor) -> torch.Tensor:
        return out + 1

    for body, said in [(undeclared, "out as a MutableTensor"), (product, r"and the op \(x, y\)")]:
        op = opbuild.op("unlike::fill", cpu=mylib.fill.builders["cpu"])(body)
        with pytest.raises(BuildError, match=said):
            op(*torch.ones(body.__code__.co_argcount, 1))


def test_a_builders_kernels_pickle_by_its_name(site, cache):
    source = """
        import opbuild
        class Fill(opbuild.OpBuilder):
            NAME = "fill"
            def sources(self): return ["fill.cpp"]
    """
    site.install("held", {"held.py": source, "fill.cpp": LIBRARY["mylib/fill.cpp"]})
    kernels = importlib.import_module("held").Fill().kernels(N=1)
    data = pickle.dumps(kernels)
    assert bytes(site.root) not in data and pickle.loads(data) is kernels


def test_a_missing_export_is_named():
    op = opbuild.op("missing::product", cpu=offering(other=product))(product)
    with pytest.raises(BuildError, match=r"no function 'product'. They export: other"):
        op(torch.ones(1), torch.ones(1))


def test_the_command_line_finds_an_ops_builders(mylib, cli):
    listed = cli("list", "--accelerator", "cuda", "--json").json["ops"]
    assert [op["summary"] for op in listed if op["name"] == "mylib::fill"] == ["Writes ones."]
    assert builder_lookup.builders_in(mylib) == [*mylib.fill.builders.values()]
    states = []
    for typed in ("mylib::fill", "mylib:fill", mylib.__file__):
        (build,) = cli("build", typed, "--accelerator", "cpu", "--json").json["builds"]
        states.append((build["name"], build["state"]))
    assert states == [("mylib::fill", state) for state in ("built", "reused", "reused")]


def test_a_plugin_supplies_its_own_kernel(site):
    op, x = make(product, exports={"wrong": None}), torch.ones(1, requires_grad=True)
    op.backward(lambda grad, x, y, *, kernels: kernels.wrong())
    builders = (
        "from tests.authoring.op.samples import offering\n"
        f"Vendors = offering({op.overload.name()!r}, product=lambda x, y: x + 41)\n"
        "__all__ = ['Vendors']"
    )
    body = "def op_builder_dir(self): return 'vendor_builders'\n"
    site.accelerator("vendor", body, files={"vendor_builders.py": builders})
    opbuild.set_accelerator("vendor")
    (out := op(x, x)).backward()
    assert out.item() == 42 and not op.calls
    torch.testing.assert_close(x.grad, x.cos() + x.sin())


def test_a_python_function_may_be_the_kernel():
    seen = []

    def launch(x, by):
        seen.append(x.is_contiguous())
        return x * by

    @opbuild.op("builder_tests::launched", cpu=launch)
    def launched(x: torch.Tensor, by: float) -> torch.Tensor:
        return x * by

    x = torch.ones(4, requires_grad=True)
    launched(x[::2], 3.0).sum().backward()
    assert seen == [True] and x.grad.tolist() == [3, 0, 3, 0]


def test_a_bare_cuda_kernel_is_refused_for_want_of_a_grid(nvrtc):
    kernel = opbuild.cuda_kernel("__global__ void k() {}", "k", cuda_archs=["8.0"])

    def reference(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    with pytest.raises(InputError, match="launches the kernel"):
        opbuild.op("builder_tests::bare", cuda=kernel)(reference)
