"""A light library depends on no release of torch, of Python or of opbuild."""

import pickle
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opbuild
from opbuild import _binding
from opbuild.authoring import inline
from opbuild.errors import InputError
from tests import tools

SOURCE = """
opbuild::NewTensor total(std::vector<opbuild::Tensor> xs, opbuild::MutableTensor count) {
  auto out = opbuild::empty({}, opbuild::DType::Float32);
  *out.data<float>() = 0;
  for (const auto& x : xs) *out.data<float>() += x.data<float>()[(x.size(0) - 1) * x.stride(0)];
  *count.data<float>() = xs.size();
  return out;
}"""
CHECKS = """
import importlib.util, sys, torch
{before}
spec = importlib.util.spec_from_file_location("opbuild_op", sys.argv[1])
total = importlib.util.module_from_spec(spec)
spec.loader.exec_module(total)
total, x, count = total.total, torch.arange(8.0), torch.zeros(1)
{first}
assert total([x, x[:5:2]], count).item() == 11 and count.item() == 2 and count._version > 0
assert total([x], count).resize_(9).shape == (9,)
lazy, view = torch.ones(2, dtype=torch.cfloat).conj().imag, x[1::3]
x.untyped_storage().resize_(31)
for tensor, message in [(lazy, "lazily negated"), (view, "shrunk to 31")]:
    try:
        total([tensor], count)
    except RuntimeError as error:
        assert message in str(error), error
    else:
        sys.exit(message)
"""


@pytest.fixture(scope="module")
def op():
    return opbuild.load_inline("total", SOURCE, functions="total")


@pytest.mark.parametrize(
    ("before", "first"),
    [
        pytest.param("sys.modules['opbuild'] = None", "", id="without opbuild"),
        pytest.param(
            "del torch._C._dispatch_keys, torch._C._dynamo.guards._empty_strided_cpu",
            "",
            id="without torch's private names",
        ),
        pytest.param(
            "import torch._dynamo; seen = []",
            "torch.compile(lambda: total([x], count), backend=lambda g, _: seen.append(g) or g)()\n"
            "from opbuild import _binding; assert not seen and all(_binding.shortcuts())",
            id="first called from a compiled function",
        ),
    ],
)
def test_a_library_makes_its_checks_wherever_it_runs(op, before, first):
    script = CHECKS.format(before=before, first=first)
    subprocess.run([sys.executable, "-c", script, op.__file__], check=True)


def test_this_torch_offers_every_shortcut():
    """If not, calls are still right, but twice as slow: see what has moved."""
    assert all(_binding.shortcuts())


def test_a_library_needs_no_symbol_of_torch_and_no_private_one_of_python(op):
    command = [tools.program("nm", "binutils"), "-DCu", op.__file__]
    needed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "PyTuple_New" in needed
    assert not any(word in needed for word in ("torch", "c10::", "at::"))
    private = {name for name in needed.split() if name.startswith("_Py")}
    assert all(name.endswith(("Struct", "_SizeT")) for name in private), private  # Stable ABI.


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: x.as_subclass(torch.nn.Parameter)])
def test_a_view_is_refused_once_its_last_byte_is_gone(op, wrap):
    whole, count = torch.arange(100.0), torch.zeros(1)
    view = wrap(whole[10:50:7])
    whole.untyped_storage().resize_(46 * 4)
    assert op.total([view], count).item() == 45
    whole.untyped_storage().resize_(46 * 4 - 1)
    with pytest.raises(InputError, match="reaches byte 184 of a storage that was shrunk to 183"):
        op.total([view], count)
    with pytest.raises(InputError, match=r"argument 2 .* shrunk"):
        op.total([], view)


def test_threads_can_call_while_another_changes_their_list(op):
    shared = [torch.ones(1) for _ in range(20)]

    def work(index):
        count = torch.zeros(1)
        for i in range(500):
            shared[(index + i) % 20] = torch.ones(1)
            assert op.total(shared, count).item() == 20
        return count._version

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [500] * 4


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs python3.Nt")
def test_loading_leaves_the_gil_off(op):
    assert not sys._is_gil_enabled()


def test_an_inline_op_is_pickled_with_its_text(op):
    stored = pickle.dumps(op)
    assert (
        SOURCE.encode() in stored and op.__file__.rpartition("/entries")[0].encode() not in stored
    )
    assert pickle.loads(stored) is op


def test_a_bundle_of_inline_text_from_opbuild_0_1_still_matches(tmp_path, monkeypatch):
    text = "int answer() { return 5; }"
    released = f'#include <opbuild/op.h>\n#line 1 "cpp_sources"\n{text}\nOPBUILD_EXPORT(answer);\n'
    with monkeypatch.context() as patch:
        patch.setenv("OPBUILD_CACHE_DIR", str(tmp_path / "bundle"))
        patch.setattr(inline, "_light_file", lambda *_: released)
        opbuild.load_inline("old", text, functions="answer")
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("OPBUILD_PREBUILT", str(tmp_path / "bundle"))
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    assert opbuild.load_inline("old", text, functions="answer").answer() == 5
