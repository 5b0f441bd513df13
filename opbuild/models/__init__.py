"""Model wrappers, the graph runner and the attention layer. They request every op by name."""

from typing import TYPE_CHECKING

from opbuild._lazy import lazy_names

if TYPE_CHECKING:
    from opbuild.models.graphs.runner import GraphRunner as GraphRunner
    from opbuild.models.graphs.runner import GraphStats as GraphStats
    from opbuild.models.wrappers import GraphedClipEncoder as GraphedClipEncoder
    from opbuild.models.wrappers import GraphedUNet as GraphedUNet
    from opbuild.models.wrappers import GraphedVAE as GraphedVAE

_NAMES: dict[str, str] = {
    "GraphRunner": "opbuild.models.graphs.runner",
    "GraphStats": "opbuild.models.graphs.runner",
    "GraphedClipEncoder": "opbuild.models.wrappers",
    "GraphedUNet": "opbuild.models.wrappers",
    "GraphedVAE": "opbuild.models.wrappers",
}

if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)
    __getattr__, __dir__ = lazy_names(__name__, _NAMES)
