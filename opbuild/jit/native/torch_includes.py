"""A guess, from the text of the sources, at whether they need torch's headers.

It only picks a default. What a build depends on comes from the compiler, never from here.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

_HEAVY = ("torch/", "ATen/", "c10/", "pybind11/", "Python.h")


def _included(text: bytes) -> list[str]:
    # By hand: every load comes here, and compiling a pattern takes longer than the search.
    names = []
    at = text.find(b"include")
    while at >= 0:
        before = text[text.rfind(b"\n", 0, at) + 1 : at].removeprefix(b"\xef\xbb\xbf")
        after = text[at + len(b"include") : at + 500].lstrip()
        if before.strip() == b"#" and after.startswith((b"<", b'"')):
            names.append(os.fsdecode(after[1:].replace(b">", b'"').partition(b'"')[0]))
        at = text.find(b"include", at + 1)
    return names


def mentions_torch(sources: Iterable[os.PathLike[str]], folders: Sequence[str]) -> bool:
    pending = list(map(os.fspath, sources))
    seen = set(pending)
    while pending:
        path = pending.pop()
        try:
            with open(path, "rb") as file:
                names = _included(file.read())
        except OSError:
            continue
        if any(name.startswith("opbuild/") for name in names):
            names = [name for name in names if name not in ("Python.h", "ATen/dlpack.h")]
        if any(name.startswith(_HEAVY) for name in names):
            return True
        for name in names:
            for folder in (os.path.dirname(path), *folders):
                header = os.path.normpath(os.path.join(folder, name))
                if header not in seen and os.path.isfile(header):
                    seen.add(header)
                    pending.append(header)
    return False
