"""A module that a setuptools build installed, and whether it may stand in for a build.

Beside the module lies the manifest of the cache entry that it was copied from.
"""

from __future__ import annotations

from pathlib import Path

from opbuild.jit import targets, torch_install
from opbuild.jit.cache import key, reader
from opbuild.jit.native.compiler import NativeCompiler
from opbuild.jit.spec import BuildSpec


def manifest_of(module: Path) -> Path:
    return module.with_suffix(".json")


def objection(module: Path, spec: BuildSpec | None) -> str | None:
    """Why the module will not do, or None. A package need not ship its sources: `spec` is then
    None, or names files that are absent.
    """
    manifest = reader.read_json(manifest_of(module))
    if manifest is None or not reader.is_manifest(manifest):
        return "it was not built by this opbuild"
    recipe, watched = manifest["recipe"], manifest["watched"]
    if recipe.get("torch (compiler)") != torch_install.build_id():
        return "it was built for another torch"
    if reason := NativeCompiler().objection(BuildSpec(module.name), watched["traits"], False):
        return reason
    if spec is None:
        return None
    built = watched["targets"]
    if built and spec.cuda_archs and not targets.can_stand_in(built, spec.cuda_archs):
        return f"it was built for {';'.join(built)}"
    if not all(source.is_file() for source in spec.sources):
        return None
    sources = [[source.name, key.checksum(source)] for source in spec.sources]
    headers = key.header_checksums(spec, watched)
    edited = any(headers.get(label, old) != old for label, old in manifest["headers"].items())
    if edited or sources != recipe["sources"][: len(sources)]:
        return "its sources have changed"
    return None
