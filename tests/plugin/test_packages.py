"""Real back ends, installed by pip: the OpenCL example and a generated one."""

import ast
import importlib
import inspect
import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from typer.testing import CliRunner

import opbuild
from opbuild.cli.app import app
from opbuild.errors import CompileError, InputError
from opbuild.ops.attention import reference
from opbuild.plugin.selection import find_accelerator
from opbuild.testing import run_checks
from tests import ROOT, tools

EXAMPLE = ROOT / "examples" / "opbuild-opencl"


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Both packages, with `site` as the only place where they are installed."""
    work = tmp_path_factory.mktemp("packages é")
    shutil.copytree(EXAMPLE, work / "opbuild-opencl")
    command("new", "accelerator", "Acme-NPU", "--dir", work)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    sources = [work / "opbuild-opencl", work / "opbuild-acme-npu"]
    subprocess.run([*pip, "--quiet", "--target", work / "site", *sources], check=True)
    return work


@pytest.fixture
def installed(work, monkeypatch, unchosen):
    monkeypatch.setenv("POCL_CACHE_DIR", str(work.parent / "pocl"))
    monkeypatch.setenv("PYOPENCL_NO_CACHE", "1")
    monkeypatch.syspath_prepend(work / "site")
    return work


@pytest.fixture
def opencl(installed):
    accelerator = find_accelerator("opencl")
    tools.require(accelerator.is_available(), "OpenCL: apt install pocl-opencl-icd")
    return accelerator


def python(work, *arguments, **variables):
    path = os.pathsep.join(filter(None, [str(work / "site"), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, **{k: str(v) for k, v in variables.items()}}
    done = subprocess.run(
        [sys.executable, *arguments], env=env, cwd=work, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_generated_package_passes_the_kit(installed):
    result = command("check", "acme-npu")
    assert result.exit_code == 0, result.output
    assert "passed   ops.attention" in result.output
    assert "skipped  graphs.replay         supports('graphs') is false" in result.output


def test_a_generated_packages_own_tests_pass(installed):
    tests = installed / "opbuild-acme-npu" / "tests"
    done = python(installed, "-m", "pytest", "-p", "no:cacheprovider", "-k", "not ops.", tests)
    assert "passed, 3 skipped" in done.stdout


def test_the_manuals_first_kernel_passes_the_kit(site):
    manual = (EXAMPLE.parents[1] / "docs" / "writing-an-accelerator.md").read_text()
    source = manual.split("```python")[1].split("```")[0]
    body = "def op_builder_dir(self): return 'vendor_acme.attention'"
    site.accelerator("acme", body, files={"vendor_acme/attention.py": source})
    (result,) = run_checks("acme", ["ops.attention"])
    assert str(result) == "ops.attention passed: vendor_acme.attention"


def test_a_generated_class_is_at_most_thirty_lines(installed):
    assert len(inspect.getsourcelines(type(find_accelerator("acme_npu")))[0]) <= 30


def test_installing_them_does_not_change_the_default(installed):
    assert opbuild.get_accelerator().name in ("cpu", "cuda")


@pytest.mark.parametrize("name", ["", "9lives", "a b", "../up", "é", "npu-", 'a"b', "CUDA"])
def test_a_name_that_cannot_work_writes_nothing(tmp_path, name):
    with pytest.raises(InputError):
        command("new", "accelerator", name, "--dir", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_generating_never_overwrites(tmp_path):
    command("new", "accelerator", "npu", "--dir", tmp_path)
    edited = tmp_path / "opbuild-npu" / "README.md"
    edited.write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        command("new", "accelerator", "npu", "--dir", tmp_path)
    with pytest.raises(InputError, match="Cannot write"):
        command("new", "accelerator", "npu", "--dir", edited)
    assert edited.read_text() == "mine"


def test_check_exits_with_1_and_names_the_member(site):
    site.accelerator("wrong", "def device_count(self): return 0")
    result = command("check", "wrong", "--only", "device.identity")
    assert result.exit_code == 1
    assert "device_count: gave 0" in result.output
    report = json.loads(command("check", "wrong", "--only", "device.identity", "--json").stdout)
    assert [(row["status"], row["member"]) for row in report["checks"]] == [
        ("failed", "device_count")
    ]


def test_list_shows_who_loses_a_clash(site):
    source = "import opbuild\nclass MineBuilder(opbuild.OpBuilder): NAME = 'attention'"
    site.install("lib-mine", {"lib_mine.py": source}, builders=["cpu = lib_mine"])
    (row,) = (line for line in command("list").stdout.splitlines() if "lib-mine" in line)
    assert "Hidden by opbuild.builders.cpu.attention" in row


def test_the_example_imports_only_public_names():
    imports = [
        (node.module, alias.name)
        for file in EXAMPLE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "opbuild"
        for alias in node.names
    ]
    assert ("opbuild", "Compiler") in imports
    assert [(m, n) for m, n in imports if n not in importlib.import_module(m).__all__] == []


def test_opencl_passes_the_kit(opencl):
    results = {result.check: result for result in run_checks(opencl)}
    assert [str(result) for result in results.values() if result.status == "failed"] == []
    assert results["ops.attention"].detail == "opbuild_opencl.builders.attention"


def test_the_opencl_kernel_matches_the_reference_on_random_calls(opencl):
    op, pick = opencl.create_op_builder("attention").load(), random.Random(0)
    generator = torch.Generator().manual_seed(0)

    def new(*shape):
        order = pick.sample(range(4), 4)
        stored = torch.randn([shape[axis] for axis in order], generator=generator)
        return stored.permute([order.index(axis) for axis in range(4)])

    for _ in range(60):
        batch, kv_heads, group = (pick.randint(1, 3) for _ in range(3))
        q_len, kv_len = (pick.randint(1, 40) for _ in range(2))
        dim, value_dim = (pick.choice([1, 7, 64, 512]) for _ in range(2))
        q = new(batch, kv_heads * group, q_len, dim)
        k, v = new(batch, kv_heads, kv_len, dim), new(batch, kv_heads, kv_len, value_dim)
        bias = new(*(pick.choice([1, size]) for size in (*q.shape[:3], kv_len)))
        rest = (pick.choice([None, bias, bias > 0]), pick.random() < 0.5)
        assert op.kernel_name(q, k, v, *rest) == "opencl"
        wanted = reference.attention(q.double(), k.double(), v.double(), *rest).float()
        torch.testing.assert_close(op.attention(q, k, v, *rest), wanted, atol=2e-5, rtol=2e-5)


def test_an_error_in_opencl_source_names_the_file_and_line(opencl, tmp_path):
    source = tmp_path / "bad.cl"
    source.write_text("\n__kernel void f() { nonsense; }")

    class BadBuilder(opencl.get_op_builder("attention")):
        def sources(self):
            return [source]

    with pytest.raises(CompileError, match=r"bad\.cl:2.*nonsense"):
        BadBuilder().build()


def test_a_plugins_compiler_gets_the_lock_and_bundles(opencl, tmp_path, monkeypatch):
    compiler, compiled = type(opencl.create_op_builder("attention").compiler()), []
    compile_ = compiler.compile
    monkeypatch.setattr(compiler, "compile", lambda *args: compiled.append(1) or compile_(*args))
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(tmp_path / "cache"))
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: opencl.create_op_builder("attention").build(), range(4)))
    assert len(paths) == len(compiled) == 1
    bundle = tmp_path / "bundle"
    assert command("build", "attention", "--accelerator", "opencl", "--out", bundle).exit_code == 0
    monkeypatch.setenv("OPBUILD_PREBUILT", str(bundle))
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    builder = opencl.create_op_builder("attention")
    assert [builder.build(**v).is_relative_to(bundle) for v in builder.variants()] == [True] * 3


RUN_A_MODEL = """
import json, pyopencl, torch, transformers
import opbuild

