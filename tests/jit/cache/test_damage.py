"""A cache that is damaged, read-only or full."""

import json
import os
import shutil
import subprocess

import pytest

from tests.jit.project import Project, answer_of

UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"))
    assert project.load() == 1
    return project.cache


@pytest.fixture
def warm(project, built):
    shutil.copytree(built, project.cache)
    return project


def library(project):
    return next(project.cache.glob("entries/*/*.so"))


def manifest(project):
    return next(project.cache.glob("entries/*/manifest.json"))


def edit_manifest(project, **changes):
    manifest(project).write_text(json.dumps(json.loads(manifest(project).read_text()) | changes))


def flip_a_bit(project):
    content = bytearray(library(project).read_bytes())
    content[len(content) // 2] ^= 1
    library(project).write_bytes(content)


def becomes_a_file(path):
    shutil.rmtree(path)
    path.write_text("")


def becomes(path, make):
    path.unlink()
    make(path)


DAMAGE = {
    "truncated library": lambda p: os.truncate(library(p), 5000),
    "flipped bit": flip_a_bit,
    "missing library": lambda p: library(p).unlink(),
    "library is a pipe": lambda p: becomes(library(p), os.mkfifo),
    "torn manifest": lambda p: os.truncate(manifest(p), 100),
    "missing manifest": lambda p: manifest(p).unlink(),
    "wrong types": lambda p: edit_manifest(p, files=[1], artifact={}),
    "newer format": lambda p: edit_manifest(p, format=2, files=None),
    "entry is a file": lambda p: becomes_a_file(p.entries[0]),
    "torn index": lambda p: next(p.cache.glob("index/*/*")).write_text('{"headers": []}'),
    "record is a folder": lambda p: becomes(next(p.cache.glob("index/*/*")), os.mkdir),
    "index is a file": lambda p: becomes_a_file(p.cache / "index"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_heals_with_one_compile(warm, damage):
    DAMAGE[damage](warm)
    assert (warm.load(), warm.load(), warm.compiles) == (1, 1, 1)


@pytest.mark.parametrize("way", ["absolute", "upwards", "symlink"])
def test_a_manifest_cannot_point_outside_its_entry(warm, tmp_path, way):
    inside = library(warm)
    checksum = json.loads(manifest(warm).read_text())["files"][inside.name]
    outside = inside.rename(tmp_path / inside.name)
    if way == "symlink":
        inside.symlink_to(outside)
    else:
        name = str(outside) if way == "absolute" else os.path.relpath(outside, inside.parent)
        edit_manifest(warm, artifact=name, files={name: checksum})
    assert "damaged" in warm.error({"OPBUILD_NO_JIT": 1})
    assert outside.exists()


def test_a_newer_format_is_named_in_a_miss(warm):
    edit_manifest(warm, format=7)
    assert "format: 7, and this opbuild reads 1" in warm.error({"OPBUILD_NO_JIT": 1})


def test_a_read_only_cache_loads_and_explains_a_miss(warm):
    subprocess.run(["chmod", "-R", "a-w", warm.cache], check=True)
    try:
        assert answer_of(warm.start(prefix=UNPRIVILEGED)) == 1
        warm.set_value(2)
        error = warm.error(prefix=UNPRIVILEGED)
    finally:
        subprocess.run(["chmod", "-R", "u+w", warm.cache], check=True)
    assert error.startswith("CacheError: Cannot write to the cache")
    assert "OPBUILD_CACHE_DIR" in error


def test_a_hit_needs_no_tools_starts_no_process_and_takes_no_lock(warm):
    forbid = """
def audit(event, arguments):
    assert not event.startswith(("subprocess.", "os.exec", "os.fork", "os.posix_spawn", "fcntl."))
    assert event != "open" or not arguments[2] & 3, arguments
sys.dont_write_bytecode = True
sys.modules["ninja"] = None
sys.addaudithook(audit)
"""
    assert warm.load({"PATH": ""}, before=forbid) == 1


def test_a_busy_clean_up_does_not_fail_the_load(project):
    busy = """
import errno, os
def refuse(*arguments, **options): raise OSError(errno.EBUSY, "Device or resource busy")
os.unlink = os.rmdir = refuse
"""
    assert (project.load(before=busy), project.load(), project.compiles) == (1, 1, 1)


def test_a_disk_that_fills_under_the_compiler_gives_a_clear_error(project):
    project.hook("before", "ln -s /dev/full 0.d")
    error = project.error()
    assert error.startswith("CacheError")
    assert "No space left on device" in error
    assert not project.entries
    assert project.load() == 1


def test_a_disk_that_fills_while_publishing_leaves_no_entry(project):
    full = """
import shutil
shutil.copyfile = lambda source, target: open("/dev/full", "wb", buffering=0).write(b"x")
"""
    error = project.error(before=full)
    assert error.startswith("CacheError")
    assert "Free some space" in error
    assert not project.entries
    assert not list(project.cache.glob("tmp/*"))
    assert project.load() == 1


@pytest.mark.parametrize("where", ["", "entries", "entries/*", "entries/*/*.so", ".."])
def test_a_cache_that_anyone_can_write_is_refused(warm, where):
    path = next(warm.cache.glob(where)) if "*" in where else (warm.cache / where).resolve()
    path.chmod(0o777)
    error = warm.error()
    assert f"{path} can be written by every user" in error
    assert "o-w" in error
    assert warm.load({"OPBUILD_TRUST_CACHE": 1}) == 1


def test_nothing_is_built_into_an_open_cache(project):
    project.cache.mkdir()
    project.cache.chmod(0o1777)
    assert "can be written by every user" in project.error()
    assert project.compiles == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
@pytest.mark.parametrize(
    ("owner", "mode", "refusal"),
    [
        ("4321:4321", "go-w", "belongs to user 4321"),
        ("4321:5000", "go-w", "belongs to user 4321"),
        ("0:4321", "g+w", "can be written by group 4321"),
        ("4321:5000", "g+w", None),
        ("0:0", "a-w", None),
    ],
    ids=["a stranger's", "given to a stranger", "a strange group's", "a team mate's", "root's"],
)
def test_only_related_users_are_trusted(warm, owner, mode, refusal):
    subprocess.run(["chown", "-R", owner, warm.cache], check=True)
    subprocess.run(["chmod", "-R", mode, warm.cache], check=True)
    identity = "import os; os.setgroups([5000]); os.setegid(5001); os.geteuid = lambda: 1234"
    if refusal:
        assert refusal in warm.error(before=identity)
    else:
        assert (warm.load(before=identity), warm.compiles) == (1, 0)


@pytest.mark.parametrize(("root", "umask"), [(0o755, 0o000), (0o2775, 0o077)])
def test_modes_follow_the_cache_and_not_the_umask(project, root, umask):
    project.cache.mkdir()
    project.cache.chmod(root)
    assert project.load(before=f"import os; os.umask({umask})") == 1
    for path in project.cache.rglob("*"):
        if path.suffix != ".lock":
            assert path.stat().st_mode & 0o777 == (root & 0o777 if path.is_dir() else 0o644), path
