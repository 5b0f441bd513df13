import pytest

from tests.jit.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def cuda_project(tmp_path):
    return Project(tmp_path, ".cu")


@pytest.fixture(params=[".cpp", ".cu"])
def either_project(request, tmp_path):
    return Project(tmp_path, request.param)
