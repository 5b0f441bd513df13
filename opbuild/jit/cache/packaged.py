"""A bundle inside a package whose Python files this process is running.

Installers treat it as they treat those files: they link it, open its modes and rewrite its
libraries. It is held to the standard that the Python files have already met, and to no lower one.
"""

from __future__ import annotations

import hashlib
import os
import stat
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from opbuild.jit.cache import trust

_SHT_PROGBITS, _SHT_NOBITS, _SHF_WRITE, _SHF_ALLOC = 1, 8, 1, 2


def running_file(bundle: Path) -> str | None:
    """The file of an imported module that lies beside the bundle."""
    folder = str(bundle.parent)
    for module in reversed(list(sys.modules.values())):
        # Not getattr: that would wake a lazy module.
        if issubclass(type(module), ModuleType):
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str) and _folder_of(file) == folder:
                return os.path.join(folder, os.path.basename(file))
    return None


def _folder_of(file: str) -> str:
    return os.path.dirname(file if os.path.isabs(file) else Path(file).absolute())


def require_trusted(bundle: Path, inside: Iterable[str], running: str) -> None:
    """Raise CacheError if somebody can change the bundle who cannot change the running file."""
    users, groups = trust.related()
    ways = {running, os.path.realpath(running)}
    passed = {folder for way in ways for folder in trust.above(way)}
    for path in {*ways, *map(os.path.dirname, ways)}:
        try:
            info = os.stat(path)
        except OSError:
            continue
        users.add(info.st_uid)
        if not info.st_mode & stat.S_ISVTX:
            if info.st_mode & stat.S_IWOTH:
                return
            if info.st_mode & stat.S_IWGRP:
                groups.add(info.st_gid)
    paths = [str(bundle), *inside]
    folders = {folder for path in paths for folder in trust.above(os.path.realpath(path))}
    trust.require_closed(bundle, paths, folders - passed, users, groups)


def code_checksum(library: str | Path) -> str | None:
    """Of an ELF file's code and data, which patchelf and strip leave as they are."""
    with open(library, "rb") as file:
        if file.read(6) != b"\x7fELF\x02\x01":  # 64 bits, little-endian
            return None
        file.seek(0)
        binary = file.read()
    try:
        table, size, count, names = struct.unpack_from("<Q10xHHH", binary, 40)
        sections = [
            struct.unpack_from("<IIQ8xQQ24x", binary, table + i * size) for i in range(count)
        ]
        strings = sections[names][3]
    except (struct.error, IndexError, OverflowError):
        return None
    sums = []
    for name, kind, flags, start, length in sections:
        is_data = binary.startswith(b".data\0", strings + name)
        if is_data or (kind == _SHT_PROGBITS and flags & (_SHF_ALLOC | _SHF_WRITE) == _SHF_ALLOC):
            sums.append(hashlib.sha256(memoryview(binary)[start : start + length]).digest())
        if kind != _SHT_NOBITS and start + length > len(binary):
            return None
    return hashlib.sha256(b"".join(sorted(sums))).hexdigest()
