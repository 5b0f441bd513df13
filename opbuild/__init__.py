"""opbuild JIT-builds native ops for PyTorch.

Importing it imports neither torch nor triton, touches no GPU and writes no file.
"""

import sys
from typing import TYPE_CHECKING

from opbuild._lazy import ModuleAliases, lazy_names

__version__ = "0.1.0"

if TYPE_CHECKING:
    from opbuild.authoring.builder import CUDAOpBuilder as CUDAOpBuilder
    from opbuild.authoring.builder import OpBuilder as OpBuilder
    from opbuild.authoring.builder import TorchCPUOpBuilder as TorchCPUOpBuilder
    from opbuild.authoring.inline import load_inline as load_inline
    from opbuild.authoring.nvrtc_builder import NVRTCOpBuilder as NVRTCOpBuilder
    from opbuild.authoring.nvrtc_builder import cuda_kernel as cuda_kernel
    from opbuild.authoring.op.decorator import op as op
    from opbuild.authoring.triton_builder import TritonKernel as TritonKernel
    from opbuild.authoring.triton_builder import TritonOpBuilder as TritonOpBuilder
    from opbuild.cuda.tensor_map import TensorMap as TensorMap
    from opbuild.errors import OpBuildError as OpBuildError
    from opbuild.jit.compiler_output import Compiled as Compiled
    from opbuild.jit.spec import BuildSpec as BuildSpec
    from opbuild.jit.spec import Compiler as Compiler
    from opbuild.models.optimization import optimization_report as optimization_report
    from opbuild.models.optimization import optimize as optimize
    from opbuild.models.optimization import restore as restore
    from opbuild.models.transformers_attention import (
        register_transformers as register_transformers,
    )
    from opbuild.plugin.accelerator import Accelerator as Accelerator
    from opbuild.plugin.selection import get_accelerator as get_accelerator
    from opbuild.plugin.selection import load_op as load_op
    from opbuild.plugin.selection import set_accelerator as set_accelerator

_NAMES = {
    "Accelerator": "opbuild.plugin.accelerator",
    "BuildSpec": "opbuild.jit.spec",
    "CUDAOpBuilder": "opbuild.authoring.builder",
    "Compiled": "opbuild.jit.compiler_output",
    "Compiler": "opbuild.jit.spec",
    "NVRTCOpBuilder": "opbuild.authoring.nvrtc_builder",
    "OpBuildError": "opbuild.errors",
    "OpBuilder": "opbuild.authoring.builder",
    "TensorMap": "opbuild.cuda.tensor_map",
    "TorchCPUOpBuilder": "opbuild.authoring.builder",
    "TritonKernel": "opbuild.authoring.triton_builder",
    "TritonOpBuilder": "opbuild.authoring.triton_builder",
    "compat": "opbuild.compat",
    "cpp_extension": "opbuild.cpp_extension",
    "cuda_kernel": "opbuild.authoring.nvrtc_builder",
    "deepcompile": "opbuild.deepcompile",
    "errors": "opbuild.errors",
    "get_accelerator": "opbuild.plugin.selection",
    "load_inline": "opbuild.authoring.inline",
    "load_op": "opbuild.plugin.selection",
    "models": "opbuild.models",
    "op": "opbuild.authoring.op.decorator",
    "optimization_report": "opbuild.models.optimization",
    "optimize": "opbuild.models.optimization",
    "register_transformers": "opbuild.models.transformers_attention",
    "restore": "opbuild.models.optimization",
    "set_accelerator": "opbuild.plugin.selection",
    "testing": "opbuild.testing",
}

if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)
    __getattr__, __dir__ = lazy_names(__name__, _NAMES)

sys.meta_path.append(
    ModuleAliases(
        {
            "opbuild.accelerator": "opbuild.plugin.accelerator",
            "opbuild.builder": "opbuild.authoring.builder",
            "opbuild.discovery": "opbuild.plugin.selection",
            "opbuild.inline": "opbuild.authoring.inline",
            "opbuild.jit.compiled": "opbuild.jit.compiler_output",
            "opbuild.jit.setuptools_build": "opbuild.jit.shipping.setuptools_build",
            "opbuild.plugins": "opbuild.plugin.entry_points",
            "opbuild.registry": "opbuild.plugin.builder_lookup",
            "opbuild.triton_builder": "opbuild.authoring.triton_builder",
        }
    )
)
