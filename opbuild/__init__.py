"""opbuild JIT-builds native ops for PyTorch.

Importing it imports neither torch nor triton, touches no GPU and writes no file.
"""

from typing import TYPE_CHECKING

from opbuild._lazy import lazy_names

__version__ = "0.1.0"

if TYPE_CHECKING:
    from opbuild.accelerator import Accelerator as Accelerator
    from opbuild.builder import CUDAOpBuilder as CUDAOpBuilder
    from opbuild.builder import OpBuilder as OpBuilder
    from opbuild.builder import TorchCPUOpBuilder as TorchCPUOpBuilder
    from opbuild.discovery import get_accelerator as get_accelerator
    from opbuild.discovery import load_op as load_op
    from opbuild.discovery import set_accelerator as set_accelerator
    from opbuild.errors import OpBuildError as OpBuildError
    from opbuild.inline import load_inline as load_inline
    from opbuild.jit.compiled import Compiled as Compiled
    from opbuild.jit.spec import BuildSpec as BuildSpec
    from opbuild.jit.spec import Compiler as Compiler
    from opbuild.models.optimization import optimization_report as optimization_report
    from opbuild.models.optimization import optimize as optimize
    from opbuild.models.optimization import restore as restore
    from opbuild.models.transformers_attention import (
        register_transformers as register_transformers,
    )
    from opbuild.triton_builder import TritonKernel as TritonKernel
    from opbuild.triton_builder import TritonOpBuilder as TritonOpBuilder

_NAMES = {
    "Accelerator": "opbuild.accelerator",
    "BuildSpec": "opbuild.jit.spec",
    "CUDAOpBuilder": "opbuild.builder",
    "Compiled": "opbuild.jit.compiled",
    "Compiler": "opbuild.jit.spec",
    "OpBuildError": "opbuild.errors",
    "OpBuilder": "opbuild.builder",
    "TorchCPUOpBuilder": "opbuild.builder",
    "TritonKernel": "opbuild.triton_builder",
    "TritonOpBuilder": "opbuild.triton_builder",
    "compat": "opbuild.compat",
    "deepcompile": "opbuild.deepcompile",
    "errors": "opbuild.errors",
    "get_accelerator": "opbuild.discovery",
    "load_inline": "opbuild.inline",
    "load_op": "opbuild.discovery",
    "models": "opbuild.models",
    "optimization_report": "opbuild.models.optimization",
    "optimize": "opbuild.models.optimization",
    "register_transformers": "opbuild.models.transformers_attention",
    "restore": "opbuild.models.optimization",
    "set_accelerator": "opbuild.discovery",
    "testing": "opbuild.testing",
}

if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)
    __getattr__, __dir__ = lazy_names(__name__, _NAMES)
