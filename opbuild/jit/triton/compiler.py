"""Triton as a compiler of the engine: a declared kernel becomes an ordinary cache entry."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.cuda import driver
from opbuild.errors import CompileError, ToolchainError
from opbuild.jit import targets, torch_install
from opbuild.jit.compiler_output import Compiled
from opbuild.jit.spec import BuildSpec, Compiler

if TYPE_CHECKING:
    from opbuild.jit.triton.launch import CompiledKernel

# The version of launch.json, and of how the worker compiles.
_FORMAT = "1"
# Variables that would change Triton's output without changing the key. Paths of tools pass.
_STEERING = re.compile(r"(TRITON|MLIR|LLVM|NVPTX|PTXAS|DISABLE)_(?!.*PATH$)|USE_IR_LOC")


@dataclass(frozen=True)
class TritonKernel:
    """One way to compile a `@triton.jit` function. It names each parameter once."""

    function: str
    signature: Mapping[str, str]
    """Triton's types, such as "*fp16" or "i32". A suffix like ":16" promises a multiple of 16:
    of bytes for a pointer's address, and of one for an integer."""
    constants: Mapping[str, int | float | str] = field(default_factory=dict)
    options: Mapping[str, int | str] = field(default_factory=dict)
    """For `triton.compile`, such as `num_warps` and `num_stages`."""


@dataclass(frozen=True)
class TritonSpec(BuildSpec):  # type: ignore[misc]
    kernel: str = ""
    """The TritonKernel, as JSON."""


class TritonCompiler(Compiler):
    """Compiles a TritonSpec for its one architecture, with or without a GPU."""

    def facts(self, spec: BuildSpec) -> Mapping[str, str]:
        assert isinstance(spec, TritonSpec)
        return {"Triton launch format": _FORMAT, "Triton kernel": spec.kernel}

    def objection(self, spec: BuildSpec, traits: Mapping[str, str], can_build: bool) -> str | None:
        if driver.is_older_than(int(traits["cuda"])):
            return f"toolkit: Triton {traits['triton']} used CUDA {traits['cuda']}, too new here"
        return None

    def check(self, spec: BuildSpec) -> None:
        require_triton(spec.label)

    def compile(self, spec: BuildSpec, folder: Path) -> Compiled:
        from opbuild.jit import job_slots, process

        assert isinstance(spec, TritonSpec)
        self.check(spec)
        major, minor = targets.split_arch(spec.cuda_archs[0])[0]
        request = {
            "path": [os.path.abspath(entry) for entry in sys.path],
            "sources": [str(source) for source in spec.sources],
            "kernel": json.loads(spec.kernel),
            "capability": major * 10 + minor,
            "newest cuda": _newest_cuda(major),
        }
        (folder / "request.json").write_text(json.dumps(request), encoding="utf-8")
        environment = {k: v for k, v in os.environ.items() if not _STEERING.match(k)}
        environment |= {"TRITON_CACHE_DIR": str(folder / "triton"), "TRITON_DISABLE_LINE_INFO": "1"}
        command = [sys.executable, str(Path(__file__).with_name("worker.py"))]
        with job_slots.reserve(1, job_slots.LIGHT_JOB_BYTES):
            status, output = process.run(command, folder, environment)
        if status:
            (folder / "build.log").write_text(output, encoding="utf-8")
            raise CompileError(f"{_cause(status, output)}\n  While compiling {spec.label}.")
        launch = json.loads((folder / "launch.json").read_bytes())
        return Compiled(
            folder / "kernel.cubin",
            extras=[folder / "launch.json"],
            headers=[Path(file) for file in json.loads((folder / "read.json").read_bytes())],
            traits={"triton": launch["triton"], "cuda": str(launch["cuda"])},
        )

    def load(self, artifact: Path, spec: BuildSpec) -> CompiledKernel:
        from opbuild.jit.triton.launch import CompiledKernel

        launch = json.loads(artifact.with_name("launch.json").read_bytes())
        return CompiledKernel(artifact.read_bytes(), launch)


def _newest_cuda(generation: int) -> int:
    """The major version of CUDA that a cubin may need: what the driver and torch have both."""
    known = [version[0] for version in (driver.version(), torch_install.cuda_version()) if version]
    return min(known, default=12 if generation <= 9 else 99)


def require_triton(label: str) -> None:
    if find_spec("triton") is None:
        raise ToolchainError(
            f"{label} needs Triton, which is not installed.\n"
            '  Install it with: pip install "triton>=3.6"'
        )


def _cause(status: int, output: str) -> str:
    if status < 0:
        hint = " If memory ran out, lower MAX_JOBS." if status == -9 else ""
        return f"Triton's compiler was killed by signal {-status}.{hint}"
    _, found, cause = f"\n{output}".rpartition("\nerror: ")
    return (cause if found else output[-2000:]).strip()
