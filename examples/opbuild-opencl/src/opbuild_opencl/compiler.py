"""OpenCL C as an opbuild compiler. The cache, its locks and bundles are opbuild's."""

from __future__ import annotations

from pathlib import Path

import pyopencl as cl

from opbuild import BuildSpec, Compiled, Compiler
from opbuild.errors import CompileError
from opbuild_opencl import runtime


class OpenCLCompiler(Compiler):
    """Builds a spec's sources, joined in order, into a program binary for the process's device.

    OpenCL does not report the files that a program includes, so list shared code as a source.
    """

    def facts(self, spec: BuildSpec) -> dict[str, str]:
        """A binary is good only for the device and driver that made it."""
        device = runtime.queue().device
        return {
            "platform": device.platform.version,
            "device": device.name,
            "driver": device.driver_version,
        }

    def compile(self, spec: BuildSpec, folder: Path) -> Compiled:
        """Compile from source, and write the driver's binary."""
        source = "".join(
            f'#line 1 "{path.name}"\n{path.read_text(encoding="utf-8")}\n' for path in spec.sources
        )
        options = [*spec.cxx_args, *(f"-D{name}={value}" for name, value in spec.defines)]
        try:
            program = cl.Program(runtime.queue().context, source).build(options, cache_dir=False)
        except cl.Error as error:
            raise CompileError(f"{spec.label} did not compile as OpenCL C.\n{error}") from error
        binary = folder / f"{spec.identifier}.bin"
        binary.write_bytes(program.binaries[0])
        return Compiled(binary)

    def load(self, artifact: Path, spec: BuildSpec) -> cl.Program:
        """Hand the binary back to the driver."""
        queue = runtime.queue()
        return cl.Program(queue.context, [queue.device], [artifact.read_bytes()]).build()
