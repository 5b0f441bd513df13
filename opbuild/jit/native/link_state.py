"""Whether what the linker read, and the places where it looked, are still as they were.

The record is a trait that `link_inputs` writes: `names` are tried in each library folder of the
spec, so that a tree can move; `paths` and `system` stay where they are.
"""

from __future__ import annotations

import hashlib
import json
import os

from opbuild.jit import flags
from opbuild.jit.cache import key
from opbuild.jit.spec import BuildSpec

_SHARED = "shared "


def roots(spec: BuildSpec) -> dict[str, str]:
    """The folders whose paths are not in the recipe, under labels that survive a move."""
    named = [flag for flag in spec.ldflags if os.path.isabs(flag) and flag.endswith((".a", ".o"))]
    groups = {
        "-L": flags.library_dirs(spec.ldflags),
        "beside": list(map(os.path.dirname, named)),
        "LIBRARY_PATH": [
            os.path.abspath(p) for p in os.environ.get("LIBRARY_PATH", "").split(":") if p
        ],
    }
    return {
        f"{kind}{i}": path.rstrip("/") or "/"
        for kind, paths in groups.items()
        for i, path in enumerate(paths)
    }


def files(spec: BuildSpec, record: key.Json, system: bool = True) -> dict[str, str]:
    """Every file that answers to the record now, by label."""
    fixed = [*record["paths"], *(record["system"] if system else ())]
    found = {path: path for path in fixed if os.path.isfile(path)}
    labels: dict[str, str] = {}
    for label, root in roots(spec).items():
        labels.setdefault(root, label)
    for root, name, path in key.files_in(list(labels), record["names"]):
        found[f"{labels[root]}/{name}"] = path
    return found


def state_of(path: str) -> str:
    """A file's content; but of a shared library, only enough to tell that it is another.

    Its code is read when the op is loaded, and may be a gigabyte. The first block has its build id.
    """
    try:
        with open(path, "rb") as file:
            head, size = file.read(1 << 16), os.fstat(file.fileno()).st_size
        if not (head.startswith(b"\x7fELF") and head[16:18] in (b"\3\0", b"\0\3")):
            return key.checksum(path)
    except OSError:
        return "unreadable"
    name = os.path.basename(os.path.realpath(path))
    return f"{_SHARED}{name} {size} {hashlib.sha256(head).hexdigest()[:32]}"


def change(spec: BuildSpec, trait: str, exact: bool) -> str | None:
    record = json.loads(trait)
    built = record["states"]
    paths = files(spec, record, system=exact)
    if exact:
        now = {label: state_of(path) for label, path in paths.items()}
        changed = [label for label in {**built, **now} if built.get(label) != now.get(label)]
    else:
        # A machine that only runs the op has other shared libraries, and perhaps no archives.
        held = [label for label in paths if not built.get(label, _SHARED).startswith(_SHARED)]
        changed = [label for label in held if state_of(paths[label]) != built[label]]
    return f"linked files: {', '.join(map(os.path.basename, changed))}" if changed else None
