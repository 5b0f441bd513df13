"""From a BuildSpec to a loaded object: bundles first, then the cache, then the compiler."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from opbuild import settings
from opbuild.errors import BuildError, CacheError, NotPrebuiltError, ToolchainError
from opbuild.jit.cache import Request, reader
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
    return _obtain(Request(spec, compiler, bundles, to_run=False), lambda artifact: artifact)


def load(spec: BuildSpec, compiler: Compiler, bundles: Sequence[Path] = ()) -> Any:
    """The loaded artifact. The same content gives the same object for the life of the process."""

    def open_once(artifact: Path) -> Any:
        entry = artifact.parent.name
        with _loading.setdefault(entry, threading.RLock()):
            if (type(compiler), entry) not in _loaded:
                loaded = compiler.load(artifact, spec)
                pickles_as(loaded, load, spec, compiler, tuple(bundles))
                _loaded[type(compiler), entry] = loaded
            return _loaded[type(compiler), entry]

    return _obtain(Request(spec, compiler, bundles), open_once)


def pickles_as(loaded: T, function: Callable[..., Any], *arguments: Any) -> T:
    """Make a copy of loaded code the same object, and its pickle a call that loads it again."""
    # copy and pickle look on the instance, so a module keeps its type. torch.ops is everyone's.
    members = getattr(loaded, "__dict__", None)
    if isinstance(members, dict) and members.get("__name__") != "torch.ops":
        members["__deepcopy__"] = lambda memo: loaded
        members["__reduce_ex__"] = lambda protocol: (function, arguments)
    return loaded


def find(request: Request) -> Path | None:
    """The artifact that would be used without compiling, if there is one."""
    recipe = request.recipe()
    found = next(request.hits(recipe, settings.jit_allowed()), None)
    if found is None:
        try:
            request.compiler.check(request.spec)
        except ToolchainError:
            return next(request.hits(recipe, can_build=False), None)
    return found


def show_output(spec: BuildSpec, artifact: Path) -> None:
    """Under `verbose`, log what the compiler said, however long ago that was."""
    if log.isEnabledFor(logging.INFO):
        with contextlib.suppress(OSError, CacheError):
            path = reader.log_of(settings.cache_dir(), artifact.parent)
            said = path.read_text(encoding="utf-8", errors="replace").rstrip()
            log.info("the compiler's output for %s, kept in %s:\n%s", spec.label, path, said)


def _candidates(request: Request, useless: Collection[Path]) -> Iterator[Path]:
    """Artifacts in order of preference. Asking for more than the hits starts the compiler."""
    recipe = request.recipe()
    can_build = settings.jit_allowed()
    yield from request.hits(recipe, can_build)
    if not can_build:
        from opbuild.jit.cache.miss_report import not_prebuilt

        raise not_prebuilt(request, recipe)

    from opbuild.jit.cold_build import compile_into

    try:
        artifact = compile_into(settings.cache_dir(), request, useless)
    except ToolchainError:
        # An absent compiler never causes a miss: take anything that runs here.
        yield from request.hits(recipe, can_build=False)
        raise
    # A fresh build may be meant for another machine, as when its flags say so.
    manifest = reader.read_manifest(artifact.parent)
    if manifest is None:
        return  # Pruned already.
    traits = manifest["watched"]["traits"]
    # Asked only once: a linked file may change between two looks, and that is no lasting fault.
    if request.compiler.outdated(request.spec, traits, False):
        return  # Overtaken already.
    if request.to_run and (reason := request.compiler.objection(request.spec, traits, False)):
        raise BuildError(
            f"{request.spec.label} was built, but cannot run here. {reason}.\n"
            "  Change the flags or the tools that ask for that."
        )
    yield artifact


def _obtain(request: Request, use: Callable[[Path], T]) -> T:
    spec = request.spec
    settings.apply_log_level()
    for _ in range(_ATTEMPTS):
        useless: dict[Path, UnloadableError] = {}
        for artifact in _until_failure(_candidates(request, useless), useless):
            seen = _inode(artifact)
            try:
                if seen is not None:
                    show_output(spec, artifact)
                    result = use(artifact)
                    log.debug("%s is %s", spec.label, artifact)
                    return result
            except Exception as error:
                if seen != _inode(artifact):
                    continue  # Pruned between finding and opening.
                if not isinstance(error, UnloadableError):
                    raise
                useless[artifact] = error
        if useless:
            raise list(useless.values())[-1]
    raise CacheError(
        f"{spec.label} was deleted from {settings.cache_dir()} each time before it could be "
        "loaded. Stop what is emptying the cache, or set OPBUILD_CACHE_DIR to another folder."
    )


def _until_failure(candidates: Iterator[Path], useless: Collection[Path]) -> Iterator[Path]:
    """Why an artifact would not open says more than why no other could be had."""
    try:
        yield from candidates
    except (NotPrebuiltError, ToolchainError):
        if not useless:
            raise


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        info = path.stat()
    except OSError:
        return None
    return info.st_ino, info.st_ctime_ns
