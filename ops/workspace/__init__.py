"""Scratch memory and KV caches that neither a view nor a captured graph can outlive."""

from opbuild.ops.workspace.cache import KVCache
from opbuild.ops.workspace.front import Workspace
from opbuild.ops.workspace.memory import ALIGNMENT

__all__ = ["ALIGNMENT", "KVCache", "Workspace"]
