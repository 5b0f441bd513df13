"""One source's object file. It is a build of its own, with a key, a lock and an entry."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import opbuild
from opbuild import settings
from opbuild.errors import CacheError
from opbuild.jit import cold_build, flags, torch_install
from opbuild.jit.cache import Request, key, reader, store
from opbuild.jit.compiler_output import Compiled
from opbuild.jit.native import (
    cuda_libraries,
    dependencies,
    ninja_build,
    option_files,
    stable_abi,
    tool_choice,
    torch_includes,
)
from opbuild.jit.native.commands import Commands
from opbuild.jit.native.toolchain import Toolchain
from opbuild.jit.spec import BuildSpec, Compiler

_SAID = "output.txt"


@dataclass(frozen=True)
class ObjectSpec(BuildSpec):  # type: ignore[misc]
    """As much of a library's spec as bears on one source."""

    library_label: str = ""

    @property
    def label(self) -> str:
        return f"{self.sources[0].name} of {self.library_label}"


@dataclass(frozen=True)
class Object:
    spec: ObjectSpec
    manifest: key.Json
    said: str
    """The compiler's warnings and remarks."""

    def headers(self) -> list[Path]:
        """The files that it was built from, whether or not they are still there."""
        watched = self.manifest["watched"]
        roots = key.search_roots(self.spec, watched.get("folders", ()))
        roots |= {"": "/", "opbuild": key.BINDING_DIR}
        labels = [*self.manifest["headers"], *(f"opbuild/{name}" for name in watched["binding"])]
        return [Path(roots[top], name) for top, _, name in (x.partition("/") for x in labels)]

    def names(self) -> list[str]:
        """The include names that it found outside the op, or by their full paths."""
        watched = self.manifest["watched"]
        return [*watched["system_headers"].splitlines(), *filter(os.path.isabs, watched["headers"])]

    def is_current(self) -> bool:
        headers = key.header_checksums(self.spec, self.manifest["watched"])
        source = self.manifest["recipe"]["sources"][0][1]
        return (headers, key.checksum(self.spec.sources[0])) == (self.manifest["headers"], source)


class _MacroNeededError(Exception):
    """A source uses a macro of the variant that its text does not spell."""


@dataclass(frozen=True)
class ObjectCompiler(Compiler):
    library: BuildSpec
    tools: Toolchain
    library_facts: Mapping[str, str]
    include_dirs: Callable[[], Sequence[str]]
    """The folders that the compilers say they search, besides those that the spec names."""
    unused: tuple[str, ...] = ()
    """Macros of the variant that are left out. The compiler refuses any use of them."""

    def facts(self, spec: BuildSpec) -> Mapping[str, str]:
        # Objects of different days meet in one link, so they are held to the very same tools.
        tools, toolkit = self.tools, self.tools.toolkit
        host = tools.nvcc_host if spec.sources[0].suffix == ".cu" else tools.host
        programs = tool_choice.split_command(list(host.command))[0]
        facts = {**self.library_facts, **tool_choice.steering()}
        facts |= {
            reader.OBJECT_FACT: f"opbuild {opbuild.__version__}",
            "host": f"{host.version} {host.command[1:]} {tool_choice.fingerprint(programs)}",
            "unused macros": " ".join(self.unused),
            "python": stable_abi.python_build(),
            "torch": torch_install.build_id(),
        }
        if toolkit:
            wheels = cuda_libraries.include_dirs(self.library.ldflags, toolkit)
            facts["toolkit"] = f"{toolkit} {tool_choice.fingerprint([str(toolkit.nvcc)])} {wheels}"
        return facts

    def outdated(self, spec: BuildSpec, traits: Mapping[str, str], exact: bool) -> str | None:
        same = traits.get("system stamps") == _stamps(traits.get("system files", "").splitlines())
        return None if same else "headers: those of the system have changed"

    def compile(self, spec: BuildSpec, folder: Path) -> Compiled:
        with ninja_build.work_folder(folder) as work:
            commands = Commands(spec, self.tools, work, self.library, self.unused)
            steps = {"0.o": commands.compile(0, spec.sources[0])}
            status, said = ninja_build.run(commands, steps)
            if status and self.unused and "poisoned" in said:
                raise _MacroNeededError
            if status:
                raise ninja_build.failure(commands, steps, said, folder)
            folders = self.include_dirs()
            headers, names, system = dependencies.headers_read(commands, folders)
            artifact = (work / "0.o").rename(work / "object.o")
            if not os.path.samefile(work, folder):
                artifact = Path(shutil.move(artifact, folder))
            (folder / _SAID).write_bytes(said.encode())
        given = (*spec.cxx_args, *spec.nvcc_args)
        unnamed = set(flags.named_files(option_files.named_in(given))) - set(key.input_files(spec))
        return Compiled(
            artifact,
            [folder / _SAID],
            [*headers, *map(Path, unnamed)],
            [*names, *unnamed],
            {"system files": "\n".join(system), "system stamps": _stamps(system)},
            list(map(Path, folders)),
        )


