"""A guess, from the text of the sources, at whether they need torch's headers.

It only picks a default. What a build depends on comes from the compiler, never from here.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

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


def texts(
    sources: Iterable[os.PathLike[str]], folders: Sequence[str]
) -> Iterator[tuple[bytes, list[str]]]:
    """(text, the names that it includes) of the sources and of each header that they may reach."""
    pending = list(map(os.fspath, sources))
    seen, asked, search = set(pending), set(), None
    if len(folders) > 2:
        from opbuild.jit.search_path import SearchPath

        search = SearchPath(folders)
    while pending:
        path = pending.pop()
        try:
            with open(path, "rb", buffering=0) as file:
                text = file.read()
        except OSError:
            continue
        names = _included(text)
        yield text, names
        for name in names:
            places = [os.path.join(os.path.dirname(path), name)]
            if name not in asked and search:
                places += [place for _, place in search.files(name)]
            elif name not in asked:
                places += [f"{folder}/{name}" for folder in folders]
            asked.add(name)
            for header in map(os.path.normpath, places):
                if header not in seen and os.path.isfile(header):
                    pending.append(header)
                seen.add(header)


def mentions_torch(sources: Iterable[os.PathLike[str]], folders: Sequence[str]) -> bool:
    for _, names in texts(sources, folders):
        if any(name.startswith("opbuild/") for name in names):
            names = [name for name in names if name not in ("Python.h", "ATen/dlpack.h")]
        if any(name.startswith(_HEAVY) for name in names):
            return True
    return False
