"""Imports a builder's Python sources as they are now, whatever was imported before."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from opbuild.jit.cache.key import checksum, digest

_PREFIX = "_opbuild_kernels_"


class _FreshLoader(SourceFileLoader):
    """Python's caches of bytecode and of source lines miss an edit that keeps size and mtime."""

    def get_code(self, fullname: str) -> CodeType:
        linecache.cache.pop(self.path, None)
        return self.source_to_code(self.get_data(self.path), self.path)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or not path:
            return None
        file = os.path.join(path[0], f"{name.rpartition('.')[2]}.py")
        if not os.path.isfile(file):
            return None
        return spec_from_file_location(name, file, loader=_FreshLoader(name, file))


def import_sources(sources: Sequence[Path]) -> ModuleType:
    """The first source, as a module of a package that is its folder, so relative imports work.

    The package is named by the content of all the sources: an edit to one gives a new module.
    """
    package = _PREFIX + digest([[str(source), checksum(source)] for source in sources])
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    spec = ModuleSpec(package, None, is_package=True)
    spec.submodule_search_locations = [str(sources[0].parent)]
    sys.modules.setdefault(package, module_from_spec(spec))
    return import_module(f"{package}.{sources[0].stem}")
