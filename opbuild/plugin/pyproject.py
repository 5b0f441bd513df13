"""The `[tool.opbuild]` table, which makes a setuptools build bundle a project's ops.

setuptools calls `configure` for every project that is built where opbuild is installed.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

__all__: list[str] = []


def configure(distribution: Any) -> None:
    """Add bundles to the `build_ext` of a project that has the table."""
    file = Path(distribution.src_root or "", "pyproject.toml")
    if not file.is_file() or b"opbuild" not in file.read_bytes():
        return
    from setuptools.config.pyprojecttoml import load_file

    table = load_file(file).get("tool", {}).get("opbuild")
    if table is None:
        return
    from opbuild.plugin.project_bundles import bundling

    # The project's own `cmdclass` is read later, and would replace one set here.
    usual = distribution.get_command_class
    distribution.get_command_class = lambda name: (
        bundling(usual(name), table) if name == "build_ext" else usual(name)
    )
    distribution.has_ext_modules = lambda: True
