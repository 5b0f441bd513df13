"""DeepSpeed's spellings, and nothing else."""

from typing import TYPE_CHECKING

from opbuild._lazy import lazy_names

_NAMES: dict[str, str] = {
    "CUDAOpBuilder": "opbuild.compat.builders",
    "OpBuilder": "opbuild.compat.builders",
    "TorchCPUOpBuilder": "opbuild.compat.builders",
    "get_default_compute_capabilities": "opbuild.compat.builders",
    "installed_cuda_version": "opbuild.compat.builders",
    "DeepSpeedDiffusersAttention": "opbuild.models.inference.attention:DiffusersAttention",
    "DeepSpeedInferenceConfig": "opbuild.compat.inference_config",
    "LinearOp": "opbuild.models.inference.projections",
    "PadTransformOp": "opbuild.models.inference.projections",
    "SoftmaxContextOp": "opbuild.models.inference.softmax_context",
    "WorkspaceOp": "opbuild.models.inference.workspace",
    "CUDA_Accelerator": "opbuild.compat.accelerator",
    "DSClipEncoder": "opbuild.compat.wrappers",
    "DSUNet": "opbuild.models.wrappers:GraphedUNet",
    "DSVAE": "opbuild.models.wrappers:GraphedVAE",
    "DeepSpeedAccelerator": "opbuild.compat.accelerator",
}

if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)
    __getattr__, __dir__ = lazy_names(__name__, _NAMES)
