"""A `build_ext` that finds the ops which a `[tool.opbuild]` table names."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from opbuild import settings
from opbuild.authoring.builder import BUNDLE_FOLDER, OpBuilder
from opbuild.errors import InputError
from opbuild.jit.shipping import bundle
from opbuild.jit.shipping.wheels import BuildBundles, BundleExtension
from opbuild.plugin import builder_lookup, entry_points

__all__: list[str] = []


def bundling(command: type[Any], table: Mapping[str, Any]) -> type[Any]:
    """Return a `build_ext` that does what `command` does, and builds the table's bundles."""
    if issubclass(command, _ProjectBundles):  # Another plugin has taken ours and extended it.
        return command
    modules, archs = table.get("bundle"), table.get("cuda-archs", "")
    if unknown := table.keys() - {"bundle", "cuda-archs"}:
        raise InputError(f"[tool.opbuild] has no key {min(unknown)!r}. Use bundle or cuda-archs.")
    if not modules or not isinstance(modules, list) or not all(isinstance(m, str) for m in modules):
        raise InputError(
            f'[tool.opbuild] has bundle = {modules!r}. List the modules of your ops: ["mylib.ops"].'
        )
    if not isinstance(archs, str):
        raise InputError(f'[tool.opbuild] has cuda-archs = {archs!r}. Write it like "8.0;9.0a".')
    members = {"modules": modules, "archs": archs}
    return type(command.__name__, (_ProjectBundles, command), members)


class _ProjectBundles(BuildBundles):
    modules: list[str]
    archs: str

    def finalize_options(self) -> None:
        # Late, because only now does setuptools know where the packages are.
        given = self.distribution.ext_modules or ()
        kept = [each for each in given if not (isinstance(each, BundleExtension) and each.optional)]
        # An editable install compiles on first use, from sources that are about to change.
        found = [] if self.editable_mode else [e for m in self.modules for e in self._bundles_of(m)]
        self.distribution.ext_modules = [*kept, *found]
        super().finalize_options()

    def build_extensions(self) -> None:
        with bundle.targeting(settings.text("TORCH_CUDA_ARCH_LIST") or self.archs or None):
            super().build_extensions()

    def _bundles_of(self, name: str) -> Iterator[BundleExtension]:
        top = name.partition(".")[0]
        build_py: Any = self.get_finalized_command("build_py")
        package = Path(os.path.abspath(build_py.get_package_dir(top)))
        if not package.is_dir():
            raise InputError(
                f"[tool.opbuild] names {name!r}, and the project has no package {top!r} at "
                f"{package}. Name a module of one of its packages."
            )
        _import(name, package.parent)
        folders = {builder: builder._class_folder() for builder in map(_made, _builders(name))}
        own = {b: folder for b, folder in folders.items() if folder.is_relative_to(package)}
        if not own:
            raise InputError(
                f"[tool.opbuild] names {name!r}, which holds no op or builder from {package}. "
                "Name the module that defines or imports them."
            )
        for builder, folder in own.items():
            parts = (top, *folder.relative_to(package).parts, BUNDLE_FOLDER)
            yield BundleExtension(".".join(parts), builder, optional=True)


def _builders(name: str) -> list[type[OpBuilder]]:
    """Those of the project that a module and its imported submodules hold."""
    top = name.partition(".")[0]
    modules = [m for each, m in list(sys.modules.items()) if f"{each}.".startswith(f"{name}.")]
    found = [builder for module in modules for builder in builder_lookup.builders_in(module)]
    for value in (value for module in modules for value in list(vars(module).values())):
        offered = builder_lookup.builders_of(value)
        if offered and value.__module__.partition(".")[0] == top:
            found += (builder for builder in offered if builder.NAME)
    return list(dict.fromkeys(found))


def _made(builder: type[OpBuilder]) -> OpBuilder:
    try:
        return builder()
    except TypeError as error:
        raise InputError(
            f"[tool.opbuild] cannot bundle {builder.__name__}, which needs arguments ({error}). "
            "Give them defaults, or name a module that does not hold it."
        ) from error


def _import(name: str, root: Path) -> None:
    sys.path.insert(0, str(root))
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"[tool.opbuild] names {name!r}, which cannot be imported: "
            f"{entry_points.describe(error)}\n"
            "  Check the name, and list what it imports under `requires` in [build-system]."
        ) from error
    finally:
        sys.path.remove(str(root))
