"""Optional tools. A test that needs a missing one skips with the reason, except in CI."""

import os
import shutil

import pytest

from opbuild.errors import ToolchainError
from opbuild.jit.native.toolchain import find_toolkit
from opbuild.jit.nvrtc.installs import find_nvrtc


def require(found, remedy):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {remedy}")
    return found


def program(name, package=None):
    return require(shutil.which(name), f"{name}: apt install {package or name}")


def nvcc():
    """The one that a build would use, which need not be on PATH."""
    try:
        return find_toolkit().nvcc
    except ToolchainError as error:
        return require(None, f"nvcc: {error}")


def nvrtc():
    try:
        return find_nvrtc()
    except ToolchainError as error:
        return require(None, f"NVRTC: {error}")
