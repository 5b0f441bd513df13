"""The one opening of NVIDIA's driver, through ctypes. Opening it does not initialise CUDA."""

from __future__ import annotations

import ctypes
import functools

from opbuild.errors import KernelError, UnsupportedError


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UnsupportedError(
            f"Running a GPU kernel needs NVIDIA's driver, which did not load: {error}. "
            "Install it or, in a container, pass the GPU through."
        ) from None


def failure(code: int, action: str) -> KernelError:
    text = ctypes.c_char_p()
    library().cuGetErrorString(code, ctypes.byref(text))
    reason = (text.value or b"unknown error").decode()
    return KernelError(f"{action} failed: {reason} (CUDA driver error {code}).")


def call(name: str, *arguments: object) -> None:
    """Call a function of the driver, and raise if it fails."""
    if code := getattr(library(), name)(*arguments):
        raise failure(code, name)


def version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None without a driver."""
    number = ctypes.c_int(0)
    try:
        library().cuDriverGetVersion(ctypes.byref(number))
    except (UnsupportedError, AttributeError):
        return None
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def is_older_than(major: int) -> bool:
    """Whether there is a driver, and it refuses code from this major version of CUDA."""
    found = version()
    return found is not None and found[0] < major
