import pytest

import opbuild
from tests.ops.spatial.conftest import draw  # noqa: F401


@pytest.fixture(params=["native", "portable"])
def op(request, device):
    loaded = opbuild.load_op("diffusion_transformer", portable=request.param == "portable")
    assert loaded.backend == (device if request.param == "native" else "portable")
    return loaded
