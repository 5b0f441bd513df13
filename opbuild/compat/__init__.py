"""DeepSpeed's spellings, and nothing else."""

from typing import TYPE_CHECKING

from opbuild._lazy import lazy_names

_NAMES: dict[str, str] = {
    "CUDA_Accelerator": "opbuild.accelerators.cuda:CudaAccelerator",
    "DSClipEncoder": "opbuild.compat.wrappers",
    "DSUNet": "opbuild.models.wrappers:GraphedUNet",
    "DSVAE": "opbuild.models.wrappers:GraphedVAE",
    "DeepSpeedAccelerator": "opbuild.accelerator:Accelerator",
}

if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)
    __getattr__, __dir__ = lazy_names(__name__, _NAMES)
