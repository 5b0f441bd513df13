"""Trying many names in many folders, at a cost that grows with their sum and not their product."""

from __future__ import annotations

import os
from collections.abc import Sequence

_Table = tuple[dict[str, list[str]], list[str]]


class SearchPath:
    """A view of some folders, which is good until one of them changes."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders
        self._tables: dict[str, _Table] = {}
        self._above: tuple[SearchPath, dict[str, list[str]]] | None = None

    def files(self, name: str) -> list[tuple[str, str]]:
        """(folder, path) for each folder in which the name is a file."""
        if name.startswith("../"):
            parents, children = self._parents()
            return [(f, path) for parent, path in parents.files(name[3:]) for f in children[parent]]
        folders, prefix = self._folders, ""
        for part in name.split("/"):
            if len(folders) > 1 and part not in ("", ".", ".."):
                holders, unlisted = self._table(prefix, folders)
                folders = [*holders.get(part, ()), *unlisted]
            prefix += f"{part}/"
        return [(f, f"{f}/{name}") for f in folders if os.path.isfile(f"{f}/{name}")]

    def _table(self, prefix: str, folders: Sequence[str]) -> _Table:
        """(name -> the folders that hold it under `prefix`, those that may but cannot be listed)"""
        if prefix not in self._tables:
            holders, unlisted = self._tables[prefix] = {}, []
            for folder in folders:
                try:
                    for name in os.listdir(f"{folder}/{prefix}"):
                        holders.setdefault(name, []).append(folder)
                except PermissionError:
                    unlisted.append(folder)
                except OSError:
                    pass
        return self._tables[prefix]

    def _parents(self) -> tuple[SearchPath, dict[str, list[str]]]:
        if self._above is None:
            children: dict[str, list[str]] = {}
            for folder in filter(os.path.isdir, self._folders):
                children.setdefault(os.path.realpath(f"{folder}/.."), []).append(folder)
            self._above = SearchPath(list(children)), children
        return self._above
