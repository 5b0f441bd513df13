"""A miss: compile in a private folder, make sure that the inputs held still, publish."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from opbuild import settings, units
from opbuild.errors import BuildError, CacheError, CompileError
from opbuild.jit import progress
from opbuild.jit.cache import Request, key, pruning, reader, store
from opbuild.jit.cache.locks import build_lock
from opbuild.jit.cache.watch_list import watch_list
from opbuild.jit.spec import BuildSpec, Compiler

LOG_NAME = "build.log"
"""A compiler that leaves this file in its folder has it kept, and shown under `verbose`."""
ATTEMPTS = 20

log = logging.getLogger("opbuild.jit")

Stamps = dict[str, tuple[int, int, int] | None]


class OvertakenError(Exception):
    """A compiler saw an input change, or a part of its work pruned. The build starts again."""


def compile_into(root: Path, request: Request, useless: Collection[Path] = ()) -> Path:
    """Compile a spec into a cache, unless somebody else does so first.

    `useless` are artifacts there that the caller could not open.
    """
    written = settings.cache_limit()
    limit = units.parse_bytes(written, "OPBUILD_CACHE_LIMIT") if written else None
    with progress.compiling(request.spec.label):
        artifact = find_or_compile(root, request, store.FOLDERS, useless)
    # The objects of a bundle's build are in the cache too.
    with contextlib.suppress(CacheError):
        cache = settings.cache_dir()
        if limit is not None and cache not in settings.prebuilt_dirs():
            pruning.keep_within(cache, limit, spare=artifact.parent)
    return artifact


def find_or_compile(
    root: Path, request: Request, folders: Sequence[str], useless: Collection[Path] = ()
) -> Path:
    spec, compiler = request.spec, request.compiler
    headers: set[str] = set()
    for _ in range(ATTEMPTS):
        store.prepare(root, folders)
        store.sweep_abandoned(root, "tmp")
        recipe = key.recipe_of(spec, compiler)
        name = key.digest([recipe, spec.cuda_archs])
        with build_lock(root, name, spec.label):
            fresh = next((a for a in request.hits_in(root, recipe) if a not in useless), None)
            artifact = fresh or _attempt(root, spec, compiler, name, headers)
        if artifact is not None:
            return artifact
        log.info("the files or the cache of %s changed as it compiled; starting again", spec.label)
    raise BuildError(
        f"The files of {spec.label} changed during each of {ATTEMPTS} builds. "
        "Stop what is rewriting them, then load again."
    )


def stamps(paths: Iterable[str]) -> Stamps:
    """What exposes any write: ctime cannot be set back, unlike mtime."""
    found: Stamps = {}
    for path in paths:
        try:
            info = os.stat(path)
            found[path] = (max(info.st_ctime_ns, os.lstat(path).st_ctime_ns), *info[1:3])
        except OSError:
            found[path] = None
    return found


def changed(before: Stamps, now: Stamps, began: int) -> set[str]:
    """A file that was not known to be an input before is judged by the clock."""
    return {
        path
        for path, stamp in now.items()
        if (stamp != before[path] if path in before else stamp is None or stamp[0] > began)
    }


def _attempt(
    root: Path, spec: BuildSpec, compiler: Compiler, name: str, headers: set[str]
) -> Path | None:
    """One compile. None if an input changed meanwhile; `headers` then has grown to name it."""
    began = time.time_ns()
    before = stamps([*key.input_files(spec, compiler), *headers])
    recipe = key.recipe_of(spec, compiler)
    log.info("compiling %s", spec.label)
    with store.private_folder(root) as folder:
        try:
            compiled = compiler.compile(spec, folder)
        except OvertakenError:
            return None
        except (BuildError, OSError) as error:
            if stamps(before) != before or not folder.is_dir():
                return None
            if isinstance(error, CompileError):
                kept = root / "logs" / f"{spec.identifier}-{name}.log"
                if _keep_log(root, folder, kept):
                    error.args = (f"{error}\n  Full log: {kept}",)
            raise
        watched = watch_list(spec, compiled)
        sums = key.header_checksums(spec, watched)
        headers.update(key.header_paths(spec, watched).values(), map(str, compiled.headers))
        if changed(before, stamps({*before, *headers}), began):
            return None
        try:
            artifact = store.publish(root, spec, recipe, watched, sums, compiled)
        except BuildError:
            if folder.is_dir():
                raise
            return None
        # A bundle gets neither the log nor the count.
        with contextlib.suppress(CacheError):
            cache = settings.cache_dir()
            _keep_log(cache, folder, reader.log_of(cache, artifact.parent))
            if root == cache:
                pruning.count_in(cache, artifact.parent)
    reader.mark_used(artifact.parent)
    log.info("compiled %s in %.1f s", spec.label, (time.time_ns() - began) / 1e9)
    return artifact


def _keep_log(root: Path, folder: Path, kept: Path) -> bool:
    with contextlib.suppress(OSError):
        if text := (folder / LOG_NAME).read_bytes():
            store.write_file(root, kept, text)
            return True
    return False
