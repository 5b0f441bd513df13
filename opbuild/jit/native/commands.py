"""The command lines of a native build.

nvcc hands its arguments to a shell and splits them at commas, and depfiles cannot spell every
path. So a path or a macro with unusual characters reaches the tools through a symlink or a
generated header with a plain name.

The engine's own flags are not in the key. A change to them that alters results needs a trait for
`NativeCompiler.objection` to judge, so that caches rebuild and released bundles still load.
"""

from __future__ import annotations

import os
import re
import shlex
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from opbuild import settings
from opbuild.errors import BuildError, InputError, ToolchainError
from opbuild.jit import flags, targets, torch_install
from opbuild.jit.cache import key
from opbuild.jit.native import cuda_libraries, stable_abi, tool_choice
from opbuild.jit.native.toolchain import Toolchain, standard_for
from opbuild.jit.spec import BuildSpec

# Before Python 3.12 the first call is not safe beside another, and variants build in threads.
sysconfig.get_config_vars()

OUTPUT = "out.so"
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C", ".cu")
# Sources written for torch count on these, and fail on ambiguous conversions without them.
TORCH_NVCC_FLAGS = tuple(
    f"-D__CUDA_NO_{what}__"
    for what in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
)


def is_plain(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9_./+=-]*", text) is not None


def _unquoted(flag: str) -> str:
    """An nvcc flag without the quotes that two common spellings carry for nvcc's shell."""
    flag = re.sub(r"""(?<=code=)\\?["']([\w,]+)\\?["']$""", r"[\1]", flag)
    return re.sub(r"""^(-[\w-]+=)?(["'])(-[\w=,+.-]+)\2$""", r"\1\3", flag)


def gencode_flags(archs: Iterable[str]) -> list[str]:
    result = []
    for arch in archs:
        (major, minor), kind, ptx = targets.split_arch(arch)
        name = f"{major}{minor}{kind}"
        codes = ("sm", "compute") if ptx else ("sm",)
        result += [f"-gencode=arch=compute_{name},code={code}_{name}" for code in codes]
    return result