def _stamps(paths: Iterable[str]) -> str:
    """For thousands of files that only a package manager changes."""
    try:
        return key.digest([(info.st_size, info.st_mtime_ns) for info in map(os.stat, paths)])
    except OSError:
        return ""


def cache_for(folder: Path) -> Path:
    """Where objects go: to the cache, even for a bundle, or else with the build's own folder."""
    try:
        root = settings.cache_dir()
        store.prepare(root, store.OBJECT_FOLDERS)
        if os.access(root / "objects/entries", os.W_OK):
            return root
    except CacheError:
        pass
    return folder / "cache"


def obtain(root: Path, compiler: ObjectCompiler, source: Path, target: Path) -> Object:
    """Copy a source's object file to `target`, compiling it unless the cache has it."""
    unused = _unspelled_macros(compiler.library, source)
    requests = [
        Request(
            _spec_of(compiler.library, source, left), dataclasses.replace(compiler, unused=left)
        )
        for left in dict.fromkeys([unused, ()])
    ]
    hits = ((r, artifact) for r in requests for artifact in r.hits_in(root, r.recipe()))
    request, artifact = next(hits, (requests[0], None))
    if artifact is None:
        try:
            artifact = cold_build.find_or_compile(root, request, store.OBJECT_FOLDERS)
        except _MacroNeededError:
            request = requests[-1]
            artifact = cold_build.find_or_compile(root, request, store.OBJECT_FOLDERS)
    try:
        shutil.copyfile(artifact, target)
        said = artifact.with_name(_SAID).read_bytes().decode()
    except FileNotFoundError:
        raise cold_build.OvertakenError from None
    manifest = reader.read_manifest(artifact.parent)
    if manifest is None or key.checksum(target) != manifest["files"][artifact.name]:
        raise cold_build.OvertakenError
    assert isinstance(request.spec, ObjectSpec)
    return Object(request.spec, manifest, said)


def _spec_of(library: BuildSpec, source: Path, unused: Sequence[str]) -> ObjectSpec:
    by_nvcc = source.suffix == ".cu"
    return ObjectSpec(
        name=library.name,
        sources=(source,),
        include_paths=library.include_paths,
        cxx_args=() if by_nvcc else library.cxx_args,
        nvcc_args=library.nvcc_args if by_nvcc else (),
        defines=tuple(item for item in library.defines if item[0] not in unused),
        cuda_archs=library.cuda_archs if by_nvcc else (),
        links_torch=library.links_torch,
        module_name=library.module_name,
        library_label=library.label,
    )


def _unspelled_macros(library: BuildSpec, source: Path) -> tuple[str, ...]:
    """The variant's macros that a source seems not to use, so that variants can share it."""
    if len(library.sources) == 1 or not library.defines:
        return ()
    # The compiler allows a poisoned name inside a macro that the command line has defined.
    given = [*tool_choice.command_from("CXX"), *library.cxx_args, *library.nvcc_args]
    given += [*tool_choice.nvcc_variable("PREPEND"), *tool_choice.nvcc_variable("APPEND")]
    given += option_files.named_in(given)
    values = [value for _, value in library.defines]
    folders = [*map(str, library.include_paths), *flags.include_dirs(given), key.BINDING_DIR]
    texts = [text for text, _ in torch_includes.texts([source], folders)]
    words = set(re.findall(rb"\w+", b" ".join(texts)))
    line = " ".join((*given, *values))
    return tuple(
        name for name, _ in library.defines if name.encode() not in words and name not in line
    )
