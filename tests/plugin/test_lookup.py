"""Which builder a name gives: the accelerator's, a library's or the portable one."""

import sys

import pytest
import torch

from opbuild import get_accelerator, load_op, set_accelerator
from opbuild.errors import AcceleratorError, CompileError, InputError, UnknownOpError
from opbuild.plugin import builder_lookup


def builder(class_name, name, result):
    return (
        f"from opbuild import OpBuilder\nclass {class_name}(OpBuilder):\n"
        f"    NAME = {name!r}\n    def bind(self): return {result!r}\n"
    )


def choose_vendor(site, **modules):
    files = {f"vendor_v/builders/{name}.py": text for name, text in modules.items()}
    body = "def op_builder_dir(self): return 'vendor_v.builders'"
    site.accelerator("v", body, files={"vendor_v/builders/__init__.py": "", **files})
    set_accelerator("v")
    return get_accelerator()


def add_library(site, name, source):
    site.install(f"lib-{name}", {f"lib_{name}.py": source}, builders=[f"V = lib_{name}"])


def test_a_builder_is_found_by_either_name_and_only_when_asked_for(site):
    vendor = choose_vendor(site, fft=builder("FftBuilder", "fft", "mine"))
    assert "vendor_v.builders" not in sys.modules
    assert vendor.get_op_builder("fft") is vendor.get_op_builder("FftBuilder")
    assert load_op("FftBuilder") == vendor.create_op_builder("fft").load() == "mine"


def test_an_unknown_op_is_none_or_an_error_with_the_nearest_names(site):
    assert get_accelerator().create_op_builder("atention") is None
    assert get_accelerator().get_op_builder("OpBuilder") is None
    for options in ({}, {"portable": True}):
        with pytest.raises(UnknownOpError, match="Did you mean 'attention'"):
            load_op("atention", **options)
    with pytest.raises(InputError, match="by its name"):
        load_op(None)


def test_a_missing_built_in_op_is_portable_and_said_so_once(site, caplog):
    choose_vendor(site)
    q = torch.randn(1, 2, 5, 8)
    for name in ("attention", "AttentionBuilder"):
        got = load_op(name).attention(q, q, q)
        torch.testing.assert_close(got, torch.nn.functional.scaled_dot_product_attention(q, q, q))
    (notice,) = caplog.messages
    assert "'v' has no builder for 'attention'" in notice


def test_an_override_serves_the_built_in_class_name_too(site, caplog):
    choose_vendor(site, fast=builder("FastBuilder", "attention", "mine"))
    assert load_op("attention") == load_op("AttentionBuilder") == "mine"
    assert load_op("attention", portable=True).backend == "portable"
    assert not caplog.records


def test_an_op_can_be_loaded_for_a_device_other_than_the_processs(site):
    set_accelerator("cuda")
    assert load_op("attention", device="cpu").backend == "cpu"


def test_an_imported_builder_counts_only_if_it_is_exported(site):
    reuse = "from opbuild.builders.cpu.attention import AttentionBuilder\n"
    vendor = choose_vendor(site, base=reuse)
    assert "portable" in vendor.get_op_builder("attention").__module__
    add_library(site, "a", reuse + "__all__ = ['AttentionBuilder']")
    assert "cpu" in type(vendor)().get_op_builder("attention").__module__


def test_clashes_go_to_the_accelerator_then_libraries_by_name_then_portable(site):
    both = builder("FftBuilder", "fft", "{0}") + builder("AttentionBuilder", "attention", "{0}")
    for name in ("b", "a"):
        add_library(site, name, both.format(name))
    vendor = choose_vendor(site, fft=builder("FftBuilder", "fft", "own"))
    assert load_op("fft") == "own"
    assert "lib_a" not in sys.modules
    assert load_op("attention") == "a"
    losers = {
        (entry.name, entry.distribution): entry.shadowed_by.distribution
        for entry in vendor.op_builders()
        if entry.shadowed_by
    }
    assert losers == {
        ("fft", "lib-a"): "vendor-v",
        ("fft", "lib-b"): "vendor-v",
        ("attention", "lib-b"): "lib-a",
        ("attention", "opbuild"): "lib-a",
    }


