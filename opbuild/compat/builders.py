"""Bases for builders that were written for DeepSpeed. They link torch and have its helpers."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import importlib.util
import logging
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from opbuild import cpp_extension, settings
from opbuild.authoring import builder as native
from opbuild.compat import archs, probe
from opbuild.compat.archs import get_default_compute_capabilities, installed_cuda_version
from opbuild.errors import ToolchainError, UnsupportedError
from opbuild.jit import flags, targets, torch_install
from opbuild.jit.native import toolchain
from opbuild.jit.shipping import installed, torch_spec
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

_LOAD_ARGUMENTS = {"cxx_args": "extra_cflags", "nvcc_args": "extra_cuda_cflags"}


def _recording(make: Callable[[Any], Extension]) -> Callable[[Any], Extension]:
    """Make a subclass's own `builder()` say what its extension is a build of."""

    @functools.wraps(make)
    def builder(self: OpBuilder, *args: Any, **options: Any) -> Extension:
        extension = make(self._installable(), *args, **options)
        if extension is not None and "opbuild_spec" not in vars(extension):
            vars(extension)["opbuild_spec"] = self._installable_spec()
        return extension

    return builder


class OpBuilder(native.OpBuilder):
    """DeepSpeed's OpBuilder, on opbuild's engine."""

    BUILD_VAR: ClassVar[str] = ""
    jit_mode = False
    build_for_cpu = False
    enable_bf16 = False
    error_log: str | None = None

    _installing_for: Sequence[str] | None = None
    """Set on a copy that describes an installed module: its targets, if they are known."""
    _probing = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if callable(own := vars(cls).get("builder")):
            cls.builder = _recording(own)  # type: ignore[method-assign, assignment]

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

    def extra_compile_args(self) -> dict[str, list[str]]:
        """The flags for each compiler."""
        lists = {"cxx": super()._listed("cxx_args"), "nvcc": super()._listed("nvcc_args")}
        if self.enable_bf16:
            bf16 = ("BFLOAT16_OPERATORS", "BFLOAT162_OPERATORS", "BFLOAT16_CONVERSIONS")
            lists["cxx"].append("-DBF16_AVAILABLE")
            lists["nvcc"] += ["-DBF16_AVAILABLE", *(f"-U__CUDA_NO_{what}__" for what in bf16)]
        return {tool: self.strip_empty_entries(items) for tool, items in lists.items()}

    def jit_load_kwargs(self) -> dict[str, Any]:
        """The same flags, under the names that `cpp_extension.load` has for them."""
        lists = self.extra_compile_args()
        return {"extra_cflags": lists["cxx"], "extra_cuda_cflags": lists.get("nvcc", [])}

    def absolute_include_paths(self) -> list[str]:
        return [os.path.abspath(path) for path in self._paths("include_paths")]

    # Loading, and installing.

    def load(self, verbose: bool = False) -> Any:
        """The module that a setuptools build installed, if it fits; else a JIT build."""
        return self._installed() or self.jit_load(verbose)

    def jit_load(self, verbose: bool = False) -> Any:
        self.jit_mode = True
        try:
            return super().load(verbose)
        except UnsupportedError as error:
            if self.error_log:
                error.args = (f"{error}\n  Its builder last said: {self.error_log}",)
            raise

    def builder(self) -> Extension:
        """A setuptools extension, for `get_accelerator().build_extension()`."""
        spec = self._installable().spec()
        cuda = bool(spec.cuda_archs) and torch_install.cuda_version() is not None
        nvcc_args = list(spec.nvcc_args)
        if not targets.target_flags(nvcc_args):
            nvcc_args += _gencode_flags(spec.cuda_archs)
        extension = (cpp_extension.CUDAExtension if cuda else cpp_extension.CppExtension)(
            self.absolute_name(),
            [os.path.relpath(source) for source in spec.sources],
            include_dirs=list(map(str, spec.include_paths)),
            extra_compile_args={"cxx": list(spec.cxx_args), "nvcc": nvcc_args},
            extra_link_args=list(spec.ldflags),
        )
        vars(extension)["opbuild_spec"] = spec
        return extension

    def _installable(self, built_for: Sequence[str] = ()) -> OpBuilder:
        twin = copy.copy(self)
        twin._installing_for, twin.jit_mode = built_for, False
        return twin

    def _installable_spec(self, built_for: Sequence[str] = ()) -> BuildSpec | None:
        try:
            return self._installable(built_for).spec()
        except Exception:  # As when it looks for a toolkit or a variable that only a build needs.
            return None

    def _installed(self) -> Any:
        importlib.import_module("torch")
        try:
            found = importlib.util.find_spec(self.absolute_name())
        except (ImportError, ValueError):
            return None
        if found is None or not (found.origin or "").endswith(".so"):
            return None
        manifest = installed.read(Path(found.origin or ""))
        if manifest is None:
            reason: str | None = "opbuild's BuildExtension did not build it from this builder"
        else:
            built_for = manifest["watched"]["targets"]
            reason = installed.cannot_run(manifest, targets.visible_gpus() if built_for else ())
            if not reason and (spec := self._installable_spec(built_for)):
                reason = installed.is_stale(manifest, spec)
        if reason:
            log.warning("not using %s: %s", found.origin, reason)
            return None
        return importlib.import_module(found.name)

    @staticmethod
    def validate_torch_version(torch_info: dict[str, Any]) -> None:
        """Raise unless `torch_info["version"]` is this torch's release."""
        built, running = torch_info["version"], toolchain.dotted(torch_install.release())
        if built != running:
            raise ToolchainError(
                f"The ops were installed for torch {built}, and this is {running}. Reinstall them."
            )

    def validate_torch_op_version(self, torch_info: dict[str, Any]) -> None:
        """Raise unless `torch_info` names this torch's toolkit, if the op uses one."""

    def hipify_extension(self) -> None:
        """Nothing to translate: on ROCm, an op with CUDA sources is not compatible."""

    # Helpers for subclasses.

    def cpu_arch(self) -> str:
        # The engine puts the features that this stands for into the key.
        return "-mcpu=native" if os.uname().machine.startswith("ppc") else "-march=native"

    def simd_width(self) -> str:
        features = targets.cpu_features()
        widths = {"avx512f": "AVX512", "avx2": "AVX256", "sve": "SVE", "asimd": "NEON"}
        return f"-D__{next((w for name, w in widths.items() if name in features), 'SCALAR')}__"

    def get_cuda_compile_flag(self) -> str:
        return "-D__ENABLE_CUDA__" if torch_install.cuda_version() else "-D__DISABLE_CUDA__"

    def has_function(
        self,
        funcname: str,
        libraries: Sequence[str],
        library_dirs: Sequence[str] | None = None,
        verbose: bool = False,
    ) -> bool:
        """Whether a C function links from these libraries, in the folders that a build searches."""
        if not funcname.isidentifier():
            return False
        folders = list(library_dirs or ())
        # extra_ldflags() may itself probe, or raise for want of the very library.
        if not self._probing:
            twin = copy.copy(self)
            twin._probing = True
            with contextlib.suppress(Exception):
                own = torch_spec.shell_words([*twin.extra_ldflags(), *twin.cxx_args()])
                folders += flags.library_dirs(flags.anchored(own, self._folder_of("extra_ldflags")))
        link = [*(f"-L{folder}" for folder in folders), *probe.search_flags("extra_ldflags")]
        link += (f"-l{name}" for name in libraries)
        failure = probe.link_failure(funcname, flags.anchored(link, Path.cwd()), self._uses_cuda())
        if failure is not None and verbose:
            log.warning("%s does not link: %s", funcname, failure)
        return failure is None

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

    def _uses_cuda(self) -> bool:
        return any(str(source).endswith(".cu") for source in self.sources())

    def _starts(self, method: str) -> list[Path]:
        # DeepSpeed's paths start above its op_builder/ and op_builder/cpu/, or where setup.py is.
        own = super()._starts(method)
        return [*own, own[0].parent, own[0].parent.parent, Path.cwd()]

    def _listed(self, method: str) -> list[str]:
        if method in ("sources", "include_paths"):
            return super()._listed(method)
        given = self.jit_load_kwargs()
        words = {
            name: torch_spec.shell_words(given.get(argument) or ())
            for name, argument in _LOAD_ARGUMENTS.items()
        }
        # DeepSpeed's builders put the linker's flags among the compiler's.
        words["extra_ldflags"] = [
            *torch_spec.shell_words(super()._listed("extra_ldflags")),
            *(word for word in words["cxx_args"] if word.startswith(("-l", "-L", "-fopenmp"))),
            *(f"-l{name}" for name in self.libraries_args() if name),
        ]
        words = {name: [w for w in items if w != "-lcudart"] for name, items in words.items()}
        # setuptools adds the variables itself.
        links = any(word.startswith("-l") for word in words["extra_ldflags"])
        if links and self._installing_for is None and (words[method] or method == "cxx_args"):
            searched = flags.anchored(probe.search_flags(method), Path.cwd())
            return [*words[method], *searched]
        return words[method]


