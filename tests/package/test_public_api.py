"""What was released stays: names, arguments, commands, flags and variables."""

import importlib

import pytest

import opbuild
from tests.package import public_api
from tests.package.test_structure import SOURCES


@pytest.fixture(scope="module")
def current():
    return public_api.current()


def test_no_recorded_name_or_argument_is_gone(current):
    broken = {
        name: (old, current.get(name, "gone"))
        for name, old in public_api.recorded().items()
        if name[0] != "$" and (name not in current or not public_api.fits(old, current[name]))
    }
    assert broken == {}


def test_every_public_name_is_recorded(current):
    new = sorted(current.keys() - public_api.recorded().keys())
    assert new == [], "Make them private, or run: python -m tests.package.public_api"


def test_every_recorded_variable_is_still_read():
    source = "".join(path.read_text() for path in SOURCES)
    variables = [name[1:] for name in public_api.recorded() if name[0] == "$"]
    assert "OPBUILD_CACHE_DIR" in variables
    assert [name for name in variables if f'"{name}"' not in source] == []


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a, b=, *, c=", True),
        ("a=, b=, c=, d=, **more", True),
        ("a, *, c=", False),
        ("b=, a=, *, c=", False),
        ("a, b, *, c=", False),
        ("a, *, b=, c=", False),
        ("a, /, b=, *, c=", False),
        ("a, b=, *, c=, d", False),
        ("a, b=, *, see=", False),
        (None, False),
    ],
)
def test_a_signature_may_only_widen(new, fits):
    assert public_api.fits("a, b=, *, c=", new) is fits


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("accelerator", "Accelerator"),
        ("builder", "OpBuilder"),
        ("discovery", "get_accelerator"),
        ("inline", "load_inline"),
        ("jit.compiled", "Compiled"),
        ("triton_builder", "TritonOpBuilder"),
    ],
)
def test_the_first_releases_modules_still_import(module, name):
    assert getattr(importlib.import_module(f"opbuild.{module}"), name) is getattr(opbuild, name)
