"""The kernels that can be launched."""

from .backward import add_parts, differentiate
from .forward import attend, combine
from .padding import pad_mask

__all__ = ["add_parts", "attend", "combine", "differentiate", "pad_mask"]
