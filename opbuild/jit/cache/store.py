"""Writing a cache folder. Everything appears and disappears by rename.

NFS locks can be local to a node, so readers must never be able to see a half-written entry.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opbuild.errors import BuildError, CacheError
from opbuild.jit.cache import key, packaged, reader
from opbuild.jit.cache.key import Json
from opbuild.jit.cache.trust import require_trusted
from opbuild.jit.compiler_output import Compiled
from opbuild.jit.spec import BuildSpec

FOLDERS = ("entries", "index", "locks", "logs", "sources", "tmp")
OBJECT_FOLDERS = (*FOLDERS, "objects", "objects/entries", "objects/index")
# A working folder is taken for a killed build's once nothing in it has changed for this long.
ABANDONED_S = 24 * 3600


@contextlib.contextmanager
def writing(root: Path) -> Iterator[None]:
    """Turn the file system's refusals into a CacheError."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space (opbuild cache prune helps)" if full else "Make it writable"
        raise CacheError(
            f"Cannot write to the cache at {root}: {error}.\n"
            f"  {remedy}, or set OPBUILD_CACHE_DIR to another folder."
        ) from error


def shared_bits(root: Path) -> int:
    """The group's write bit, if the cache is shared. The umask has no say either way."""
    return root.stat().st_mode & stat.S_IWGRP


def make_dir(root: Path, folder: Path, mode: int = 0o755) -> Path:
    """Make a folder inside the cache, in place of any file that stands in its way."""
    if not folder.is_dir():
        with contextlib.suppress(OSError):
            folder.unlink()
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode)
            shared = stat.S_IRWXG | stat.S_ISGID if shared_bits(root) else 0
            folder.chmod(mode | shared | folder.stat().st_mode & stat.S_ISGID)
    return folder


def prepare(root: Path, folders: Sequence[str] = FOLDERS) -> None:
    with writing(root):
        for folder in (*reversed(root.parents), root):
            if not folder.is_dir():
                folder.mkdir(0o755, exist_ok=True)
        require_trusted(root, [root / name for name in folders])
        for name in folders:
            make_dir(root, root / name)


def temporary_name(root: Path) -> Path:
    return root / "tmp" / os.urandom(16).hex()


@contextlib.contextmanager
def private_folder(root: Path) -> Iterator[Path]:
    with writing(root):
        folder = make_dir(root, temporary_name(root), 0o700)
    try:
        yield folder
    finally:
        # EBUSY from NFS is no reason to fail a build. Pruning takes what is left.
        shutil.rmtree(folder, ignore_errors=True)


def older_than(path: Path, age: float) -> bool:
    try:
        return time.time() - max(p.lstat().st_mtime for p in (path, *reader.list_dir(path))) >= age
    except OSError:
        return False


def sweep_abandoned(root: Path, folder: str) -> None:
    """Delete what killed builds left in one of the cache's folders."""
    for path in reader.list_dir(root / folder):
        ours = re.fullmatch("[0-9a-f]{32}", path.name) and not os.path.islink(path)
        if ours and older_than(path, ABANDONED_S):
            with contextlib.suppress(OSError):
                path.unlink()
            shutil.rmtree(path, ignore_errors=True)


def write_file(root: Path, path: Path, content: bytes) -> None:
    draft = temporary_name(root)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(content)
        if path.is_dir():
            discard(root, path)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def discard(root: Path, path: Path) -> bool:
    """Take something out of sight at once, then delete it. False if it was already gone."""
    grave = temporary_name(root)
    try:
        path.rename(grave)
    except FileNotFoundError:
        return False
    with contextlib.suppress(OSError):
        grave.unlink()
    shutil.rmtree(grave, ignore_errors=True)
    return True


def publish(
    root: Path,
    spec: BuildSpec,
    recipe: Json,
    watched: Json,
    headers: Mapping[str, str],
    compiled: Compiled,
) -> Path:
    """Make what was compiled an entry, and return its artifact's path."""
    files = [Path(path) for path in (compiled.artifact, *compiled.extras)]
    names = [reader.MANIFEST, *(path.name for path in files)]
    if len(set(names)) < len(names) or not all(path.is_file() for path in files):
        raise BuildError(
            f"The compiler of {spec.label} returned {[str(path) for path in files]}. It must "
            f"return files that exist, with distinct names other than {reader.MANIFEST}."
        )
    entry = reader.entry_dir(root, spec, recipe, key.entry_key(recipe, watched, headers))
    with writing(root), private_folder(root) as private:
        draft = make_dir(root, private / "entry")
        for path in files:
            shutil.copyfile(path, draft / path.name)
        manifest = {
            "format": key.FORMAT,
            "artifact": files[0].name,
            "files": {path.name: key.checksum(path) for path in files},
            "created": int(time.time()),
            "recipe": recipe,
            "watched": watched,
            "headers": dict(headers),
        }
        if code := packaged.code_checksum(files[0]):
            manifest["code"] = code
        (draft / reader.MANIFEST).write_text(json.dumps(manifest, indent=1))
        for path in draft.iterdir():
            path.chmod(0o644)
        _place(root, draft, entry)
        write_index(root, recipe, watched)
    # Another process may have won the race, with a file of another name.
    return reader.verified_artifact(entry) or entry / files[0].name


def _place(root: Path, draft: Path, entry: Path) -> None:
    for last in (False, False, False, True):
        try:
            draft.rename(entry)
            return
        except OSError as error:
            if last or error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
        if reader.verified_artifact(entry):
            require_trusted(root, [entry, *reader.list_dir(entry)])
            return
        discard(root, entry)


def write_index(root: Path, recipe: Json, watched: Json) -> None:
    folder = reader.index_dir(root, recipe)
    for _ in range(4):
        # Pruning removes an index folder that it finds empty.
        with contextlib.suppress(FileNotFoundError):
            path = make_dir(root, folder) / f"{key.digest(watched)}.json"
            write_file(root, path, key.canonical(watched))
            return
