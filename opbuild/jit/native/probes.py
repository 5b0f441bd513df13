"""Asking the compilers what a spec's flags mean: where they search, and what they may emit."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from opbuild.jit import flags
from opbuild.jit.cache import key
from opbuild.jit.native import tool_choice
from opbuild.jit.native.commands import Commands
from opbuild.jit.native.toolchain import run_tool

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


class Answers(NamedTuple):
    cpu_features: list[str]
    """The instruction sets that the flags let the compiler use anywhere in the library."""
    include_dirs: list[str]
    """The folders that the flags add to the search in ways that `flags` does not know."""


def ask(commands: Commands) -> Answers:
    spec, tools = commands.spec, commands.tools
    # Option files and flags with a value can name instructions too, so the compiler gets them all.
    given = [flag for flag, path in flags.split_paths(spec.cxx_args) if path is None]
    probes = [[*tools.host.command, *given]]
    said = ""
    if tools.toolkit:
        before, after = tool_choice.nvcc_variable("PREPEND"), tool_choice.nvcc_variable("APPEND")
        nvcc_flags = (*before, *spec.nvcc_args, *after)
        words = re.split(r"[, ]|=(?=-)", " ".join(nvcc_flags))
        not_for_the_host = ("-maxr", "-m64", "-march=compute", "-mllvm", "-minimal")
        machine = [w for w in words if w.startswith("-m") and not w.startswith(not_for_the_host)]
        probes.append([*tools.nvcc_host.command, *machine])
        if any("/" in flag for flag, path in flags.split_paths(nvcc_flags) if path is None):
            said = run_tool(commands.nvcc_probe(), commands.folder)[1]
    for probe in dict.fromkeys(map(tuple, probes)):
        said += run_tool([*probe, "-w", "-x", "c++", "-E", "-dM", "-v", "-"], commands.folder)[1]
    features = sorted(name for macro, name in _FEATURES.items() if f"#define {macro} " in said)
    return Answers(features, _added_folders(commands, said))


def _added_folders(commands: Commands, said: str) -> list[str]:
    tools = commands.tools
    lists = re.findall(r"search starts here:\n((?: .*\n)*)", said)
    searched = [line[1:] for text in lists for line in text.splitlines()]
    absent = re.findall(r'^ignoring nonexistent directory "(.*)"', said, re.MULTILINE)
    if absent and (commands.spec.cxx_args or commands.spec.nvcc_args):
        # The compiler's own list has absent folders too.
        for host in {tools.host.command, tools.nvcc_host.command}:
            bare = run_tool([*host, "-x", "c++", "-E", "-v", "-"], commands.folder)[1]
            absent = [folder for folder in absent if f'"{folder}"' not in bare]
        searched += absent
    known = {*tools.host.include_dirs, *tools.nvcc_host.include_dirs}
    named = [*key.search_roots(commands.spec).values(), key.BINDING_DIR]
    named += map(str, commands.system_dirs)
    known.update(map(os.path.realpath, named))
    added = [f for f in searched if os.path.isabs(f) and os.path.realpath(f) not in known]
    # To the toolchain's own probe, a folder that CXX names looks like the system's.
    added += filter(os.path.isabs, flags.include_dirs(tools.host.command))
    return list(dict.fromkeys(folder.rstrip("/") for folder in added))
