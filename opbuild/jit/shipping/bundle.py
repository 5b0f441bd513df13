"""Building ahead of time. A bundle is a cache folder, made for other machines."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from opbuild import settings
from opbuild.errors import BuildError, InputError
from opbuild.jit import engine, pool, targets
from opbuild.jit.cache import Request, reader, store
from opbuild.jit.cold_build import compile_into
from opbuild.jit.compiler_output import Compiled
from opbuild.jit.spec import BuildSpec, Compiler


class Buildable(Protocol):
    """What the engine needs of an OpBuilder."""

    def spec(self, **variant: int | str) -> BuildSpec: ...
    def compiler(self) -> Compiler: ...
    def variants(self) -> Iterable[Mapping[str, int | str]]: ...
    def parts(self) -> Sequence[Buildable]: ...
    def bundles(self) -> Sequence[Path]: ...


class Unit(Request):
    """One variant of one builder."""

    def __init__(self, spec: BuildSpec, compiler: Compiler, bundles: Sequence[Path]) -> None:
        super().__init__(spec, compiler, bundles, to_run=False)

    def find(self) -> Path | None:
        """The artifact, if a bundle or the cache has it."""
        return engine.find(self)


@dataclass(frozen=True)
class Outcome:
    unit: Unit
    artifact: Path | None
    compiled: bool
    seconds: float
    error: BuildError | None = None


@contextlib.contextmanager
def targeting(archs: str | None) -> Iterator[None]:
    """Make builders aim at these GPU architectures, as TORCH_CUDA_ARCH_LIST would."""
    if archs is None:
        yield
        return
    parsed = targets.parse_archs(archs)
    if not parsed:
        raise InputError("The list of architectures is empty. Write it like '8.0;9.0a'.")
    before = os.environ.get("TORCH_CUDA_ARCH_LIST")
    os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(parsed)
    try:
        yield
    finally:
        del os.environ["TORCH_CUDA_ARCH_LIST"]
        if before is not None:
            os.environ["TORCH_CUDA_ARCH_LIST"] = before


def units_of(builders: Iterable[Buildable]) -> list[Unit]:
    """Every variant of the builders and of their parts, each once."""
    found: dict[BuildSpec, Unit] = {}
    for builder in builders:
        for variant in builder.variants():
            spec = builder.spec(**variant)
            found.setdefault(spec, Unit(spec, builder.compiler(), builder.bundles()))
        for unit in units_of(builder.parts()):
            found.setdefault(unit.spec, unit)
    return list(found.values())


def build_units(
    units: Sequence[Unit],
    out: Path | None = None,
    on_done: Callable[[Outcome], object] = lambda outcome: None,
) -> list[Outcome]:
    """Build in parallel into the bundle `out`, or else into the cache.

    One unit's failure is its outcome, and the others go on. `on_done` runs on worker threads.
    Asking for a build is not compiling on first use, so OPBUILD_NO_JIT does not apply.
    """
    root = settings.cache_dir() if out is None else settings.absolute(out)
    store.prepare(root)
    settings.apply_log_level()

    def build(unit: Unit) -> Outcome:
        began = time.perf_counter()
        try:
            artifact = _reuse(root, unit)
            compiled = artifact is None
            artifact = artifact or compile_into(root, unit)
            engine.show_output(unit.spec, artifact)
            outcome = Outcome(unit, artifact, compiled, time.perf_counter() - began)
        except Exception as cause:
            error = cause if isinstance(cause, BuildError) else _failure(unit, cause)
            outcome = Outcome(unit, None, False, time.perf_counter() - began, error)
        on_done(outcome)
        return outcome

    return pool.run_all(build, units)


def _failure(unit: Unit, cause: Exception) -> BuildError:
    error = BuildError(f"Building {unit.spec.label} raised {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _reuse(root: Path, unit: Unit) -> Path | None:
    """The unit's artifact in `root`, copied there from the cache if need be."""
    recipe = unit.recipe()
    for source in dict.fromkeys([root, settings.cache_dir()]):
        for artifact in unit.hits_in(source, recipe):
            if source == root:
                return artifact
            if manifest := reader.read_manifest(artifact.parent):
                others = [artifact.with_name(n) for n in manifest["files"] if n != artifact.name]
                watched, headers = manifest["watched"], manifest["headers"]
                with contextlib.suppress(BuildError):  # Pruned meanwhile.
                    files = Compiled(artifact, others)
                    return store.publish(root, unit.spec, recipe, watched, headers, files)
    return None
