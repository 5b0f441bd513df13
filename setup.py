"""Refuses to build from a checkout whose symlinks became plain files. See pyproject.toml."""

from pathlib import Path

from setuptools import setup

for name in ("accelerators", "builders", "ops"):
    if not (Path(__file__).parent / "opbuild" / name / "__init__.py").is_file():
        raise SystemExit(
            f"opbuild/{name} must be a symlink to ../{name}, and this checkout lost it. "
            "Clone again with: git clone -c core.symlinks=true"
        )

setup()
