"""Bases for builders that were written for DeepSpeed. They link torch and have its helpers."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from opbuild import settings
from opbuild.authoring import builder as native
from opbuild.errors import OpBuildError, UnsupportedError
from opbuild.jit import targets, torch_install
from opbuild.jit.native import toolchain
from opbuild.jit.shipping import installed
from opbuild.jit.spec import BuildSpec

if TYPE_CHECKING:
    from setuptools import Extension

__all__ = [
    "CUDAOpBuilder",
    "OpBuilder",
    "TorchCPUOpBuilder",
    "get_default_compute_capabilities",
    "installed_cuda_version",
]

log = logging.getLogger("opbuild.compat")


def installed_cuda_version(name: str = "") -> tuple[int, int]:
    """(major, minor) of the toolkit that a build would use."""
    major, minor = toolchain.find_toolkit(repr(name) if name else "This op").version
    return major, minor


def get_default_compute_capabilities() -> str:
    """The GPUs in common use that the toolkit builds for, as TORCH_CUDA_ARCH_LIST spells them."""
    version = installed_cuda_version()
    since = {"7.5": (10, 0), "8.0": (11, 0), "8.6": (11, 1), "9.0": (11, 8), "10.0;12.0": (12, 8)}
    return ";".join(arch for arch, first in since.items() if version >= first)


class OpBuilder(native.OpBuilder):
    """DeepSpeed's OpBuilder, on opbuild's engine."""

    BUILD_VAR: ClassVar[str] = ""
    jit_mode = False
    build_for_cpu = False
    enable_bf16 = False
    error_log: str | None = None

    def absolute_name(self) -> str:
        """The module that `builder()` makes, and that `load()` imports if it is installed."""
        return self.name

    def links_torch(self) -> bool:
        return True

    def spec(self, **variant: int | str) -> BuildSpec:
        try:
            return super().spec(**variant)
        except AttributeError as error:
            if error.name != "cpp_extension":
                raise
        # Some read torch.utils.cpp_extension.CUDA_HOME, and count on their base to import it.
        importlib.import_module("torch.utils.cpp_extension")
        return super().spec(**variant)

    def libraries_args(self) -> Sequence[str]:
        return []

    def load(self, verbose: bool = False) -> Any:
        """The module that a setuptools build installed, if it fits; else a JIT build."""
        return self._installed() or self.jit_load(verbose)

    def jit_load(self, verbose: bool = False) -> Any:
        self.jit_mode = True
        return super().load(verbose)

    def builder(self) -> Extension:
        """A setuptools extension, for `get_accelerator().build_extension()`."""
        from opbuild.jit.shipping.setuptools_build import ModuleExtension

        return ModuleExtension(self.absolute_name(), self)

    def _installed(self) -> Any:
        importlib.import_module("torch")
        try:
            found = importlib.util.find_spec(self.absolute_name())
        except (ImportError, ValueError):
            return None
        if found is None or not (found.origin or "").endswith(".so"):
            return None
        try:
            spec = self.spec()
        except (OpBuildError, OSError, TypeError):
            spec = None  # As when it looks for a GPU or a toolkit that only a build needs.
        if reason := installed.objection(Path(found.origin or ""), spec):
            log.warning("not using %s: %s", found.origin, reason)
            return None
        return importlib.import_module(found.name)

    def cpu_arch(self) -> str:
        # The engine puts the features that this stands for into the key.
        return "-mcpu=native" if os.uname().machine.startswith("ppc") else "-march=native"

    def simd_width(self) -> str:
        features = targets.cpu_features()
        if "avx512f" in features:
            return "-D__AVX512__"
        return "-D__AVX256__" if "avx2" in features else "-D__SCALAR__"

    def get_cuda_compile_flag(self) -> str:
        return "-D__ENABLE_CUDA__" if torch_install.cuda_version() else "-D__DISABLE_CUDA__"

    def has_function(
        self,
        funcname: str,
        libraries: Sequence[str],
        library_dirs: Sequence[str] | None = None,
        verbose: bool = False,
    ) -> bool:
        """Whether a C function links from these libraries."""
        if not funcname.isidentifier():
            return False
        link = [*shlex.split(settings.text("LDFLAGS")), *(f"-L{d}" for d in library_dirs or ())]
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(f'extern "C" char {funcname}();\nint main() {{ {funcname}(); }}\n')
            command = [*toolchain.find_toolchain().host.command, "-fno-builtin", str(source)]
            command += ["-o", f"{folder}/probe", *link, *(f"-l{name}" for name in libraries)]
            status, output = toolchain.run_tool(command)
        if status and verbose:
            log.warning("%s does not link: %s", funcname, output)
        return status == 0

    def command_exists(self, cmd: str) -> bool:
        """Whether the command, or one of several joined by "|", is on PATH."""
        found = any(shutil.which(name.strip()) for name in cmd.split("|"))
        if not found:
            self.warning(f"{self.name} needs the command {cmd!r}, which is not on PATH.")
        return found

    def strip_empty_entries(self, args: Sequence[str]) -> list[str]:
        return [item for item in args if item]

    def deepspeed_src_path(self, code_path: str) -> str:
        return str(self._locate("sources", code_path))

    def warning(self, msg: str) -> None:
        self.error_log = msg
        log.warning("%s", msg)

    @staticmethod
    def is_rocm_pytorch() -> bool:
        return importlib.import_module("torch").version.hip is not None

    def _starts(self, method: str) -> list[Path]:
        # DeepSpeed's paths start above its op_builder/ and op_builder/cpu/, or where setup.py is.
        own = super()._starts(method)
        return [*own, own[0].parent, own[0].parent.parent, Path.cwd()]

    def _listed(self, method: str) -> list[str]:
        items = super()._listed(method)
        if method in ("sources", "include_paths"):
            return items
        # torch joins flags into a shell line, so builders put several in one string and quote
        # their values. Split them as a shell would, without running one.
        words = [word for item in items for word in _words(item)]
        if method == "extra_ldflags":
            # DeepSpeed's builders put the linker's flags among the compiler's.
            words += [w for w in self._listed("cxx_args") if w.startswith(("-l", "-L", "-fopenmp"))]
            words += [f"-l{name}" for name in self.libraries_args() if name]
        elif self.enable_bf16:
            words.append("-DBF16_AVAILABLE")
            if method == "nvcc_args":
                bf16 = ("BFLOAT16_OPERATORS", "BFLOAT162_OPERATORS", "BFLOAT16_CONVERSIONS")
                words += [f"-U__CUDA_NO_{what}__" for what in bf16]
        return [word for word in words if word != "-lcudart"]


def _words(flag: str) -> list[str]:
    path = re.fullmatch(r"-[IL](.+)", flag)
    try:
        return [flag] if path and os.path.isdir(path[1]) else shlex.split(flag)
    except ValueError:
        return [flag]


class CUDAOpBuilder(OpBuilder):
    """DeepSpeed's CUDAOpBuilder. Where torch has no CUDA, C++-only ops build for the CPU."""

    MIN_COMPUTE_CAPABILITY: ClassVar[int | None] = None
    """The oldest major version that `filter_ccs()` keeps."""

    @property
    def build_for_cpu(self) -> bool:
        chosen = self.__dict__.get("_build_for_cpu")
        return torch_install.cuda_version() is None if chosen is None else bool(chosen)

    @build_for_cpu.setter
    def build_for_cpu(self, value: bool) -> None:
        self.__dict__["_build_for_cpu"] = value

    def cxx_args(self) -> list[str]:
        return ["-O3", "-Wno-reorder"]

    def nvcc_args(self) -> list[str]:
        if not self._uses_cuda():
            return []
        halves = ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS")
        allowed = [f"-U__CUDA_NO_{what}__" for what in halves]
        return ["-O3", "--use_fast_math", *allowed, *self.compute_capability_args()]

    def filter_ccs(self, ccs: list[Any]) -> list[Any]:
        """Override to drop targets. Each is like "8.0"; give them back so, or as ["8", "0"]."""
        parts = [cc.split(".") for cc in ccs]
        return [cc for cc in parts if int(cc[0]) >= (self.MIN_COMPUTE_CAPABILITY or 0)]

    def compute_capability_args(self, cross_compile_archs: str | None = None) -> list[str]:
        from opbuild.jit.native.commands import gencode_flags

        return gencode_flags(self._archs(cross_compile_archs))

    def version_dependent_macros(self) -> list[str]:
        return [f"-DVERSION_GE_1_{minor}" for minor in (1, 3, 5)]

    def _archs(self, fallback: str | None = None) -> tuple[str, ...]:
        named = fallback and not settings.text("TORCH_CUDA_ARCH_LIST")
        wanted = targets.parse_archs(fallback or "") if named else targets.default_archs()
        kept = [cc if isinstance(cc, str) else ".".join(cc) for cc in self.filter_ccs(list(wanted))]
        if not kept:
            raise UnsupportedError(
                f"{self.name!r} supports none of the architectures {';'.join(wanted)}. "
                "Name one that its filter_ccs() keeps in TORCH_CUDA_ARCH_LIST."
            )
        archs = targets.parse_archs(kept)
        self.enable_bf16 = all(targets.split_arch(arch)[0] >= (8, 0) for arch in archs)
        return archs

    def spec(self, **variant: int | str) -> BuildSpec:
        if self._uses_cuda():
            self._archs()  # Sets enable_bf16, which the flags depend on.
        return super().spec(**variant)

    def _uses_cuda(self) -> bool:
        return not self.build_for_cpu or any(str(s).endswith(".cu") for s in self.sources())

    def _targets(self, sources: Sequence[Path], nvcc_args: Sequence[str]) -> tuple[str, ...]:
        return (targets.named_in(nvcc_args) or self._archs()) if self._uses_cuda() else ()


class TorchCPUOpBuilder(CUDAOpBuilder):
    """DeepSpeed's TorchCPUOpBuilder: OpenMP, native instructions, and CUDA if torch has it."""

    def cxx_args(self) -> list[str]:
        own = [self.cpu_arch(), "-fopenmp", self.simd_width(), self.get_cuda_compile_flag()]
        return [*super().cxx_args(), *own]

    def get_cuda_lib64_path(self) -> str:
        return str(toolchain.find_toolkit(repr(self.name)).library_dir)

    def get_cuda_compile_flag(self) -> str:
        return "-D__DISABLE_CUDA__" if self.build_for_cpu else "-D__ENABLE_CUDA__"
