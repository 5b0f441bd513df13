"""Names that import their module on first use, and what makes such late imports safe in a fork."""

import _imp
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType

_PATIENCE_S = 60


def lazy_names(
    package: str, table: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. The table maps a name to "module[:attribute]"."""

    def get(name: str) -> object:
        if name not in table:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        path, _, attribute = table[name].partition(":")
        value: object = import_module(path)
        if path != f"{package}.{name}" or attribute:
            value = getattr(value, attribute or name)
        setattr(sys.modules[package], name, value)
        return value

    return get, lambda: sorted({*vars(sys.modules[package]), *table})


class ModuleAliases:
    """Imports a module by another name, which released programs and pickles may still use."""

    def __init__(self, homes: Mapping[str, str]) -> None:
        self._homes = homes

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._homes else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._homes[module.__name__])


def _another_thread_imports_for_us() -> bool:
    for thread, innermost in sys._current_frames().items():
        frame: FrameType | None = None if thread == threading.get_ident() else innermost
        importing = False
        while frame is not None:
            importing = importing or frame.f_code.co_filename == "<frozen importlib._bootstrap>"
            if importing and frame.f_globals.get("__name__", "").partition(".")[0] == "opbuild":
                return True
            frame = frame.f_back
    return False


def _finish_imports() -> None:
    """Before a fork. The child would wait for ever on a module that another thread had begun.

    Returns holding the global import lock, which keeps the next import from beginning. The
    patience is for a thread that waits on a module which the forking thread is itself importing.
    """
    deadline = time.monotonic() + _PATIENCE_S
    _imp.acquire_lock()
    while _another_thread_imports_for_us() and time.monotonic() < deadline:
        _imp.release_lock()
        time.sleep(0.002)
        _imp.acquire_lock()
    # Python has already chosen this fork's `before` hooks. If the module that starts tools came in
    # meanwhile, its hook is not among them, so take the lock that its other hooks let go.
    starting = getattr(sys.modules.get("opbuild.jit.process"), "_starting", None)
    if starting is not None and not starting._is_owned():
        starting.acquire()


# The hook that was registered last runs first. logging's takes a lock that imports need, so ours
# must be registered after it.
import_module("logging")
os.register_at_fork(
    before=_finish_imports, after_in_parent=_imp.release_lock, after_in_child=_imp.release_lock
)
