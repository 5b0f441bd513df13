"""Model wrappers, the graph runner and the attention layer. They request every op by name."""

from typing import TYPE_CHECKING

from opbuild._lazy import lazy_names

if TYPE_CHECKING:
    from opbuild.models.graphs.runner import GraphRunner as GraphRunner
    from opbuild.models.graphs.runner import GraphStats as GraphStats
    from opbuild.models.inference.attention import DiffusersAttention as DiffusersAttention
    from opbuild.models.inference.config import InferenceConfig as InferenceConfig
    from opbuild.models.inference.projections import LinearOp as LinearOp
    from opbuild.models.inference.projections import PadTransformOp as PadTransformOp
    from opbuild.models.inference.softmax_context import SoftmaxContextOp as SoftmaxContextOp
    from opbuild.models.inference.workspace import WorkspaceOp as WorkspaceOp
    from opbuild.models.report import Report as Report
    from opbuild.models.wrappers import GraphedClipEncoder as GraphedClipEncoder
    from opbuild.models.wrappers import GraphedUNet as GraphedUNet
    from opbuild.models.wrappers import GraphedVAE as GraphedVAE

_NAMES: dict[str, str] = {
    "DiffusersAttention": "opbuild.models.inference.attention",
    "GraphRunner": "opbuild.models.graphs.runner",
    "GraphStats": "opbuild.models.graphs.runner",
    "GraphedClipEncoder": "opbuild.models.wrappers",
    "GraphedUNet": "opbuild.models.wrappers",
    "GraphedVAE": "opbuild.models.wrappers",
    "InferenceConfig": "opbuild.models.inference.config",
    "LinearOp": "opbuild.models.inference.projections",
    "PadTransformOp": "opbuild.models.inference.projections",
    "Report": "opbuild.models.report",
    "SoftmaxContextOp": "opbuild.models.inference.softmax_context",
    "WorkspaceOp": "opbuild.models.inference.workspace",
}

if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)
    __getattr__, __dir__ = lazy_names(__name__, _NAMES)
