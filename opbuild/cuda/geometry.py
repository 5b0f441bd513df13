"""The shape of a launch: its grid, blocks, clusters and shared memory, and their limits."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Sequence
from typing import NamedTuple

from opbuild.cuda import cubin, driver
from opbuild.errors import InputError, UnsupportedError

Sizes = int | Sequence[int]
Triple = tuple[int, int, int]

_MOST = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64), "cluster": (16, 16, 16)}
# CU_LAUNCH_ATTRIBUTE_*
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6
_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14  # CU_FUNC_ATTRIBUTE_*
_ALONE = (1, 1, 1)


class Geometry(NamedTuple):
    grid: Triple
    block: Triple
    shared: int
    cluster: Triple
    dependent: bool
    cooperative: bool

    def config(self, name: str, function: cubin.Function) -> tuple[bytes, bytes]:
        """A CUlaunchConfig: what comes before its stream, and what comes after."""
        threads, where = self.block[0] * self.block[1] * self.block[2], f"cuda:{function.device}"
        if threads > function.most_threads:
            raise InputError(
                f"{name}: a block has {threads} threads, and the kernel's registers and launch "
                f"bounds allow {function.most_threads} on {where}. Use a smaller block."
            )
        if self.shared > function.most_shared:
            raise UnsupportedError(
                f"The kernel {name} needs {self.shared} bytes of shared memory, and {where} "
                f"has {function.most_shared}. Use smaller tiles or fewer stages."
            )
        cubin.allow_shared(function, self.shared)
        if self.cluster[0] * self.cluster[1] * self.cluster[2] > 8:
            with cubin.current(function.device):
                allowed = _NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                driver.call("cuFuncSetAttribute", function.handle, allowed, 1)
        attributes, count = _attributes(self.cluster, self.dependent, self.cooperative)
        return (
            struct.pack("<7I4x", *self.grid, *self.block, self.shared),
            struct.pack("<QI4x", ctypes.addressof(attributes), count),
        )


def geometry_of(
    name: str,
    grid: Sizes,
    block: Sizes,
    shared: int = 0,
    cluster: Sizes = _ALONE,
    dependent: bool = False,
    cooperative: bool = False,
) -> Geometry:
    """Check all that depends on no device."""
    blocks, group = _triple(name, "grid", grid, 0), _ALONE
    if cluster is not _ALONE:
        group = _triple(name, "cluster", cluster, 1)
        if any(map(operator.mod, blocks, group)):
            raise InputError(f"{name}: the grid {blocks} is no whole number of {group} clusters.")
    if not hasattr(shared, "__index__") or shared < 0:
        raise InputError(f"{name}: shared memory is a count of bytes, not {shared!r}.")
    threads = _triple(name, "block", block, 1)
    return Geometry(blocks, threads, int(shared), group, bool(dependent), bool(cooperative))


def _triple(name: str, what: str, given: Sizes, least: int) -> Triple:
    most = _MOST[what]
    if type(given) is int and least <= given <= most[0]:
        return given, 1, 1
    try:
        sizes = [*map(operator.index, given if isinstance(given, Sequence) else [given])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < least or any(map(operator.gt, sizes, most)):
        raise InputError(
            f"{name}: a {what} is 1 to 3 whole numbers, from {least} up to {most}, not {given!r}."
        )
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


_kept: list[ctypes.Array[ctypes.c_char]] = []


@functools.cache
def _attributes(
    cluster: Triple, dependent: bool, cooperative: bool
) -> tuple[ctypes.Array[ctypes.c_char], int]:
    """An array of CUlaunchAttribute, and its length. Launches hold only its address."""
    wanted = [(_CLUSTER_DIMENSION, *cluster)] * (cluster != _ALONE)
    wanted += [(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * dependent
    wanted += [(_COOPERATIVE, 1, 0, 0)] * cooperative
    array = ctypes.create_string_buffer(b"".join(struct.pack("<I4x3I52x", *a) for a in wanted))
    _kept.append(array)  # Two threads may both get here, and the cache keeps only one's.
    return array, len(wanted)
