"""Asking the linker what it read, and its driver where it was told to search."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from opbuild.jit import flags
from opbuild.jit.cache import key
from opbuild.jit.cache.watch_list import names_under
from opbuild.jit.native import link_state, option_files
from opbuild.jit.native.commands import Commands
from opbuild.jit.native.toolchain import run_tool

ASK = "-Wl,--dependency-file=link.d"
ASK_AN_OLD_LINKER = ("-Wl,--trace", "-Wl,--trace")
"""For binutils before 2.35 and lld before 12. GNU ld names more when it is asked twice."""

# What every link takes from the system, whose upgrade is no more a miss than the compiler's.
_RUNTIME = re.compile(
    r"\w*crt\w*\.o|ld-linux.*|lib(c|m|mvec|dl|rt|pthread|gcc|stdc\+\+|c\+\+|gomp|omp)(_\w+|-[\d.]+)?\..*"
)
# What opbuild adds by itself, and judges by other means.
_OURS = re.compile(r"lib(cudart|cudadevrt|c10|torch)(_\w+)?\.(a|so[.\d]*)")


def reported(commands: Commands) -> list[str]:
    """The files in the linker's depfile. Only lld escapes them, and each has a line."""
    text = os.fsdecode((commands.folder / "link.d").read_bytes()).partition("\n\n")[0]
    words = [line.strip().removesuffix(" \\") for line in text.splitlines()[1:]]
    paths = [commands.path_of(word) for word in words]
    plain = [commands.path_of(re.sub(r"\\([ #\\])", r"\1", w).replace("$$", "$")) for w in words]
    return [
        path if os.path.exists(path) else other for path, other in zip(paths, plain, strict=True)
    ]


def traced(said: str, commands: Commands) -> tuple[list[str], str]:
    """(the files that --trace named, the rest of the output)"""
    paths, rest = [], []
    for line in said.splitlines(keepends=True):
        # FILE, ARCHIVE(MEMBER), (ARCHIVE)MEMBER or -lNAME (FILE)
        parts = [line.rstrip("\n"), *re.split(r"[()\n]", line)]
        if found := [path for path in map(commands.path_of, parts) if os.path.isfile(path)]:
            paths.append(found[0])
        elif ": mode " not in line:
            rest.append(line)
    return paths, "".join(rest)


def record_of(
    commands: Commands, link: Sequence[str], read: Iterable[str], outputs: set[str]
) -> key.Json:
    """What `link_state` judges, without the states."""
    spec = commands.spec
    roots = set(link_state.roots(spec).values())
    real_roots = set(map(os.path.realpath, roots))
    bare = [*commands.tools.host.command, "-shared", "0.o"]
    system = {os.path.realpath(folder) for folder in _searched(commands, bare)} - real_roots
    own = {os.path.realpath(folder) for folder in commands.library_dirs()}
    searched = {os.path.realpath(folder): folder for folder in _searched(commands, link)}
    others = [f for real, f in searched.items() if real not in system | real_roots | own]

    given = [*spec.ldflags, *option_files.named_in(spec.ldflags)]
    # A library that -l could mean is left to the linker, which knows whether it did.
    inputs = {*read, *flags.named_files([flag for flag in given if not flag.startswith("-l")])}
    inputs -= outputs - set(option_files.reached_by(spec.ldflags))
    inputs.update([member for path in inputs for member in _thin_members(path)])
    names: set[str] = set()
    paths: set[str] = set()
    in_system: set[str] = set()
    for path in inputs:
        folder, name = os.path.split(path)
        real = os.path.realpath(folder)
        if real == str(commands.folder) or (real in own and _OURS.fullmatch(name)):
            continue
        is_users = real in real_roots or (real in searched and real not in system)
        is_runtime = not is_users and _RUNTIME.fullmatch(name)
        stem, suffix = os.path.splitext(name)
        rivals = {f"{stem}.so", f"{stem}.a"} if suffix in (".so", ".a") else {name}
        if (real in searched or suffix in (".so", ".a")) and not (is_runtime and len(rivals) == 1):
            names |= rivals
            paths.update(f"{other}/{rival}" for other in others for rival in rivals)
            if not is_runtime:
                in_system.update(f"{other}/{rival}" for other in system for rival in rivals)
        if inside := names_under(roots, path):
            names |= inside
        elif real in system and not is_runtime:
            in_system.add(f"{real}/{name}")
        elif real not in own and not is_runtime:
            paths.add(path)
    return {"names": sorted(names), "paths": sorted(paths), "system": sorted(in_system)}


def _searched(commands: Commands, link: Sequence[str]) -> Iterator[str]:
    """The -L folders of the command that the driver would give the linker."""
    status, said = run_tool([*option_files.expanded(link), "-###"], commands.folder)
    for line in said.splitlines():
        if line.startswith(" ") and not status:
            with contextlib.suppress(ValueError):
                words = option_files.expanded(shlex.split(line))
                yield from map(commands.path_of, flags.library_dirs(words))


def _thin_members(path: str) -> list[str]:
    """A thin archive holds only the names of its members, and only gold reports those."""
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        if file.read(8) == b"!<thin>\n":
            # Its first members are tables: of symbols, and then of names.
            while (header := file.read(60)).startswith(b"/"):
                size = int(header[48:58])
                table = file.read(size + size % 2)
                if header.startswith(b"//"):
                    names = filter(None, os.fsdecode(table).split("\n"))
                    folder = os.path.dirname(path)
                    return [os.path.join(folder, name.removesuffix("/")) for name in names]
    return []
