"""A miss: compile in a private folder, make sure that the inputs held still, publish."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from opbuild.errors import BuildError, CacheError, CompileError
from opbuild.jit import progress
from opbuild.jit.cache import key, reader, store
from opbuild.jit.cache.locks import build_lock
from opbuild.jit.cache.lookup import Request
from opbuild.jit.cache.watch_list import watch_list
from opbuild.jit.spec import BuildSpec, Compiler

LOG_NAME = "build.log"
_ATTEMPTS = 20

log = logging.getLogger("opbuild.jit")

_Stamps = dict[str, tuple[int, int, int] | None]


def compile_into(root: Path, request: Request, useless: Collection[Path] = ()) -> Path:
    """Compile a spec into a cache, unless somebody else does so first.

    `useless` are artifacts there that the caller could not open.
    """
    spec, compiler = request.spec, request.compiler
    headers: set[str] = set()
    for _ in range(_ATTEMPTS):
        store.prepare(root)
        store.sweep_abandoned(root, "tmp")
        recipe = key.recipe_of(spec, compiler)
        name = key.digest([recipe, spec.cuda_archs])
        with progress.compiling(spec.label), build_lock(root, name, spec.label):
            fresh = [a for a in request.hits_in(root, recipe) if a not in useless]
            artifact = fresh[0] if fresh else _attempt(root, spec, compiler, name, headers)
        if artifact is not None:
            return artifact
        log.info("the files or the cache of %s changed as it compiled; starting again", spec.label)
    raise BuildError(
        f"The files of {spec.label} changed during each of {_ATTEMPTS} builds. "
        "Stop what is rewriting them, then load again."
    )


def _stamps(paths: Iterable[str]) -> _Stamps:
    """What exposes any write: ctime cannot be set back, unlike mtime."""
    stamps: _Stamps = {}
    for path in paths:
        try:
            info = os.stat(path)
            stamps[path] = (max(info.st_ctime_ns, os.lstat(path).st_ctime_ns), *info[1:3])
        except OSError:
            stamps[path] = None
    return stamps


def _attempt(
    root: Path, spec: BuildSpec, compiler: Compiler, name: str, headers: set[str]
) -> Path | None:
    """One compile. None if an input changed meanwhile; `headers` then has grown to name it."""
    began = time.time_ns()
    before = _stamps([*key.input_files(spec), *headers])
    recipe = key.recipe_of(spec, compiler)
    log.info("compiling %s", spec.label)
    with store.private_folder(root) as folder:
        try:
            compiled = compiler.compile(spec, folder)
        except (BuildError, OSError) as error:
            if _stamps(before) != before or not folder.is_dir():
                return None
            if isinstance(error, CompileError):
                error.args = (f"{error}{_keep_log(root, folder, spec, name)}",)
            raise
        watched = watch_list(spec, compiled)
        sums = key.header_checksums(spec, watched)
        headers.update(key.header_paths(spec, watched).values(), map(str, compiled.headers))
        for path, stamp in _stamps({*before, *headers}).items():
            if stamp != before[path] if path in before else stamp is None or stamp[0] > began:
                return None
        artifact = store.publish(root, spec, recipe, watched, sums, compiled)
    reader.mark_used(artifact.parent)
    log.info("compiled %s in %.1f s", spec.label, (time.time_ns() - began) / 1e9)
    return artifact


def _keep_log(root: Path, folder: Path, spec: BuildSpec, name: str) -> str:
    kept = root / "logs" / f"{spec.identifier}-{name}.log"
    try:
        with store.writing(root):
            store.write_file(root, kept, (folder / LOG_NAME).read_bytes())
    except CacheError:
        return ""
    return f"\n  Full log: {kept}"