class Commands:
    """Makes the commands of one build, and the links and stubs that they need in its folder."""

    def __init__(
        self,
        spec: BuildSpec,
        tools: Toolchain,
        folder: Path,
        library: BuildSpec | None = None,
        unused: Sequence[str] = (),
    ) -> None:
        """An object goes into `library`, and may not use the macros in `unused`."""
        self.spec, self.tools, self.folder = spec, tools, folder
        self.library, self._unused = library or spec, unused
        self.debug = settings.debugging(spec.name)
        self.aliases: dict[str, str] = {}
        """Plain name in the folder -> the path that it stands for."""
        self.system_dirs = self._system_dirs()
        self.environment = self._environment()
        self._common = self._common_flags()

    def alias(self, path: str | Path) -> str:
        path = str(path)
        if is_plain(path):
            return path
        for name, known in self.aliases.items():
            if known == path:
                return name
        name = f"opbuild-link{len(self.aliases)}-"
        (self.folder / name).symlink_to(path)
        self.aliases[name] = path
        return name

    def path_of(self, word: str) -> str:
        """The path that a tool means by a word."""
        if word.startswith("/"):
            return word
        top, slash, rest = word.removeprefix("./").partition("/")
        return os.path.join(self.folder, self.aliases.get(top, top) + slash + rest)

    def compile(self, index: int, source: Path) -> list[str]:
        if source.suffix not in _SOURCE_SUFFIXES:
            raise BuildError(
                f"{self.library.label} lists {source} as a source, and only "
                f"{' '.join(_SOURCE_SUFFIXES)} files can be compiled. Headers are found by "
                "themselves, and libraries go in extra_ldflags()."
            )
        files = ["-MD", "-MF", f"{index}.d", "-c", self._unit(index, source), "-o", f"{index}.o"]
        if source.suffix == ".cu":
            command = self._nvcc()
            host = [f"-Xcompiler={flag}" for flag in self._last_flags(source)]
            line_info = self.debug and not {"-G", "--device-debug"} & {*command}
            # nvcc then preprocesses for the host and the device at once. With more targets it
            # would also run two compilers in one job's memory.
            given = [
                *command,
                *tool_choice.nvcc_variable("PREPEND"),
                *tool_choice.nvcc_variable("APPEND"),
            ]
            if len(self.spec.cuda_archs) == 1 and not any(
                re.match(r"-t\d*$|-t=|--threads", f) for f in given
            ):
                command.append("--threads=2")
            return [*command, *host, "-Xptxas=-v", *(["-lineinfo"] * line_info), *files]
        command = self.cxx()
        checked = ["-D_GLIBCXX_ASSERTIONS"] * self.debug  # Device code cannot call what it adds.
        return [*command, *self._last_flags(source), *checked, *files]

    def _last_flags(self, source: Path) -> list[str]:
        """For the host compiler, after the user's."""
        result = []
        if self._unused:
            # -imacros comes before all else, even the header that nvcc includes by itself.
            poison = self.folder / "opbuild-unused.h"
            poison.write_text(f"#pragma GCC poison {' '.join(self._unused)}\n", encoding="utf-8")
            result.append(f"-imacros{poison}")
        if self.debug:
            # A debugger needs paths that outlive this folder.
            places = {str(self.folder): str(source.parent), **self.aliases}
            places |= {f"./{name}": path for name, path in self.aliases.items()}
            maps = [f"-fdebug-prefix-map={old}={new}" for old, new in places.items()]
            options = self.folder / "opbuild-debug-flags"
            options.write_bytes(os.fsencode("\n".join(re.sub(r"(\W)", r"\\\1", m) for m in maps)))
            result += ["-g", "-O0", "-UNDEBUG", f"@{options}"]
        return result

    def nvcc_probe(self) -> list[str]:
        """Has nvcc's host compiler say where it searches."""
        return [*self._nvcc(), "-Xcompiler=-v", "-E", "-x", "c++", os.devnull]

    def cxx(self) -> list[str]:
        own = ["-fPIC", "-O2", *self._family_flags(self.tools.host.family)]
        standard = self._standard(self.spec.cxx_args)
        user = self._user_flags(self.spec.cxx_args)
        return [*self.tools.host.command, *own, *standard, *self._common, *user]

    def library_dirs(self) -> list[Path]:
        """The folders of torch's and NVIDIA's libraries."""
        result = [torch_install.folder() / "lib"] if self.spec.links_torch else []
        if toolkit := self.tools.toolkit:
            result += [*cuda_libraries.folders(toolkit), toolkit.library_dir / "stubs"]
        return result

    def link(self, objects: Sequence[str], any_torch: bool = False) -> list[str]:
        """`any_torch`: it keeps to the stable ABI, so another build of torch may load it."""
        spec, toolkit = self.spec, self.tools.toolkit
        is_program = "-pie" in spec.ldflags
        command = [*self.tools.host.command, *([] if is_program else ["-shared"])]
        command += [*objects, "-o", OUTPUT]
        given = self._user_flags(spec.ldflags)
        if toolkit:
            # The runtime is added below.
            given = [flag for flag in given if flag not in ("-lcudart", "-lcudart_static")]
            given = cuda_libraries.resolved(given, toolkit)
        command += given
        if spec.links_torch:
            folder = torch_install.folder() / "lib"
            limited = stable_abi.macro("Py_LIMITED_API", spec.cxx_args) is not None
            names = ["c10", "torch_cpu", "torch"]
            names += [] if is_program or limited or any_torch else ["torch_python"]
            names += ["c10_cuda", "torch_cuda"] if toolkit else []
            command += ["-L", str(folder)]
            command += [f"-l{name}" for name in names if (folder / f"lib{name}.so").exists()]
        else:
            command.append("-Wl,-Bsymbolic")
        if toolkit:
            # A static runtime ties the op to neither the toolkit nor torch's copy of it. Code
            # that links torch shares torch's, or torch's launch checks would miss its errors.
            shared = sorted(toolkit.library_dir.glob("libcudart.so.*"))
            like_torch = (torch_install.cuda_version() or (0,))[0] == toolkit.version[0]
            static = toolkit.library_dir / "libcudart_static.a"
            sharing = spec.links_torch and shared and like_torch and not any_torch
            runtime = shared[0] if sharing else static
            command += [str(runtime), "-Wl,--exclude-libs,libcudart_static.a"]
            command += ["-L", str(toolkit.library_dir), "-L", str(toolkit.library_dir / "stubs")]
            # The runtime's symbols are two fifths of the file, which each load reads. The loader
            # learns from an op's own symbols which torch namespaces it defines.
            if not self._has_debug_info(objects) and not spec.links_torch:
                command.append("-Wl,-x" if flags.link_more(spec.ldflags) else "-s")
            command += ["-ldl", "-lrt", "-lpthread"]
        return command

    def _has_debug_info(self, objects: Sequence[str]) -> bool:
        files = filter(Path.is_file, (self.folder / name for name in objects))
        return any(b".debug_info\0" in file.read_bytes() for file in files)

    def device_link(self, objects: Sequence[str]) -> list[str] | None:
        """The extra step that separately compiled device code needs."""
        separate = r"(-rdc|--relocatable-device-code)[= ]true|(^| )-dc( |$)"
        if not self.tools.toolkit or not re.search(separate, " ".join(self.spec.nvcc_args)):
            return None
        library = f"-L{self.alias(self.tools.toolkit.library_dir)}"
        return [*self._nvcc(), library, "-dlink", *objects, "-o", "device.o"]

    def _nvcc(self) -> list[str]:
        spec, toolkit = self.spec, self.tools.toolkit
        if toolkit is None:
            raise BuildError(f"{spec.label} has a .cu source. Derive it from CUDAOpBuilder.")
        host = ["-fPIC", *self._family_flags(self.tools.nvcc_host.family)]
        optimised = any(re.match(r"-O\d|--optimize", f) for f in flags.unforwarded(spec.nvcc_args))
        user = self._user_flags(self._macros_to_header(map(_unquoted, spec.nvcc_args)))
        if self.debug:
            # nvcc puts its own level after the flags that it hands to the host compiler.
            own = [not i or not user[i - 1].startswith("-X") for i in range(len(user))]
            user = [f for f, o in zip(user, own, strict=True) if not (o and re.match(r"-O\d", f))]
        for flag in user:
            if re.search(r"[$`;&|<>\\\"'()\n]", flag):
                raise InputError(
                    f"{spec.label} has the nvcc flag {flag!r}, which nvcc would hand to a shell. "
                    "Remove the shell's special characters from it."
                )
        return [
            f"{self.alias(toolkit.nvcc.parent.parent)}/{toolkit.nvcc.parent.name}/nvcc",
            *([] if tool_choice.host_in_flags(user) else ["-ccbin", self._nvcc_host()]),
            f"-Xcompiler={','.join(host)}",
            "--expt-relaxed-constexpr",
            *([] if optimised or self.debug else ["-O2"]),
            *(TORCH_NVCC_FLAGS if spec.links_torch else ()),
            *([] if targets.target_flags(user) else gencode_flags(spec.cuda_archs)),
            *self._standard(user),
            *self._common,
            *user,
        ]

    def _nvcc_host(self) -> str:
        """nvcc takes one program, so a launcher such as ccache goes into a script."""
        host = self.tools.nvcc_host
        if len(host.command) == 1 and is_plain(host.command[0]):
            return host.command[0]
        script = self.folder / "host" / ("clang++" if host.family == "clang" else "g++")
        script.parent.mkdir(exist_ok=True)
        script.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(host.command)} "$@"\n'))
        script.chmod(0o700)
        return str(script)

    @staticmethod
    def _family_flags(family: str) -> list[str]:
        # gcc otherwise shares an inline function's statics between libraries, and so between
        # two versions of one op; and reports a header under -isystem by where its links lead.
        return ["-fno-gnu-unique", "-fno-canonical-system-headers"] if family == "gcc" else []

    def _standard(self, given: Iterable[str]) -> list[str]:
        if any(flag.lstrip("-").startswith("std") and "stdlib" not in flag for flag in given):
            return []
        return [f"-std=c++{standard_for(self.spec)}"]

    def _unit(self, index: int, source: Path) -> str:
        if is_plain(str(source)) and is_plain(os.path.realpath(source)):
            return str(source)
        if re.search(r'["\n\\]', source.name):
            raise InputError(
                f"{source} has a quote, a backslash or a newline in its name. Rename it."
            )
        # nvcc resolves a symlinked source before passing it on, so include it from a stub.
        stub = f"opbuild-unit{index}{source.suffix}"
        include = f'#include "{self.alias(source.parent)}/{source.name}"\n'
        (self.folder / stub).write_bytes(os.fsencode(include))
        return stub

    def _user_flags(self, given: Iterable[str]) -> list[str]:
        result = []
        for flag, path in flags.split_paths(given):
            if self.debug and re.fullmatch(r"-s|-DNDEBUG(=.*)?|-Wl,(-[sS]|--strip-\w+)", flag):
                continue
            if path is None:
                # -MMD would leave the headers under -isystem out of the depfile.
                result.append("-MD" if flag == "-MMD" else flag)
            elif not os.path.isabs(path):
                result += [flag, path]
            elif flag in flags.HEADER_FLAGS:
                folder, name = os.path.split(path)
                result += [flag, f"{self.alias(folder)}/{name}"]
            else:
                result += [flag, self.alias(path)]
        return result

    def _macros_to_header(self, given: Iterable[str], name: str = "nvcc") -> list[str]:
        kept, lines = [], []
        rest = iter(given)
        for flag in rest:
            flag = flag + next(rest, "") if flag == "-D" else flag
            if flag.startswith("-D") and not is_plain(flag):
                macro, equals, value = flag[2:].partition("=")
                if "\n" in flag or value.endswith("\\"):
                    raise InputError(f"The macro {macro} must fit one line. Put it in a header.")
                lines.append(f"#define {macro} {value if equals else 1}\n")
            else:
                kept.append(flag)
        if not lines:
            return kept
        header = self.folder / f"opbuild-{name}-macros.h"
        header.write_bytes(os.fsencode("".join(lines)))
        return ["-include", str(header), *kept]

    def _common_flags(self) -> list[str]:
        spec = self.spec
        macros = dict(spec.defines)
        if spec.links_torch:
            macros["TORCH_EXTENSION_NAME"] = spec.module_name or spec.identifier
            macros["TORCH_API_INCLUDE_EXTENSION_H"] = "1"
        if tool_choice.uses_limited_api(spec):
            macros["Py_LIMITED_API"] = "0x030A0000"
        if spec.module_name:
            macros["OPBUILD_MODULE_NAME"] = spec.module_name
        if self.library.cuda_archs:
            macros["OPBUILD_CUDA"] = "1"
        result = self._macros_to_header([f"-D{k}={v}" for k, v in macros.items()], "variant")
        result += [f"-I{self.alias(path)}" for path in (*spec.include_paths, Path(key.BINDING_DIR))]
        for path in self.system_dirs:
            result += ["-isystem", self.alias(path)]
        return result

    def _system_dirs(self) -> list[Path]:
        python = Path(sysconfig.get_path("include"))
        if not (python / "Python.h").is_file():
            raise ToolchainError(
                f"{self.spec.label} needs Python's headers, and {python} lacks them.\n"
                f"  Install them with: apt install python{sysconfig.get_python_version()}-dev"
            )
        torch = torch_install.folder() / "include"
        if self.spec.links_torch:
            folders = [torch, torch / "torch/csrc/api/include"]
        else:
            # Nothing else of torch is in sight, or it could enter a build whose key omits torch.
            folders = [self.folder / "dlpack"]
            (folders[0] / "ATen").mkdir(parents=True, exist_ok=True)
            (folders[0] / "ATen/dlpack.h").write_bytes((torch / "ATen/dlpack.h").read_bytes())
        if toolkit := self.tools.toolkit:
            folders += [toolkit.include_dir, toolkit.include_dir / "cccl"]
            folders += cuda_libraries.include_dirs(self.library.ldflags, toolkit)
        # Naming one of the compiler's own folders again would break its #include_next.
        builtin = self.tools.host.include_dirs
        return [f for f in (*folders, python) if f.is_dir() and os.path.realpath(f) not in builtin]

    def _environment(self) -> dict[str, str]:
        # These would redirect the depfile, or have ninja wait for an outer make's job tokens.
        dropped = ("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "MAKEFLAGS", "CLICOLOR_FORCE")
        environment = {k: v for k, v in os.environ.items() if k not in dropped}
        for name in ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"):
            if name in environment:
                folders = [os.path.abspath(item) for item in environment[name].split(":") if item]
                environment[name] = ":".join(map(self.alias, folders))
        # With a base folder, ccache reports headers by paths that start at our temporary one.
        environment["CCACHE_BASEDIR"] = ""
        return environment | {"TMPDIR": str(self.folder), "LC_ALL": "C", "NINJA_STATUS": ""}