class CUDAOpBuilder(OpBuilder):
    """DeepSpeed's CUDAOpBuilder. Where torch has no CUDA, C++-only ops build for the CPU."""

    MIN_COMPUTE_CAPABILITY: ClassVar[int | None] = None
    """The oldest major version that `filter_ccs()` keeps and `is_compatible()` accepts."""
    ROCM_SUPPORTED: ClassVar[bool] = True

    @property
    def build_for_cpu(self) -> bool:
        chosen = self.__dict__.get("_build_for_cpu")
        return torch_install.cuda_version() is None if chosen is None else bool(chosen)

    @build_for_cpu.setter
    def build_for_cpu(self, value: bool) -> None:
        self.__dict__["_build_for_cpu"] = value

    def is_compatible(self, verbose: bool = False) -> bool:
        """It asks for no toolkit, because the op may be in a bundle."""
        oldest = self.MIN_COMPUTE_CAPABILITY
        detects = oldest is not None and not settings.text("DS_IGNORE_CUDA_DETECTION")
        if self.is_rocm_pytorch() and (self._uses_cuda() or not self.ROCM_SUPPORTED):
            self.error_log = f"{self.name} needs CUDA, and this torch was built for ROCm."
        elif detects and oldest and (major := self.cuda_capability_major()) and major < oldest:
            self.error_log = f"{self.name} needs compute capability {oldest}, and has {major}."
        else:
            return super().is_compatible(verbose)
        if verbose:
            self.warning(self.error_log)
        return False

    def cuda_capability_major(self) -> int | None:
        """Of the first GPU, or None if there is none. CUDA stays uninitialised, so forks work."""
        return next((major for major, _ in targets.visible_gpus()), None)

    def cxx_args(self) -> list[str]:
        return ["-O3", "-Wno-reorder"]

    def nvcc_args(self) -> list[str]:
        if not self._uses_cuda():
            return []
        halves = ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS")
        allowed = [f"-U__CUDA_NO_{what}__" for what in halves]
        return ["-O3", "--use_fast_math", *allowed, *self.compute_capability_args()]

    def extra_compile_args(self) -> dict[str, list[str]]:
        if self._uses_cuda():
            self._archs()  # Sets enable_bf16, which the flags depend on.
        return super().extra_compile_args()

    def filter_ccs(self, ccs: list[Any]) -> list[Any]:
        """Override to drop targets. Each is text like "8.0", and has `major` and `minor`."""
        parts = map(archs.SplitArch, ccs)
        return [cc for cc in parts if int(cc[0]) >= (self.MIN_COMPUTE_CAPABILITY or 0)]

    def compute_capability_args(self, cross_compile_archs: str | None = None) -> list[str]:
        return _gencode_flags(self._archs(cross_compile_archs))

    def version_dependent_macros(self) -> list[str]:
        return [f"-DVERSION_GE_1_{minor}" for minor in (1, 3, 5)]

    def validate_torch_op_version(self, torch_info: dict[str, Any]) -> None:
        running = toolchain.dotted(torch_install.cuda_version() or ())
        if running and running != (built := torch_info["cuda_version"]):
            raise ToolchainError(
                f"The ops were installed for CUDA {built}, and torch has {running}. Reinstall them."
            )

    @staticmethod
    def installed_rocm_version() -> tuple[int, int]:
        """(major, minor) of the ROCm that torch was built with, or zeros."""
        hip = importlib.import_module("torch").version.hip or "0.0"
        major, minor = map(int, re.findall(r"\d+", hip)[:2])
        return major, minor

    def _archs(self, fallback: str | None = None) -> tuple[str, ...]:
        installing = self._installing_for is not None
        named = self._installing_for or settings.text("TORCH_CUDA_ARCH_LIST") or fallback
        # What is installed runs on other machines too.
        default = get_default_compute_capabilities() if installing and not named else "native"
        wanted = targets.parse_archs(named or default)
        kept = targets.parse_archs(map(archs.spelled, self.filter_ccs([*map(archs.Arch, wanted)])))
        if not kept:
            raise UnsupportedError(
                f"{self.name!r} supports none of the architectures {';'.join(wanted)}. "
                "Name one that its filter_ccs() keeps in TORCH_CUDA_ARCH_LIST."
            )
        # From 12.2 on, the toolkit computes bf16 in float on a GPU that lacks it.
        emulated = (torch_install.cuda_version() or ()) >= (12, 2)
        self.enable_bf16 = emulated or all(archs.Arch(arch).major >= 8 for arch in kept)
        return archs.with_ptx(kept) if installing else kept

    def _uses_cuda(self) -> bool:
        return not self.build_for_cpu or super()._uses_cuda()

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


def _gencode_flags(named: Sequence[str]) -> list[str]:
    from opbuild.jit.native.commands import gencode_flags

    return gencode_flags(named)
