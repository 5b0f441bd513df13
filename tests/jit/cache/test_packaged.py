"""A bundle inside a package is held to the standard of the package's own Python files."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import tools
from tests.jit.project import Project

BUILDERS = """
import opbuild
class Answer(opbuild.OpBuilder):
    NAME = "answer"
    def sources(self): return ["answer.cpp"]
"""
PROGRAM = "from mylib import Answer; print(Answer().load().answer())"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"), name="site/mylib")
    assert project.load() == 1
    project.cache.rename(project.source.with_name("opbuild_prebuilt"))
    project.source.with_name("__init__.py").write_text(BUILDERS)
    return project.folder / "site"


@pytest.fixture
def site(built, tmp_path):
    return shutil.copytree(built, tmp_path / "site")


def library(site):
    return next(site.glob("mylib/opbuild_prebuilt/entries/*/*.so"))


def load(site, program=PROGRAM, **variables):
    variables |= {"PYTHONPATH": str(site), "OPBUILD_CACHE_DIR": str(site.parent / "empty")}
    environment = os.environ | variables | {"OPBUILD_NO_JIT": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    return (done.stdout + done.stderr).decode().strip()


def run(*command):
    subprocess.run(command, check=True)


def test_it_loads_from_a_tree_of_links(site, tmp_path):
    run("cp", "-rs", site, tmp_path / "links")
    assert load(tmp_path / "links") == "1"


@pytest.mark.parametrize("deep", [["-R"], []], ids=["throughout", "above the package"])
def test_it_loads_from_a_site_that_anyone_can_write(site, deep):
    run("chmod", *deep, "a+w", site)
    assert load(site) == "1"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_it_may_belong_to_the_packages_owner_and_to_no_other_stranger(site):
    run("chown", "-R", "4321:4321", site)
    assert load(site) == "1"
    run("chown", "4322:4322", library(site))
    assert "belongs to user 4322" in load(site)


@pytest.mark.parametrize("mode", [0o755, 0o1777], ids=["closed", "sticky"])
def test_it_may_not_be_more_open_than_the_python_files(site, mode):
    (site / "mylib").chmod(mode)
    library(site).chmod(0o666)
    assert "can be written by every user" in load(site)


def test_a_link_may_not_lead_to_an_open_folder(site, tmp_path):
    inside, opened = library(site), tmp_path / "open"
    opened.mkdir()
    opened.chmod(0o777)
    inside.symlink_to(inside.rename(opened / inside.name))
    assert f"{opened} can be written by every user" in load(site)


def test_a_shared_folder_that_a_builder_names_gets_no_such_trust(site, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    bundle = (site / "mylib/opbuild_prebuilt").rename(shared / "bundle")
    shared.chmod(0o777)
    naming = f"import mylib, pathlib; mylib.Answer.bundles = lambda _: [pathlib.Path('{bundle}')]"
    assert "can be written by every user" in load(site, f"{naming}\n{PROGRAM}")


def test_a_stripped_library_loads_and_a_damaged_one_does_not(site):
    whole = library(site).read_bytes()
    run(tools.program("strip", "binutils"), library(site))
    assert library(site).read_bytes() != whole
    assert load(site) == "1"
    for damaged in (whole[:-100], whole.replace(b"\0answer\0", b"\0answeR\0")):
        assert damaged != whole
        library(site).write_bytes(damaged)
        assert "damaged" in load(site)
