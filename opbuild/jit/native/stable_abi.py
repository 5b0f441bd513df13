"""Ops for torch's stable ABI, which later versions of torch and of Python can load.

That an op aims at it is a guess, which keeps both versions out of the recipe. What the compiler
then read decides how far the build may travel, and is kept in its traits.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

from opbuild.jit import torch_install
from opbuild.jit.spec import BuildSpec

_TORCH_HEADERS = ("torch/", "ATen/", "c10/", "caffe2/")
_STABLE_HEADERS = (
    "torch/csrc/stable/",
    "torch/headeronly/",
    "torch/csrc/inductor/aoti_torch/c/",
    "torch/csrc/inductor/aoti_torch/generated/",
    "torch/csrc/inductor/aoti_torch/utils.h",
)


def aims_at(spec: BuildSpec) -> bool:
    words = " ".join((*spec.cxx_args, *spec.nvcc_args, *dict(spec.defines)))
    if "TORCH_TARGET_VERSION" in words or "TORCH_STABLE_ONLY" in words:
        return True
    return any(b"torch/csrc/stable/" in s.read_bytes() for s in spec.sources if s.is_file())


def python_build() -> str:
    return f"{sys.implementation.cache_tag}{sys.abiflags}"


def macro(name: str, flags: Sequence[str]) -> str | None:
    """The value that the flags leave a macro with."""
    found = re.findall(rf"(?:^| )-([DU]) ?{name}\b=?(\S*)", " ".join(flags))
    return found[-1][1] if found and found[-1][0] == "D" else None


def _version(value: str | None, bits: int, otherwise: Sequence[int]) -> tuple[int, ...]:
    """(major, minor) from the top two bytes of a number."""
    digits = re.fullmatch(r"(0[xX][0-9a-fA-F]+)[uUlL]*", value or "")
    return divmod(int(digits[1], 16) >> (bits - 16), 256) if digits else tuple(otherwise)


def traits_of(units: Iterable[tuple[Sequence[str], Collection[str]]]) -> dict[str, str]:
    """From each source's (flags, names of the system headers that it read)."""
    traits = {"abi": "stable"}
    torches: list[tuple[int, ...]] = []
    pythons: list[tuple[int, ...]] = []
    for flags, names in units:
        if of_torch := [name for name in names if name.startswith(_TORCH_HEADERS)]:
            target = macro("TORCH_TARGET_VERSION", flags)
            torches.append(_version(target, 64, torch_install.release()))
            if not all(name.startswith(_STABLE_HEADERS) for name in of_torch):
                traits["torch"] = torch_install.build_id()
        if "Python.h" in names:
            limit = macro("Py_LIMITED_API", flags)
            pythons.append(_version(limit, 32, sys.version_info[:2]))
            if limit is None or "t" in sys.abiflags:
                traits["python"] = python_build()
    for name, versions in (("torch", torches), ("python", pythons)):
        if versions and name not in traits:
            traits[f"oldest {name}"] = ".".join(map(str, max(versions)))
    return traits


def mismatch(traits: Mapping[str, str]) -> str | None:
    for name, build, release in (
        ("torch", torch_install.build_id(), torch_install.release()),
        ("python", python_build(), sys.version_info[:2]),
    ):
        if traits.get(name, build) != build:
            return f"{name}: it uses more than the stable ABI of {traits[name]}"
        oldest = traits.get(f"oldest {name}", "0")
        if tuple(map(int, oldest.split("."))) > release:
            return f"{name}: it targets {oldest}, and this is {'.'.join(map(str, release))}"
    if "oldest python" in traits and "t" in sys.abiflags:
        return "python: it uses the limited API, which a free-threaded Python lacks"
    return None
