"""Whether code from a folder may be executed: nobody unrelated must be able to change it."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from opbuild import settings
from opbuild.errors import CacheError

_ACL_USER, _ACL_GROUP = 0x02, 0x08


def require_trusted(root: Path, inside: Iterable[str | Path] = ()) -> None:
    """Raise CacheError if an unrelated user can write `root`, the way to it, or these paths."""
    folders = {*above(str(root)), *above(os.path.realpath(root))}
    require_closed(root, [str(root), *map(str, inside)], folders, *related())


def related() -> tuple[set[int], set[int]]:
    """(users, groups). Whoever owns this package can already run code as us."""
    return {0, os.geteuid(), os.stat(__file__).st_uid}, {os.getegid(), *os.getgroups()}


def above(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:end]) or "/" for end in range(1, len(parts))]


def require_closed(
    root: Path, paths: list[str], folders: set[str], users: set[int], groups: set[int]
) -> None:
    """Only these users and groups may write the paths, and the folders on the way to them."""
    if settings.switch("OPBUILD_TRUST_CACHE"):
        return
    for path in (*paths, *sorted(folders)):
        try:
            info = os.stat(path)
        except OSError:
            continue
        is_above = path in folders and path not in paths
        known = info.st_uid in users or (
            info.st_gid in groups and _is_team_mate(info, path if is_above else str(root))
        )
        if problem := _problem(path, info, known, users, groups, is_above):
            import shlex

            reason, command = problem
            raise CacheError(
                f"The cache at {root} holds code that gets executed, and {path} {reason}.\n"
                f"  If you trust what it holds, run: {command} {shlex.quote(path)}\n"
                "  Or use another folder (OPBUILD_CACHE_DIR, OPBUILD_PREBUILT). Where modes mean "
                "nothing, as in a one-user container, set OPBUILD_TRUST_CACHE=1."
            )


def _is_team_mate(info: os.stat_result, top: str) -> bool:
    """Whether a file's owner is in its group, or the group may write the top folder anyway."""
    folder = os.stat(top)
    if folder.st_gid == info.st_gid and folder.st_mode & stat.S_IWGRP:
        return True
    import pwd

    try:
        owner = pwd.getpwuid(info.st_uid)
    except KeyError:
        return False
    return info.st_gid in os.getgrouplist(owner.pw_name, owner.pw_gid)


def _problem(
    path: str,
    info: os.stat_result,
    related: bool,
    users: set[int],
    groups: set[int],
    is_above: bool,
) -> tuple[str, str] | None:
    deep = "" if is_above else " -R"
    if not related:
        return f"belongs to user {info.st_uid}, outside your groups", f"chown{deep} {os.geteuid()}"
    if is_above and info.st_mode & stat.S_ISVTX:
        return None  # In a sticky folder such as /tmp, others cannot rename what is ours.
    if info.st_mode & stat.S_IWOTH:
        return "can be written by every user", f"chmod{deep} o-w"
    if info.st_mode & stat.S_IWGRP:
        if info.st_gid not in groups | {0}:
            return f"can be written by group {info.st_gid}, not one of yours", f"chmod{deep} g-w"
        if _acl_lets_others_write(path, users, groups):
            return "has an access list that lets another user write", f"setfacl{deep} -b"
    return None


def _acl_lets_others_write(path: str, users: set[int], groups: set[int]) -> bool:
    try:
        acl = os.getxattr(path, "system.posix_acl_access")
    except OSError:
        return False
    known = {_ACL_USER: users, _ACL_GROUP: groups}
    return any(
        rights & 2 and tag in known and who not in known[tag]
        for tag, rights, who in struct.iter_unpack("<HHI", acl[4:])
    )
