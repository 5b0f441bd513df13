"""The cache. A `Request` says which entries with the right key will do, and where to look.

It stands in the package's own file because each further import is a part of every warm load.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from opbuild import settings
from opbuild.jit import targets
from opbuild.jit.cache import key, reader
from opbuild.jit.cache.key import Json
from opbuild.jit.spec import BuildSpec, Compiler


class Request:
    """A build that somebody wants. `to_run` is false when it may be for another machine."""

    def __init__(
        self, spec: BuildSpec, compiler: Compiler, bundles: Sequence[Path] = (), to_run: bool = True
    ) -> None:
        self.spec, self.compiler, self.bundles, self.to_run = spec, compiler, bundles, to_run

    def recipe(self) -> Json:
        return key.recipe_of(self.spec, self.compiler)

    def objection(self, watched: Json, *, exact: bool, can_build: bool) -> str | None:
        """Why a build of the right recipe will not do, or None."""
        built, wanted = watched["targets"], list(self.spec.cuda_archs)
        if built != wanted and (exact or not targets.can_stand_in(built, wanted)):
            return f"targets: built for {';'.join(built)}, wanted {';'.join(wanted)}"
        if exact and watched["binding"] != key.binding_checksums(watched["binding"]):
            return "binding: built with the headers of another release"
        if reason := self.compiler.outdated(self.spec, watched["traits"], exact):
            return reason
        reason = self.compiler.objection(self.spec, watched["traits"], can_build)
        if reason and not self.to_run:
            cannot_run = self.compiler.objection(self.spec, watched["traits"], False)
            return None if reason == cannot_run else reason
        return reason

    def hits_in(
        self, root: Path, recipe: Json, *, exact: bool = True, can_build: bool = True
    ) -> Iterator[Path]:
        def accepts(watched: Json) -> bool:
            return self.objection(watched, exact=exact, can_build=can_build) is None

        shipped, note_use = root in self.bundles, root not in self.read_only_roots()
        yield from reader.find(root, self.spec, recipe, accepts, shipped=shipped, note_use=note_use)
        if not exact and (released := self.compiler._released(self.spec)):
            earlier = key.recipe_of(self.spec, released)
            if earlier != recipe:
                yield from reader.find(root, self.spec, earlier, accepts, shipped=shipped)

    def hits(self, recipe: Json, can_build: bool) -> Iterator[Path]:
        """From bundles, whatever runs here; from the cache, what a build would give."""
        for root in self.read_only_roots():
            yield from self.hits_in(root, recipe, exact=False, can_build=False)
        root = settings.cache_dir()
        yield from self.hits_in(root, recipe, can_build=can_build)
        if not can_build:
            yield from self.hits_in(root, recipe, exact=False, can_build=False)

    def read_only_roots(self) -> list[Path]:
        return [*settings.prebuilt_dirs(), *self.bundles]