def test_a_clash_of_class_names_alone_leaves_both_ops_reachable(site):
    add_library(site, "a", builder("FftBuilder", "other_fft", "library"))
    choose_vendor(site, fft=builder("FftBuilder", "fft", "own"))
    assert (load_op("FftBuilder"), load_op("other_fft")) == ("own", "library")


def test_a_builder_that_fails_to_build_raises(site):
    source = (
        "from opbuild import TorchCPUOpBuilder\nclass AttentionBuilder(TorchCPUOpBuilder):\n"
        "    NAME = 'attention'\n    def sources(self): return ['broken.cpp']"
    )
    choose_vendor(site, attention=source)
    (site.root / "vendor_v/builders/broken.cpp").write_text("int f( {")
    with pytest.raises(CompileError, match=r"broken\.cpp"):
        load_op("attention")


@pytest.mark.parametrize("name", ["attention", "AttentionBuilder", "FastBuilder"])
def test_a_builder_that_fails_to_import_is_not_replaced(site, name):
    broken = "import no_such_sdk\n" + builder("FastBuilder", "attention", "mine")
    choose_vendor(site, fast=broken, fft=builder("FftBuilder", "fft", "own"))
    assert load_op("fft") == "own"
    with pytest.raises(AcceleratorError, match=r"vendor_v.builders.fast.*vendor-v.*no_such_sdk"):
        load_op(name)


@pytest.mark.parametrize(
    "modules",
    [
        {"attention": "raise ImportError('no_such_sdk')"},
        {"__init__": "import no_such_sdk"},
        {"fast": "import no_such_sdk\nclass Fast(portable.AttentionBuilder): pass"},
    ],
)
def test_a_broken_module_that_might_hold_the_op_is_not_passed_over(site, modules):
    choose_vendor(site, **modules)
    with pytest.raises(AcceleratorError, match="no_such_sdk"):
        load_op("attention")


def test_a_broken_module_of_other_ops_is_a_warning(site, caplog):
    choose_vendor(site, fft="import no_such_sdk")
    assert load_op("attention").backend == "portable"
    assert "no_such_sdk" in caplog.text


def test_a_package_may_gather_builders_from_its_private_modules(site):
    modules = {"_fft": builder("FftBuilder", "fft", "own"), "__init__": "from ._fft import *"}
    choose_vendor(site, **modules)
    assert load_op("fft") == "own"


def test_a_builder_without_a_name_is_found_by_its_class(site):
    source = (
        "import opbuild\nclass OldBuilder(opbuild.OpBuilder):\n    def sources(self): return []"
    )
    assert choose_vendor(site, old=source).get_op_builder("OldBuilder").__name__ == "OldBuilder"


def test_a_path_for_the_builder_package_is_explained(site):
    site.accelerator("v", "def op_builder_dir(self): return __path__[0]")
    set_accelerator("v")
    with pytest.raises(AcceleratorError, match="not a path"):
        load_op("attention")


def test_a_missing_builder_package_is_an_error(site):
    site.accelerator("v", "def op_builder_dir(self): return 'vendor_v.typo'")
    set_accelerator("v")
    with pytest.raises(AcceleratorError, match=r"vendor_v\.typo"):
        load_op("attention")


def test_a_broken_library_costs_one_warning_and_only_its_own_ops(site, caplog):
    add_library(site, "a", "import no_such_sdk\n" + builder("FftBuilder", "fft", "a"))
    add_library(site, "b", builder("SortBuilder", "sort", "b"))
    vendor = choose_vendor(site)
    assert load_op("sort") == load_op("sort") == "b"
    (warning,) = caplog.messages
    assert "lib-a" in warning
    assert [failure.module for failure in builder_lookup.scan_failures(vendor)] == ["lib_a"]
    with pytest.raises(AcceleratorError, match="no_such_sdk"):
        load_op("fft")
