"""`opbuild doctor` and `opbuild list`."""

import shutil

import pytest

import opbuild


@pytest.fixture(autouse=True)
def _fresh_selection(monkeypatch):
    before = opbuild.get_accelerator()
    monkeypatch.setenv("OPBUILD_ACCELERATOR", "cpu")
    opbuild.set_accelerator(None)
    yield
    opbuild.set_accelerator(None)
    opbuild.set_accelerator(before)


def install(tmp_path, monkeypatch, entry_points):
    """What pip leaves for a package called `extra`."""
    info = tmp_path / "site" / "extra-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(info.parent)
    return info.parent


def only_op(run):
    (op,) = run.json["ops"]
    return op


def test_a_healthy_machine_is_described_and_nothing_is_built(cli, cache):
    run = cli("doctor")
    assert run.code == 0 and run.out.endswith("No problems found.\n")
    for said in (
        "cuda (opbuild, priority 100)",
        "OPBUILD_ACCELERATOR names it",
        "C++: ",
        "ninja: ",
    ):
        assert said in run.out
    states = {op["name"]: op["state"] for op in cli("doctor", "--json").json["ops"]}
    assert states["attention"] == states["workspace"] == "buildable"
    assert not cache.exists()


def test_an_op_goes_from_buildable_to_cached(cli, ops, cache):
    seen = [only_op(cli("doctor", f"{ops}:Blobs", "--json"))]
    cli("build", f"{ops}:Blobs")
    seen.append(only_op(cli("doctor", f"{ops}:Blobs", "--json")))
    shutil.rmtree(next(cache.glob("entries/*")))
    assert [(op["state"], op["cached"]) for op in seen] == [("buildable", 0), ("cached", 3)]
    assert "partly cached (2 of 3 variants)" in cli("doctor", f"{ops}:Blobs").out


def test_no_compiler_is_a_problem_only_for_an_op_that_needs_it(cli, ops, monkeypatch):
    cli("build", f"{ops}:Blobs")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cli("doctor", f"{ops}:Blobs").code == 0
    run = cli("doctor", f"{ops}:Answer", "--json")
    assert (run.code, run.json["problems"]) == (1, ["op answer"])
    assert only_op(run)["state"] == "cannot build" and "set CXX" in only_op(run)["detail"]


def test_inference_on_cuda_needs_neither_nvcc_nor_a_host_compiler(cli, nvrtc, monkeypatch):
    monkeypatch.setattr("opbuild.accelerators.cuda.CudaAccelerator.is_available", lambda self: True)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("CUDA_HOME", "/no/such/toolkit")
    report = cli("doctor", "--accelerator", "cuda", "--json").json
    assert [op["name"] for op in report["ops"] if op["state"] != "buildable"] == ["deepcompile"]
    assert str(nvrtc) in report["toolchain"] and "sharded training" in report["toolchain_error"]


def test_a_stale_bundle_says_what_differs(cli, ops, tmp_path, monkeypatch):
    cli("build", f"{ops}:Answer", "--out", "bundle")
    monkeypatch.setenv("OPBUILD_PREBUILT", str(tmp_path / "bundle"))
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    assert only_op(cli("doctor", f"{ops}:Answer", "--json"))["state"] == "cached"
    with open(tmp_path / "answer.cpp", "a") as source:
        source.write("// edited\n")
    run = cli("doctor", f"{ops}:Answer")
    assert run.code == 1 and "not prebuilt" in run.out and "sources: answer.cpp" in run.out


def test_one_builder_that_raises_hides_no_other(cli, ops):
    found = {op["name"]: op for op in cli("doctor", ops, "--json").json["ops"]}
    assert (found["raises"]["state"], found["raises"]["detail"]) == (
        "cannot build",
        "KeyError: 'oops'",
    )
    assert found["elsewhere"]["state"] == "incompatible"
    assert found["elsewhere"]["detail"] == "It needs a widget."
    assert found["answer"]["state"] == "buildable"


def test_a_cache_that_anyone_can_write_gets_its_remedy(cli, ops, cache):
    cache.mkdir()
    cache.chmod(0o777)
    run = cli("doctor", f"{ops}:Blobs")
    assert run.code == 1 and f"chmod -R o-w {cache}" in run.out


def test_a_cache_that_cannot_be_made_is_a_problem(cli, ops, monkeypatch):
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(ops / "cache"))
    run = cli("doctor", f"{ops}:Blobs")
    assert run.code == 1 and "Set OPBUILD_CACHE_DIR" in run.out


def test_a_missing_bundle_is_a_problem(cli, ops, tmp_path, monkeypatch):
    monkeypatch.setenv("OPBUILD_PREBUILT", str(tmp_path / "gone"))
    run = cli("doctor", f"{ops}:Blobs", "--json")
    assert (run.code, run.json["problems"]) == (1, [f"bundle {tmp_path / 'gone'}"])


def test_an_unknown_accelerator_still_gets_a_report(cli, monkeypatch):
    monkeypatch.setenv("OPBUILD_ACCELERATOR", "cdua")
    run = cli("doctor")
    assert run.code == 1 and "Did you mean 'cuda'" in run.out and "C++: " in run.out


def test_a_broken_plugin_is_named(cli, ops, tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "[opbuild.accelerators]\nacme = no_such_module:Acme\n")
    run = cli("doctor", f"{ops}:Blobs")
    assert run.code == 1 and "acme (extra): broken" in run.out and "no_such_module" in run.out


def test_what_triton_kernels_need_at_run_time_is_reported(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    declared = only_op(cli("doctor", "attention", "--accelerator", "cuda", "--json"))
    assert "only NVIDIA's driver" in declared["runtime_needs"][0]
    (tmp_path / "plain.py").write_text(
        "import opbuild\n"
        "class Plain(opbuild.TritonOpBuilder):\n"
        "    NAME = 'plain'\n"
        "    def sources(self): return ['plain.py']\n"
    )
    assert "They need Triton, a C compiler" in cli("doctor", "plain.py").out


@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_list_names_each_op_once(cli, accelerator):
    listed = cli("list", "--accelerator", accelerator, "--json").json
    builders = [op["builder"] for op in listed["ops"] if op["name"] == "attention"]
    assert builders == [f"opbuild.builders.{accelerator}.attention:AttentionBuilder"]


def test_list_shows_clashes_and_failures_and_all_refuses_to_skip_them(cli, tmp_path, monkeypatch):
    site = install(tmp_path, monkeypatch, "[opbuild.builders]\ncpu = extra_ops\n")
    (site / "extra_ops").mkdir()
    (site / "extra_ops" / "__init__.py").write_text(
        "import opbuild\nclass Rival(opbuild.OpBuilder):\n    NAME = 'attention'\n"
    )
    (site / "extra_ops" / "bad.py").write_text("1 / 0\n")
    run = cli("list")
    assert "Hidden by opbuild.builders.cpu.attention:AttentionBuilder" in run.out
    assert "extra_ops.bad" in run.err and "ZeroDivisionError" in run.err
    refused = cli("build", "--all")
    assert refused.code == 1 and "extra_ops.bad" in refused.err
