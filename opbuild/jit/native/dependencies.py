"""What an object file depends on: the headers in its depfile."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from opbuild.errors import BuildError
from opbuild.jit.cache import key
from opbuild.jit.cache.watch_list import other_spellings
from opbuild.jit.native.commands import Commands


def read_depfile(path: Path, escaped_for_make: bool) -> list[str]:
    """The prerequisites of the first rule. gcc escapes spaces, `#` and `$`; nvcc only spaces."""
    text = os.fsdecode(path.read_bytes()).replace("\\\n", " ").partition("\n")[0]
    words = re.findall(r"(?:\\ |[^ \t])+", text.partition(":")[2])
    words = [word.replace("\\ ", " ") for word in words]
    return [w.replace("$$", "$").replace("\\#", "#") for w in words] if escaped_for_make else words


def headers_read(
    commands: Commands, reported: Sequence[str]
) -> tuple[list[Path], set[str], list[str]]:
    """(the op's own headers, the include names that it found elsewhere or only asked about, the
    system's files that answered to those). `reported` are more folders of the op's.
    """
    spec, tools, folder = commands.spec, commands.tools, commands.folder
    outside = [*map(str, commands.system_dirs), *tools.host.include_dirs]
    outside += tools.nvcc_host.include_dirs
    system = {os.path.realpath(path) + "/" for path in outside}
    system -= {os.path.realpath(path) + "/" for path in reported}
    roots = [*key.search_roots(spec, reported).values(), key.BINDING_DIR]
    real_roots = {root: os.path.realpath(root) + "/" for root in roots}
    words = set(read_depfile(folder / "0.d", spec.sources[0].suffix != ".cu"))
    of_the_system: set[str] = set()
    own: set[Path] = set()
    names: set[str] = set()

    @functools.cache
    def place(parent: str) -> tuple[str, list[str], list[str]]:
        """(a folder's real path, the system's folders that hold it, the op's that do)"""
        real = os.path.join(os.path.realpath(parent), "")
        homes = [home for home in system if real.startswith(home)]
        inside = [root for root in roots if real.startswith(real_roots[root])]
        # A folder that the op names is its own, even inside a system one: /usr/include/eigen3.
        if any(len(real_roots[root]) > max(map(len, homes), default=0) for root in inside):
            homes = []
        return real, homes, inside

    work = f"{os.path.realpath(folder)}/"
    for word in words:
        path = commands.path_of(word)
        parent, _, name = path.rpartition("/")
        real_parent, homes, inside = place(parent or "/")
        real = real_parent + name
        if homes:
            names.update([real[len(home) :] for home in homes])
            if not real.startswith(work):
                of_the_system.add(real)
        elif real_parent != work:
            if not os.path.exists(path) and re.search(r"[\\:]", word):
                raise BuildError(f"The compiler cannot report the header {path!r}. Rename it.")
            if not word.startswith("../") and path.startswith(tuple(f"{r}/" for r in roots)):
                own.add(Path(path))
            else:
                # A tool may have respelt the path. The key needs it as the op reaches it.
                spellings = [Path(root, real[len(real_roots[root]) :]) for root in inside] or [
                    Path(root, path[len(start) :])
                    for root, start in real_roots.items()
                    if path.startswith(start)
                ]
                own.update(spellings or [Path(real if word.startswith("../") else path)])
    ours = [file for file in (*own, *spec.sources) if not file.is_relative_to(key.BINDING_DIR)]
    names |= other_spellings(ours, roots)
    return sorted(own - set(spec.sources)), names, sorted(of_the_system)
