"""Which accelerator a process gets, and what it is told when a plugin is at fault."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opbuild
from opbuild import get_accelerator, set_accelerator
from opbuild.accelerators.cpu import CpuAccelerator
from opbuild.errors import AcceleratorError, InputError
from opbuild.plugin.selection import find_accelerator, survey


def test_cpu_is_the_default_without_a_gpu(site):
    assert isinstance(get_accelerator(), CpuAccelerator)
    assert get_accelerator() is get_accelerator()


def test_choice_goes_by_call_then_our_variable_then_deepspeeds_then_priority(site, monkeypatch):
    for name in ("a", "b", "c"):
        site.accelerator(name)
    site.accelerator("top", priority=5)
    assert get_accelerator().name == "top"
    for variable, name in (("DS_ACCELERATOR", "a"), ("OPBUILD_ACCELERATOR", "b")):
        monkeypatch.setenv(variable, name)
        set_accelerator(None)
        assert get_accelerator().name == name
        assert variable in survey().reason
    set_accelerator("c")
    assert get_accelerator().name == "c"


@pytest.mark.parametrize("typed", ["my_npu", "MY_NPU", "  My-Npu\n"])
def test_a_name_is_read_as_people_type_it(site, monkeypatch, typed):
    site.accelerator("my_npu")
    monkeypatch.setenv("OPBUILD_ACCELERATOR", typed)
    assert get_accelerator().name == "my_npu"


@pytest.mark.parametrize("blank", ["", "  "])
def test_a_blank_variable_counts_as_unset(site, monkeypatch, blank):
    site.accelerator("a")
    monkeypatch.setenv("OPBUILD_ACCELERATOR", blank)
    monkeypatch.setenv("DS_ACCELERATOR", "a")
    assert get_accelerator().name == "a"


def test_an_unknown_name_lists_the_known_ones_and_its_source(site, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cdua")
    with pytest.raises(AcceleratorError, match=r"(?s)'cdua'.*DS_ACCELERATOR.*mean 'cuda'.*cpu, "):
        get_accelerator()


def test_naming_an_accelerator_imports_none_of_fifty_others(site, monkeypatch):
    for number in range(50):
        site.accelerator(f"other{number}", priority=number + 1)
        site.install(
            f"ops{number}", {f"vendor_ops{number}.py": ""}, [], [f"cpu = vendor_ops{number}"]
        )
    site.accelerator("mine")
    monkeypatch.setenv("OPBUILD_ACCELERATOR", "mine")
    assert get_accelerator().name == "mine"
    opbuild.load_op("attention", device="cpu")
    assert [name for name in sys.modules if name.startswith("vendor_")] == ["vendor_mine"]


def test_a_named_accelerator_without_its_device_is_given_with_a_warning(site, monkeypatch, caplog):
    monkeypatch.setenv("OPBUILD_ACCELERATOR", "cuda")
    assert get_accelerator().name == "cuda"
    assert "not available: hidden by the test" in caplog.text


def test_the_highest_available_priority_wins_and_lower_ones_are_not_probed(site, caplog):
    site.accelerator("absent", "def is_available(self): return False", priority=9)
    site.accelerator("present", priority=8)
    site.accelerator("loser", "def is_available(self): raise OSError('probed')", priority=7)
    assert get_accelerator().name == "present"
    assert not caplog.records


def test_a_tie_names_both_and_the_variable_that_settles_it(site, monkeypatch):
    site.accelerator("a", priority=5)
    site.accelerator("b", priority=5)
    with pytest.raises(AcceleratorError, match=r"(?s)vendor-a.*vendor-b.*OPBUILD_ACCELERATOR=a or"):
        get_accelerator()
    assert survey().chosen is None
    monkeypatch.setenv("OPBUILD_ACCELERATOR", "b")
    assert get_accelerator().name == "b"


def test_two_distributions_with_one_name_are_told_apart_by_priority_or_refused(site):
    site.accelerator("a", priority=1)
    source = "import vendor_a\nclass Device(vendor_a.Device): priority = {}"
    site.install("fork", {"vendor_fork.py": source.format(2)}, ["a = vendor_fork:Device"])
    assert type(find_accelerator("a")).__module__ == "vendor_fork"
    site.install("twin", {"vendor_twin.py": source.format(2)}, ["a = vendor_twin:Device"])
    with pytest.raises(AcceleratorError, match=r"(?s)fork.*twin.*uninstall"):
        find_accelerator("a")


FAULTS = {
    "import": ({"before": "import no_such_sdk"}, "No module named 'no_such_sdk'"),
    "exit": ({"before": "raise SystemExit(3)"}, "SystemExit: 3"),
    "recursion": ({"before": "opbuild.set_accelerator('bad')"}, "while it is being loaded"),
    "constructor": ({"body": "def __init__(self, sdk): pass"}, "'sdk'"),
    "probe": ({"body": "def is_available(self): raise OSError('no bus')"}, "is_available.*no bus"),
    "name": ({"body": "name = 'other'"}, "'name' is 'other'"),
    "device_type": ({"body": "device_type = None"}, "'device_type'"),
    "priority": ({"body": "priority = 'high'"}, "'priority'"),
    "member": ({"body": "is_available = True"}, "'is_available' must be a method"),
    "lacks": ({"body": "lacks = 'graphs'"}, "'lacks'"),
    "version": ({"body": "interface_version = 99"}, "99.*newer opbuild"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_plugin_is_one_warning_unless_it_was_asked_for(site, monkeypatch, caplog, fault):
    how, evidence = FAULTS[fault]
    site.accelerator("bad", priority=9, **how)
    site.accelerator("good", priority=1)
    for _ in range(2):
        set_accelerator(None)
        assert get_accelerator().name == "good"
    (warning,) = caplog.messages
    assert "vendor-bad" in warning
    set_accelerator(None)
    monkeypatch.setenv("OPBUILD_ACCELERATOR", "bad")
    with pytest.raises(AcceleratorError, match=f"vendor-bad.*{evidence}"):
        get_accelerator()


@pytest.mark.parametrize("target", ["vendor_x", "vendor_x:thing", "vendor_x:missing"])
def test_an_entry_point_that_is_no_accelerator_class_is_refused(site, target):
    site.install("vendor-x", {"vendor_x.py": "thing = dict"}, [f"x = {target}"])
    with pytest.raises(AcceleratorError, match=r"vendor-x.*(not a subclass|'missing')"):
        find_accelerator("x")


def test_one_distributions_malformed_metadata_does_not_end_discovery(site, caplog):
    site.install("garbled", {}, ["no equals sign"])
    site.accelerator("good", priority=1)
    assert get_accelerator().name == "good"
    (warning,) = caplog.messages
    assert "garbled" in warning


def test_a_plugin_that_predates_members_gets_their_defaults(site):
    site.accelerator("old", "def __init__(self): self.handle = 1")
    old = find_accelerator("old")
    assert (old.is_capturing(), old.supports("graphs"), old.device_count()) == (False, False, 1)
    assert old.get_compile_backend() == "inductor"
    assert old.get_op_builder("attention").NAME == "attention"


def test_survey_gives_each_candidates_fate(site):
    site.accelerator("bad", before="import no_such_sdk")
    report = survey()
    found = {candidate.name: candidate for candidate in report.candidates}
    assert report.chosen is found["cpu"].accelerator
    assert "priority" in report.reason
    assert (found["cuda"].available, found["cuda"].problem) == (False, "hidden by the test")
    assert found["bad"].accelerator is None
    assert "no_such_sdk" in found["bad"].problem


@pytest.mark.parametrize("wrong", [CpuAccelerator, 3, opbuild.Accelerator()])
def test_set_accelerator_refuses_what_is_not_one_and_keeps_the_last(site, wrong):
    before = get_accelerator()
    with pytest.raises(AcceleratorError):
        set_accelerator(wrong)
    assert get_accelerator() is before


def test_a_device_gets_the_accelerator_that_serves_it(site):
    site.accelerator("host")
    set_accelerator("cuda")
    assert get_accelerator(torch.device("cpu")).name == "cpu"
    assert get_accelerator("cuda:1") is get_accelerator()
    assert not get_accelerator("meta").supports("graphs")
    set_accelerator("host")
    assert get_accelerator("cpu").name == "host"
    with pytest.raises(InputError, match="set_accelerator"):
        get_accelerator("host")


def test_threads_that_race_agree_on_one_accelerator(site):
    site.accelerator("slow", priority=1, before="import time; time.sleep(0.05)")
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: get_accelerator(), range(8)))) == 1


def test_deepspeeds_class_names_are_ours():
    assert isinstance(opbuild.compat.CUDA_Accelerator(), opbuild.compat.DeepSpeedAccelerator)
    assert opbuild.compat.CUDA_Accelerator().communication_backend_name() == "nccl"


@pytest.mark.parametrize("first", ["the user", "opbuild"])
def test_a_choice_made_while_a_plugin_imports_is_not_kept(site, caplog, first):
    early = "import opbuild\nGOT = [opbuild.get_accelerator(d).name for d in (None, 'meta')]"
    site.accelerator(
        "acme", priority=50, before="from . import early", files={"vendor_acme/early.py": early}
    )
    if first == "the user":
        importlib.import_module("vendor_acme")
    assert get_accelerator().name == "acme"
    assert sys.modules["vendor_acme.early"].GOT == ["cpu", "meta"]
    assert "vendor_acme was still being imported" in caplog.text
    assert "uninstall" not in caplog.text


def test_a_plugin_that_needs_the_library_which_is_asking_is_chosen_afterwards(site):
    library = "import opbuild\nopbuild.get_accelerator()\nSDK = 1"
    files = {"vendor_library.py": library}
    site.accelerator("acme", priority=50, before="from vendor_library import SDK", files=files)
    importlib.import_module("vendor_library")
    assert get_accelerator().name == "acme"


def test_a_class_can_be_named_without_an_entry_point(site, monkeypatch):
    site.accelerator("acme")
    monkeypatch.setenv("OPBUILD_ACCELERATOR", "vendor_acme:Device")
    assert get_accelerator().name == "acme"
    with pytest.raises(AcceleratorError, match="no attribute 'Nonesuch'"):
        opbuild.set_accelerator("vendor_acme:Nonesuch")
