"""A module that a setuptools build installed, and whether it may stand in for a build.

Beside the module lies the manifest of the cache entry that it was copied from. Its "builder" part
says what the builder asked for, without what setuptools and its variables added.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from opbuild.jit import flags, targets, torch_install
from opbuild.jit.cache import key, reader
from opbuild.jit.cache.key import Json
from opbuild.jit.native import STABLE_ABI, NativeCompiler, link_state
from opbuild.jit.spec import BuildSpec

_FLAGS = {"C++ flags": "cxx_args", "nvcc flags": "nvcc_args", "linker flags": "ldflags"}


def manifest_of(module: Path) -> Path:
    return module.with_suffix(".json")


def record(module: Path, artifact: Path, asked: BuildSpec) -> None:
    """Say, beside a module copied from `artifact`, that it is the build of `asked`."""
    manifest = json.loads(artifact.with_name(reader.MANIFEST).read_bytes())
    manifest["builder"] = {
        "sources": [[source.name, key.checksum(source)] for source in asked.sources],
        "headers": key.header_checksums(asked, manifest["watched"]),
        **{part: flags.without_paths(getattr(asked, field)) for part, field in _FLAGS.items()},
    }
    if trait := manifest["watched"]["traits"].get("linked"):
        # A file's label is its folder's place among the flags, and setuptools adds folders.
        linked = json.loads(trait)
        files = link_state.files(asked, linked, system=False)
        states = {label: link_state.state_of(path) for label, path in files.items()}
        manifest["builder"]["linked"] = json.dumps({**linked, "states": states})
    manifest_of(module).write_text(json.dumps(manifest, indent=1))


def read(module: Path) -> Json | None:
    manifest = reader.read_json(manifest_of(module))
    return manifest if manifest is not None and reader.is_manifest(manifest) else None


def cannot_run(manifest: Json, gpus: Iterable[tuple[int, int]]) -> str | None:
    """Why a module cannot run in this process, or None."""
    if manifest["recipe"].get("torch (compiler)") not in (torch_install.build_id(), STABLE_ABI):
        return "it was built for another torch"
    watched = manifest["watched"]
    built = watched["targets"]
    if built and not all(any(targets.runs_on(arch, gpu) for arch in built) for gpu in gpus):
        return f"it was built for {';'.join(built)}"
    compiler, spec, traits = NativeCompiler(), BuildSpec("installed"), watched["traits"]
    return compiler.objection(spec, traits, False) or compiler.outdated(spec, traits, False)


def is_stale(manifest: Json, spec: BuildSpec) -> str | None:
    """How a module differs from a build of `spec`, or None. Absent files count as unchanged,
    because a package need not ship its sources.
    """
    asked = manifest.get("builder") or {**manifest["recipe"], "headers": manifest["headers"]}
    for part, field in _FLAGS.items():
        if _untargeted(flags.without_paths(getattr(spec, field))) != _untargeted(asked[part]):
            return f"its {part} have changed"
    # The first release's record also lists the archives and scripts that the flags name.
    sources = [
        item for item in asked["sources"] if re.search(r"(?i)\.c(|c|pp|xx|\+\+|u)$", item[0])
    ]
    if [name for name, _ in sources] != [source.name for source in spec.sources]:
        return "its list of sources has changed"
    for source, (_, checksum) in zip(spec.sources, sources, strict=True):
        if source.is_file() and key.checksum(source) != checksum:
            return f"{source} has changed"
    paths = key.header_paths(spec, manifest["watched"])
    for label, checksum in key.header_checksums(spec, manifest["watched"]).items():
        if os.path.isfile(paths.get(label, "")) and checksum != asked["headers"].get(label):
            return f"{paths[label]} has changed"
    if "linked" in asked and (changed := link_state.change(spec, asked["linked"], exact=False)):
        return f"it was built with other {changed}"
    return None


def _untargeted(given: list[str]) -> list[str]:
    named = targets.target_flags(given)
    return [flag for flag in given if flag not in named]
