"""From a BuildSpec to a loaded object: bundles first, then the cache, then the compiler."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from opbuild.errors import BuildError, CacheError, ToolchainError
from opbuild.jit import cache, key, settings, targets
from opbuild.jit.key import Json
from opbuild.jit.spec import BuildSpec, Compiler

T = TypeVar("T")

_ATTEMPTS = 20
_loaded: dict[tuple[type, str], Any] = {}
_loading: dict[str, threading.RLock] = {}
os.register_at_fork(after_in_child=_loading.clear)

log = logging.getLogger("opbuild.jit")


class UnloadableError(BuildError):
    """A whole library that this process cannot open. One built here might do."""


def build(spec: BuildSpec, compiler: Compiler, bundles: Sequence[Path] = ()) -> Path:
    """The artifact's path, compiling it if no bundle or cache has it."""
    return _obtain(spec, compiler, bundles, lambda artifact: artifact)


def load(spec: BuildSpec, compiler: Compiler, bundles: Sequence[Path] = ()) -> Any:
    """The loaded artifact. The same content gives the same object for the life of the process."""

    def open_once(artifact: Path) -> Any:
        entry = artifact.parent.name
        with _loading.setdefault(entry, threading.RLock()):
            if (type(compiler), entry) not in _loaded:
                _loaded[type(compiler), entry] = compiler.load(artifact, spec)
            return _loaded[type(compiler), entry]

    return _obtain(spec, compiler, bundles, open_once)


def find(spec: BuildSpec, compiler: Compiler, bundles: Sequence[Path] = ()) -> Path | None:
    """The artifact that a load would use without compiling, if there is one."""
    recipe = key.recipe_of(spec, compiler)
    found = next(_hits(spec, compiler, recipe, bundles, settings.jit_allowed()), None)
    if found is None:
        try:
            compiler.check(spec)
        except ToolchainError:
            return next(_hits(spec, compiler, recipe, bundles, False), None)
    return found


def objection(
    spec: BuildSpec, compiler: Compiler, watched: Json, *, exact: bool, can_build: bool
) -> str | None:
    """Why a build of the right recipe will not do, or None."""
    built = watched["targets"]
    if built != list(spec.cuda_archs) and (
        exact or not targets.can_stand_in(built, spec.cuda_archs)
    ):
        return f"targets: built for {';'.join(built)}, wanted {';'.join(spec.cuda_archs)}"
    return compiler.objection(spec, watched["traits"], can_build)


def hits_in(
    root: Path, spec: BuildSpec, compiler: Compiler, recipe: Json, *, exact: bool, can_build: bool
) -> Iterator[Path]:
    def accepts(watched: Json) -> bool:
        return objection(spec, compiler, watched, exact=exact, can_build=can_build) is None

    return cache.find(root, spec, recipe, accepts)


def _hits(
    spec: BuildSpec, compiler: Compiler, recipe: Json, bundles: Sequence[Path], can_build: bool
) -> Iterator[Path]:
    for root in (*settings.prebuilt_dirs(), *bundles):
        yield from hits_in(root, spec, compiler, recipe, exact=False, can_build=can_build)
    root = settings.cache_dir()
    for artifact in hits_in(root, spec, compiler, recipe, exact=can_build, can_build=can_build):
        cache.mark_used(artifact.parent)
        yield artifact


def _candidates(spec: BuildSpec, compiler: Compiler, bundles: Sequence[Path]) -> Iterator[Path]:
    """Artifacts in order of preference. Asking for more than the hits starts the compiler."""
    recipe = key.recipe_of(spec, compiler)
    can_build = settings.jit_allowed()
    yield from _hits(spec, compiler, recipe, bundles, can_build)
    if not can_build:
        from opbuild.jit.miss import not_prebuilt

        raise not_prebuilt(spec, compiler, recipe, bundles)

    from opbuild.jit.compiling import compile_into

    try:
        yield compile_into(settings.cache_dir(), spec, compiler)
    except ToolchainError:
        # An absent compiler never causes a miss: take anything that runs here.
        yield from _hits(spec, compiler, recipe, bundles, False)
        raise


def _obtain(
    spec: BuildSpec, compiler: Compiler, bundles: Sequence[Path], use: Callable[[Path], T]
) -> T:
    settings.apply_log_level()
    for _ in range(_ATTEMPTS):
        refusal: UnloadableError | None = None
        try:
            for artifact in _candidates(spec, compiler, bundles):
                seen = _inode(artifact)
                try:
                    result = use(artifact)
                except Exception as error:
                    if seen is None or seen != _inode(artifact):
                        refusal = None  # Pruned between finding and opening.
                    elif isinstance(error, UnloadableError):
                        refusal = error
                    else:
                        raise
                else:
                    log.debug("%s is %s", spec.label, artifact)
                    return result
        except BuildError as error:
            raise refusal or error from error.__cause__
        if refusal:
            raise refusal
    raise CacheError(
        f"{spec.label} was deleted from {settings.cache_dir()} each time before it could be "
        "loaded. Stop what is emptying the cache, or set OPBUILD_CACHE_DIR to another folder."
    )


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        info = path.stat()
    except OSError:
        return None
    return info.st_ino, info.st_ctime_ns
