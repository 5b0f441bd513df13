"""What a finished build depends on: the headers in its depfiles, and the CPU it assumes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from opbuild.errors import BuildError
from opbuild.jit import flags
from opbuild.jit.cache import key
from opbuild.jit.native import tool_choice
from opbuild.jit.native.commands import Commands
from opbuild.jit.native.toolchain import run_tool

_ASKED_ABOUT = re.compile(rb'__has_include(?:_next)?\s*\(\s*[<"]([^">\n]+)')
_SPELLED = re.compile(rb'#[ \t]*include[ \t]*(?:"|<(?=/))([^">\n]+)')
# A macro that the compiler defines when it may emit an instruction -> its /proc/cpuinfo name.
_SAME_NAME = (
    "ssse3 sse4_1 sse4_2 sse4a popcnt movbe avx avx2 fma fma4 xop f16c bmi2 adx aes vaes gfni "
    "vpclmulqdq amx_tile amx_int8 amx_bf16 avx512f avx512cd avx512bw avx512dq avx512vl "
    "avx512ifma avx512vbmi"
)
_FEATURES = {
    **{f"__{name.upper()}__": name for name in _SAME_NAME.split()},
    **{
        f"__AVX512{name.upper()}__": f"avx512_{name}"
        for name in ("vnni", "bf16", "fp16", "vbmi2", "bitalg", "vpopcntdq")
    },
    "__SSE3__": "pni",
    "__BMI__": "bmi1",
    "__LZCNT__": "abm",
    "__SHA__": "sha_ni",
    "__PCLMUL__": "pclmulqdq",
    "__AVXVNNI__": "avx_vnni",
    "__ARM_FEATURE_SVE": "sve",
    "__ARM_FEATURE_SVE2": "sve2",
    "__ARM_FEATURE_ATOMICS": "atomics",
    "__ARM_FEATURE_DOTPROD": "asimddp",
    "__ARM_FEATURE_MATMUL_INT8": "i8mm",
    "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC": "bf16",
    "__ARM_FEATURE_FP16_VECTOR_ARITHMETIC": "asimdhp",
}


def read_depfile(path: Path, escaped_for_make: bool) -> list[str]:
    """The prerequisites of the first rule. gcc escapes spaces, `#` and `$`; nvcc only spaces."""
    text = os.fsdecode(path.read_bytes()).replace("\\\n", " ").partition("\n")[0]
    words = re.findall(r"(?:\\ |[^ \t])+", text.partition(":")[2])
    words = [word.replace("\\ ", " ") for word in words]
    return [w.replace("$$", "$").replace("\\#", "#") for w in words] if escaped_for_make else words


def headers_read(commands: Commands) -> tuple[list[Path], set[str]]:
    """(the op's own headers, the include names that it found elsewhere or only asked about)"""
    spec, tools, folder = commands.spec, commands.tools, commands.folder
    outside = [*map(str, commands.system_dirs), *tools.host.include_dirs]
    outside += tools.nvcc_host.include_dirs
    system = {os.path.realpath(path) + "/" for path in outside}
    roots = [*key.search_roots(spec).values(), key.BINDING_DIR]
    real_roots = {root: os.path.realpath(root) + "/" for root in roots}
    words = {
        word
        for index, source in enumerate(spec.sources)
        for word in read_depfile(folder / f"{index}.d", source.suffix != ".cu")
    }
    own: set[Path] = set()
    names: set[str] = set()
    real_dirs: dict[str, str] = {}
    for word in words:
        top, slash, rest = word.removeprefix("./").partition("/")
        path = os.path.join(folder, commands.aliases.get(top, top) + slash + rest)
        parent, name = os.path.split(path)
        if parent not in real_dirs:
            real_dirs[parent] = os.path.realpath(parent)
        real = os.path.join(real_dirs[parent], name)
        homes = [home for home in system if real.startswith(home)]
        nearest = max(map(len, homes), default=0)
        # A folder that the op names is its own, even inside a system one: /usr/include/eigen3.
        inside = [r for r in roots if real.startswith(real_roots[r])]
        if homes and not any(len(real_roots[root]) > nearest for root in inside):
            names.update(real[len(home) :] for home in homes)
        elif real_dirs[parent] != os.path.realpath(folder):
            if not os.path.exists(path) and re.search(r"[\\:]", word):
                raise BuildError(f"The compiler cannot report the header {path!r}. Rename it.")
            if not word.startswith("../") and path.startswith(tuple(f"{r}/" for r in roots)):
                own.add(Path(path))
            else:
                # A tool may have respelt the path. The key needs it as the op reaches it.
                spellings = [Path(root, real[len(real_roots[root]) :]) for root in inside]
                own.update(spellings or [Path(real if word.startswith("../") else path)])
    ours = [file for file in (*own, *spec.sources) if not file.is_relative_to(key.BINDING_DIR)]
    names |= _other_spellings(ours, roots)
    return sorted(own - set(spec.sources)), names


def _other_spellings(files: Iterable[Path], roots: Sequence[str]) -> set[str]:
    """Names that a depfile leaves out: those only asked about, those in a header's own folder,
    and those that are full paths.
    """
    names: set[str] = set()
    for file in files:
        try:
            text = file.read_bytes()
        except OSError:
            continue
        asked = {os.fsdecode(name) for name in _ASKED_ABOUT.findall(text)}
        quoted = {os.fsdecode(name) for name in _SPELLED.findall(text)}
        parent = str(file.parent)
        nested = [parent[len(root) + 1 :] for root in roots if parent.startswith(root + "/")]
        names |= asked | {os.path.join(sub, name) for sub in nested for name in asked | quoted}
        names.update(filter(os.path.isabs, quoted))
    return names


def cpu_features_used(commands: Commands) -> list[str]:
    """The instruction sets that the flags let the compiler use anywhere in the library."""
    spec, tools = commands.spec, commands.tools
    # Option files and flags with a value can name instructions too, so the compiler gets them all.
    given = [flag for flag, path in flags.split_paths(spec.cxx_args) if path is None]
    probes = [[*tools.host.command, *given]]
    if tools.toolkit:
        nvcc_flags = (*tool_choice.nvcc_variable("PREPEND"), *spec.nvcc_args)
        words = re.split(
            r"[, ]|=(?=-)", " ".join((*nvcc_flags, *tool_choice.nvcc_variable("APPEND")))
        )
        not_for_the_host = ("-maxr", "-m64", "-march=compute", "-mllvm", "-minimal")
        machine = [w for w in words if w.startswith("-m") and not w.startswith(not_for_the_host)]
        probes.append([*tools.nvcc_host.command, *machine])
    macros = ""
    for probe in dict.fromkeys(map(tuple, probes)):
        macros += run_tool([*probe, "-w", "-x", "c++", "-E", "-dM", "-"], commands.folder)[1]
    return sorted(name for macro, name in _FEATURES.items() if f"#define {macro} " in macros)