launches, copy = [], pyopencl.enqueue_copy
pyopencl.enqueue_copy = lambda *args: launches.append(copy(*args))
opbuild.register_transformers()
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=99, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
ids, mask = torch.randint(99, (2, 19)), torch.ones(2, 19, dtype=torch.long)
mask[0, :6] = 0
stock = model(ids, attention_mask=mask).logits[mask.bool()]
model.set_attn_implementation("opbuild")
ours = model(ids, attention_mask=mask).logits[mask.bool()]
torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
print(len(launches))
"""


def test_a_model_runs_on_opencl_and_a_second_process_compiles_nothing(opencl, installed, tmp_path):
    shared = {"OPBUILD_ACCELERATOR": "opencl", "OPBUILD_LOG": "info", "POCL_DEBUG": "llvm"}
    cache, driver_cache = tmp_path / "cache", tmp_path / "pocl"
    first = python(
        installed, "-c", RUN_A_MODEL, OPBUILD_CACHE_DIR=cache, POCL_CACHE_DIR=driver_cache, **shared
    )
    assert "compiling 'attention'" in first.stderr
    assert "llvm_codegen" in first.stderr or not driver_cache.exists()
    shutil.rmtree(driver_cache, ignore_errors=True)
    # The cache as a bundle, with compiling forbidden and none of the driver's own cache to help.
    second = python(
        installed, "-c", RUN_A_MODEL, OPBUILD_CACHE_DIR=tmp_path / "empty", OPBUILD_PREBUILT=cache,
        OPBUILD_NO_JIT=1, POCL_CACHE_DIR=driver_cache, **shared,
    )  # fmt: skip
    assert first.stdout.split() == second.stdout.split() == ["2"]
    assert "compiling" not in second.stderr
    assert "llvm_codegen" not in second.stderr
