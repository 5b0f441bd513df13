"""Explains a miss: which part of the key differed from the nearest entry."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opbuild import settings
from opbuild.errors import NotPrebuiltError
from opbuild.jit.cache import Request, key, reader
from opbuild.jit.cache.key import Json


def not_prebuilt(request: Request, recipe: Json) -> NotPrebuiltError:
    lines = [f"{request.spec.label} is not prebuilt, and OPBUILD_NO_JIT forbids compiling it."]
    for root in (*request.read_only_roots(), settings.cache_dir()):
        lines.append(f"  {root}: {explain(root, request, recipe)}.")
    lines.append("  Add it to the bundle with `opbuild build`, or unset OPBUILD_NO_JIT.")
    return NotPrebuiltError("\n".join(lines))


def explain(root: Path, request: Request, recipe: Json) -> str:
    if not root.is_dir():
        return "no such folder"
    entries = reader.list_dir(root / "entries")
    ours = [entry for entry in entries if entry.name.rpartition("-")[0] == request.spec.identifier]
    if not ours:
        return "it holds no build of this op"
    _, nearest = min(_differences(entry, request, recipe) for entry in ours)
    return f"the nearest build differs in {'; '.join(nearest)}"


def _differences(entry: Path, request: Request, recipe: Json) -> tuple[int, list[str]]:
    """(distance, reasons)"""
    manifest = reader.read_manifest(entry)
    if manifest is None:
        version = (reader.read_json(entry / reader.MANIFEST) or {}).get("format", key.FORMAT)
        if version != key.FORMAT:
            return 1000, [f"format: {version}, and this opbuild reads {key.FORMAT}"]
        return 1000, ["its manifest, which is damaged"]
    built, watched = manifest["recipe"], manifest["watched"]
    found = []
    for part in _changed(built, recipe):
        if part == "sources":
            names = _changed(dict(built[part]), dict(recipe[part])) or ["their order"]
            found.append(f"sources: {', '.join(names)}")
        else:
            found.append(f"{part}: built with {built.get(part)!r}, wanted {recipe.get(part)!r}")
    if labels := _changed(manifest["headers"], key.header_checksums(request.spec, watched)):
        names = [label if label[0] == "/" else label.partition("/")[2] for label in labels]
        found.append(f"headers: {', '.join(dict.fromkeys(names))}")
    if reason := request.objection(watched, exact=False, can_build=False):
        found.append(reason)
    if not found:
        whole = reader.verified_artifact(entry) is not None
        found.append(f"its {'index record, which is' if whole else 'files, which are'} damaged")
    return len(found) + 100 * (built["variant"] != recipe["variant"]), found


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]
